// The page's state lives after the # of its address, so that Back, a reload and a shared link all restore it.
// Controls only write to the address, and whatever draws only reads from it.

// Browsers refuse to rewrite the address as often as a held key repeats.
const REWRITE_MS = 300;

function parsed() {
  const text = location.hash.slice(1);
  // The links along the top are plain anchors, so that they work without a script.
  return new URLSearchParams(text && !text.includes("=") ? { section: text } : text);
}

export class Address {
  #values = parsed();
  #watchers = [];
  #gesture = null;
  #rewrite = null;

  constructor() {
    addEventListener("hashchange", () => {
      clearTimeout(this.#rewrite);
      this.#rewrite = null;
      this.#gesture = null;
      this.#values = parsed();
      this.show();
    });
  }

  text(key) {
    return this.#values.get(key);
  }

  // An address may have been typed, or cut short, so anything but a number counts as nothing.
  number(key) {
    const value = Number.parseFloat(this.text(key));
    return Number.isFinite(value) ? Math.round(value) : null;
  }

  watch(redraw) {
    this.#watchers.push(redraw);
  }

  async show() {
    await Promise.all(this.#watchers.map((redraw) => redraw()));
  }

  // A value of null removes its key. Consecutive changes of one `gesture` are one entry of the browser's history.
  change(changes, gesture = null) {
    const continues = gesture !== null && gesture === this.#gesture;
    if (!continues) this.#flush();
    const before = String(this.#values);
    for (const [key, value] of Object.entries(changes)) {
      if (value === null) this.#values.delete(key);
      else this.#values.set(key, value);
    }
    if (String(this.#values) === before) return;
    this.#gesture = gesture;
    if (continues) this.#rewrite ??= setTimeout(() => this.#flush(), REWRITE_MS);
    else history.pushState(null, "", this.#url());
    this.show();
  }

  #flush() {
    if (this.#rewrite === null) return;
    clearTimeout(this.#rewrite);
    this.#rewrite = null;
    history.replaceState(null, "", this.#url());
  }

  #url() {
    return Object.assign(new URL(location.href), { hash: String(this.#values) });
  }
}
