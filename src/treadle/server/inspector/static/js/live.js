// What a run's events have told so far.

import { messagesIn, withNew } from "./messages.js";

const NOTES_KEPT = 3;

export class LiveRun {
  id = null;
  isReconnecting = false;
  /** The `node_start` event of each running node, by task id. */
  running = new Map();
  /** The latest of what nodes wrote to their stream writers. */
  notes = [];
  #messages = new Map();
  #earlier;

  constructor(earlier) {
    this.#earlier = earlier;
  }

  get conversation() {
    return withNew(this.#earlier, [...this.#messages.values()]);
  }

  /** Some events were missed, as after a restart of the server, so what was under way may never end. */
  skip() {
    this.running.clear();
    for (const [id, message] of this.#messages) if (message.isStreaming) this.#messages.delete(id);
  }

  hear(event) {
    switch (event.type) {
      case "token":
        return this.#addToken(event);
      case "stream_restart":
        return this.#messages.delete(event.message_id);
      case "node_start":
        return this.running.set(event.task_id, event);
      case "node_end":
        this.running.delete(event.task_id);
        return this.#addWhole(event.update);
      case "tool_end":
        return this.#addWhole({ messages: { ...event.result, id: `${event.task_id}:${event.call.id}` } });
      case "custom":
        this.notes = [...this.notes, event.data].slice(-NOTES_KEPT);
    }
  }

  #addToken({ message_id: id, agent, text, reasoning }) {
    const message = this.#messages.get(id) ?? { type: "ai", id, name: agent, content: "", reasoning: "" };
    const part = reasoning ? "reasoning" : "content";
    this.#messages.set(id, { ...message, [part]: message[part] + text, isStreaming: true });
  }

  #addWhole(update) {
    for (const message of messagesIn(update)) this.#messages.set(message.id, message);
  }
}
