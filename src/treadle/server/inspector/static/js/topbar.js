// The open thread's title and status, and the switch between its branches.

import { byId, h, reconcile } from "./dom.js";
import { clip, threadName } from "./format.js";
import { icon } from "./icons.js";
import { textOf } from "./messages.js";
import { iconButton, statusPill } from "./widgets.js";

export function drawTopbar(thread) {
  const opening = thread.conversation.find((message) => message.type === "human");
  const title = clip(
    (opening && textOf(opening)) || (thread.id ? threadName(thread.graph, thread.id) : "New thread"),
    120,
  );
  if (byId("title").textContent !== title) {
    byId("title").textContent = title;
    document.title = `${title} · Treadle`;
  }
  const { status } = thread;
  const hasStatus = Boolean(thread.state || thread.live);
  reconcile(byId("status"), [hasStatus && { key: status, draw: () => statusPill(status) }]);
  byId("delete").hidden = !thread.state;
  byId("delete").disabled = Boolean(thread.live);

  const { tips, latest } = thread.history;
  const place = tips.indexOf(thread.branch ?? latest);
  const step = (label, iconName, tip) => ({
    key: label,
    version: `${tip}:${Boolean(thread.live)}`,
    draw: () => iconButton(label, iconName, () => thread.view(tip, tip), !tip || Boolean(thread.live)),
  });
  const count = `Branch ${place + 1} of ${tips.length}`;
  byId("branches").hidden = tips.length < 2;
  reconcile(byId("branches"), [
    step("Previous branch", "left", tips[place - 1]),
    { key: count, draw: () => h("span.row", {}, icon("branch"), count) },
    step("Next branch", "right", tips[place + 1]),
  ]);
}
