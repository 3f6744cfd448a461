// How each item of a transcript looks.

import { disclosure, h } from "./dom.js";
import { icon } from "./icons.js";
import { parse } from "./json.js";
import { built, markdown } from "./markdown.js";
import { valueTree } from "./values.js";
import { iconButton, spinner } from "./widgets.js";

const AGENT_COLOURS = 6;

const MARKS = {
  running: () => [spinner(), "Running"],
  waiting: () => [icon("pause"), "Waiting"],
  unanswered: () => ["No result"],
  error: () => [icon("close"), "Failed"],
  success: () => [icon("check"), h("span.unseen", {}, "Done")],
};

/** By the item's kind. A person's message also gets the function that edits it, if it can be edited. */
export const BUBBLES = { speaker, human, reply, system, call };

function speaker({ name, colour, model }) {
  const avatar = h("span.avatar", { "aria-hidden": "true" }, [...name][0].toUpperCase());
  const words = [h("strong", {}, name), h("span", {}, model)];
  return h("div.speaker", { "data-colour": colour % AGENT_COLOURS }, avatar, words);
}

function human({ text, media }, edit) {
  const bubble = h("div.bubble", {}, text, media.map(attachment));
  return h(
    "article.human",
    { "aria-label": "User" },
    edit && iconButton("Edit this message", "edit", edit),
    bubble,
  );
}

export function queued(text) {
  return h(
    "article.human.queued",
    { "aria-label": "Queued" },
    h("span.note", {}, "Queued"),
    h("div.bubble", {}, text),
  );
}

function reply({ name, text, reasoning, media, note, is_streaming: isStreaming = false }) {
  const isThinking = isStreaming && !text.length;
  return h(
    "article.reply",
    { "aria-label": name, "aria-busy": isStreaming && "true" },
    reasoning.length > 0 && disclosure("details.aside", "Reasoning", () => markdown(reasoning), isThinking),
    text.length > 0 && markdown(text),
    media.map(attachment),
    note && h("p.note", {}, note),
  );
}

function system({ text }) {
  return disclosure("details.aside", "System message", () => markdown(text));
}

function call({ name, args, gist, result, progress }) {
  const summary = [
    icon(name.startsWith("transfer_") ? "handoff" : "tool"),
    h("code", {}, name),
    h("span.gist", {}, gist),
    h("span.mark", { "data-progress": progress }, MARKS[progress]()),
  ];
  const part = (title, ...content) => [h("h3", {}, title), content];
  const details = () =>
    h(
      "div.call-body",
      {},
      args !== undefined && part("Arguments", valueTree(args)),
      result && part("Result", valueTree(valueOf(result)), result.media.map(attachment)),
    );
  return disclosure("details.call", summary, details, progress === "error");
}

const valueOf = ({ text, is_json: isJson }) => (isJson ? parse(text) : text);

function attachment({ image, label }) {
  return image ? h("img.attachment", { src: image, alt: "Attached image" }) : h("p.note", {}, built(label));
}
