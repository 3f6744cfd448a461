// Any JSON value as a tree that opens.

import { disclosure, h } from "./dom.js";
import { clip, oneLine, plural } from "./format.js";
import { isContainer, isObject } from "./json.js";
import { button } from "./widgets.js";

const ENTRIES_PER_PAGE = 100;
const SMALL_LIST = 8;

export function valueTree(value, openDepth = 1) {
  return h("div.tree", {}, hasEntries(value) ? entries(value, openDepth) : leaf(value));
}

/** A message without its empty fields, which would bury the few that matter. */
function withoutBlanks(value) {
  if (!isMessage(value)) return value;
  const isBlank = (item) => item == null || item === "" || (isContainer(item) && !hasEntries(item));
  return Object.fromEntries(
    Object.entries(value).filter(([key, item]) => key === "content" || !isBlank(item)),
  );
}

const isMessage = (value) => isObject(value) && "content" in value && "type" in value && "id" in value;
const hasEntries = (value) => isContainer(value) && Object.keys(value).length > 0;

function leaf(value) {
  const isText = typeof value === "string" && value !== "";
  return h("span.leaf", { "data-type": typeof value }, isText ? value : JSON.stringify(value));
}

function entries(value, openDepth, from = 0) {
  const all = Object.entries(withoutBlanks(value));
  const end = from + ENTRIES_PER_PAGE;
  const showMore = ({ currentTarget }) => {
    const rest = Object.assign(entries(value, openDepth, end), { tabIndex: -1 });
    currentTarget.replaceWith(rest);
    rest.focus();
  };
  const more = all.length > end && button(`Show more (${all.length - end} left)`, null, showMore, ".small");
  return h(
    "div",
    {},
    all.slice(from, end).map(([key, item]) => entry(key, item, openDepth)),
    more,
  );
}

function entry(key, value, openDepth) {
  const name = h("span.key", {}, key);
  if (!hasEntries(value)) return h("div.entry", {}, name, leaf(value));
  const isOpen = openDepth > 0 && !isMessage(value) && Object.keys(value).length <= SMALL_LIST * openDepth;
  return disclosure(
    "details",
    [name, h("span.gist", {}, gist(value))],
    () => entries(value, openDepth - 1),
    isOpen,
  );
}

/** A value in a few words. */
function gist(value) {
  if (isMessage(value)) {
    const parts = [value.content]
      .flat()
      .map((part) => (typeof part === "string" ? part : (part?.text ?? "")));
    const calls = [value.tool_calls ?? []].flat().map((call) => `${call?.name}()`);
    return `${value.type}: ${clip([...parts, ...calls].join(" ").trim(), 160)}`;
  }
  if (Array.isArray(value) && value.some(isObject))
    return plural(value.length, value.every(isMessage) ? "message" : "item");
  return oneLine(value);
}
