// Starts the inspector, and keeps the panes in step with the server and with the thread that the address names.

import { isSignedOut, signOut, token } from "./account.js";
import { api } from "./api.js";
import { Catalog } from "./catalog.js";
import { drawChat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId, fill, reconcile } from "./dom.js";
import { Drafts } from "./drafts.js";
import { focusConversation, keepingFocus } from "./focus.js";
import { GraphPane } from "./graph.js";
import { drawPlan } from "./plan.js";
import { setUpShell } from "./shell.js";
import { Sidebar } from "./sidebar.js";
import { OpenThread } from "./thread.js";
import { drawTimeline } from "./timeline.js";
import { drawTopbar } from "./topbar.js";
import { valueTree } from "./values.js";
import { button, dialog, emptyState, loading } from "./widgets.js";

const POLL_MS = 3000;

const isOutage = (error) => error?.status === 0 || error?.status >= 500;

class Inspector {
  #thread = null;
  #outage = null;

  constructor(info) {
    const drafts = new Drafts(info.owner);
    this.catalog = new Catalog(info);
    this.sidebar = new Sidebar();
    this.composer = new Composer(this.catalog, drafts);
    this.graphPane = new GraphPane();
    this.catalog.addEventListener("change", () => this.#draw());
    addEventListener("hashchange", () => this.#open());
    byId("new-thread").addEventListener("click", () => this.#startNew());
    byId("delete").addEventListener("click", () => this.#delete());
    byId("tabs").addEventListener("change", () => this.#look());
    byId("sign-out").hidden = !token;
    byId("sign-out").addEventListener("click", () => {
      drafts.clear();
      signOut();
    });
    this.#open();
    this.sidebar.refresh();
    this.#pollLater();
  }

  #pollLater() {
    setTimeout(async () => {
      if (isSignedOut) return;
      if (!document.hidden) await this.#poll();
      this.#pollLater();
    }, POLL_MS);
  }

  async #poll() {
    try {
      const info = await api.info();
      if (info.owner !== this.catalog.info.owner) return location.reload();
      this.#outage = null;
      this.catalog.update(info);
      await this.sidebar.refresh();
    } catch (error) {
      this.#outage = error;
      this.#draw();
    }
  }

  #open() {
    const id = new URLSearchParams(location.hash.slice(1)).get("thread");
    const graph = this.#thread?.graph ?? this.catalog.names[0];
    this.#thread?.close();
    const thread = (this.#thread = new OpenThread(id, graph, (name) => this.composer.contextOf(name)));
    thread.addEventListener("change", () => this.#draw());
    thread.addEventListener("run", () => {
      if (!thread.isClosed) history.replaceState(null, "", `#${new URLSearchParams({ thread: thread.id })}`);
      this.sidebar.refresh();
    });
    this.#draw();
    this.#look();
    if (!id) focusConversation();
  }

  #look() {
    this.#thread.look({ with_state: !byId("state").hidden });
  }

  #startNew() {
    history.pushState(null, "", location.pathname);
    this.#open();
  }

  async #delete() {
    const { thread_id: id, version, title } = this.#thread.picture;
    const deleted = await dialog({
      title: "Delete this thread?",
      text: `“${title}” is deleted for good, with all its steps and branches.`,
      action: "Delete",
      look: ".danger",
      submit: () => api.delete(id, version),
      signal: this.#thread.signal,
    });
    if (deleted && this.#thread.id === id) this.#startNew();
    this.sidebar.refresh();
  }

  #draw() {
    const [thread, { catalog }] = [this.#thread, this];
    const hasOwnGraph = thread.id && (!thread.picture || thread.picture.graph);
    if (!hasOwnGraph && !catalog.names.includes(thread.graph)) return thread.chooseGraph(catalog.names[0]);
    const graph = thread.id && !thread.picture ? null : catalog.graph(thread.graph);
    keepingFocus(() => {
      this.sidebar.mark(thread.id);
      drawConnection(this.#outage ?? (isOutage(thread.unreadable) && thread.unreadable), catalog.info);
      drawTopbar(thread);
      this.composer.draw(thread, graph);
      drawPlan(thread.picture?.plan ?? []);
      drawChat(thread, graph, catalog.info);
      this.graphPane.draw(thread, graph);
      drawTimeline(thread, catalog.info);
      drawState(thread.picture);
    });
  }
}

function drawConnection(outage, { version }) {
  const trouble = outage ? (outage.status === 0 ? "Server unreachable. Retrying…" : outage.message) : "";
  if (byId("outage").textContent !== trouble) byId("outage").textContent = trouble;
  byId("connection").dataset.state = outage ? "down" : "up";
  byId("connection").textContent = outage ? "Not connected" : `Connected · v${version}`;
}

function drawState(picture) {
  const draw = () => {
    if (!picture?.checkpoint_id)
      return emptyState("braces", "No state yet", "Run the graph to see its values.");
    return "state" in picture ? valueTree(picture.state, 3) : loading();
  };
  const version = `${picture?.version} ${picture?.checkpoint_id} ${picture && "state" in picture}`;
  reconcile(byId("state"), [{ key: "state", version, draw }]);
}

setUpShell();
try {
  if (!JSON.rawJSON)
    throw new Error("It needs a browser from spring 2025 or later, to keep long numbers whole.");
  const info = await api.info();
  [byId("app").hidden, byId("splash").hidden] = [false, true];
  new Inspector(info);
} catch (error) {
  if (!isSignedOut) {
    const retry = button("Try again", "replay", () => location.reload());
    [byId("app").hidden, byId("splash").hidden] = [true, false];
    fill(byId("splash"), emptyState("alert", "The inspector cannot start", error.message, retry));
  }
}
