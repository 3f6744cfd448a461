// Reading messages out of states and updates, whichever shorthand they were stored in.

import { isObject } from "./format.js";

const TYPES = { user: "human", assistant: "ai", developer: "system" };

function normal(message) {
  if (Array.isArray(message)) return normal({ role: message[0], content: message[1] });
  if (!isObject(message)) return { type: "human", content: String(message) };
  const type = message.type ?? message.role;
  return { ...message, type: TYPES[type] ?? type };
}

export const isMessage = (value) => isObject(value) && "content" in value && "type" in value && "id" in value;

/** The messages in a state, in an update, or in a list of updates. */
export function messagesIn(values) {
  if (Array.isArray(values)) return values.flatMap(messagesIn);
  const written = values?.messages?.__overwrite__ ?? values?.messages ?? [];
  return [written]
    .flat()
    .map(normal)
    .filter((message) => message.type !== "remove");
}

/** A state, then the states of the subgraphs that are under way in it, each with its path of node names. */
export function statesWithin(state, path = []) {
  const inner = (state?.tasks ?? []).filter((task) => task.state?.tasks && task.result == null);
  return state
    ? [{ state, path }, ...inner.flatMap((task) => statesWithin(task.state, [...path, task.name]))]
    : [];
}

/**
 * While a subgraph is paused, its new messages are only in its own state. What it has there as the user's
 * is the task that another agent gave it, and that shows already as the other's tool call.
 */
export function conversationIn(state) {
  const [own = [], ...inner] = statesWithin(state).map((each) => messagesIn(each.state.values));
  return withNew(
    own,
    inner.flat().filter(({ type }) => type !== "human"),
  );
}

/** `messages`, then those of `more` whose ids are new. */
export function withNew(messages, more) {
  const seen = new Set(messages.map(({ id }) => id));
  return [...messages, ...more.filter(({ id }) => id && !seen.has(id) && seen.add(id))];
}

/** The result of each tool call. Some models use a call's id again, so a result answers the nearest before it. */
export function resultsOfCalls(messages) {
  const [latest, results, answers] = [new Map(), new Map(), new Set()];
  for (const message of messages) {
    for (const call of message.tool_calls ?? []) latest.set(call.id, call);
    if (!latest.has(message.tool_call_id)) continue;
    results.set(latest.get(message.tool_call_id), message);
    answers.add(message);
  }
  return { results, answers };
}

export function textOf({ content }) {
  if (Array.isArray(content))
    return content.map((part) => part?.text ?? (isObject(part) ? "" : part)).join("");
  return typeof content === "string" ? content : (JSON.stringify(content ?? undefined) ?? "");
}

export const mediaOf = ({ content }) => (Array.isArray(content) ? content.filter((part) => part?.url) : []);

export function humanMessage(content) {
  const id = [...crypto.getRandomValues(new Uint32Array(4))].map((word) => word.toString(16)).join("");
  return { type: "human", role: "user", content, id };
}
