// An editor for one value: a form, drawn from the fields that the server made of a schema, or JSON.

import { fill, h } from "./dom.js";
import { isNumber, isObject, parseTyped, pretty } from "./json.js";
import { button, codeEditor, field as labelled, problemLine, select } from "./widgets.js";

const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;

export class ValueEditor {
  #field;
  #label;
  #body = h("div.stack");
  #problem = problemLine();
  #switches = {
    form: button("Form", null, () => this.#switchTo("form")),
    json: button("JSON", null, () => this.#switchTo("json")),
  };
  #view;
  #read;

  /** `form` is the server's. `draft` is JSON that was typed earlier, and may be unfinished. */
  constructor(form, label, draft = "") {
    [this.#field, this.#label] = [form.field, label];
    const views = h("div.segments", { role: "group", "aria-label": "View" }, Object.values(this.#switches));
    views.hidden = form.field.kind === "json";
    this.element = h("div.editor", {}, this.#body, this.#problem, views);
    this.#showJson(draft || (pretty(form.value) ?? ""));
    if (!views.hidden) this.#switchTo("form");
    this.#problem.textContent = "";
  }

  /** The value as JSON, which in the JSON view is exactly what was typed. It throws if a field cannot be read. */
  get text() {
    return this.#read();
  }

  /** What is typed into each field of the form, even if it cannot be read yet. */
  get typed() {
    return this.#inputs.map((input) => input.value);
  }

  set typed(values) {
    const inputs = this.#inputs;
    if (values.length === inputs.length) inputs.forEach((input, place) => (input.value = values[place]));
  }

  get #inputs() {
    return this.#view === "form" ? [...this.#body.querySelectorAll("input, textarea, select")] : [];
  }

  #switchTo(view) {
    try {
      if (view !== this.#view && view === "json") this.#showJson(this.#read(true));
      if (view !== this.#view && view === "form") this.#showForm(this.text);
      this.#problem.textContent = "";
    } catch (error) {
      this.#problem.textContent = error.message;
    }
  }

  #showJson(text) {
    const editor = codeEditor(text);
    this.#show("json", labelled(`${this.#label} as JSON`, editor), () => editor.value);
  }

  #showForm(text) {
    const value = text.trim() ? parseTyped(text, this.#label) : undefined;
    if (!fits(this.#field, value)) throw new Error("The form has no place for some of this. Go on in JSON.");
    const { element, read } = control(this.#field, value, this.#label, true);
    this.#show("form", element, (mayLack) => pretty(read(mayLack)) ?? "");
  }

  #show(view, element, read) {
    [this.#view, this.#read] = [view, read];
    fill(this.#body, element);
    for (const [name, each] of Object.entries(this.#switches)) each.ariaPressed = String(name === view);
  }
}

const sameAs =
  (value) =>
  ([choice]) =>
    JSON.stringify(choice) === JSON.stringify(value);

function fits(field, value) {
  if (value === undefined || value === null || field.kind === "json") return true;
  if (field.kind === "choice") return field.choices.some(sameAs(value));
  if (field.kind !== "group") return field.kind === "number" ? isNumber(value) : typeof value === "string";
  const fitsInside = ([key, item]) => field.fields.some((inner) => inner.key === key && fits(inner, item));
  return isObject(value) && Object.entries(value).every(fitsInside);
}

/** Gives an `element`, and `read`, which gives undefined for a field that is left out. */
function control(field, value, label, isOutermost = false) {
  if (field.kind === "group") return group(field, value, label, isOutermost);
  const { input, read } = INPUTS[field.kind](field, value ?? undefined, label);
  const untouched = input.value;
  const element = [labelled(label, input), field.help && h("p.note", {}, field.help)].filter(Boolean);
  return {
    element: h("div", {}, element),
    read(mayLack) {
      if (input.value === untouched && value !== undefined) return value;
      if (input.value.trim()) return read();
      if (field.kind === "text" && (field.required || value)) return input.value;
      if (isOutermost && !mayLack) throw new Error(`${label} is missing.`);
    },
  };
}

function group({ fields, required }, value, label, isOutermost) {
  const own = (key) => (value && Object.hasOwn(value, key) ? value[key] : undefined);
  const controls = fields.map((field) => [field.key, control(field, own(field.key), field.key)]);
  const elements = controls.map(([, { element }]) => element);
  const entries = () =>
    controls.map(([key, { read }]) => [key, read()]).filter(([, item]) => item !== undefined);
  const untouched = pretty(entries());
  return {
    element: isOutermost ? elements : h("fieldset.stack", {}, h("legend", {}, label), elements),
    read: () => (required || pretty(entries()) !== untouched ? Object.fromEntries(entries()) : value),
  };
}

const INPUTS = {
  text(_, value = "") {
    const input = h("textarea.grows", { rows: 1 }, value);
    return { input, read: () => input.value };
  },
  number(_, value, label) {
    const input = h("input", { value: pretty(value), autocomplete: "off" });
    const read = () => {
      if (!NUMBER.test(input.value.trim())) throw new Error(`${label} must be a number, such as 21 or 0.5.`);
      return JSON.rawJSON(input.value.trim());
    };
    return { input, read };
  },
  choice({ choices }, value) {
    const options = choices.map(([, label], place) => [String(place), label]);
    const input = select([["", "Choose…"], ...options], String(choices.findIndex(sameAs(value))));
    return { input, read: () => choices[input.value][0] };
  },
  json(_, value, label) {
    const input = h(
      "textarea.code.grows",
      { rows: 1, spellcheck: "false", placeholder: "JSON" },
      pretty(value),
    );
    return { input, read: () => parseTyped(input.value, label) };
  },
};
