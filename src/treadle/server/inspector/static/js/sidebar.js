// The list of threads, with its search and its inbox.

import { api } from "./api.js";
import { byId, h, reconcile } from "./dom.js";
import { age, oneLine, threadName } from "./format.js";
import { unmarked } from "./markdown.js";
import { isApproval } from "./questions.js";
import { button, emptyState, loading, statusPill } from "./widgets.js";

const THREADS_PER_PAGE = 50;
const POLL_MS = 3000;
const TYPING_MS = 150;

const NOTHING = {
  "": ["graph", "No threads yet", "Send a message to start one."],
  interrupted: ["check", "Nothing is waiting", "Threads that need an answer or an approval appear here."],
  busy: ["pause", "Nothing is running", "Threads with a run under way appear here."],
  error: ["check", "Nothing has failed", "Threads whose last run failed appear here."],
};

export class Sidebar extends EventTarget {
  rows = null;
  #status = "";
  #pages = 1;
  #reads = 0;
  #openId = null;
  #version;

  constructor(version) {
    super();
    this.#version = version;
    let typing;
    byId("search").addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.refresh(), TYPING_MS);
    });
    const filters = [...byId("filters").children];
    for (const filter of filters) {
      filter.addEventListener("click", () => {
        for (const other of filters) other.ariaPressed = String(other === filter);
        [this.#status, this.#pages] = [filter.dataset.status, 1];
        this.refresh();
      });
    }
    byId("threads").addEventListener("keydown", moveFocus);
    setInterval(() => document.hidden || this.refresh(), POLL_MS);
    this.#draw();
  }

  mark(openId) {
    this.#openId = openId;
    this.#draw();
  }

  async refresh() {
    const turn = ++this.#reads;
    const query = { status: this.#status, q: byId("search").value.trim(), limit: THREADS_PER_PAGE };
    const page = (_, number) => api.threads({ ...query, offset: number * THREADS_PER_PAGE });
    try {
      const [waiting, ...pages] = await Promise.all([
        api.threads({ status: "interrupted", limit: THREADS_PER_PAGE }),
        ...Array.from({ length: this.#pages }, page),
      ]);
      if (turn !== this.#reads) return;
      this.rows = pages.flat();
      byId("inbox-count").textContent = waiting.length + (waiting.length === THREADS_PER_PAGE ? "+" : "");
      byId("inbox-count").hidden = !waiting.length;
      showConnection("up", `Connected · v${this.#version}`);
      this.#draw();
      this.dispatchEvent(new Event("change"));
    } catch (error) {
      showConnection("down", error.status === 0 ? "Server unreachable. Retrying…" : error.message);
    }
  }

  #draw() {
    const items = (this.rows ?? []).map((row) => {
      const isOpen = row.thread_id === this.#openId;
      const version = JSON.stringify([row, isOpen, age(row.updated_at)]);
      return { key: `thread:${row.thread_id}`, version, draw: () => threadLink(row, isOpen) };
    });
    const search = byId("search").value.trim();
    const nothing = search
      ? ["search", "No matches", `No thread matches “${search}”.`]
      : NOTHING[this.#status];
    const showMore = () => {
      this.#pages++;
      this.refresh();
    };
    reconcile(byId("threads"), [
      ...items,
      !this.rows && { key: "loading", draw: loading },
      this.rows?.length === 0 && { key: "nothing", version: nothing[2], draw: () => emptyState(...nothing) },
      items.length === this.#pages * THREADS_PER_PAGE && {
        key: "more",
        draw: () => button("Show more", null, showMore, ".more"),
      },
    ]);
  }
}

function showConnection(state, text) {
  const element = byId("connection");
  element.dataset.state = state;
  if (element.textContent !== text) element.textContent = text;
}

function threadLink(row, isOpen) {
  const asked = row.interrupts[0]?.value;
  const question = isApproval(asked) ? `Approve ${asked.tool}?` : asked != null && oneLine(asked);
  return h(
    "a.thread",
    { href: `#${new URLSearchParams({ thread: row.thread_id })}`, "aria-current": isOpen && "page" },
    h(
      "span.row",
      {},
      h("strong.grow", {}, row.title || threadName(row.graph, row.thread_id)),
      h("time", { datetime: row.updated_at }, age(row.updated_at)),
    ),
    h(
      "span.row",
      {},
      row.status !== "idle" && statusPill(row.status),
      h("span.preview", {}, question || unmarked(row.preview) || row.graph),
    ),
  );
}

function moveFocus(event) {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[
    event.key
  ];
  if (!next) return;
  event.preventDefault();
  next.focus();
}
