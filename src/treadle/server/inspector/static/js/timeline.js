// The supersteps of the branch on show: what each changed, how long it took and what it cost.

import { api } from "./api.js";
import { byId, disclosure, fill, followEnd, h, reconcile } from "./dom.js";
import { editState } from "./fork.js";
import { cost, duration, isObject, plural, tokens } from "./format.js";
import { icon } from "./icons.js";
import { unmarked } from "./markdown.js";
import { messagesIn, textOf } from "./messages.js";
import { gist, valueTree } from "./values.js";
import { button, emptyState, loading, spinner, statusPill } from "./widgets.js";

const START = "__start__";
const SOURCES = { update: "Edit", fork: "Fork", input: "Input" };
const INNER_STEPS = 200;

const keepingEnd = followEnd(byId("timeline"));
let lastScene = null;

/** A run's first checkpoint only holds the input, which the next one shows. */
const isWorthARow = (step) => step.source !== "input";

export function drawTimeline(thread) {
  const steps = thread.steps.filter(isWorthARow);
  const viewed = thread.steps.find((step) => step.checkpoint_id === thread.viewing);
  const earlier = () => button("Show earlier steps", null, () => thread.loadEarlier(), ".more");
  const nothing = () =>
    emptyState("branch", "No steps yet", "Each step appears here with its changes and cost.");
  const items = [
    thread.history.hasEarlier && { key: "earlier", version: thread, draw: earlier },
    ...steps.map((step) => ({ key: step.checkpoint_id, version: thread, draw: () => stepRow(thread, step) })),
    ...pendingItems(thread),
  ];
  const blank = thread.isLoading ? { key: "loading", draw: loading } : { key: "nothing", draw: nothing };
  const scene = `${thread.id}:${thread.isLoading}`;
  keepingEnd(() => reconcile(byId("timeline"), items.some(Boolean) ? items : [blank]), scene !== lastScene);
  lastScene = scene;

  const pane = byId("timeline");
  pane.classList.toggle("running", Boolean(thread.live));
  pane.style.setProperty(
    "--longest",
    steps.reduce((most, step) => Math.max(most, step.duration_ms ?? 0), 1),
  );
  for (const row of pane.querySelectorAll(":scope > [data-step]")) {
    row.classList.toggle("later", Number(row.dataset.step) > viewed?.step);
  }
  byId("totals").textContent = steps.length
    ? [plural(steps.length, "step"), ...spending(steps)].join(" · ")
    : "";
}

/** Tokens, and the cost if every model's price is known. */
function spending(steps) {
  const usages = steps.map((step) => step.usage).filter(Boolean);
  const sum = (key) => usages.reduce((total, usage) => total + usage[key], 0);
  if (!usages.length) return [];
  const isPriced = usages.every((usage) => usage.cost_usd != null);
  return [tokens(sum("input_tokens") + sum("output_tokens")), ...(isPriced ? [cost(sum("cost_usd"))] : [])];
}

function titleOf(step) {
  const counts = Map.groupBy(step.ran, (task) => (task.node === START ? "Input" : task.node));
  const names = [...counts].map(([name, tasks]) => (tasks.length > 1 ? `${name} ×${tasks.length}` : name));
  return SOURCES[step.source] ?? names.join(", ");
}

function changesOf(step) {
  const updates = step.ran.flatMap((task) => task.update ?? []);
  const last = messagesIn(updates).findLast((message) => textOf(message) || message.tool_calls?.length);
  if (last) return unmarked(textOf(last)) || last.tool_calls.map((call) => `${call.name}()`).join(" ");
  return updates.map(gist).join(", ");
}

