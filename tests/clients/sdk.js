import { Client } from "@langchain/langgraph-sdk";

export async function ask({ url, text }) {
  const input = { messages: [{ type: "human", content: text }] };
  const { messages } = await new Client({ apiUrl: url }).runs.wait(null, "chat", { input });
  return messages.at(-1).content;
}
