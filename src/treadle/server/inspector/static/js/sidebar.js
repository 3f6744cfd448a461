// The list of threads, with its search and its inbox.

import { api } from "./api.js";
import { byId, h, reconcile } from "./dom.js";
import { age, plural } from "./format.js";
import { button, emptyState, loading, statusPill } from "./widgets.js";

const THREADS_PER_PAGE = 50;
const TYPING_MS = 150;

const NOTHING = {
  "": ["graph", "No threads yet", "Send a message to start one."],
  interrupted: ["check", "Nothing is waiting", "Threads that need an answer or an approval appear here."],
  busy: ["pause", "Nothing is running", "Threads with a run under way appear here."],
  error: ["check", "Nothing has failed", "Threads whose last run failed appear here."],
};

export class Sidebar {
  rows = null;
  #status = "";
  #pages = 1;
  #reads = 0;
  #openId = null;
  /** What the list leaves out, or why it could not be read. */
  #remark = null;

  constructor() {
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
    this.#draw();
  }

  mark(openId) {
    if (openId === this.#openId) return;
    this.#openId = openId;
    this.#draw();
  }

  async refresh() {
    const turn = ++this.#reads;
    const query = { status: this.#status, q: byId("search").value.trim(), limit: THREADS_PER_PAGE };
    const page = (_, number) => api.threads({ ...query, offset: number * THREADS_PER_PAGE });
    try {
      const [{ rows: waiting }, ...pages] = await Promise.all([
        api.threads({ status: "interrupted", limit: THREADS_PER_PAGE }),
        ...Array.from({ length: this.#pages }, page),
      ]);
      if (turn !== this.#reads) return;
      const { unindexed } = pages[0];
      this.rows = pages.flatMap(({ rows }) => rows);
      this.#remark = unindexed > 0 && `Still indexing ${plural(unindexed, "thread")}. More may turn up.`;
      byId("inbox-count").textContent = waiting.length + (waiting.length === THREADS_PER_PAGE ? "+" : "");
      byId("inbox-count").hidden = !waiting.length;
    } catch (error) {
      this.#remark = error.status > 0 && error.message;
    }
    this.#draw();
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
      this.#remark && { key: "remark", version: this.#remark, draw: () => h("p.note", {}, this.#remark) },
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

function threadLink(row, isOpen) {
  return h(
    "a.thread",
    { href: `#${new URLSearchParams({ thread: row.thread_id })}`, "aria-current": isOpen && "page" },
    h(
      "span.row",
      {},
      h("strong.grow", {}, row.title),
      h("time", { datetime: row.updated_at }, age(row.updated_at)),
    ),
    h(
      "span.row",
      {},
      row.status !== "idle" && statusPill(row.status),
      h("span.preview", {}, row.preview || row.graph),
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
