// How one message or tool call looks in the chat.

import { disclosure, h } from "./dom.js";
import { oneLine, parseOrKeep } from "./format.js";
import { icon } from "./icons.js";
import { link, markdown } from "./markdown.js";
import { mediaOf, textOf } from "./messages.js";
import { valueTree } from "./values.js";
import { iconButton, spinner } from "./widgets.js";

const AGENT_COLOURS = 6;
const CUT_SHORT = { length: "The reply reached the model's token limit.", refusal: "The model refused." };

/** `place` counts agents in the order that they first spoke, so that neighbours differ in colour. */
export function speaker(name, place, model) {
  const avatar = h("span.avatar", { "aria-hidden": "true" }, [...name][0].toUpperCase());
  return h(
    "div.speaker",
    { "data-colour": place % AGENT_COLOURS },
    avatar,
    h("strong", {}, name),
    h("span", {}, model),
  );
}

export function humanBubble(message, edit) {
  const bubble = h("div.bubble", {}, textOf(message), mediaOf(message).map(attachment));
  return h(
    "article.human",
    { "aria-label": "User" },
    edit && iconButton("Edit this message", "edit", edit),
    bubble,
  );
}

export function reply(message) {
  const text = textOf(message);
  const thinking = () => markdown(message.reasoning);
  return h(
    "article.reply",
    { "aria-label": message.name ?? "Assistant", "aria-busy": message.isStreaming && "true" },
    Boolean(message.reasoning) &&
      disclosure("details.aside", "Reasoning", thinking, Boolean(message.isStreaming && !text)),
    Boolean(text) && markdown(text),
    mediaOf(message).map(attachment),
    Object.hasOwn(CUT_SHORT, message.stop_reason) && h("p.note", {}, CUT_SHORT[message.stop_reason]),
  );
}

export function systemNote(message) {
  return disclosure("details.aside", "System message", () => markdown(textOf(message)));
}

const MARKS = {
  running: () => [spinner(), "Running"],
  waiting: () => [icon("pause"), "Waiting"],
  unanswered: () => ["No result"],
  error: () => [icon("close"), "Failed"],
  success: () => [icon("check"), h("span.unseen", {}, "Done")],
};

/** `progress` is one of the keys of MARKS. */
export function toolCall(call, result, progress) {
  const summary = [
    icon(call.name?.startsWith("transfer_") ? "handoff" : "tool"),
    h("code", {}, call.name),
    h("span.gist", {}, oneLine(call.args ?? "")),
    h("span.mark", { "data-progress": progress }, MARKS[progress]()),
  ];
  const part = (title, ...content) => [h("h3", {}, title), content];
  const details = () =>
    h(
      "div.call-body",
      {},
      call.args !== undefined && part("Arguments", valueTree(call.arguments ?? call.args)),
      result && part("Result", valueTree(parseOrKeep(textOf(result))), mediaOf(result).map(attachment)),
    );
  return disclosure("details.call", summary, details, progress === "error");
}

/** Only an image that the message itself holds is shown. Loading any other would tell its host about the reader. */
function attachment({ type, url, filename }) {
  if (/^data:image\/(png|jpeg|gif|webp);/.test(url))
    return h("img.attachment", { src: url, alt: "Attached image" });
  const name = filename ?? (url.startsWith("data:") ? "attached" : url);
  return h("p.note", {}, link(url, `${type === "image" ? "Image" : "File"}: ${name}`));
}
