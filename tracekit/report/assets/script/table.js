// A table that sorts and filters, and whose rows may form a tree.
//
// A column has a `title`, a `kind` and a `meaning`. A row has `cells`, and may have `children` or `frames` to open,
// `startsOpen`, and `colours` for the swatches of its cells. Its `key` tells it from its siblings.

import { element, hint, swatch, withCode } from "./dom.js";
import { filteredRows, matchesIn } from "./filter.js";
import { FORMATS, formatCount } from "./format.js";
import { areSame } from "./numbers.js";

// These keys of the address say how a table is shown. They outlast its rows, and so hold at the next instant too.
const STATE_KEYS = ["filter", "sort", "rows", "unchanged", "opened", "closed"];
const ROWS_AT_ONCE = 200;
const MORE_ROWS_FACTOR = 5;
// Text up to this long, without a space, is a name that should not be broken across lines.
const ONE_WORD = /^\S{0,40}$/;

function textOfCell(column, value) {
  if (value === null) return "";
  return column.kind === "text" ? value : FORMATS[column.kind](value);
}

function cellOf(column, value, colour) {
  const text = textOfCell(column, value);
  if (column.kind === "text") {
    return element("td", { className: ONE_WORD.test(text) ? "word" : "" }, colour ? swatch(colour) : "", text);
  }
  const title = text && column.kind.startsWith("bytes") ? `${formatCount(value)} bytes` : "";
  return element("td", { className: "number", title }, text);
}

// The innermost call comes first, and the user's own code is in bold.
function framesRow(frames, columns) {
  const lines = frames.map(({ text, own }) => element("li", { className: own ? "own" : "" }, text));
  return element("tr", { className: "frames" }, element("td", { colSpan: columns }, element("ol", {}, ...lines)));
}

function definitionsOf(columns) {
  return columns.flatMap(({ title, meaning }) => [element("dt", {}, title), element("dd", {}, ...withCode(meaning))]);
}

export class Table {
  #filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  #count = hint();
  #more = element("button", {}, "Show more");
  #unchanged = element("button");
  #grid = element("table", { className: "grid" });
  #scroller = element("div", { className: "scroll", tabIndex: 0, role: "group", ariaLabel: "Rows" }, this.#grid);
  #definitions = element("dl");
  #keys;
  #content = null;
  #drawnState = null;

