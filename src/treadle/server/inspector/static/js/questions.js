// The cards in which a paused thread's questions are answered. Each gives its answer as JSON text.

import { fill, h } from "./dom.js";
import { ValueEditor } from "./forms.js";
import { icon } from "./icons.js";
import { isObject, parseTyped } from "./json.js";
import { markdown } from "./markdown.js";
import { valueTree } from "./values.js";
import { button, codeEditor, field, form, select, showProblem } from "./widgets.js";

const CARDS_KEPT = 50;
const KINDS = { approval: approvalCard, review: reviewCard, question: answerCard };
const DECISIONS = {
  approve: "Approve",
  edit: "Edit",
  reject: "Reject",
  respond: "Answer in the tool's place",
};

/** A card outlives its stay on screen, so what was typed is there after a refusal or a look at another thread. */
const kept = new Map();
const keyOf = (question) => JSON.stringify({ ...question, refusal: null });

export function cardFor(thread, question) {
  const key = keyOf(question);
  const entry = kept.get(key) ?? {};
  kept.delete(key);
  kept.set(key, Object.assign(entry, { thread }));
  if (kept.size > CARDS_KEPT + thread.picture.questions.length) kept.delete(kept.keys().next().value);
  entry.card ??= KINDS[question.kind](question, (answer) => entry.thread.answer(question.id, answer));
  entry.card.dataset.question = question.id;
  return entry.card;
}

export function showRefusal(question) {
  const entry = kept.get(keyOf(question));
  const refusal = question.refusal && entry.thread.picture.tag;
  if (refusal && refusal !== entry.refusal) showProblem(entry.card, question.refusal);
  entry.refusal = refusal;
}

function card(label, iconName, aside, ...body) {
  const header = h("header", {}, icon(iconName), h("strong", {}, label), h("span", {}, aside));
  return h("section.card", { "data-status": "interrupted", "aria-label": label, tabindex: -1 }, header, body);
}

function editedArguments(editor) {
  const edited = parseTyped(editor.value, "This");
  if (!isObject(edited)) throw new Error('The arguments must be a JSON object, such as {"name": "value"}.');
  return edited;
}

function approvalCard({ tool, args, args_text: argsText, agent, reason: doubt, diff }, answer) {
  const body = h("div");
  const decide = (decision) => answer(JSON.stringify(decision));
  const show = (view) => {
    (fill(body, view()).querySelector("textarea, input") ?? body.parentElement).focus();
    body.scrollIntoView({ block: "nearest" });
  };
  const back = () => button("Back", null, () => show(choose));
  const asked = () => [doubt && h("p.doubt", {}, doubt), diff ? diffView(diff) : valueTree(args)];
  const editor = codeEditor(argsText);
  const reason = h("input", { placeholder: "Optional. The model reads it." });

  const choose = () =>
    form(() => decide({ type: "approve" }), asked(), [
      h("button.primary", {}, icon("check"), "Approve"),
      button("Edit", "edit", () => show(edit)),
      button("Reject", "close", () => show(reject)),
    ]);
  const edit = () =>
    form(() => decide({ type: "edit", args: editedArguments(editor) }), field("Arguments", editor), [
      h("button.primary", {}, "Run with these arguments"),
      back(),
    ]);
  const reject = () =>
    form(
      () => decide({ type: "reject", ...(reason.value && { reason: reason.value }) }),
      [asked(), field("Reason", reason)],
      [h("button.danger", {}, "Reject the call"), back()],
    );

  const asking = [agent ?? "The agent", " wants to call ", h("code", {}, tool)];
  return card("Approval needed", "shield", asking, fill(body, choose()));
}

function diffView(lines) {
  const line = ([kind, text]) => h("span", { "data-line": kind }, `${text}\n`);
  return h("pre.diff", { tabindex: 0, role: "group", "aria-label": "Changes" }, lines.map(line));
}

/** LangChain's middleware takes one decision for each of a reply's calls, all at once. */
function reviewCard({ calls }, answer) {
  const reviews = calls.map(review);
  const submit = () => answer(JSON.stringify({ decisions: reviews.map(({ read }) => read()) }));
  const elements = reviews.map(({ element }) => element);
  return card("Approval needed", "shield", null, form(submit, elements, h("button.primary", {}, "Submit")));
}

function review({ tool, args, args_text: argsText, decisions }) {
  const chosen = select([["", "Choose…"], ...decisions.map((type) => [type, DECISIONS[type] ?? type])]);
  const [editor, message, more] = [codeEditor(argsText), h("input"), h("div")];
  chosen.addEventListener("change", () => {
    const hasMessage = ["reject", "respond"].includes(chosen.value);
    fill(
      more,
      chosen.value === "edit" && field("Arguments", editor),
      hasMessage && field("To the model", message),
    );
  });
  const read = () => {
    const type = chosen.value;
    if (!type) throw new Error(`Decide about ${tool}.`);
    if (type === "edit") return { type, edited_action: { name: tool, args: editedArguments(editor) } };
    return type === "approve" || (type === "reject" && !message.value)
      ? { type }
      : { type, message: message.value };
  };
  const legend = h("legend", {}, h("code", {}, tool));
  return { element: h("fieldset.stack", {}, legend, valueTree(args), field("Decision", chosen), more), read };
}

function answerCard({ text, value, form: shape }, answer) {
  const editor = new ValueEditor(shape, "Your answer");
  const fields = [text ? markdown(text) : valueTree(value, 2), editor.element];
  return card(
    "Question",
    "pause",
    null,
    form(() => answer(editor.text), fields, h("button.primary", {}, "Answer")),
  );
}
