// The conversation, and below it whatever the thread is doing or waiting for.

import { humanBubble, reply, speaker, systemNote, toolCall } from "./bubbles.js";
import { byId, followEnd, h, reconcile } from "./dom.js";
import { editMessage, stepThatAdded } from "./fork.js";
import { oneLine } from "./format.js";
import { icon } from "./icons.js";
import { mediaOf, resultsOfCalls, textOf } from "./messages.js";
import { questionCard } from "./questions.js";
import { valueTree } from "./values.js";
import { button, emptyState, loading, spinner } from "./widgets.js";

const keepingEnd = followEnd(byId("transcript"));
let lastScene = {};

export function drawChat(thread, graph) {
  const items = thread.isLoading
    ? [{ key: "loading", draw: loading }]
    : [
        ...conversation(thread),
        ...outcome(thread, graph),
        ...activity(thread),
        ...waiting(thread),
        ...trouble(thread),
      ];
  // Another thread, step or run jumps to the end. A run that ends leaves the reader where they are.
  const scene = { place: `${thread.id}:${thread.isLoading}:${thread.viewing}`, live: thread.live };
  const jump = scene.place !== lastScene.place || (scene.live !== null && scene.live !== lastScene.live);
  byId("transcript").classList.toggle("running", Boolean(thread.live));
  keepingEnd(() => reconcile(byId("transcript"), items.length ? items : [welcome(graph)]), jump);
  lastScene = scene;
  drawPastBanner(thread);
}

function welcome(graph) {
  const how = graph.has_messages ? "Send a message" : "Give it an input as JSON";
  const text = `${how} and watch the graph run. Every step is saved, so you can go back to any of them and fork.`;
  return { key: "welcome", version: graph.name, draw: () => emptyState("spark", `Run ${graph.name}`, text) };
}

function* conversation(thread) {
  const messages = thread.conversation;
  const { results, answers } = resultsOfCalls(messages);
  const turnStart = messages.findLastIndex(({ type }) => type === "human");
  const agents = [
    ...new Set(messages.filter(({ type }) => type === "ai").map(({ name }) => name || "Assistant")),
  ];
  const editable = thread.live ? new Map() : stepThatAdded(thread.steps);
  let speaking = null;
  for (const [place, message] of messages.entries()) {
    const key = `${place}:${message.id}`;
    const version = JSON.stringify([textOf(message), message.reasoning, message.isStreaming]);
    if (message.type === "human") {
      const step = editable.get(message.id);
      const edit = step && (() => editMessage(thread, step, message));
      speaking = null;
      yield { key, version: version + step?.checkpoint_id, draw: () => humanBubble(message, edit) };
    } else if (message.type === "system") {
      yield { key, version, draw: () => systemNote(message) };
    } else if (message.type !== "tool") {
      const name = message.name || "Assistant";
      const draw = () => speaker(name, agents.indexOf(name), message.model);
      if (name !== speaking) yield { key: `speaker:${key}`, version: name + message.model, draw };
      speaking = name;
      if (textOf(message) || message.reasoning || mediaOf(message).length)
        yield { key, version, draw: () => reply(message) };
      for (const call of message.tool_calls ?? [])
        yield callItem(key, call, results.get(call), place > turnStart && thread.status);
    } else if (!answers.has(message)) {
      yield callItem(key, { name: message.name ?? "tool" }, message);
    }
  }
}

/** A call of the present turn that has no result is doing whatever the thread is. */
function callItem(messageKey, call, result, threadStatus) {
  let progress = { busy: "running", interrupted: "waiting" }[threadStatus] ?? "unanswered";
  if (result) progress = result.status === "error" ? "error" : "success";
  const version = JSON.stringify([call.args, progress, result && textOf(result)]);
  return { key: `${messageKey}:${call.id}`, version, draw: () => toolCall(call, result, progress) };
}

/** A graph without messages shows its state in their place. */
function* outcome(thread, graph) {
  if (graph.has_messages || !thread.history.latest) return;
  const { values } = thread.state;
  const label = thread.status === "idle" && !thread.isRewound ? "Result" : "State so far";
  const draw = () =>
    h(
      "section.card",
      { "aria-label": label },
      h("header", {}, icon("braces"), h("strong", {}, label)),
      valueTree(values, 3),
    );
  yield { key: "outcome", version: label + thread.stateVersion, draw };
}

function* activity({ live }) {
  if (!live) return;
  const paths = [...new Set([...live.running.values()].map(({ path }) => path.join(" › ")))];
  const innermost = paths.filter((path) => !paths.some((other) => other.startsWith(`${path} › `)));
  const doing = live.isReconnecting ? "Connection lost. Reconnecting…" : innermost.join(", ") || "Working…";
  const notes = live.notes.map(oneLine);
  const draw = () =>
    h(
      "div.activity",
      {},
      notes.map((note) => h("p.note", {}, note)),
      h("p.row", {}, spinner(), doing),
    );
  yield { key: "activity", version: JSON.stringify([doing, notes]), draw };
}

function* waiting(thread) {
  for (const question of thread.questions) {
    // The card stays, hidden, while its answer is tried: if that is refused, what was typed is still there.
    const draw = () => questionCard(question, (answer) => thread.answer(question.id, answer));
    yield { key: `question:${thread.id}:${question.id}`, version: JSON.stringify(question), draw };
  }
  if (thread.status !== "interrupted" || thread.questions.length) return;
  const title = `Paused before ${thread.state.next.join(", ")}`;
  const draw = () =>
    notice(
      "interrupted",
      "pause",
      title,
      null,
      button("Continue", "play", () => thread.goOn()),
    );
  yield { key: `paused:${thread.id}`, version: title, draw };
}

function* trouble(thread) {
  const failure = thread.live ? null : thread.failure;
  const text = failure?.error ?? thread.problem;
  if (!text) return;
  const title = failure ? `${failure.path.join(" › ")} failed` : "That did not work";
  const action = failure
    ? () => button("Try again", "replay", () => thread.goOn())
    : () => button("Dismiss", null, () => thread.update({ problem: null }));
  yield {
    key: `trouble:${thread.id}`,
    version: title + text,
    draw: () => notice("error", "alert", title, text, action()),
  };
}

function notice(status, iconName, title, text, action) {
  const header = h("header", {}, icon(iconName), h("strong", {}, title));
  const role = status === "error" ? "alert" : "status";
  return h(
    "section.card",
    { "data-status": status, role },
    header,
    h("div.stack", {}, text && h("pre", {}, text), h("div.row", {}, action)),
  );
}

function drawPastBanner(thread) {
  const step = thread.history.byId.get(thread.viewing);
  const banner = byId("past");
  const text = thread.isRewound
    ? `This is the thread at step ${step?.step}. What you send starts a new branch.`
    : "This is an older branch. What you send continues it.";
  const draw = () =>
    h(
      "div.row",
      {},
      icon("branch"),
      h("span.grow", {}, text),
      button("Back to latest", null, () => thread.view(thread.history.latest), ".small"),
    );
  banner.hidden = !step;
  reconcile(banner, [{ key: thread.id, version: text, draw }]);
}
