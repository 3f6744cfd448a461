// Starts the inspector, and keeps the panes in step with the thread that the address names.

import { api } from "./api.js";
import { drawChat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId, fill, reconcile } from "./dom.js";
import { GraphPane } from "./graph.js";
import { setUpShell } from "./shell.js";
import { Sidebar } from "./sidebar.js";
import { OpenThread } from "./thread.js";
import { drawTimeline } from "./timeline.js";
import { drawTopbar } from "./topbar.js";
import { valueTree } from "./values.js";
import { button, dialog, emptyState } from "./widgets.js";

class Inspector {
  #thread = null;
  #frame = null;
  /** The open thread's row in the list when it was last seen, to notice what other clients do to it. */
  #lastRow = null;

  constructor(info) {
    this.graphs = info.graphs;
    this.models = info.models.filter((name) => name !== info.default_model);
    this.sidebar = new Sidebar(info.version);
    this.composer = new Composer(info.graphs, this.models, info.default_model);
    this.graphPane = new GraphPane();
    this.sidebar.addEventListener("change", () => this.#catchUp());
    addEventListener("hashchange", () => this.#open());
    byId("new-thread").addEventListener("click", () => this.#startNew());
    byId("delete").addEventListener("click", () => this.#delete());
    this.#open();
    this.sidebar.refresh();
  }

  #open() {
    const id = new URLSearchParams(location.hash.slice(1)).get("thread");
    const previous = this.#thread;
    previous?.close();
    const graph = this.graphs.find(({ name }) => name === previous?.graph) ?? this.graphs[0];
    const thread = (this.#thread = new OpenThread(id, graph.name, this.models));
    thread.addEventListener("change", () => (this.#frame ??= requestAnimationFrame(() => this.#draw())));
    thread.addEventListener("run", () => {
      if (thread !== this.#thread) return;
      history.replaceState(null, "", `#${new URLSearchParams({ thread: thread.id })}`);
      this.sidebar.mark(thread.id);
      this.sidebar.refresh();
    });
    this.#lastRow = null;
    this.sidebar.mark(id);
    this.#draw();
    if (id) thread.load();
    else byId("draft").focus();
  }

  #startNew() {
    history.pushState(null, "", location.pathname);
    this.#open();
  }

  async #delete() {
    const deleted = await dialog({
      title: "Delete this thread?",
      text: "All its steps and branches are deleted for good.",
      action: "Delete",
      look: ".danger",
      submit: () => api.deleteThread(this.#thread.id),
    });
    if (!deleted) return;
    this.#startNew();
    this.sidebar.refresh();
  }

  #catchUp() {
    const thread = this.#thread;
    const row = this.sidebar.rows.find((each) => each.thread_id === thread.id);
    const seen = row && row.status + row.updated_at;
    if (seen && seen !== this.#lastRow && !thread.live && !thread.isLoading) thread.load();
    this.#lastRow = seen;
  }

  #draw() {
    this.#frame = null;
    const thread = this.#thread;
    const graph = this.graphs.find(({ name }) => name === thread.graph) ?? {
      name: thread.graph,
      has_messages: true,
    };
    drawTopbar(thread);
    this.composer.draw(thread, graph);
    drawChat(thread, graph);
    this.graphPane.draw(thread, graph);
    drawTimeline(thread);
    drawState(thread);
  }
}

function drawState({ state, stateVersion, history }) {
  const draw = () =>
    history.latest
      ? valueTree(state.values, 3)
      : emptyState("braces", "No state yet", "Run the graph to see its values.");
  reconcile(byId("state"), [{ key: "state", version: stateVersion, draw }]);
}

setUpShell();
try {
  const info = await api.info();
  byId("app").hidden = false;
  new Inspector(info);
  byId("splash").remove();
} catch (error) {
  const retry = button("Try again", "replay", () => location.reload());
  byId("app").hidden = true;
  fill(byId("splash"), emptyState("alert", "The inspector cannot start", error.message, retry));
}
