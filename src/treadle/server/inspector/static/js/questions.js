// The cards in which a paused thread's questions are answered.

import { fill, h } from "./dom.js";
import { isObject, parseJson, pretty } from "./format.js";
import { icon } from "./icons.js";
import { markdown } from "./markdown.js";
import { valueTree } from "./values.js";
import { button, codeEditor, field, form, select } from "./widgets.js";

export const isApproval = (value) => value?.type === "approval" && typeof value.tool === "string";

/** `answer(value)` rejects if the server does not take it. */
export function questionCard(question, answer) {
  return isApproval(question.value) ? approvalCard(question.value, answer) : answerCard(question, answer);
}

function card(label, iconName, aside, ...body) {
  const header = h("header", {}, icon(iconName), h("strong", {}, label), h("span", {}, aside));
  return h("section.card", { "data-status": "interrupted", "aria-label": label }, header, body);
}

function approvalCard({ tool, args, agent }, answer) {
  const body = h("div");
  const show = (view) => {
    fill(body, view()).querySelector("textarea, input, button").focus();
    body.scrollIntoView({ block: "nearest" });
  };
  const back = () => button("Back", null, () => show(choose));

  const choose = () =>
    form(() => answer({ type: "approve" }), valueTree(args), [
      h("button.primary", {}, icon("check"), "Approve"),
      button("Edit", "edit", () => show(edit)),
      button("Reject", "close", () => show(reject)),
    ]);

  function edit() {
    const editor = codeEditor(pretty(args));
    const submit = () => {
      const edited = parseJson(editor.value);
      if (!isObject(edited))
        throw new Error('The arguments must be a JSON object, such as {"name": "value"}.');
      return answer({ type: "edit", args: edited });
    };
    return form(submit, field("Arguments", editor), [
      h("button.primary", {}, "Run with these arguments"),
      back(),
    ]);
  }

  function reject() {
    const reason = h("input", { placeholder: "Optional. The model reads it." });
    const submit = () => answer({ type: "reject", ...(reason.value && { reason: reason.value }) });
    return form(
      submit,
      [valueTree(args), field("Reason", reason)],
      [h("button.danger", {}, "Reject the call"), back()],
    );
  }

  const asking = [agent ?? "The agent", " wants to call ", h("code", {}, tool)];
  return card("Approval needed", "shield", asking, fill(body, choose()));
}

function answerCard({ value, response_schema: schema }, answer) {
  const asked = typeof value === "string" ? markdown(value) : valueTree(value, 2);
  const choices = schema?.enum ?? (schema?.type === "boolean" ? [true, false] : null);
  const submitButton = h("button.primary", {}, "Answer");
  if (choices) {
    const label = (choice) => (typeof choice === "boolean" ? (choice ? "Yes" : "No") : String(choice));
    const chosen = select(choices.map((choice) => [JSON.stringify(choice), label(choice)]));
    const submit = () => answer(JSON.parse(chosen.value));
    return card("Question", "pause", null, form(submit, [asked, field("Your answer", chosen)], submitButton));
  }
  const wantsJson = Boolean(schema) && schema.type !== "string";
  const editor = codeEditor(schema?.properties ? pretty(blankFor(schema)) : "");
  const asJson = h("input", { type: "checkbox", checked: wantsJson });
  const submit = () => answer(asJson.checked ? parseJson(editor.value) : editor.value);
  const fields = [asked, field("Your answer", editor)];
  return card(
    "Question",
    "pause",
    null,
    form(submit, fields, [submitButton, h("label.check", {}, asJson, "Send as JSON")]),
  );
}

/** A value in the shape that a JSON Schema asks for, to be filled in. */
function blankFor(schema) {
  if ("default" in schema) return schema.default;
  if (schema.enum) return schema.enum[0];
  if (!schema.properties)
    return { string: "", integer: 0, number: 0, boolean: false, array: [], object: {} }[schema.type] ?? null;
  return Object.fromEntries(
    Object.entries(schema.properties).map(([key, inner]) => [key, blankFor(Object(inner))]),
  );
}
