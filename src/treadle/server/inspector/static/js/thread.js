// The open thread: the server's picture of it, kept up to date, and all that the user can do to it.
// Listeners draw at once on "change", so what an action says that it has seen is what was on screen.

import { api } from "./api.js";

const POLL_MS = 1500;
/** Longer than a double click, whose second half must not land on whatever the first has brought up. */
const SETTLE_MS = 700;
const PRESENT = { checkpoint_id: "", branch: "" };

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const askedIn = (question) => ({ ...question, refusal: null });

let opened = 0;

export class OpenThread extends EventTarget {
  /** Tells this visit to a thread from any other, as a new thread's id cannot. */
  serial = ++opened;
  picture = null;
  /** What the run that is under way has told and not yet stored. */
  live = null;
  /** Why the thread cannot be read, and why the last action that has no form of its own failed. */
  unreadable = null;
  problem = null;
  /** Empty for the server's default, and null until the thread's own is known. */
  model = null;
  isActing = false;
  /** For a moment after an action, the control that it was done with. Other controls wait. */
  settling = null;
  #place = { ...PRESENT, pages: 1, with_state: false };
  #watching = null;
  #visit = new AbortController();
  #contextOf;
  #chosenGraph;

  /** A new thread has no id until its first run. `contextOf` gives a graph's context as JSON. */
  constructor(id, graph, contextOf) {
    super();
    [this.id, this.#chosenGraph, this.#contextOf] = [id, graph, contextOf];
  }

  get graph() {
    return this.picture?.graph ?? this.#chosenGraph;
  }

  /** Aborted when another thread is opened. */
  get signal() {
    return this.#visit.signal;
  }

  get isClosed() {
    return this.signal.aborted;
  }

  get isRunning() {
    return this.picture?.status === "busy";
  }

  /** Nothing can be done to a thread that has not been seen. */
  get isReady() {
    return !this.isActing && (!this.id || Boolean(this.picture));
  }

  chooseGraph(name) {
    this.#chosenGraph = name;
    this.update({});
  }

  update(fields) {
    Object.assign(this, fields);
    if (!this.isClosed) this.dispatchEvent(new Event("change"));
  }

  close() {
    this.#visit.abort();
    this.#watching?.abort();
  }

  /** Change where in the thread the page is, or how much of it is shown. */
  look(place = {}) {
    Object.assign(this.#place, place);
    return this.#refresh();
  }

  view(checkpointId, branch = this.picture.branches.tip) {
    return this.look({ checkpoint_id: checkpointId, branch });
  }

  backToLatest() {
    return this.look(PRESENT);
  }

  showEarlier() {
    return this.look({ pages: this.#place.pages + 1 });
  }

  /** `given` has a `text`, an `input` as JSON, or nothing to go on. Like the next few, it rejects if refused. */
  send(given) {
    const { version, is_present: isPresent = true, checkpoint_id: past } = this.picture ?? {};
    return this.#act("runs", { ...given, ...(isPresent ? { version } : { checkpoint_id: past }) });
  }

  steer(text) {
    return this.#act("steers", { text });
  }

  answer(questionId, answer) {
    return this.#act(
      "answers",
      { version: this.picture.version, question_id: questionId, answer },
      questionId,
    );
  }

  fork(edit) {
    return this.#act("forks", edit);
  }

  reword(edit) {
    return this.#act("rewordings", edit);
  }

  goOn() {
    return this.attempt(() => this.send({}));
  }

  replay(checkpointId) {
    return this.attempt(() => this.#act("runs", { checkpoint_id: checkpointId }));
  }

  stop() {
    return this.attempt(() => api.stop(this.id, this.picture.run_id));
  }

  async attempt(action) {
    try {
      return await action();
    } catch (error) {
      this.update({ problem: error.message });
    }
  }

  async #act(kind, request, control = kind) {
    if (!this.isReady) throw new Error("Wait a moment, and try again.");
    const body = { graph: this.graph, model: this.model, context: this.#contextOf(this.graph), ...request };
    this.#settle(control);
    this.update({ isActing: true, problem: null });
    try {
      const started = await (this.id ? api.act(this.id, kind, body) : api.begin(body));
      this.id = started.thread_id;
      Object.assign(this.#place, PRESENT);
      this.dispatchEvent(new Event("run"));
      return started;
    } finally {
      await this.#refresh();
      this.update({ isActing: false });
    }
  }

  #settle(control) {
    const settling = (this.settling = { control });
    setTimeout(() => this.settling === settling && this.update({ settling: null }), SETTLE_MS);
  }

  /** Resolves once the thread has been read anew, or could not be. It is then kept up to date. */
  async #refresh() {
    this.#watching?.abort();
    if (!this.id || this.isClosed) return;
    const { signal } = (this.#watching = new AbortController());
    await this.#trying(signal, () => this.#read(signal));
    this.#keepUp(signal);
  }

  async #keepUp(signal) {
    while (!signal.aborted) {
      const runId = this.picture?.run_id;
      if (runId) await this.#trying(signal, () => this.#watch(runId, signal));
      if (runId && runId !== this.picture?.run_id) continue;
      await sleep(POLL_MS);
      if (!document.hidden) await this.#trying(signal, () => this.#read(signal, this.picture?.tag));
    }
  }

  async #read(signal, unless) {
    const picture = await api.picture(this.id, { ...this.#place, unless }, signal);
    if (!signal.aborted && (picture || this.unreadable)) this.#show(picture ?? this.picture, null);
  }

  async #watch(runId, signal) {
    for await (const { picture, live } of await api.watch(this.id, runId, this.#place, signal)) {
      if (!signal.aborted) this.#show(picture ?? this.picture, live);
    }
  }

  #show(picture, live) {
    // Someone else's answer may put another question under a pointer that is about to click.
    const [before, after] = [this.picture, picture].map((each) =>
      JSON.stringify(each?.questions.map(askedIn)),
    );
    if (this.picture?.questions.length && picture.questions.length && before !== after) this.#settle(null);
    const hasChanged = this.picture?.status !== picture.status;
    if (picture.is_present && this.#place.checkpoint_id === picture.checkpoint_id)
      Object.assign(this.#place, PRESENT);
    this.update({ picture, live: picture.run_id ? live : null, unreadable: null });
    if (hasChanged) this.dispatchEvent(new Event("run"));
  }

  async #trying(signal, read) {
    try {
      await read();
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === undefined) throw error;
      // The thread is gone, or the checkpoint on show is. An outage leaves the picture as it was.
      if (error.status === 404 || error.status === 422) [this.picture, this.live] = [null, null];
      if (error.status === 422) Object.assign(this.#place, PRESENT);
      this.update({ unreadable: error });
    }
  }
}
