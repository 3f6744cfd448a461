// The server's routes. Every URL is relative, as the app may be mounted under a prefix.

import { askToSignIn, token } from "./account.js";
import { parse } from "./json.js";

export class ApiError extends Error {
  /** `status` is 0 if the server could not be reached. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const unreachable = () => new ApiError("The server cannot be reached. Check that it is still running.", 0);

async function send(method, path, { query = {}, body, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const response = await fetch(search.size ? `${path}?${search}` : path, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(token && { Authorization: `Bearer ${token}` }),
    },
  }).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  if (response.status === 401) askToSignIn();
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(detail ?? `The server answered ${response.status}.`, response.status);
}

const valueOf = async (response) => parse(await response.text().catch(() => Promise.reject(unreachable())));
const get = async (path, query, signal) => valueOf(await send("GET", path, { query, signal }));
const post = async (path, body) => valueOf(await send("POST", path, { body }));

/** A template tag that escapes the ids in a path. */
const route = (parts, ...ids) => String.raw(parts, ...ids.map(encodeURIComponent));

/** The data of each of a response's server-sent events. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => Promise.reject(unreachable()));
  let rest = "";
  for (let chunk = await read(); !chunk.done; chunk = await read()) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield parse(line.slice("data: ".length));
  }
}

export const api = {
  info: () => get("inspector/info"),
  graph: (name) => get("inspector/graph", { name }),
  async threads(query) {
    const response = await send("GET", "inspector/threads", { query });
    return { rows: await valueOf(response), unindexed: Number(response.headers.get("X-Unindexed")) };
  },
  picture: (id, query, signal) => get(route`inspector/threads/${id}`, query, signal),
  watch: async (id, runId, query, signal) =>
    eventsOf(await send("GET", route`inspector/threads/${id}/runs/${runId}`, { query, signal })),
  timeline: (id, query) => get(route`inspector/threads/${id}/timeline`, query),
  editable: (id, checkpointId) => get(route`inspector/threads/${id}/editable/${checkpointId}`),
  begin: (body) => post("inspector/threads", body),
  /** `kind` is runs, steers, answers, forks or rewordings. */
  act: (id, kind, body) => post(route`inspector/threads/${id}/${kind}`, body),
  stop: (id, runId) => send("POST", route`threads/${id}/runs/${runId}/cancel`),
  delete: (id, version) => send("DELETE", route`inspector/threads/${id}`, { query: { version } }),
};
