// The box in which a message, or any input as JSON, is written and sent.

import { byId, fill, h } from "./dom.js";
import { parseJson, pretty } from "./format.js";
import { icon } from "./icons.js";
import { humanMessage } from "./messages.js";

export class Composer {
  #thread;
  #graph;
  #prefersJson = false;
  /** What was typed and not sent, for each thread and kind of input. */
  #drafts = new Map();
  #draftKey = null;
  #box = byId("draft");

  constructor(graphs, models, defaultModel) {
    const option = (name) => h("option", { value: name }, name);
    fill(
      byId("graph-name"),
      graphs.map(({ name }) => option(name)),
    );
    fill(byId("model"), h("option", { value: "" }, defaultModel ?? "Graph's model"), models.map(option));
    byId("model").parentElement.hidden = !defaultModel && !models.length;
    byId("model").addEventListener("change", ({ target }) => this.#thread.update({ model: target.value }));
    byId("graph-name").addEventListener("change", ({ target }) =>
      this.#thread.update({ graph: target.value }),
    );
    byId("stop").addEventListener("click", () => this.#thread.stop());
    byId("as-json").addEventListener("click", () => {
      this.#prefersJson = !this.#prefersJson;
      this.draw(this.#thread, this.#graph);
      this.#box.focus();
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    this.#box.addEventListener("input", () => this.#edited());
    this.#box.addEventListener("keydown", (event) => {
      const sends = event.ctrlKey || event.metaKey || !(this.#isJson || event.shiftKey);
      if (event.key !== "Enter" || event.isComposing || !sends) return;
      event.preventDefault();
      this.#send();
    });
  }

  get #isJson() {
    return this.#prefersJson || !this.#graph.has_messages;
  }

  draw(thread, graph) {
    [this.#thread, this.#graph] = [thread, graph];
    const key = JSON.stringify(this.#isJson ? ["json", graph.name] : ["text", thread.id]);
    if (key !== this.#draftKey) this.#switchDraft(key);
    byId("graph-name").value = graph.name;
    byId("graph-name").disabled = Boolean(thread.id) || byId("graph-name").length < 2;
    byId("model").value = thread.model;
    byId("as-json").hidden = !graph.has_messages;
    byId("send").hidden = Boolean(thread.live);
    byId("send").disabled = thread.isLoading;
    byId("stop").hidden = !thread.live;
    byId("stop").disabled = !thread.live?.id;
    this.#box.placeholder = this.#isJson ? "{}" : `Message ${graph.name}`;
  }

  #switchDraft(key) {
    const isJson = this.#isJson;
    this.#draftKey = key;
    this.#box.value = this.#drafts.get(key) ?? (isJson ? pretty(this.#graph.input_example ?? {}) : "");
    this.#box.ariaLabel = isJson ? "Input as JSON" : "Message";
    this.#box.spellcheck = !isJson;
    this.#box.classList.toggle("code", isJson);
    byId("as-json").ariaPressed = String(isJson);
    fill(byId("send"), icon(isJson ? "play" : "send"), isJson ? "Run" : "Send");
    this.#edited();
  }

  #edited() {
    this.#drafts.set(this.#draftKey, this.#box.value);
    this.#box.rows = Math.min(this.#box.value.split("\n").length, 12);
    byId("draft-problem").textContent = "";
  }

  #setText(text) {
    this.#box.value = text;
    this.#edited();
  }

  async #send() {
    const [thread, text, isJson] = [this.#thread, this.#box.value, this.#isJson];
    if (!text.trim() || thread.live || thread.isLoading) return;
    try {
      if (!isJson) this.#setText("");
      await thread.send(isJson ? parseJson(text) : { messages: [humanMessage(text)] });
    } catch (error) {
      this.draw(this.#thread, this.#graph);
      if (!isJson) this.#setText(text + this.#box.value);
      byId("draft-problem").textContent = error.message;
    }
  }
}
