// The JavaScript clients without React.
import assert from "node:assert/strict";
import { Client as CurrentClient } from "@langchain/langgraph-sdk";
import { Client as OldClient } from "langgraph-sdk-1.8";

const said = (content) => ({ messages: [{ type: "human", content }] });

async function all(items) {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

/** Calls each method once, as each version spells its request. */
export async function everyMethod({ version, url, apiKey }) {
  const { assistants, threads, runs, store } = new { 1.8: OldClient, current: CurrentClient }[version]({
    apiUrl: url,
    apiKey,
  });

  const { assistant_id: id } = await assistants.create({ graphId: "nested", name: "Guide", context: {} });
  assert.equal((await assistants.update(id, { description: "Helps." })).version, 2);
  assert.equal((await assistants.setLatest(id, 1)).description, null);
  assert.equal((await assistants.getVersions(id)).length, 2);
  assert.equal(
    (await assistants.search({ name: "guide" }))[0].assistant_id,
    (await assistants.get(id)).assistant_id,
  );
  assert.equal(await assistants.count({ graphId: "nested" }), 2);
  assert.ok((await assistants.getGraph(id, { xray: true })).nodes.length > 3);
  assert.equal((await assistants.getSchemas(id)).graph_id, "nested");
  assert.deepEqual(Object.keys(await assistants.getSubgraphs(id, { namespace: "inner" })), ["inner"]);

  const { thread_id: thread } = await threads.create({ graphId: "nested", ttl: 60 });
  const run = await runs.create(thread, id, { input: said("one"), streamMode: ["updates", "values"] });
  assert.equal((await runs.join(thread, run.run_id)).messages.length, 2);
  const replayed = await all(runs.joinStream(null, run.run_id, { streamMode: ["updates"] }));
  assert.deepEqual(
    replayed.map(({ event }) => event),
    ["metadata", "updates", "end"],
  );
  assert.equal((await runs.get(thread, run.run_id)).status, "success");
  assert.deepEqual(await runs.list(thread, { select: ["run_id", "status"] }), [
    { run_id: run.run_id, status: "success" },
  ]);
  await runs.delete(thread, run.run_id);
  const events = await all(runs.stream(thread, id, { input: said("two"), streamMode: "events" }));
  assert.equal(events.at(-2).data.data.output.messages.at(-1).content, "You said two");
  assert.equal((await runs.wait(null, id, { input: said("hello") })).messages[1].content, "You said hello");
  const delayed = await runs.create(thread, id, { input: said("never"), afterSeconds: 600 });
  await runs.cancel(thread, delayed.run_id, true, "rollback");
  await assert.rejects(runs.get(thread, delayed.run_id), { status: 404 });
  const [batched] = await runs.createBatch([{ assistantId: id, input: said("hi"), afterSeconds: 600 }]);
  await runs.cancelMany({ status: "pending" });
  assert.equal((await runs.get(batched.thread_id, batched.run_id)).status, "interrupted");

  await threads.update(thread, { metadata: { topic: "counting" }, ttl: 30 });
  await threads.patchState(thread, { pinned: true });
  assert.equal((await threads.get(thread, { include: ["ttl"] })).ttl.ttl_minutes, 30);
  const [, earlier] = await threads.getHistory(thread, { limit: 2 });
  assert.deepEqual((await threads.getState(thread, earlier.checkpoint)).next, ["inner"]);
  await threads.updateState(thread, { values: null, asNode: "__end__" });
  const copy = await threads.copy(thread);
  assert.equal(await threads.count({ metadata: { topic: "counting", pinned: true } }), 2);
  assert.deepEqual(await threads.prune([copy.thread_id]), { pruned_count: 1 });
  assert.deepEqual(await threads.search({ select: ["thread_id"] }), [{ thread_id: thread }]);

  await store.putItem(["notes"], "tea", { likes: true });
  assert.deepEqual((await store.getItem(["notes"], "tea")).value, { likes: true });
  assert.equal((await store.searchItems(["notes"])).items.length, 1);
  assert.deepEqual(await store.listNamespaces(), { namespaces: [["notes"]] });
  await store.deleteItem(["notes"], "tea");

  await assistants.delete(id, { deleteThreads: true });
  assert.equal(await threads.count(), 0);
}

/** The newer protocol's own view of a run, which `@langchain/react` builds on. */
export async function threadStream({ url, apiKey, assistantId, text }) {
  const { threads } = new CurrentClient({ apiUrl: url, apiKey });
  const thread = threads.stream((await threads.create()).thread_id, { assistantId });
  const channels = ["messages", "tools", "lifecycle", "updates", "values", "checkpoints", "tasks", "custom"];
  try {
    const replies = thread.messages;
    const subscription = await thread.subscribe(channels);
    await thread.run.start({ input: said(text) });
    const events = [];
    for await (const event of subscription) {
      events.push(event);
      if (!event.params.namespace.length && event.params.data?.event === "completed") break;
    }
    const first = (await replies[Symbol.asyncIterator]().next()).value;
    return { events, text: await first.text, calls: await first.toolCalls };
  } finally {
    await thread.close();
  }
}