function stepRow(thread, step) {
  const bar = h("span.bar-fill");
  bar.style.setProperty("--ms", step.duration_ms ?? 0);
  const isBranching = step.source === "update" || step.source === "fork";
  const summary = [
    h("span.dot", {}, isBranching ? icon("branch") : String(step.step)),
    h("strong", {}, titleOf(step)),
    h("span.gist", {}, changesOf(step)),
    h("span.figure", {}, spending([step]).join(" · ")),
    h("span.figure.time", {}, step.duration_ms != null && [duration(step.duration_ms), bar]),
  ];
  const row = disclosure("details.step", summary, () => stepDetails(thread, step));
  row.dataset.step = step.step;
  row.classList.toggle("branching", isBranching);
  return row;
}

function stepDetails(thread, step) {
  const { checkpoint_id: id, usage } = step;
  const facts = [
    new Date(step.created_at).toLocaleString(),
    step.model,
    usage && `${usage.input_tokens} tokens in, ${usage.output_tokens} out`,
    step.next.length > 0 && `next: ${step.next.join(", ")}`,
  ];
  return h(
    "div.step-body",
    {},
    h("p.note", {}, facts.filter(Boolean).join(" · ")),
    h(
      "div.row.step-actions",
      {},
      button("Edit and fork", "branch", () => editState(thread, step), ".small"),
      step.next.length > 0 && button("Replay from here", "replay", () => thread.replay(id), ".small"),
      thread.history.byId.has(id) && button("View", "eye", () => thread.view(id), ".small"),
    ),
    step.ran.map((task) => taskDetails(thread, task, step.ran.length > 1)),
  );
}

function taskDetails(thread, task, isNamed) {
  const hasChanges = isObject(task.update) ? Object.keys(task.update).length > 0 : task.update != null;
  return [
    isNamed && h("h3", {}, task.node),
    task.error && h("pre.problem", {}, task.error),
    hasChanges ? valueTree(task.update) : !task.error && h("p.note", {}, "Changed nothing."),
    task.checkpoint_ns ? innerSteps(thread, task) : null,
  ];
}

/** The steps that a subgraph took for one task. */
function innerSteps(thread, task) {
  const list = h("div.inner-steps", { role: "group", "aria-label": `Steps inside ${task.node}` }, loading());
  api.timeline(thread.id, { checkpoint_ns: task.checkpoint_ns, limit: INNER_STEPS }).then(
    (steps) => {
      const cut = steps.length === INNER_STEPS && h("p.note", {}, `The last ${INNER_STEPS} steps.`);
      const unfinished = (steps[0]?.pending ?? []).map((inner) => pendingRow(thread, inner));
      fill(
        list,
        cut,
        steps
          .filter(isWorthARow)
          .reverse()
          .map((step) => stepRow(thread, step)),
        unfinished,
      );
    },
    (error) => fill(list, h("p.problem", {}, error.message)),
  );
  return list;
}

function pendingItems(thread) {
  if (thread.live) {
    const names = [...new Set([...thread.live.running.values()].map(({ path }) => path[0]))].join(", ");
    const draw = () =>
      h(
        "div.step",
        {},
        h("div.step-line", {}, h("span.dot.bare", {}, spinner()), h("strong", {}, names), statusPill("busy")),
      );
    return names ? [{ key: "running", version: names, draw }] : [];
  }
  const tasks = thread.steps.at(-1)?.pending ?? [];
  return tasks.map((task) => ({
    key: task.task_id,
    version: JSON.stringify(task),
    draw: () => pendingRow(thread, task),
  }));
}

function pendingRow(thread, task) {
  const status = task.error ? "error" : "interrupted";
  const summary = [
    h("span.dot", { "data-status": status }, icon(task.error ? "close" : "pause")),
    h("strong", {}, task.node),
    h("span.gist", {}, task.error),
    statusPill(status),
  ];
  const details = () =>
    h(
      "div.step-body",
      {},
      task.error && h("pre.problem", {}, task.error),
      task.checkpoint_ns ? innerSteps(thread, task) : task.interrupts.map(({ value }) => valueTree(value)),
      !task.error &&
        !task.checkpoint_ns &&
        !task.interrupts.length &&
        h("p.note", {}, "It has not finished."),
    );
  return disclosure("details.step", summary, details);
}
