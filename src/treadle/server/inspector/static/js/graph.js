// The graph as SVG. Running nodes are lit, and a subgraph opens in place.

import { byId, fill, svg } from "./dom.js";
import { clip } from "./format.js";
import { icon } from "./icons.js";
import { layout } from "./layout.js";
import { emptyState, loading } from "./widgets.js";

const ENDS = new Map([
  ["__start__", "start"],
  ["__end__", "end"],
]);
const NODE_HEIGHT = 34;
const FRAME = { side: 16, top: 36, bottom: 14 };
const MARGIN = 22;
const SCALE = { least: 0.2, readable: 0.6, natural: 1.1, most: 2.5, step: 1.25 };
const STATUS_WORDS = { busy: "running", interrupted: "waiting", error: "failed", visited: "has run" };

const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, size) {
  ruler.font = `500 ${size}px ${getComputedStyle(document.body).fontFamily}`;
  return Math.ceil(ruler.measureText(text).width);
}

export class GraphPane {
  /** What is drawn, or why nothing is. */
  #shown;
  #drawing = null;
  #opened = new Set();
  #size = null;
  /** Null while the graph is fitted to its pane. */
  #zoom = null;
  #statuses = new Map();
  #pane = byId("graph");

  constructor() {
    new ResizeObserver(() => this.#resize()).observe(byId("graph-pane"));
    byId("zoom-in").addEventListener("click", () => this.#zoomTo(this.#scale * SCALE.step));
    byId("zoom-out").addEventListener("click", () => this.#zoomTo(this.#scale / SCALE.step));
    byId("zoom-fit").addEventListener("click", () => this.#zoomTo(this.#fit));
    this.#pane.addEventListener("pointermove", ({ buttons, pointerType, movementX, movementY }) => {
      if (buttons === 1 && pointerType === "mouse") this.#pane.scrollBy(-movementX, -movementY);
    });
  }

  /** `graph` is null until the thread has been read. */
  draw({ picture, live }, graph) {
    const shown = JSON.stringify([graph?.name, graph?.drawing, graph?.problem]);
    if (shown !== this.#shown) this.#show(graph ?? {});
    this.#shown = shown;
    const running = picture?.is_present ? (live?.nodes ?? []) : [];
    this.#statuses = new Map([...Object.entries(picture?.nodes ?? {}), ...running.map((id) => [id, "busy"])]);
    this.#light();
  }

  #show({ name = "", drawing, problem }) {
    [this.#drawing, this.#opened, this.#size, this.#zoom] = [drawing, new Set(), null, null];
    byId("graph-title").textContent = name;
    if (drawing) this.#redraw();
    else
      fill(
        this.#pane,
        problem ? emptyState("alert", "The graph cannot be drawn", problem) : name && loading(),
      );
  }

  #redraw() {
    const { width, height, content } = this.#level("");
    this.#size = { width: width + 2 * MARGIN, height: height + 2 * MARGIN };
    const viewBox = `${-MARGIN} ${-MARGIN} ${this.#size.width} ${this.#size.height}`;
    const shape = { viewBox: "0 0 8 8", refX: 7.5, refY: 4, markerWidth: 5.5, markerHeight: 5.5 };
    const arrow = svg(
      "marker",
      { id: "arrow", orient: "auto-start-reverse", ...shape },
      svg("path", { d: "M0 .5 8 4 0 7.5z" }),
    );
    fill(this.#pane, svg("svg", { viewBox }, arrow, content));
    this.#resize();
    this.#light();
  }

  /** Lay out the graph whose ids start with `prefix`. An open subgraph is one large node of the graph around it. */
  #level(prefix) {
    const own = (id) => (id.startsWith(prefix) ? prefix + id.slice(prefix.length).split(":")[0] : null);
    const members = Map.groupBy(
      this.#drawing.nodes.filter(({ id }) => own(id)),
      ({ id }) => own(id),
    );
    const edges = this.#drawing.edges
      .filter(({ source, target }) => own(source) && own(target))
      .filter(({ source, target }) => own(source) !== own(target) || isLoop(source, target, own(source)))
      .map((edge) => ({
        ...edge,
        source: own(edge.source),
        target: own(edge.target),
        labelWidth: edge.data ? textWidth(clip(edge.data, 24), 11) + 10 : 0,
      }));
    const isUsed = (id) => !id.endsWith("__end__") || edges.some((edge) => edge.target === id);
    const nodes = [...members]
      .filter(([id]) => isUsed(id))
      .map(([id, [first]]) => this.#measure(id, id.slice(prefix.length), first.id !== id));
    const placed = layout(nodes, edges);
    return {
      ...placed,
      content: [placed.edges.map(edgeShape), placed.nodes.map((node) => this.#nodeShape(node))],
    };
  }

  #measure(id, name, isSubgraph) {
    if (ENDS.has(name)) return { id, name: ENDS.get(name), kind: "end", width: 50, height: 22 };
    const width = Math.max(textWidth(clip(name, 28), 13) + (isSubgraph ? 50 : 30), 68);
    if (!this.#opened.has(id))
      return { id, name, kind: isSubgraph ? "closed" : "plain", width, height: NODE_HEIGHT };
    const inner = this.#level(`${id}:`);
    const height = inner.height + FRAME.top + FRAME.bottom;
    return { id, name, kind: "open", inner, width: Math.max(width, inner.width + 2 * FRAME.side), height };
  }

  #nodeShape({ id, name, kind, inner, x, y, width, height }) {
    const isSubgraph = kind === "open" || kind === "closed";
    const middle = Math.min(height, NODE_HEIGHT) / 2;
    const face = svg(
      "g.node",
      { "data-node": id, "data-name": name, "data-kind": kind, role: isSubgraph ? "button" : "img" },
      svg("title", {}, name),
      svg("rect", { width, height, rx: kind === "end" ? 11 : 9 }),
      svg("text", { x: isSubgraph ? 14 : width / 2, y: middle }, clip(name, 28)),
      isSubgraph && icon(inner ? "minus" : "plus", { x: width - 25, y: middle - 7, width: 14, height: 14 }),
    );
    if (isSubgraph) {
      [face.tabIndex, face.ariaExpanded] = [0, String(kind === "open")];
      face.addEventListener("click", () => this.#toggle(id));
      face.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        this.#toggle(id).focus();
      });
    }
    const inside =
      inner && svg("g", { transform: `translate(${(width - inner.width) / 2} ${FRAME.top})` }, inner.content);
    return svg("g", { transform: `translate(${x} ${y})` }, face, inside);
  }

  #toggle(id) {
    if (!this.#opened.delete(id)) this.#opened.add(id);
    this.#redraw();
    const face = this.#pane.querySelector(`[data-node="${CSS.escape(id)}"]`);
    face.scrollIntoView({ block: "nearest", inline: "nearest" });
    return face;
  }

  #light() {
    for (const face of this.#pane.querySelectorAll(".node")) {
      const status = this.#statuses.get(face.dataset.node) ?? "";
      if (face.dataset.status === status) continue;
      face.dataset.status = status;
      face.ariaLabel = status ? `${face.dataset.name}, ${STATUS_WORDS[status]}` : face.dataset.name;
      if (status === "busy" && this.#zoom === null)
        face.scrollIntoView({ block: "nearest", inline: "nearest" });
    }
  }

  get #fit() {
    const { offsetWidth, offsetHeight } = this.#pane;
    return Math.min(
      (offsetWidth - 1) / this.#size?.width,
      (offsetHeight - 1) / this.#size?.height,
      SCALE.natural,
    );
  }

  get #scale() {
    return this.#zoom ?? Math.max(this.#fit, SCALE.readable);
  }

  #zoomTo(scale) {
    this.#zoom =
      scale === this.#fit && scale >= SCALE.readable
        ? null
        : Math.min(Math.max(scale, SCALE.least), SCALE.most);
    this.#resize();
  }

  #resize() {
    if (!this.#size) return;
    for (const side of ["width", "height"])
      this.#pane.firstChild.setAttribute(side, this.#size[side] * this.#scale);
  }
}

/** Whether an edge leaves a node and comes back to it, rather than lying inside it. */
function isLoop(source, target, id) {
  return source === id || (source === `${id}:__end__` && target === `${id}:__start__`);
}

/** Edges both ways between two nodes share one line, with an arrow at each end. */
function edgeShape({ edges, path, pointsUp, pointsDown, label }) {
  const text = edges
    .filter((edge) => edge.data)
    .map((edge) => clip(edge.data, 24))
    .join(" / ");
  const arrows = { "marker-start": pointsUp && "url(#arrow)", "marker-end": pointsDown && "url(#arrow)" };
  const line = svg("path", {
    d: path,
    "data-conditional": edges.some((edge) => edge.conditional),
    ...arrows,
  });
  return svg("g.edge", {}, line, text ? svg("text", label, text) : null);
}
