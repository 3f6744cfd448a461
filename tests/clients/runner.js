// Calls the functions that pytest names, one JSON line each way. One process serves a whole test session,
// because loading the clients takes far longer than a test does.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";
import { inspect } from "node:util";

// Standard output carries the answers, so whatever a script or a library logs goes to standard error.
console.log = console.info = console.debug = console.error;

// Clients leave rejected promises behind when a stream is cut. They must not end the process.
process.on("unhandledRejection", (reason) => console.error("Unhandled rejection:", reason));

for await (const line of createInterface({ input: process.stdin })) {
  const { script, name, options } = JSON.parse(line);
  let answer;
  try {
    const exported = await import(pathToFileURL(script));
    answer = JSON.stringify({ result: (await exported[name](options)) ?? null });
  } catch (error) {
    answer = JSON.stringify({ error: inspect(error, { depth: 6 }) });
  }
  process.stdout.write(`${answer}\n`);
}
process.exit(0);
