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

// The keys of the address that belong to one part of the page, which all start with its `prefix`.
// An address may have been typed, or cut short, so a value of the wrong kind counts as none.
export class Keys {
  #address;
  #prefix;
  #panel;

  constructor(address, part, prefix) {
    [this.#address, this.#prefix, this.#panel] = [address, prefix, part.closest(".panel").id];
  }

  text(key) {
    return this.#address.text(this.#prefix + key);
  }

  number(key) {
    const value = Number.parseFloat(this.text(key));
    return Number.isFinite(value) ? Math.round(value) : null;
  }

  list(key) {
    try {
      const values = JSON.parse(this.text(key));
      return Array.isArray(values) ? values : [];
    } catch {
      return [];
    }
  }

  watch(redraw) {
    this.#address.watch(redraw);
  }

  // Returns the changes as the address spells them. An empty list or text removes its key.
  spelled(changes) {
    const spell = (value) => {
      if (value === null || value.length === 0) return null;
      return Array.isArray(value) ? JSON.stringify(value) : value;
    };
    return Object.fromEntries(Object.entries(changes).map(([key, value]) => [this.#prefix + key, spell(value)]));
  }

  // The address also names the panel, so that a link opens where the reader was.
  change(changes, gesture = null) {
    this.#address.change({ section: this.#panel, ...this.spelled(changes) }, gesture);
  }
}
