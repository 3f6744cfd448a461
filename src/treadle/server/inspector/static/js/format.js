// Times and values as short text.

import { isObject } from "./json.js";

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

export function age(timestamp) {
  const minutes = Math.floor((Date.now() - new Date(timestamp)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)}h`;
  return new Date(timestamp).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

/** A list or an object on one line, such as `city: "Oslo", days: 2`. */
export function oneLine(value) {
  const pair = ([key, item]) => `${key}: ${JSON.stringify(item)}`;
  return clip(isObject(value) ? Object.entries(value).map(pair).join(", ") : JSON.stringify(value), 160);
}
