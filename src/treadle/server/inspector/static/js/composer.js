// The box in which a message or any other input is written and sent. While a run goes on, a message steers it.

import { byId, fill, h, reconcile } from "./dom.js";
import { ValueEditor } from "./forms.js";
import { icon } from "./icons.js";
import { parseTyped } from "./json.js";
import { dialog, isEnterToSubmit } from "./widgets.js";

export class Composer {
  #catalog;
  #drafts;
  #thread;
  /** Null until the thread has been read. */
  #graph;
  /** The thread's id when it was last drawn. */
  #id;
  #prefersFields = false;
  #editor = null;
  /** Each graph's context as JSON. It may hold keys, so it is never stored. */
  #contexts = new Map();
  #box = byId("draft");

  constructor(catalog, drafts) {
    [this.#catalog, this.#drafts] = [catalog, drafts];
    const on = (id, type, listener) => byId(id).addEventListener(type, listener);
    on("model", "change", ({ target }) => this.#thread.update({ model: target.value }));
    on("graph-name", "change", ({ target }) => this.#thread.chooseGraph(target.value));
    on("stop", "click", () => this.#thread.stop());
    on("context", "click", () => this.#editContext());
    on("as-fields", "click", () => {
      this.#prefersFields = !this.#prefersFields;
      this.#thread.update({});
      (byId("fields").querySelector("textarea, input, select") ?? this.#box).focus();
    });
    on("composer", "input", () => this.#edited());
    on("composer", "submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    on("composer", "keydown", (event) => {
      if (!isEnterToSubmit(event, event.target === this.#box)) return;
      event.preventDefault();
      this.#send();
    });
  }

  contextOf(graphName) {
    return this.#contexts.get(graphName);
  }

  get #hasFields() {
    return Boolean(this.#graph && (this.#prefersFields || !this.#graph.has_messages));
  }

  get #canSend() {
    const { isReady, isRunning, settling, picture } = this.#thread;
    if (!isReady || !this.#graph?.isServed) return false;
    // Fields keep their values when they are sent, so a second click would run them again.
    return this.#hasFields
      ? Boolean(this.#editor) && !isRunning && !settling
      : !isRunning || picture.is_present;
  }

  /** The draft of kind "input" is JSON. While a field is half written, "typed" has each field's text. */
  #inputKey(id, kind = "input") {
    return JSON.stringify([kind, id, this.#graph?.name]);
  }

  draw(thread, graph) {
    if (thread !== this.#thread) byId("draft-problem").textContent = "";
    else if (thread.id !== this.#id) this.#followNewId(thread.id);
    [this.#thread, this.#graph, this.#id] = [thread, graph, thread.id];
    this.#takeBackIfLost();
    this.#drawPickers();
    this.#drawInput();
    const [iconName, label] = this.#hasFields
      ? ["play", "Run"]
      : ["send", thread.isRunning ? "Steer" : "Send"];
    if (byId("send").textContent !== label) fill(byId("send"), icon(iconName), label);
    byId("send").ariaDisabled = String(!this.#canSend);
    byId("stop").hidden = !thread.picture?.run_id;
    byId("stop").ariaDisabled = String(Boolean(thread.settling));
  }

  /** What is typed while a new thread's first run starts belongs to that thread. */
  #followNewId(id) {
    this.#drafts.giveBack(textKey(id), this.#drafts.take(textKey(null)));
    for (const kind of ["input", "typed"])
      this.#drafts.set(this.#inputKey(id, kind), this.#drafts.take(this.#inputKey(null, kind)));
  }

  /** A message whose run was stopped, or failed, before it had stored it goes back into the box. */
  #takeBackIfLost() {
    const { id, picture, isActing } = this.#thread;
    const kept = this.#drafts.get(sentKey(id));
    if (!kept || !picture?.is_present || isActing) return;
    const { runId, text } = JSON.parse(kept);
    if (picture.lost_run_id === runId) this.#drafts.giveBack(textKey(id), text);
    if (picture.lost_run_id === runId || picture.steps.some((step) => step.run_id === runId))
      this.#drafts.take(sentKey(id));
  }

  #drawPickers() {
    const [thread, { info, names }] = [this.#thread, this.#catalog];
    const models = info.models.filter((name) => name !== info.default_model);
    if (thread.model === null && this.#graph) thread.model = thread.picture?.model ?? "";
    if (thread.model && !models.includes(thread.model)) thread.model = "";
    const graphs = new Set(this.#graph ? [...names, this.#graph.name] : []);
    drawOptions(
      byId("graph-name"),
      [...graphs].map((name) => [name, name]),
      this.#graph?.name,
    );
    byId("graph-name").disabled = Boolean(thread.picture?.graph) || thread.isActing || graphs.size < 2;
    const usual = ["", info.default_model ?? "Graph's model"];
    drawOptions(byId("model"), [usual, ...models.map((name) => [name, name])], thread.model ?? "");
    byId("model").parentElement.hidden = !info.models.length;
    byId("context").hidden = !this.#graph?.context;
  }

  #drawInput() {
    const [graph, hasFields, text] = [this.#graph, this.#hasFields, this.#drafts.get(textKey(this.#id))];
    if (this.#box.value !== text) this.#box.value = text;
    this.#box.hidden = hasFields;
    this.#box.placeholder = placeholder(this.#thread, graph);
    byId("as-fields").hidden = !graph?.has_messages || !graph.input;
    byId("as-fields").ariaPressed = String(hasFields);
    const shown = hasFields && graph.input;
    const draw = () => {
      this.#editor = new ValueEditor(graph.input, "Input", this.#drafts.get(this.#inputKey(this.#id)));
      const typed = this.#drafts.get(this.#inputKey(this.#id, "typed"));
      if (typed) this.#editor.typed = JSON.parse(typed);
      return this.#editor.element;
    };
    if (!shown) this.#editor = null;
    const key = `${this.#thread.serial}:${graph?.name}`;
    reconcile(byId("fields"), [shown && { key, version: JSON.stringify(graph.input), draw }]);
  }

  #edited() {
    byId("draft-problem").textContent = "";
    if (!this.#hasFields) return this.#drafts.set(textKey(this.#id), this.#box.value);
    try {
      this.#drafts.set(this.#inputKey(this.#id), this.#editor.text);
      this.#drafts.take(this.#inputKey(this.#id, "typed"));
    } catch {
      this.#drafts.set(this.#inputKey(this.#id, "typed"), JSON.stringify(this.#editor.typed));
    }
  }

  async #send() {
    if (!this.#canSend) return;
    const thread = this.#thread;
    byId("draft-problem").textContent = "";
    try {
      await (this.#hasFields ? thread.send({ input: this.#editor.text }) : this.#sendText(thread));
    } catch (error) {
      if (thread === this.#thread) byId("draft-problem").textContent = error.message;
    }
    this.#thread.update({});
  }

  async #sendText(thread) {
    if (!this.#box.value.trim()) return;
    const text = this.#drafts.take(textKey(thread.id));
    try {
      const { run_id: runId } = await (thread.isRunning ? thread.steer(text) : thread.send({ text }));
      if (runId) this.#drafts.set(sentKey(thread.id), JSON.stringify({ runId, text }));
    } catch (error) {
      this.#drafts.giveBack(textKey(thread.id), text);
      throw error;
    }
  }

  #editContext() {
    const { name, context } = this.#graph;
    const editor = new ValueEditor(context, "Context", this.#contexts.get(name));
    const submit = () => {
      if (editor.text.trim()) parseTyped(editor.text, "The context");
      this.#contexts.set(name, editor.text.trim());
    };
    const text = `It goes with every run, answer and fork of ${name}, until you reload the page.`;
    return dialog({ title: "Context", text, fields: editor.element, action: "Use this context", submit });
  }
}

const textKey = (id) => JSON.stringify(["text", id]);
const sentKey = (id) => JSON.stringify(["sent", id]);

function placeholder({ isRunning }, graph) {
  if (!graph) return "";
  if (!graph.isServed) return graph.problem;
  return isRunning ? `Steer ${graph.name} while it works` : `Message ${graph.name}`;
}

function drawOptions(picker, choices, chosen) {
  const option = ([value, label]) => ({
    key: value,
    version: label,
    draw: () => h("option", { value }, label),
  });
  reconcile(picker, choices.map(option));
  if (picker.value !== chosen) picker.value = chosen;
}
