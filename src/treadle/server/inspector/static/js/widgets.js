// Small pieces that several panes share.

import { h } from "./dom.js";
import { recoverFocus } from "./focus.js";
import { icon } from "./icons.js";

const STATUS_NAMES = { idle: "Idle", busy: "Running", interrupted: "Waiting", error: "Failed" };

export const statusPill = (status) =>
  h("span.pill", { "data-status": status }, STATUS_NAMES[status] ?? status);
export const spinner = () => h("span.spinner", { "aria-hidden": "true" });
export const loading = () => h("div.empty", { role: "status" }, spinner(), "Loading…");
export const problemLine = () => h("p.problem", { role: "alert" });

export function button(label, iconName, onclick, look = "") {
  return h(`button${look}`, { type: "button", onclick }, iconName && icon(iconName), label);
}

export function iconButton(label, iconName, onclick) {
  return h("button.quiet", { type: "button", "aria-label": label, title: label, onclick }, icon(iconName));
}

export function emptyState(iconName, title, text, ...more) {
  return h(
    "div.empty",
    {},
    h("span.emblem", {}, icon(iconName)),
    h("strong", {}, title),
    h("p", {}, text),
    more,
  );
}

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export function codeEditor(text) {
  const rows = Math.min(Math.max(text.split("\n").length, 3), 18);
  return h("textarea.code", { rows, spellcheck: "false", autocapitalize: "off" }, text);
}

export function select(choices, chosen) {
  const option = ([value, label]) => h("option", { value, selected: value === chosen }, label);
  return h("select", {}, choices.map(option));
}

/** Ctrl+Enter submits from any field. Enter alone does where `isEnough`, and never while it is held down. */
export function isEnterToSubmit({ key, ctrlKey, metaKey, shiftKey, isComposing, repeat }, isEnough = false) {
  return key === "Enter" && !isComposing && !repeat && (ctrlKey || metaKey || (isEnough && !shiftKey));
}

/** Make a card's actions wait. They are not `disabled`, as they would lose the focus. */
export function hold(card, isHeld) {
  card.dataset.held = Boolean(isHeld);
  for (const action of card.querySelectorAll(".actions button")) action.ariaDisabled = card.dataset.held;
}

/** Show why a form was refused, on screen however long the form is. */
export function showProblem(within, text) {
  const line = within.querySelector("form > .problem");
  line.textContent = text;
  if (text) line.nextElementSibling.scrollIntoView({ block: "nearest" });
}

/** A form that shows why `submit` failed, and keeps what was typed. */
export function form(submit, fields, actions) {
  const element = h("form.stack", {}, fields, problemLine(), h("div.row.actions", {}, actions));
  element.addEventListener("keydown", (event) => {
    if (!isEnterToSubmit(event)) return;
    event.preventDefault();
    element.requestSubmit();
  });
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (element.ariaBusy || element.closest("[data-held=true]")) return;
    element.ariaBusy = "true";
    showProblem(element, "");
    try {
      await submit();
    } catch (error) {
      showProblem(element, error.message);
    }
    element.ariaBusy = null;
  });
  return element;
}

/** A modal form, which `signal` may close. It resolves once it is closed, to whether it was submitted. */
export function dialog({ title, text, fields = [], action, look = ".primary", submit, signal }) {
  const element = h("dialog", { "aria-label": title }, h("h2", {}, title), h("p", {}, text));
  const finish = async () => {
    await submit();
    element.close("submitted");
  };
  element.append(
    form(finish, fields, [button("Cancel", null, () => element.close()), h(`button${look}`, {}, action)]),
  );
  signal?.addEventListener("abort", () => element.close());
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.addEventListener("close", () => {
      element.remove();
      recoverFocus();
      resolve(element.returnValue === "submitted");
    });
  });
}

/** Browsers offer the clipboard only on localhost and over HTTPS. */
export function copyButton(text) {
  const copy = iconButton("Copy", "copy", async () => {
    await navigator.clipboard.writeText(text);
    copy.replaceChildren(icon("check"));
    setTimeout(() => copy.replaceChildren(icon("copy")), 1200);
  });
  return navigator.clipboard ? copy : null;
}
