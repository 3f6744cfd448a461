// What people do in a chat UI. Each scenario runs on every generation of `useStream`.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { inBrowser } from "./browser.js";
import { chatOn } from "./chat_uis.js";

const scenario =
  (steps, needs = {}) =>
  ({ hook, url, apiKey, settings, ...more }) =>
    inBrowser(async (open) => {
      const options = { apiUrl: url, apiKey, assistantId: "chat", ...settings, ...needs };
      const chat = await chatOn(hook, open, options).load();
      await steps(chat, { isClassic: hook.startsWith("sdk"), ...more });
      assert.equal(chat.page.now.error, undefined);
    });

const stored = async (chat) => chat.stream.client.threads.getState(chat.page.now.threadId);
const ERRANDS = ["errands", "One moment.", "rain in Oslo"];
// Branches need it. So does version 1.8, to put away a question that it found on loading the page.
const WITH_HISTORY = { fetchStateHistory: { limit: 50 } };
const DECLINED = /declined/;

export const sendsReloadsAndLists = scenario(async (chat) => {
  await chat.send("hello there");
  await chat.shows("hello there", "You said hello there");
  await chat.send("weather");
  const all = [
    "hello there",
    "You said hello there",
    "weather",
    "One moment.",
    "rain in Oslo",
    "That is all.",
  ];
  await chat.shows(...all);
  await chat.reload();
  await chat.shows(...all);
  await chat.send("bye");
  const { threadId } = await chat.shows(...all, "bye", "You said bye");
  for (const metadata of [{ graph_id: "chat" }, { assistant_id: "chat" }]) {
    const threads = await chat.stream.client.threads.search({ metadata, limit: 100 });
    assert.equal(threads.find((thread) => thread.thread_id === threadId).values.messages.length, 8);
  }
});

export const regeneratesAndEdits = scenario(async (chat, { isClassic }) => {
  await chat.send("one");
  await chat.shows("one", "You said one");
  await chat.send("two");
  const original = ["one", "You said one", "two", "You said two"];
  const first = (await chat.shows(...original)).stream.messages.at(-1).id;
  await chat.regenerate();
  await chat.page.until(({ stream }) => stream.messages.at(-1).id !== first);
  await chat.shows(...original);
  if (isClassic) assert.equal(chat.metadata(-1).branchOptions.length, 2);
  await chat.send("more");
  await chat.shows(...original, "more", "You said more");
  await chat.edit(2, "three");
  const edited = ["one", "You said one", "three", "You said three"];
  await chat.shows(...edited);
  await chat.reload();
  await chat.shows(...edited);
  if (!isClassic) return;
  const { branch, branchOptions } = chat.metadata(-2);
  const older = branchOptions.find((option) => option !== branch);
  chat.stream.setBranch(older);
  await chat.shows(...original, "more", "You said more");
  await chat.send("four");
  chat.stream.setBranch(older); // Sending makes the hook forget which branch it showed.
  await chat.shows(...original, "more", "You said more", "four", "You said four");
}, WITH_HISTORY);

export const streamsTokens = scenario(
  async (chat, { gate }) => {
    chat.send(gate);
    await chat.page.until(({ isBusy, texts }) => isBusy && texts[1] === "Let me think.");
    await chat.reload();
    await chat.page.until(({ isBusy, texts }) => isBusy && texts[1] === "Let me think.");
    writeFileSync(gate, "");
    await chat.shows(gate, "Let me think.");
  },
  { assistantId: "slow" },
);

export const reconnects = scenario(async (chat, { gate }) => {
  chat.send(gate);
  await chat.page.until(({ isBusy, texts }) => isBusy && texts[1] === "One moment.");
  await chat.reload();
  await chat.page.until(({ stream, texts }) => stream.isLoading && texts[1] === "One moment.");
  writeFileSync(gate, "");
  await chat.shows(gate, "One moment.", "waited", "That is all.");
});

// The clients wait a second or two before they try again, so this one is not run on every kind of server.
export function survivesADroppedConnection(options) {
  return scenario(async (chat, { gate }) => {
    chat.send(gate);
    await chat.page.until(({ isBusy, texts }) => isBusy && texts[1] === "One moment.");
    chat.network.drop();
    writeFileSync(gate, "");
    await chat.shows(gate, "One moment.", "waited", "That is all.");
  })(options);
}

export const stopsAndGoesOn = scenario(async (chat, { gate }) => {
  chat.send(gate);
  const { threadId } = await chat.page.until(({ stream }) => stream.values.messages?.[1]?.tool_calls?.length);
  await chat.stream.stop();
  const [run] = await chat.stream.client.runs.list(threadId);
  await chat.stream.client.runs.join(threadId, run.run_id);
  await chat.page.until(({ isBusy }) => !isBusy);
  await chat.send("never mind");
  await chat.page.until(({ isBusy, texts }) => !isBusy && texts.at(-1) === "You said never mind");
  assert.ok(!JSON.stringify((await stored(chat)).values).includes("Successfully"));
});