  constructor(parent, keys) {
    this.#keys = keys;
    this.#filter.oninput = () => this.#changeFromTheTop({ filter: this.#filter.value }, this.#filter);
    this.#more.onclick = () => keys.change({ rows: this.#limit * MORE_ROWS_FACTOR });
    this.#unchanged.onclick = () => keys.change({ unchanged: keys.text("unchanged") ? null : "on" });
    const key = element("details", { className: "key" }, element("summary", {}, "What the columns mean"));
    key.dataset.fold = `${parent.closest("[id]").id}-columns`;
    key.append(this.#definitions);
    parent.append(
      element("div", { className: "controls" }, this.#filter, this.#count, this.#more, this.#unchanged),
      this.#scroller,
      key,
    );
    keys.watch(() => {
      if (this.#content && !areSame(this.#state, this.#drawnState)) this.#draw();
    });
  }

  // `content` has the `columns` and the `rows`, and may say how many are `leftOut`, and what they all lie `within`.
  show(content) {
    this.#content = content;
    this.#definitions.replaceChildren(...definitionsOf(content.columns));
    this.#draw();
  }

  get #state() {
    return STATE_KEYS.map((key) => this.#keys.text(key));
  }

  get #limit() {
    return Math.max(ROWS_AT_ONCE, this.#keys.number("rows") ?? 0);
  }

  // The address names the column, after a minus if the largest comes first.
  get #order() {
    const sort = this.#keys.text("sort") ?? "";
    return sort.startsWith("-")
      ? { title: sort.slice(1), direction: "descending" }
      : { title: sort, direction: "ascending" };
  }

  #changeFromTheTop(changes, gesture) {
    this.#keys.change({ ...changes, rows: null }, gesture);
    this.#scroller.scrollTop = 0;
  }

  #draw() {
    this.#drawnState = this.#state;
    const { columns, rows } = this.#content;
    const typed = this.#keys.text("filter") ?? "";
    if (this.#filter.value !== typed) this.#filter.value = typed;
    const kept = filteredRows(this.#withoutUnchanged(rows, typed), typed, (row) => this.#textOf(row));
    const lines = [...this.#visible(kept, new Set(this.#keys.list("opened")), new Set(this.#keys.list("closed")))];
    const focused = this.#grid.contains(document.activeElement) ? document.activeElement.name : null;
    this.#more.hidden = lines.length <= this.#limit;
    this.#count.textContent = this.#summary(kept, lines.length);
    this.#grid.replaceChildren(
      element("thead", {}, element("tr", {}, ...columns.map((column) => this.#heading(column)))),
      element("tbody", {}, ...lines.slice(0, this.#limit).flatMap((line) => this.#rowsOf(line))),
    );
    [...this.#grid.querySelectorAll("button")].find(({ name }) => name === focused)?.focus({ preventScroll: true });
  }

  // A diff's rows that did not change are shown on request. A filter finds them too.
  #withoutUnchanged(rows, typed) {
    const changed = rows.filter(({ isUnchanged }) => !isUnchanged);
    const areShown = Boolean(this.#keys.text("unchanged"));
    this.#unchanged.hidden = changed.length === rows.length || Boolean(typed);
    this.#unchanged.textContent = `${areShown ? "Hide" : "Show"} ${formatCount(rows.length - changed.length)} unchanged`;
    return areShown || typed ? rows : changed;
  }

  #textOf(row) {
    return this.#content.columns.map((column, index) => textOfCell(column, row.cells[index])).join("\n");
  }

  #summary(kept, lines) {
    const { columns, leftOut, within } = this.#content;
    const counted = (count, one, many) => `${formatCount(count)} ${count === 1 ? one : many}`;
    const parts = [counted(lines, "row", "rows")];
    if (this.#filter.value.trim()) {
      const matches = matchesIn(kept);
      parts[0] = counted(matches.length, "match", "matches");
      const summed = columns.findIndex((column) => column.summed);
      const sum = d3.sum(matches, (row) => row.cells[summed] ?? 0);
      if (summed >= 0) parts.push(`${columns[summed].title} in all: ${FORMATS[columns[summed].kind](sum)}`);
    }
    if (within) parts.push(`only within ${within}`);
    if (lines > this.#limit) parts.push(`the first ${formatCount(this.#limit)} are shown`);
    if (leftOut) parts.push(`${formatCount(leftOut)} more are left out of the page`);
    return parts.join("; ");
  }

  *#visible(rows, opened, closed, above = []) {
    const isTree = above.length > 0 || rows.some((row) => row.children || row.frames);
    for (const row of this.#sorted(rows)) {
      const path = [...above, row.key ?? row.cells[0]];
      const key = path.join("\n");
      const isOpen = row.leadsToMatch || opened.has(key) || (Boolean(row.startsOpen) && !closed.has(key));
      yield { row, key, isOpen, isTree, depth: above.length };
      if (isOpen && row.children) yield* this.#visible(row.children, opened, closed, path);
    }
  }

  #sorted(rows) {
    const order = this.#order;
    const index = this.#content.columns.findIndex(({ title }) => title === order.title);
    if (index < 0) return rows;
    return [...rows].sort(({ cells: { [index]: one } }, { cells: { [index]: other } }) => {
      if (one === null || other === null) return (one === null) - (other === null);
      const ascending = typeof one === "string" ? one.localeCompare(other, "en", { numeric: true }) : one - other;
      return order.direction === "descending" ? -ascending : ascending;
    });
  }

  #heading({ title, kind, meaning }) {
    const ariaSort = this.#order.title === title ? this.#order.direction : "none";
    const descendsNext = ariaSort === "none" ? kind !== "text" : ariaSort === "ascending";
    const onclick = () => this.#changeFromTheTop({ sort: descendsNext ? `-${title}` : title });
    const button = element("button", { name: `sort by ${title}`, title: meaning.replaceAll("`", ""), onclick }, title);
    return element("th", { className: kind === "text" ? "" : "number", scope: "col", ariaSort }, button);
  }

  #rowsOf({ row, key, isOpen, isTree, depth }) {
    const { columns } = this.#content;
    const cells = columns.map((column, index) => cellOf(column, row.cells[index], row.colours?.[index]));
    if (isTree) {
      cells[0].classList.add("branch");
      cells[0].style.setProperty("--depth", depth);
    }
    // A row that is shown only for what lies under it stays open.
    if ((row.children || row.frames) && !row.leadsToMatch) {
      const onclick = () => this.#setOpen(key, !isOpen);
      cells[0].append(element("button", { name: key, ariaExpanded: String(isOpen), onclick }, ...cells[0].childNodes));
    }
    const line = element("tr", { className: row.leadsToMatch ? "context" : "" }, ...cells);
    const frames = isOpen ? row.frames : row.matchingFrames;
    return frames ? [line, framesRow(frames, columns.length)] : [line];
  }

  #setOpen(key, isOpen) {
    const [opened, closed] = ["opened", "closed"].map((list) => this.#keys.list(list).filter((one) => one !== key));
    (isOpen ? opened : closed).push(key);
    this.#keys.change({ opened, closed }, this.#grid);
  }
}
