// The plan that the agent keeps, above the composer.

import { byId, h, reconcile } from "./dom.js";
import { icon } from "./icons.js";

const WORDS = { pending: "To do", in_progress: "In progress", done: "Done" };
const ICONS = { pending: "circle", in_progress: "play", done: "check" };

export function drawPlan(steps) {
  const pane = byId("plan");
  const done = steps.filter(({ status }) => status === "done").length;
  const item = ({ text, status }, place) => ({
    key: place,
    version: status + text,
    draw: () =>
      h("li", { "data-plan": status }, icon(ICONS[status]), h("span.unseen", {}, `${WORDS[status]}: `), text),
  });
  pane.hidden = !steps.length;
  pane.querySelector("summary").textContent = `Plan · ${done} of ${steps.length} done`;
  reconcile(pane.querySelector("ol"), steps.map(item));
}
