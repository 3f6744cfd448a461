// Numbers, times and values as short text.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
export const pretty = (value) => JSON.stringify(value, null, 2);
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const tokens = (count) => `${compact.format(count).toLowerCase()} tok`;
export const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

export function cost(usd) {
  if (usd > 0 && usd < 0.0001) return "<$0.0001";
  return `$${usd.toFixed(usd > 0 && usd < 1 ? 4 : 2)}`;
}

export function duration(ms) {
  if (ms < 1) return "<1 ms";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3_600_000 ? `${Math.round(ms / 60_000)} min` : `${(ms / 3_600_000).toFixed(1)} h`;
}

export function age(timestamp) {
  const minutes = Math.floor((Date.now() - new Date(timestamp)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)}h`;
  return new Date(timestamp).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

/** A value on one line, such as `city: "Oslo", days: 2`. */
export function oneLine(value) {
  const pair = ([key, item]) => `${key}: ${JSON.stringify(item)}`;
  if (typeof value === "string") return clip(value, 160);
  return clip(
    isObject(value) ? Object.entries(value).map(pair).join(", ") : (JSON.stringify(value) ?? ""),
    160,
  );
}

/** A name for a thread that has no message to be named after. */
export const threadName = (graph, id) => `${graph ?? "Thread"} · ${clip(id, 14)}`;

export function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`This is not valid JSON. ${error.message}`);
  }
}

export function parseOrKeep(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