export const answersAQuestion = scenario(async (chat) => {
  await chat.send("colour");
  await chat.asks((value) => value === "Which colour?");
  await chat.reload();
  await chat.asks();
  await chat.answer("blue");
  await chat.shows("colour", "One moment.", "they said blue", "That is all.");
  await chat.page.until(({ interrupt }) => !interrupt);
}, WITH_HISTORY);

async function decidesOnSeveralCalls(chat, { reloads }) {
  await chat.send("errands");
  await chat.asks();
  if (reloads) await chat.reload();
  const { interrupt, interruptCount } = await chat.asks();
  assert.equal(interruptCount, 1);
  const { action_requests: actions, review_configs: reviews } = interrupt.value;
  assert.deepEqual(
    actions.map(({ name, args }) => [name, args]),
    [1, 2, 3].map((amount) => ["refund", { amount }]),
  );
  assert.deepEqual(
    reviews.map((review) => [review.action_name, review.allowed_decisions]),
    [["refund", ["approve", "edit", "reject"]]],
  );
  await chat.answer({
    decisions: [
      { type: "approve" },
      { type: "edit", edited_action: { name: "refund", args: { amount: "20" } } },
      { type: "reject", message: "Too much." },
    ],
  });
  await chat.shows(...ERRANDS, "refunded 1", "refunded 20", /rejected.*Too much/, "That is all.");
  await chat.page.until(({ interrupt }) => !interrupt);
}

export const approvesEditsAndRejects = scenario(decidesOnSeveralCalls);
export const decidesInsideASubgraph = scenario((chat) => decidesOnSeveralCalls(chat, { reloads: true }), {
  assistantId: "nested",
  ...WITH_HISTORY,
});

export const approvesInTreadlesOwnWords = scenario(async (chat) => {
  await chat.send("refund");
  const { value } = (await chat.asks()).interrupt;
  assert.deepEqual([value.type, value.tool, value.args], ["approval", "refund", { amount: 1 }]);
  await chat.answer({ type: "edit", args: { amount: 5 } });
  await chat.shows("refund", "One moment.", "refunded 5", "That is all.");
});

export const correctsAnEditThatDoesNotFit = scenario(async (chat) => {
  const edit = (amount) => ({
    decisions: [{ type: "edit", edited_action: { name: "refund", args: { amount } } }],
  });
  await chat.send("refund");
  await chat.asks();
  await chat.answer(edit("lots"));
  await chat.page.until(({ error }) => /still open/.test(error));
  await chat.asks();
  await chat.answer(edit(2));
  await chat.shows("refund", "One moment.", "refunded 2", "That is all.");
});

export const endsAPausedTurn = scenario(async (chat) => {
  await chat.send("errands");
  await chat.asks();
  await chat.endTurn();
  await chat.shows(...ERRANDS, DECLINED, DECLINED, DECLINED);
  await chat.page.until(({ interrupt }) => !interrupt);
  assert.deepEqual((await stored(chat)).next, []);
});

export const writesInsteadOfAnswering = scenario(async (chat) => {
  await chat.send("refund");
  await chat.asks();
  await chat.send("no, wait");
  await chat.page.until(({ interrupt, isBusy, texts }) => !interrupt && !isBusy && texts.length === 5);
  await chat.shows("refund", "One moment.", DECLINED, "no, wait", "You said no, wait");
  assert.equal((await stored(chat)).values.messages.length, 5);
});

export const showsAFailure = scenario(async (chat, { isEndUser }) => {
  await chat.send("fail");
  const { error } = await chat.page.until(({ isBusy, error }) => !isBusy && error);
  assert.match(error, isEndUser ? /error id/ : /the model is down/);
  await chat.send("again");
  await chat.shows("fail", "again", "You said again");
});

export const keepsAHelpersWordsOutOfTheChat = scenario(async (chat) => {
  await chat.send("delegate");
  await chat.shows("delegate", "One moment.", "That is all.", "That is all.");
  assert.equal(chat.stream.messages[2].type, "tool");
});

/** A graph on LangChain's classes, which asks in LangChain's own shape. */
export function talksToAPortedGraph(options) {
  return scenario(async (chat) => {
    await chat.send("pay");
    const { value } = (await chat.asks()).interrupt;
    assert.deepEqual(value.action_requests.length, 2);
    await chat.answer({ decisions: [{ type: "approve" }, { type: "reject" }] });
    await chat.shows("pay", "", "approve reject", "All done here.");
  })(options);
}

export const keepsRepliesApart = scenario(
  async (chat) => {
    await chat.send("sing");
    await chat.shows("sing", /^(la ?){20}$/, /^(do ?){20}$/);
    assert.ok(chat.page.renders.every(({ texts }) => !texts.some((text) => /la.*do|do.*la/.test(text))));
  },
  { assistantId: "choir" },
);
