// The graphs and models that are served, which may be others after a restart.

import { api } from "./api.js";

export class Catalog extends EventTarget {
  #graphs = new Map();

  constructor(info) {
    super();
    this.info = info;
  }

  get names() {
    return this.info.graphs.map(({ name }) => name);
  }

  update(info) {
    const isRestarted = info.loaded_at !== this.info.loaded_at;
    this.info = info;
    for (const [name, graph] of this.#graphs) {
      if (!this.names.includes(name) || !graph.isServed) this.#graphs.delete(name);
      else if (isRestarted || graph.problem) this.#load(name);
    }
    this.dispatchEvent(new Event("change"));
  }

  /** Its `drawing`, and its forms for `input` and `context`, come with a later "change". */
  graph(name) {
    if (!this.#graphs.has(name)) {
      const listed = this.info.graphs.find((graph) => graph.name === name);
      const problem = listed ? null : `Graph “${name}” is not served here, so this thread can only be read.`;
      this.#graphs.set(name, { name, has_messages: true, ...listed, isServed: Boolean(listed), problem });
      if (listed) this.#load(name);
    }
    return this.#graphs.get(name);
  }

  async #load(name) {
    const described = await api.graph(name).catch(({ message }) => ({ problem: message }));
    const listed = this.info.graphs.find((graph) => graph.name === name);
    if (listed) this.#graphs.set(name, { ...listed, isServed: true, ...described });
    this.dispatchEvent(new Event("change"));
  }
}
