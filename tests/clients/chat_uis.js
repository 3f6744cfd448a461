// A chat UI on each generation of `useStream`, behind one set of methods.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { useMessageMetadata, useStream as useNewStream } from "@langchain/react";
import { useStream as useCurrentStream } from "@langchain/langgraph-sdk/react";
import { useStream as useOldStream } from "langgraph-sdk-1.8/react";
import { useState } from "react";

const textOf = ({ content }) =>
  typeof content === "string" ? content : content.map((block) => block.text ?? "").join("");

function shown(stream, threadId) {
  const messages = stream.messages.filter((message) => !message.id?.startsWith("do-not-render-"));
  return {
    stream,
    threadId,
    texts: messages.map(textOf),
    isBusy: stream.isLoading || stream.isThreadLoading,
    interrupt: stream.interrupt,
    interruptCount: stream.interrupts.length,
    error: stream.error && String(stream.error.message ?? stream.error),
  };
}

/** One page's connections, which can be cut. */
class Network {
  #closing = new AbortController();
  #streams = new Set();
  /** For each open stream of the newer protocol, the last run whose end it has told of. */
  #lastEnded = new Map();

  get streamsAgree() {
    return new Set(this.#lastEnded.values()).size <= 1;
  }

  fetch = async (url, init) => {
    const signal = AbortSignal.any([this.#closing.signal, init?.signal].filter(Boolean));
    if (String(url).endsWith("/stream/events")) {
      this.#lastEnded.set(signal, null);
      signal.addEventListener("abort", () => this.#lastEnded.delete(signal));
    }
    const response = await fetch(url, { ...init, signal });
    if (!response.headers.get("content-type")?.includes("event-stream")) return response;
    const relay = new TransformStream({
      start: (controller) => void this.#streams.add(controller),
      transform: (chunk, controller) => {
        controller.enqueue(chunk);
        for (const [, runId] of String(Buffer.from(chunk)).matchAll(/synth:([\w-]+):end:lifecycle:/g)) {
          if (this.#lastEnded.has(signal)) this.#lastEnded.set(signal, runId);
        }
      },
    });
    return new Response(response.body.pipeThrough(relay), response);
  };

  drop() {
    for (const stream of this.#streams) stream.error(new TypeError("network error"));
  }

  close() {
    this.#closing.abort();
  }
}

class Chat {
  constructor(open, options) {
    Object.assign(this, { open, options });
  }

  async load(threadId = null) {
    const network = (this.network = new Network());
    this.page = await this.open(() => this.useHook(threadId, network));
    return this;
  }

  /** Leaves the page as a browser does, whose connections end with it, and opens the same thread again. */
  async reload() {
    const { threadId } = this.page.now;
    this.page.close();
    this.network.close();
    return this.load(threadId);
  }

  get stream() {
    return this.page.now.stream;
  }

  /** Waits until the page is at rest with these messages. A message may be given as a pattern. */
  shows(...expected) {
    const fits = (text, place) => expected[place] === text || expected[place].test?.(text);
    return this.page.until(
      ({ isBusy, texts }) => !isBusy && texts.length === expected.length && texts.every(fits),
    );
  }

  asks(isIt = () => true) {
    return this.page.until(({ isBusy, interrupt }) => !isBusy && interrupt?.value && isIt(interrupt.value));
  }
}

/** It sends what agent-chat-ui sends. */
class ClassicChat extends Chat {
  static STREAM = { streamMode: ["values"], streamSubgraphs: true, streamResumable: true };

  useHook(initial, { fetch }) {
    const [threadId, onThreadId] = useState(initial);
    const [callerOptions] = useState({ fetch });
    const { useStream, ...options } = this.options;
    const settings = { fetchStateHistory: true, reconnectOnMount: true, callerOptions };
    return shown(useStream({ ...settings, ...options, threadId, onThreadId }), threadId);
  }

  send(content) {
    const { messages } = this.stream;
    const madeUp = messages.flatMap((message, place) =>
      messages[place + 1]?.type === "tool"
        ? []
        : (message.tool_calls ?? []).map(({ id, name }) => ({
            type: "tool",
            tool_call_id: id,
            id: `do-not-render-${randomUUID()}`,
            name,
            content: "Successfully handled tool call.",
          })),
    );
    const added = [
      ...madeUp,
      { id: randomUUID(), type: "human", content: [{ type: "text", text: content }] },
    ];
    const optimisticValues = (values) => ({ ...values, messages: [...(values.messages ?? []), ...added] });
    return this.stream.submit({ messages: added }, { ...ClassicChat.STREAM, optimisticValues });
  }

  metadata(place) {
    return this.stream.getMessagesMetadata(this.stream.messages.at(place));
  }

  regenerate() {
    const checkpoint = this.metadata(-1).firstSeenState.parent_checkpoint;
    return this.stream.submit(undefined, { checkpoint, ...ClassicChat.STREAM });
  }

  edit(place, content) {
    const checkpoint = this.metadata(place).firstSeenState.parent_checkpoint;
    return this.stream.submit(
      { messages: [{ type: "human", content }] },
      { checkpoint, ...ClassicChat.STREAM },
    );
  }

  answer(resume) {
    return this.stream.submit({}, { command: { resume } });
  }

  endTurn() {
    return this.stream.submit({}, { command: { goto: "__end__" } });
  }
}

class NewChat extends Chat {
  useHook(initial, { fetch }) {
    const [threadId, onThreadId] = useState(initial);
    const stream = useNewStream({ ...this.options, fetch, threadId, onThreadId });
    const beforeReply = useMessageMetadata(stream, stream.messages.at(-1)?.id)?.parentCheckpointId;
    return { ...shown(stream, threadId), beforeReply };
  }

  /**
   * This hook hears of a run's end on two streams, and takes the later for the end of a run sent between.
   * They are milliseconds apart, which is too soon for a person but not for a test.
   */
  async #settle() {
    await this.page.until(() => this.network.streamsAgree);
    await sleep(20);
  }

  async send(content, options) {
    await this.#settle();
    return this.stream.submit({ messages: [{ type: "human", content }] }, options);
  }

  async regenerate() {
    await this.#settle();
    return this.stream.submit(null, { forkFrom: this.page.now.beforeReply });
  }

  /** `useMessageMetadata` names the latest step for every message, so an earlier one is found in the history. */
  async edit(place, content) {
    const { id } = this.stream.messages[place];
    const history = await this.stream.client.threads.getHistory(this.page.now.threadId, { limit: 50 });
    const firstSeen = history.findLast(({ values }) => values.messages.some((message) => message.id === id));
    return this.send(content, { forkFrom: firstSeen.parent_checkpoint.checkpoint_id });
  }

  async answer(response) {
    await this.#settle();
    await this.page.until(({ stream }) => stream.getThread().interrupts.length);
    return this.stream.respond(response);
  }

  async endTurn() {
    await this.#settle();
    return this.stream.respond(null, { goto: "__end__" });
  }
}

export function chatOn(hook, open, options) {
  if (hook === "@langchain/react") return new NewChat(open, options);
  const useStream = { "sdk-1.8": useOldStream, "sdk-current": useCurrentStream }[hook];
  return new ClassicChat(open, { ...options, useStream });
}
