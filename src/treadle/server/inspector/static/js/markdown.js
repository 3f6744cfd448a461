// Builds the tree that the server made of some Markdown. A node is text, or `[tag, attributes, ...children]`.

import { h } from "./dom.js";
import { copyButton } from "./widgets.js";

export const markdown = (nodes) => h("div.markdown", {}, nodes.map(built));

export function built(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  if (tag === "pre") return codeBlock(attributes.language, children[0]);
  const link = tag === "a" && { title: attributes.href, target: "_blank", rel: "noopener noreferrer" };
  const element = h(tag, { ...attributes, ...link }, children.map(built));
  return tag === "table" ? h("div.table", {}, element) : element;
}

function codeBlock(language, code) {
  const caption = h("figcaption", {}, h("span", {}, language || "text"), copyButton(code));
  return h("figure", {}, caption, h("pre", {}, h("code", {}, code)));
}
