// Line icons on a 16 by 16 grid.

import { svg } from "./dom.js";

const PATHS = {
  alert: "M8 2 1.5 13.5h13zM8 6.5v3M8 11.5v.01",
  braces: "M5.5 2.5C3 2.5 5 8 2 8c3 0 1 5.5 3.5 5.5M10.5 2.5C13 2.5 11 8 14 8c-3 0-1 5.5-3.5 5.5",
  branch: "M4.5 2v12M4.5 11c0-4 7-1.5 7-5.5M11.5 5.5a1.75 1.75 0 1 0-.01 0",
  check: "m3 8.5 3.5 3.5L13 4.5",
  circle: "M8 12.5a4.5 4.5 0 1 0-.01 0",
  close: "m4 4 8 8M12 4l-8 8",
  copy: "M5.5 5.5h8v8h-8zM2.5 10.5v-8h8",
  edit: "m10.5 2.5 3 3-8 8h-3v-3zM9 4l3 3",
  enlarge: "M8 2v12M5 4.5 8 2l3 2.5M5 11.5 8 14l3-2.5",
  eye: "M1.5 8C4.5 2.5 11.5 2.5 14.5 8c-3 5.5-10 5.5-13 0M8 9.5a1.5 1.5 0 1 0-.01 0",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  graph: "M6 2h4v3.5H6zM1.5 10.5h4V14h-4zM10.5 10.5h4V14h-4zM8 5.5V8M3.5 10.5V8h9v2.5",
  handoff: "M2.5 8h11M9.5 4l4 4-4 4",
  left: "m10 3.5-4.5 4.5 4.5 4.5",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  minus: "M3.5 8h9",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M4.5 3v10l8-5z",
  plus: "M8 3.5v9M3.5 8h9",
  replay: "M2.5 2.5V6H6M2.8 6A5.5 5.5 0 1 1 2.6 9.2",
  right: "m6 3.5 4.5 4.5L6 12.5",
  search: "M7 11.5a4.5 4.5 0 1 0-.01 0M10.5 10.5 14 14",
  send: "M8 13V3M3.5 7.5 8 3l4.5 4.5",
  shield: "M8 1.5 2.5 3.5V8c0 3.5 3 5.5 5.5 6.5 2.5-1 5.5-3 5.5-6.5V3.5zM5.8 8l1.6 1.6 2.9-3.2",
  spark: "M8 2c.5 4 2 5.5 6 6-4 .5-5.5 2-6 6-.5-4-2-5.5-6-6 4-.5 5.5-2 6-6",
  stop: "M4 4h8v8H4z",
  theme: "M13.5 9.5A5.8 5.8 0 1 1 6.5 2.5a4.9 4.9 0 0 0 7 7",
  tool: "m3 4.5 3.5 3.5L3 11.5M8.5 12H13",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.5 9h7l.5-9",
};

export function icon(name, place = {}) {
  return svg(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": "true", ...place },
    svg("path", { d: PATHS[name] }),
  );
}
