// The official TypeScript clients: the first, which opens a session, and the second, which needs none.
import * as second from "@modelcontextprotocol/client";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

// Calls a tool. `answers` fill the forms in turn, and the call is cancelled at the progress message `stopAt`.
export async function call({ url, modern, name, args, answers, stopAt }) {
  const [info, capabilities] = [{ name: "test", version: "1" }, answers ? { elicitation: { form: {} } } : {}];
  const client = modern
    ? new second.Client(info, { capabilities, versionNegotiation: { mode: { pin: "2026-07-28" } } })
    : new Client(info, { capabilities });
  const seen = { progress: [], forms: [], errors: [] };
  if (answers) {
    client.setRequestHandler(modern ? "elicitation/create" : ElicitRequestSchema, ({ params }) => {
      seen.forms.push(params);
      return answers.shift();
    });
  }
  client.onerror = (error) => seen.errors.push(String(error));
  const Transport = modern ? second.StreamableHTTPClientTransport : StreamableHTTPClientTransport;
  await client.connect(new Transport(new URL(url)));
  seen.tools = (await client.listTools()).tools;
  const stopper = new AbortController();
  const onprogress = ({ message }) => {
    seen.progress.push(message);
    if (message === stopAt) stopper.abort();
  };
  const [params, options] = [{ name, arguments: args }, { onprogress, signal: stopper.signal }];
  try {
    seen.result = await (modern ? client.callTool(params, options) : client.callTool(params, undefined, options));
  } catch (error) {
    seen.error = error.message;
  }
  const copy = structuredClone(seen);
  // A cancelled call's client stays connected, so that only its cancellation can have stopped the run.
  if (!stopAt) await client.close();
  return copy;
}
