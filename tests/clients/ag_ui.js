import { HttpAgent } from "@ag-ui/client";

const agents = new Map();

// One run of the page called `page`, after these changes to what it holds. The client checks every event.
export async function run({ page, url, threadId, headers, messages, add = [], state, stopAt, ...parameters }) {
  if (!agents.has(page)) agents.set(page, new HttpAgent({ url, threadId, headers }));
  const agent = agents.get(page);
  if (messages) agent.setMessages(messages);
  agent.addMessages(add);
  if (state !== undefined) agent.setState(state);
  const events = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === stopAt) agent.abortRun();
  };
  let refusal = null;
  try {
    await agent.runAgent(parameters, { onEvent });
  } catch (error) {
    if (!error.status && !stopAt) throw error;
    refusal = { status: error.status, ...error.payload };
  }
  return { events, refusal, messages: agent.messages, state: agent.state, interrupts: agent.pendingInterrupts };
}
