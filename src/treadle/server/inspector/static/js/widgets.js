// Small pieces that several panes share.

import { h } from "./dom.js";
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

export function iconButton(label, iconName, onclick, disabled = false) {
  return h(
    "button.quiet",
    { type: "button", "aria-label": label, title: label, onclick, disabled },
    icon(iconName),
  );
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

/** A form that shows why `submit` failed, keeps what was typed, and takes Ctrl+Enter from any field. */
export function form(submit, fields, actions) {
  const problem = problemLine();
  const element = h("form.stack", {}, fields, problem, h("div.row.actions", {}, actions));
  element.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element.requestSubmit();
  });
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    [element.ariaBusy, problem.textContent] = ["true", ""];
    try {
      await submit();
    } catch (error) {
      problem.textContent = error.message;
    }
    element.ariaBusy = null;
  });
  return element;
}

/** A modal form. It resolves once it is closed, to whether it was submitted. */
export function dialog({ title, text, fields = [], action, look = ".primary", submit }) {
  const element = h("dialog", { "aria-label": title }, h("h2", {}, title), h("p", {}, text));
  const finish = async () => {
    await submit();
    element.close("submitted");
  };
  element.append(
    form(finish, fields, [button("Cancel", null, () => element.close()), h(`button${look}`, {}, action)]),
  );
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.addEventListener("close", () => {
      element.remove();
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
