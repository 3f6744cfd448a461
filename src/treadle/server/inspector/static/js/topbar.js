// The open thread's title and status, and the switch between its branches.

import { byId, h, reconcile } from "./dom.js";
import { icon } from "./icons.js";
import { iconButton, statusPill } from "./widgets.js";

export function drawTopbar(thread) {
  const { picture } = thread;
  const title = picture?.title ?? (thread.id ? "Thread" : "New thread");
  if (byId("title").textContent !== title) {
    byId("title").textContent = title;
    document.title = `${title} · Treadle`;
  }
  reconcile(byId("status"), [picture && { key: picture.status, draw: () => statusPill(picture.status) }]);
  byId("delete").hidden = !picture;
  byId("delete").disabled = thread.isRunning;

  const { number, count = 0 } = picture?.branches ?? {};
  // The arrows are drawn once for a thread, and so keep the focus from branch to branch.
  const arrow = (label, iconName, side) => {
    const view = () => thread.view(thread.picture.branches[side], thread.picture.branches[side]);
    return { key: label, version: thread, draw: () => iconButton(label, iconName, view) };
  };
  const text = `Branch ${number} of ${count}`;
  const switcher = byId("branches");
  switcher.hidden = count < 2;
  reconcile(switcher, [
    arrow("Previous branch", "left", "previous"),
    { key: text, draw: () => h("span.row", {}, icon("branch"), text) },
    arrow("Next branch", "right", "next"),
  ]);
  switcher.firstChild.ariaDisabled = String(!picture?.branches.previous);
  switcher.lastChild.ariaDisabled = String(!picture?.branches.next);
}
