// The supersteps of the branch on show: what each changed, how long it took and what it cost.

import { api } from "./api.js";
import { byId, disclosure, fill, followEnd, h, reconcile } from "./dom.js";
import { editState } from "./fork.js";
import { icon } from "./icons.js";
import { isObject } from "./json.js";
import { valueTree } from "./values.js";
import { button, emptyState, loading, spinner, statusPill } from "./widgets.js";

const INNER_STEPS = 100;

const pane = byId("timeline");
const keepingEnd = followEnd(pane);
let lastScene = null;

/** Only for the length of a bar, where rounding does no harm. */
const millisecondsOf = (step) => Number(JSON.stringify(step.duration_ms ?? 0));

export function drawTimeline(thread, { may_edit: mayEdit }) {
  const { picture } = thread;
  const steps = picture?.steps ?? [];
  const rows = new Rows(thread, mayEdit, true);
  const earlier = () => button("Show earlier steps", null, () => thread.showEarlier(), ".more");
  const nothing = () =>
    emptyState("branch", "No steps yet", "Each step appears here with its changes and cost.");
  const stepItem = (step) => ({ key: step.checkpoint_id, version: thread, draw: () => rows.step(step) });
  const items = [
    picture?.has_earlier_steps && { key: "earlier", version: thread, draw: earlier },
    ...steps.map(stepItem),
    ...pendingItems(thread, rows, steps.at(-1)?.pending ?? []),
  ];
  const scene = `${thread.serial}:${picture?.branches.number}`;
  keepingEnd(
    () => reconcile(pane, items.some(Boolean) ? items : [{ key: "nothing", draw: nothing }]),
    scene !== lastScene,
  );
  lastScene = scene;

  pane.classList.toggle("running", thread.isRunning);
  pane.style.setProperty("--longest", Math.max(1, ...steps.map(millisecondsOf)));
  for (const row of pane.querySelectorAll(":scope > [data-step]"))
    row.classList.toggle("later", Number(row.dataset.step) > picture.step);
  byId("totals").textContent = picture?.totals ?? "";
}

function pendingItems({ picture, isRunning, serial }, rows, tasks) {
  if (!isRunning || picture.branches.next) {
    const version = (task) => JSON.stringify([task, picture.version, serial]);
    return tasks.map((task) => ({
      key: task.task_id,
      version: version(task),
      draw: () => rows.pending(task),
    }));
  }
  const names = [...new Set(tasks.map(({ node }) => node))].join(", ");
  const line = () => [h("span.dot.bare", {}, spinner()), h("strong", {}, names), statusPill("busy")];
  return names
    ? [{ key: "running", version: names, draw: () => h("div.step", {}, h("div.step-line", {}, line())) }]
    : [];
}

/** Draws the rows of the graph itself, or of a subgraph. */
class Rows {
  constructor(thread, mayEdit, isOutermost) {
    Object.assign(this, { thread, mayEdit, isOutermost });
  }

  step(step) {
    const bar = h("span.bar-fill");
    bar.style.setProperty("--ms", millisecondsOf(step));
    const isBranching = step.source === "update" || step.source === "fork";
    const summary = [
      h("span.dot", {}, isBranching ? icon("branch") : String(step.step)),
      h("strong", {}, step.title),
      h("span.gist", {}, step.gist),
      h("span.figure", {}, step.spent),
      h("span.figure.time", {}, Boolean(step.time) && [step.time, bar]),
    ];
    const row = disclosure("details.step", summary, () => this.#details(step));
    row.dataset.step = step.step;
    row.classList.toggle("branching", isBranching);
    return row;
  }

  pending(task) {
    const status = task.error ? "error" : "interrupted";
    const summary = [
      h("span.dot", { "data-status": status }, icon(task.error ? "close" : "pause")),
      h("strong", {}, task.node),
      h("span.gist", {}, task.error),
      h("span.figure", {}, task.spent),
      statusPill(status),
    ];
    const details = () =>
      h(
        "div.step-body",
        {},
        task.error && h("pre.problem", {}, task.error),
        task.calls.length ? this.#calls(task) : task.interrupts.map(({ value }) => valueTree(value)),
        !task.error &&
          !task.calls.length &&
          !task.interrupts.length &&
          h("p.note", {}, "It has not finished."),
      );
    return disclosure("details.step", summary, details);
  }

  #details(step) {
    const { thread, mayEdit, isOutermost } = this;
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
        mayEdit && button("Edit and fork", "branch", () => editState(thread, step, isOutermost), ".small"),
        step.next.length > 0 && button("Replay from here", "replay", () => thread.replay(id), ".small"),
        isOutermost && button("View", "eye", () => thread.view(id), ".small"),
      ),
      step.ran.map((task) => this.#task(task, step.ran.length > 1)),
    );
  }

  #task(task, isNamed) {
    const hasChanges = isObject(task.update) ? Object.keys(task.update).length > 0 : task.update != null;
    return [
      isNamed && h("h3", {}, task.node),
      task.error && h("pre.problem", {}, task.error),
      hasChanges ? valueTree(task.update) : !task.error && h("p.note", {}, "Changed nothing."),
      this.#calls(task),
    ];
  }

  /** The steps of each subgraph that a task called. */
  #calls({ node, task_id: taskId, calls }) {
    const inner = new Rows(this.thread, this.mayEdit, false);
    return calls.map((namespace, place) => {
      const which = calls.length > 1 ? `Call ${place + 1} of ${calls.length}` : null;
      const label = `Steps inside ${node}${which ? `, call ${place + 1}` : ""}`;
      const list = h("div.inner-steps", { role: "group", "aria-label": label }, loading());
      inner.#load(list, { checkpoint_ns: namespace, task_id: taskId, limit: INNER_STEPS });
      return [which && h("p.note", {}, which), list];
    });
  }

  /** Put a page of steps in front of the `later` rows of a list. */
  async #load(list, query, later = null) {
    try {
      const steps = await api.timeline(this.thread.id, query);
      const unfinished = (steps[0]?.pending ?? []).map((task) => this.pending(task));
      const rows = [...steps.toReversed().map((step) => this.step(step)), ...(later ?? unfinished)];
      const earlier = () => this.#load(list, { ...query, before: steps.at(-1).checkpoint_id }, rows);
      fill(list, steps.length === INNER_STEPS && button("Show earlier steps", null, earlier, ".more"), rows);
    } catch (error) {
      fill(list, h("p.problem", {}, error.message), later);
    }
  }
}
