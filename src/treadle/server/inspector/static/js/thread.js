// The open thread: what is known of it, and everything that the user can do to it. Panes only draw this.

import { api } from "./api.js";
import { History } from "./history.js";
import { LiveRun } from "./live.js";
import { conversationIn, messagesIn, statesWithin } from "./messages.js";

const STEPS_PER_PAGE = 200;
const REFRESH_MS = 200;
const RECONNECT_MS = 1000;
const FROM_THE_START = "-1";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class OpenThread extends EventTarget {
  state = null;
  history = new History();
  /** The tip of the branch on show, and the checkpoint on it. Both are null for the thread's latest. */
  branch = null;
  viewing = null;
  live = null;
  /** Why the last action or run failed. */
  problem = null;
  /** Empty for the server's default. */
  model = "";
  #models;
  #pages = 1;
  #reads = 0;
  #refreshTimer = null;
  #closed = new AbortController();

  /** A new thread has no id until its first run. `models` are those that the user may pick. */
  constructor(id, graph, models) {
    super();
    this.#models = models;
    this.id = id;
    this.graph = graph;
    this.isLoading = Boolean(id);
  }

  get conversation() {
    return this.live?.conversation ?? conversationIn(this.state);
  }

  /** Changes when the state's values do: at a new checkpoint, or as a step's tasks finish. */
  get stateVersion() {
    return `${this.state?.checkpoint.checkpoint_id}:${this.state?.next}`;
  }

  get steps() {
    return this.history.lineage(this.branch ?? this.history.latest);
  }

  /** The unfinished tasks at every depth, each with its path of node names. */
  get pending() {
    return statesWithin(this.state).flatMap(({ state, path }) =>
      state.tasks
        .filter((task) => state.next.includes(task.name))
        .map((task) => ({ ...task, path: [...path, task.name] })),
    );
  }

  /** True while an earlier step is on show, whose questions and errors are past. */
  get isRewound() {
    return this.viewing !== this.branch;
  }

  get questions() {
    return this.isRewound ? [] : (this.state?.interrupts ?? []);
  }

  get failure() {
    return this.isRewound ? null : this.pending.findLast((task) => task.error);
  }

  get status() {
    if (this.live) return "busy";
    if (this.failure) return "error";
    return this.pending.length && !this.isRewound ? "interrupted" : "idle";
  }

  close() {
    this.#closed.abort();
  }

  /** Read the thread, and join its run if it has one. */
  async load() {
    await this.#attempt(async () => {
      const [thread, running, queued] = await Promise.all([
        api.thread(this.id),
        api.runs(this.id, "running"),
        api.runs(this.id, "pending"),
      ]).catch((error) => {
        throw error.status === 404 ? new Error("There is no such thread. It may have been deleted.") : error;
      });
      this.graph = thread.metadata.graph_id ?? this.graph;
      await this.#read();
      if (this.isLoading) this.model = this.#models.find((name) => name === this.state?.metadata.model) ?? "";
      const run = running[0] ?? queued.at(-1);
      if (!run || this.live || this.viewing) return;
      this.live = Object.assign(new LiveRun(this.conversation), { id: run.run_id });
      this.#follow();
    });
    this.isLoading = false;
  }

  /** Rejects if the server did not accept the input, so that the caller can keep it. */
  send(input) {
    return this.#start({ input }, [...this.conversation, ...messagesIn(input)]);
  }

  answer(questionId, answer) {
    return this.#start({ command: { resume: { [questionId]: answer } } });
  }

  goOn() {
    return this.#attempt(() => this.#start({}));
  }

  stop() {
    return this.#attempt(() => api.cancelRun(this.id, this.live.id));
  }

  /** Run a new branch from a checkpoint. */
  async fork(checkpointId, request = {}) {
    const state = await api.state(this.id, checkpointId);
    await this.#start({ checkpoint_id: checkpointId, ...request }, messagesIn(state.values));
  }

  async editAndFork(checkpointId, values, asNode) {
    const edited = await api.updateState(this.id, { values, checkpoint_id: checkpointId, as_node: asNode });
    await this.fork(edited.checkpoint.checkpoint_id);
  }

  replay(checkpointId) {
    return this.#attempt(() => this.fork(checkpointId));
  }

  /** Show a checkpoint on the branch that ends at `tip`. */
  view(checkpointId, tip = this.branch ?? this.history.latest) {
    const isLatest = checkpointId === this.history.latest;
    [this.viewing, this.branch] = isLatest ? [null, null] : [checkpointId, tip];
    this.problem = null;
    return this.#attempt(() => this.#read());
  }

  loadEarlier() {
    this.#pages++;
    return this.#attempt(() => this.#read());
  }

  update(fields) {
    Object.assign(this, fields);
    this.dispatchEvent(new Event("change"));
  }

  async #attempt(action) {
    try {
      await action();
      this.update({});
    } catch (error) {
      this.update({ problem: error.message });
    }
  }

  async #read() {
    const turn = ++this.#reads;
    const [state, history] = await Promise.all([api.state(this.id, this.viewing), this.#readHistory()]);
    if (turn === this.#reads) Object.assign(this, { state, history });
  }

  async #readHistory() {
    const steps = [];
    for (let page = 1; page <= this.#pages; page++) {
      steps.push(
        ...(await api.timeline(this.id, { limit: STEPS_PER_PAGE, before: steps.at(-1)?.checkpoint_id })),
      );
      if (steps.length < page * STEPS_PER_PAGE) return new History(steps);
    }
    return new History(steps, true);
  }

  async #start(request, conversation = this.conversation) {
    if (this.live) throw new Error("A run is under way. Wait for it, or stop it.");
    this.update({ live: new LiveRun(conversation), problem: null });
    try {
      this.id ??= (await api.createThread(this.graph)).thread_id;
      const run = await api.createRun(this.id, {
        assistant_id: this.graph,
        stream_mode: ["treadle"],
        stream_resumable: true,
        ...(this.viewing && { checkpoint_id: this.viewing }),
        ...(this.model && { config: { configurable: { model: this.model } } }),
        ...request,
      });
      this.live.id = run.run_id;
    } catch (error) {
      this.update({ live: null });
      throw error;
    }
    this.update({ viewing: null, branch: null });
    this.#follow();
  }

  async #follow() {
    const { live } = this;
    const { signal } = this.#closed;
    const place = { lastEventId: FROM_THE_START };
    this.dispatchEvent(new Event("run"));
    while (!signal.aborted) {
      try {
        if (await this.#listen(live, place, signal)) break;
      } catch (error) {
        if (error.status >= 400 && error.status < 500) {
          this.problem = error.message;
          break;
        }
      }
      live.isReconnecting = true;
      this.update({});
      await sleep(RECONNECT_MS);
    }
    clearTimeout(this.#refreshTimer);
    this.#refreshTimer = null;
    if (signal.aborted) return;
    await this.#attempt(() => this.#read());
    this.update({ live: null });
    this.dispatchEvent(new Event("run"));
  }

  /** Resolves to whether the run has ended, rather than only the connection. */
  async #listen(live, place, signal) {
    for await (const { event, id, data } of await api.followRun(
      this.id,
      live.id,
      place.lastEventId,
      signal,
    )) {
      place.lastEventId = id ?? place.lastEventId;
      live.isReconnecting = false;
      if (event === "error") this.problem = data.message || data.error;
      if (event === "error" || event === "end") return true;
      if (event === "gap") live.skip();
      if (event === "treadle") live.hear(data);
      if (data?.type === "node_start") this.#refreshSoon();
      this.update({});
    }
    return false;
  }

  #refreshSoon() {
    this.#refreshTimer ??= setTimeout(async () => {
      await this.#read().catch(() => {}); // The stream reports a lost connection, and the run's end reads again.
      this.#refreshTimer = null;
      this.update({});
    }, REFRESH_MS);
  }
}
