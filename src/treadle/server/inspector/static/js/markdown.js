// Markdown as DOM nodes. HTML stays text, images never load, and a half-written reply still reads well.

import { h } from "./dom.js";
import { copyButton } from "./widgets.js";

const MAX_DEPTH = 12;
const FENCE = /^( {0,3})(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER_CELL = /^:?-+:?$/;

export function markdown(text) {
  return h("div.markdown", {}, blocks(text.split(/\r?\n/), 0));
}

/** The start of some Markdown as one line without its marks, for a preview. */
export function unmarked(text) {
  const line = text.slice(0, 200).replace(/```\w*|(^|\s)#+ |\|[-:| ]*/g, " ");
  return h("span", {}, inline(line)).textContent;
}

/** Each reader takes the lines and a place in them, and gives a node and the place after it, or nothing. */
const READERS = [fenced, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [lines.join("\n")];
  const nodes = [];
  for (let at = 0; at < lines.length;) {
    let found = lines[at].trim() ? null : [null, at + 1];
    for (const read of READERS) found ||= read(lines, at, depth);
    nodes.push(found[0]);
    at = found[1];
  }
  return nodes;
}

function endOf(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

const indentOf = (line) => line.length - line.trimStart().length;

function dedent(line, width) {
  return line[0] === "\t" && width ? line.slice(1) : line.slice(Math.min(width, indentOf(line)));
}

function fenced(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ {0,3}${fence}+ *$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const code = lines
    .slice(at + 1, end)
    .map((line) => dedent(line, indent.length))
    .join("\n");
  const caption = h("figcaption", {}, h("span", {}, language || "text"), copyButton(code));
  return [h("figure", {}, caption, h("pre", {}, h("code", {}, code))), end + 1];
}

function heading(lines, at) {
  const match = lines[at].match(HEADING);
  return match && [h(`h${Math.min(match[1].length + 1, 6)}`, {}, inline(match[2])), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [h("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [h("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = lines[at].match(ITEM);
  if (!first) return null;
  const items = [];
  for (let match = first; match && !match[2] === !first[2]; match = lines[at]?.match(ITEM)) {
    const [marker, indent] = match;
    const end = endOf(
      lines,
      at + 1,
      (line) => !line.trim() || line[0] === "\t" || indentOf(line) > indent.length + 1,
    );
    const head = lines[at]
      .slice(marker.length)
      .replace(/^\[([ xX])\] /, (_, mark) => (mark === " " ? "☐ " : "☑ "));
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    items.push(h("li", {}, blocks([head, ...rest], depth + 1)));
    at = end;
  }
  return [h(first[2] ? "ol" : "ul", { start: first[2] }, items), at];
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  const divider = lines[at + 1];
  return (
    lines[at].includes("|") &&
    divider?.includes("|") &&
    cellsOf(divider).every((cell) => DIVIDER_CELL.test(cell))
  );
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const sides = cellsOf(lines[at + 1]).map(
    (cell) => cell.endsWith(":") && (cell[0] === ":" ? "center" : "right"),
  );
  const row = (tag, line) =>
    h(
      "tr",
      {},
      cellsOf(line).map((cell, i) => h(tag, { "data-align": sides[i] }, inline(cell))),
    );
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  return [
    h("div.table", {}, h("table", {}, h("thead", {}, row("th", lines[at])), h("tbody", {}, body))),
    end,
  ];
}

function paragraph(lines, at) {
  const startsBlock = (line, place) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) || startsTable(lines, place);
  const end = endOf(lines, at + 1, (line, place) => line.trim() && !startsBlock(line, place));
  return [h("p", {}, inline(lines.slice(at, end).join("\n"))), end];
}

// Spans have a bounded length, so that a reply full of unclosed marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!)?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>\bhttps?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*_])/,
    /\*\*(?=\S)(?<strong>.{1,1000}?)(?<=\S)\*\*(?!\*)/,
    /(?<!\w)__(?=\S)(?<strongToo>.{1,1000}?)(?<=\S)__(?!\w)/,
    /(?<![\w*])\*(?=[^\s*])(?<emphasis>.{1,500}?)(?<=[^\s*])\*(?!\*)/,
    /(?<!\w)_(?=[^\s_])(?<emphasisToo>.{1,500}?)(?<=[^\s_])_(?!\w)/,
    /~~(?=\S)(?<struck>.{1,500}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return text;
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(
      text.slice(at, match.index),
      span(match.groups, (inner) => inline(inner, depth + 1)),
    );
    at = match.index + match[0].length;
  }
  return [nodes, text.slice(at)];
}

function span(found, inner) {
  const address = found.bracketed ?? found.bare;
  if (found.escaped) return found.escaped;
  if (found.code) return h("code", {}, found.code);
  if (found.image) return link(found.target, `Image: ${found.label || found.target}`);
  if (found.target) return link(found.target, inner(found.label || found.target));
  if (address) return link(address, address);
  if (found.struck) return h("del", {}, inner(found.struck));
  const strong = found.strong ?? found.strongToo;
  return strong ? h("strong", {}, inner(strong)) : h("em", {}, inner(found.emphasis ?? found.emphasisToo));
}

export function link(href, label) {
  const isSafe = /^(https?:\/\/|mailto:)/i.test(href);
  return isSafe ? h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label) : label;
}
