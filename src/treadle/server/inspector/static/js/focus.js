// Keeping the keyboard's place when the control that had it goes away.

import { byId } from "./dom.js";

const isUsable = (element) =>
  element &&
  element !== document.body &&
  !element.disabled &&
  element.checkVisibility({ visibilityProperty: true });

export function keepingFocus(update) {
  const hadFocus = document.activeElement !== document.body;
  update();
  if (hadFocus) recoverFocus();
}

export function recoverFocus() {
  if (!isUsable(document.activeElement)) focusConversation();
}

/** A card that waits takes the focus itself. Its first button would be pressed by one Enter too many. */
export function focusConversation() {
  // On a touch screen, the focus in a text box would bring up the keyboard.
  const boxes = matchMedia("(pointer: fine)").matches
    ? byId("composer").querySelectorAll("textarea, input")
    : [];
  const places = [
    byId("transcript").querySelector(".card[tabindex]"),
    ...boxes,
    byId("transcript"),
    byId("inspect"),
  ];
  places.find(isUsable)?.focus({ preventScroll: true });
}
