// What was typed and is not yet stored in a thread. It outlives a reload, and is dropped if the owner changes.

const KEY = `treadle-drafts:${location.pathname}`;

export class Drafts {
  #owner;
  #texts;

  constructor(owner) {
    const kept = JSON.parse(sessionStorage.getItem(KEY));
    this.#owner = owner;
    this.#texts = new Map(kept?.owner === owner ? kept.texts : []);
    this.#save();
  }

  get(key) {
    return this.#texts.get(key) ?? "";
  }

  set(key, text) {
    if (text) this.#texts.set(key, text);
    else this.#texts.delete(key);
    this.#save();
  }

  /** Put a text in front of whatever a draft has now. */
  giveBack(key, text) {
    this.set(key, [text, this.get(key)].filter(Boolean).join("\n"));
  }

  take(key) {
    const text = this.get(key);
    if (text) this.set(key, "");
    return text;
  }

  clear() {
    this.#texts.clear();
    this.#save();
  }

  #save() {
    try {
      sessionStorage.setItem(KEY, JSON.stringify({ owner: this.#owner, texts: [...this.#texts] }));
    } catch {
      sessionStorage.removeItem(KEY); // They are too large for the browser to keep, and last until a reload.
    }
  }
}
