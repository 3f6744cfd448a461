// The conversation, and below it whatever the thread is doing or waiting for.

import { BUBBLES, queued } from "./bubbles.js";
import { byId, followEnd, h, reconcile } from "./dom.js";
import { editMessage } from "./fork.js";
import { icon } from "./icons.js";
import { cardFor, showRefusal } from "./questions.js";
import { valueTree } from "./values.js";
import { button, emptyState, hold, loading, spinner } from "./widgets.js";

const pane = byId("transcript");
const keepingEnd = followEnd(pane);
let lastScene = {};

export function drawChat(thread, graph, info) {
  const { picture } = thread;
  const parts = picture
    ? [
        conversation(thread, info.may_edit && graph.isServed),
        outcome(picture),
        activity(thread),
        needs(thread),
      ]
    : [];
  const items = [...parts.flatMap((part) => [...part]), ...problem(thread)];
  // Another thread, step or action jumps to the end. A run that ends leaves the reader where they are.
  const scene = { thread, place: picture && (picture.is_present || picture.checkpoint_id) };
  const jump = thread.isActing || scene.thread !== lastScene.thread || scene.place !== lastScene.place;
  pane.classList.toggle("running", thread.isRunning);
  keepingEnd(() => reconcile(pane, items.length ? items : [blank(thread, graph)]), jump);
  lastScene = scene;
  for (const card of pane.querySelectorAll(":scope > .card[tabindex]")) {
    const isSettling = thread.settling && thread.settling.control !== card.dataset.question;
    hold(card, thread.isRunning || thread.isActing || isSettling || !graph?.isServed);
  }
  for (const question of picture?.questions ?? []) showRefusal(question);
  drawPastBanner(thread);
}

function blank(thread, graph) {
  if (graph) {
    const how = graph.has_messages ? "Send a message" : "Fill in its input";
    const text = `${how} and watch the graph run. Every step is saved, so you can go back to any of them and fork.`;
    return {
      key: "welcome",
      version: graph.name,
      draw: () => emptyState("spark", `Run ${graph.name}`, text),
    };
  }
  const { status, message } = thread.unreadable ?? {};
  if (!status) return { key: "loading", draw: loading };
  const text = status === 404 ? "There is no such thread. It may have been deleted." : message;
  return {
    key: "unreadable",
    version: text,
    draw: () => emptyState("alert", "This thread cannot be shown", text),
  };
}

function* conversation(thread, mayEdit) {
  const { picture, live } = thread;
  const earlier = () => button("Show earlier messages", null, () => thread.showEarlier(), ".more");
  if (picture.has_earlier_messages) yield { key: `earlier:${thread.id}`, version: thread, draw: earlier };
  for (const item of [...picture.transcript, ...(live?.transcript ?? [])]) {
    const edit = mayEdit && (() => editMessage(thread, item));
    const draw = () => BUBBLES[item.kind](item, edit);
    yield { key: `${thread.serial}:${item.key}`, version: JSON.stringify([item, mayEdit]), draw };
  }
}

/** A graph without messages shows its state in their place. */
function* outcome(picture) {
  if (picture.transcript.length || !("state" in picture)) return;
  const label = picture.status === "idle" && picture.is_present ? "Result" : "State so far";
  const header = () => h("header", {}, icon("braces"), h("strong", {}, label));
  const draw = () => h("section.card", { "aria-label": label }, header(), valueTree(picture.state, 3));
  yield { key: "outcome", version: label + picture.version + picture.checkpoint_id, draw };
}

function* activity({ picture, live, isRunning }) {
  if (!picture.is_present) return;
  if (isRunning) {
    const doing = live?.paths.map((path) => path.join(" › ")).join(", ") || "Working…";
    const notes = live?.notes ?? [];
    const lines = () => [notes.map((note) => h("p.note", {}, note)), h("p.row", {}, spinner(), doing)];
    yield {
      key: "activity",
      version: JSON.stringify([doing, notes]),
      draw: () => h("div.activity", {}, lines()),
    };
  }
  for (const [place, text] of picture.queued.entries())
    yield { key: `queued:${place}`, version: text, draw: () => queued(text) };
}

function* needs(thread) {
  const { questions, failure, paused_before: next } = thread.picture;
  for (const question of questions) {
    const card = cardFor(thread, question);
    yield { key: `question:${question.id}`, version: card, draw: () => card };
  }
  if (next.length) {
    const title = `Paused before ${next.join(", ")}`;
    const waits = thread.picture.waits_for_operator;
    const goOn = () => !waits && button("Continue", "play", () => thread.goOn());
    const draw = () => notice("interrupted", title, waits ? "It waits for the operator." : null, goOn());
    yield { key: `paused:${thread.serial}`, version: `${title} ${waits}`, draw };
  }
  if (failure) {
    const retry = () => failure.can_retry && button("Try again", "replay", () => thread.goOn());
    const draw = () => notice("error", failure.title, failure.text, retry());
    yield { key: `failure:${thread.serial}`, version: JSON.stringify(failure), draw };
  }
}

function* problem(thread) {
  const text = thread.problem;
  const dismiss = () => button("Dismiss", null, () => thread.update({ problem: null }));
  const draw = () => notice("error", "That did not work", text, dismiss());
  if (text) yield { key: `problem:${thread.serial}`, version: text, draw };
}

function notice(status, title, text, action) {
  const isError = status === "error";
  return h(
    "section.card",
    { "data-status": status, role: isError ? "alert" : "status", tabindex: -1 },
    h("header", {}, icon(isError ? "alert" : "pause"), h("strong", {}, title)),
    h("div.stack", {}, text && h("pre", {}, text), action && h("div.row.actions", {}, action)),
  );
}

function drawPastBanner(thread) {
  const { is_present: isPresent = true, checkpoint_id: id, branches, step } = thread.picture ?? {};
  const text =
    id === branches?.tip
      ? "This is an older branch. What you send continues it."
      : `This is the thread at step ${step}. What you send starts a new branch.`;
  const back = () => button("Back to latest", null, () => thread.backToLatest(), ".small");
  const draw = () => h("div.row", {}, icon("branch"), h("span.grow", {}, text), back());
  byId("past").hidden = isPresent;
  reconcile(byId("past"), [{ key: thread.serial, version: text, draw }]);
}
