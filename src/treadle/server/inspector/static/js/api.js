// The server's routes. Every URL is relative, as the app may be mounted under a prefix.

import { h } from "./dom.js";
import { dialog, field } from "./widgets.js";

const TOKEN_KEY = `treadle-token:${location.pathname}`;
let askingForToken = null;
let tokenWasDeclined = false;

export class ApiError extends Error {
  /** `status` is 0 if the server could not be reached. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function send(method, path, { query = {}, body, headers, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const token = sessionStorage.getItem(TOKEN_KEY);
  const response = await fetch(search.size ? `${path}?${search}` : path, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: {
      ...headers,
      ...(body && { "Content-Type": "application/json" }),
      ...(token && { Authorization: `Bearer ${token}` }),
    },
  }).catch(() => {
    throw new ApiError("The server cannot be reached. Check that it is still running.", 0);
  });
  if (response.status === 401 && !tokenWasDeclined && (await (askingForToken ??= askForToken(token)))) {
    return send(method, path, { query, body, headers, signal });
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const reason = typeof detail === "string" ? detail : JSON.stringify(detail);
  throw new ApiError(reason ?? `The server answered ${response.status}.`, response.status);
}

async function askForToken(refused) {
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*[ -~]+\\s*",
    autocomplete: "off",
  });
  const given = await dialog({
    title: "This server needs a token",
    text: refused
      ? "The server refused that token. Check it and try again."
      : "It is kept until you close this tab.",
    fields: [field("Bearer token", input)],
    action: "Connect",
    submit: () => sessionStorage.setItem(TOKEN_KEY, input.value.trim()),
  });
  [askingForToken, tokenWasDeclined] = [null, !given];
  return given;
}

const get = async (path, query) => (await send("GET", path, { query })).json();
const post = async (path, body) => (await send("POST", path, { body })).json();

/** A template tag that escapes the ids in a path. */
const route = (parts, ...ids) => String.raw(parts, ...ids.map(encodeURIComponent));

/** The server-sent events of a response, as `{event, id, data}`. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (rest + chunk.value.replaceAll("\r", "")).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: ?(.*)/s, 2)));
      if (fields.event) yield { ...fields, data: JSON.parse(fields.data || "null") };
    }
  }
}

export const api = {
  info: () => get("inspector/info"),
  drawing: (graph) => get(route`assistants/${graph}/graph`, { xray: true }),
  threads: (query) => get("inspector/threads", query),
  thread: (id) => get(route`threads/${id}`),
  createThread: (graph) => post("threads", { metadata: { graph_id: graph } }),
  deleteThread: (id) => send("DELETE", route`threads/${id}`),
  timeline: (id, query) => get(route`inspector/threads/${id}/timeline`, query),
  state: (id, checkpoint) =>
    get(checkpoint ? route`threads/${id}/state/${checkpoint}` : route`threads/${id}/state`, {
      subgraphs: true,
    }),
  updateState: (id, body) => post(route`threads/${id}/state`, body),
  runs: (id, status) => get(route`threads/${id}/runs`, { status }),
  createRun: (id, body) => post(route`threads/${id}/runs`, body),
  cancelRun: (id, runId) => send("POST", route`threads/${id}/runs/${runId}/cancel`),
  followRun: async (id, runId, lastEventId, signal) => {
    const headers = { "Last-Event-ID": lastEventId };
    return eventsOf(await send("GET", route`threads/${id}/runs/${runId}/stream`, { headers, signal }));
  },
};
