// A table that sorts and filters, and whose rows may form a tree.
//
// A column has a `title`, a `kind` and a `meaning`. A row has `cells`, and may have `children` or `frames` to open,
// `startsOpen`, and `colours` for the swatches of its cells. Its `key` tells it from its siblings.

import { element, hint, swatch } from "./dom.js";
import { FORMATS, formatCount } from "./format.js";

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
  return columns.flatMap(({ title, meaning }) => [element("dt", {}, title), element("dd", {}, meaning)]);
}

// A number must match whole, so that "Layer_1" does not find Layer_10, nor "64" a size of 1.64 GiB.
function patternOf(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const before = /^\d/.test(word) ? "(?<!\\d[.,]?)" : "";
  const after = /\d$/.test(word) && !/\d\.\d+$/.test(word) ? "(?![.,]?\\d)" : "";
  return new RegExp(before + literal + after, "i");
}

// A row matches by its own text and the names of the rows above it. A match keeps all the rows under it.
function matchingRows(rows, patterns, textOf, above = "") {
  return rows.flatMap((row) => {
    const text = `${above}\n${textOf(row)}`;
    if (patterns.every((pattern) => pattern.test(text))) return [{ ...row, matches: true }];
    const children = matchingRows(row.children ?? [], patterns, textOf, `${above}\n${row.cells[0]}`);
    return children.length ? [{ ...row, children, leadsToMatch: true }] : [];
  });
}

// Keeps the rows that hold the words as typed, such as "layer 2", or if none does, those that hold every word.
function filteredRows(rows, typed, textOf) {
  const words = typed.split(/\s+/).filter(Boolean);
  if (!words.length) return rows;
  const byPhrase = matchingRows(rows, [patternOf(words.join(" "))], textOf);
  return byPhrase.length ? byPhrase : matchingRows(rows, words.map(patternOf), textOf);
}

function matchesIn(rows) {
  return rows.flatMap((row) => (row.matches ? [row] : matchesIn(row.children ?? [])));
}

export class Table {
  #filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  #count = hint();
  #more = element("button", {}, "Show more");
  #grid = element("table", { className: "grid" });
  #scroller = element("div", { className: "scroll", tabIndex: 0, role: "group", ariaLabel: "Rows" }, this.#grid);
  #definitions = element("dl");
  // These outlast the rows, so that what the reader opened or sorted stays so at the next instant.
  #opened = new Map();
  #order = null;
  #limit = ROWS_AT_ONCE;
  #content = null;

  constructor(parent) {
    this.#filter.oninput = () => this.#drawFromTheTop();
    this.#more.onclick = () => {
      this.#limit *= MORE_ROWS_FACTOR;
      this.#draw();
    };
    parent.append(
      element("div", { className: "controls" }, this.#filter, this.#count, this.#more),
      this.#scroller,
      element("details", { className: "key" }, element("summary", {}, "What the columns mean"), this.#definitions),
    );
  }

  show(content) {
    this.#content = content;
    this.#definitions.replaceChildren(...definitionsOf(content.columns));
    this.#draw();
  }

  #drawFromTheTop() {
    this.#limit = ROWS_AT_ONCE;
    this.#draw();
    this.#scroller.scrollTop = 0;
  }

  #draw() {
    const { columns, rows } = this.#content;
    const kept = filteredRows(rows, this.#filter.value, (row) => this.#textOf(row));
    const lines = [...this.#visible(kept)];
    const focused = this.#grid.contains(document.activeElement) ? document.activeElement.name : null;
    this.#more.hidden = lines.length <= this.#limit;
    this.#count.textContent = this.#summary(kept, lines.length);
    this.#grid.replaceChildren(
      element("thead", {}, element("tr", {}, ...columns.map((column) => this.#heading(column)))),
      element("tbody", {}, ...lines.slice(0, this.#limit).flatMap((line) => this.#rowsOf(line))),
    );
    [...this.#grid.querySelectorAll("button")].find(({ name }) => name === focused)?.focus({ preventScroll: true });
  }

  #textOf(row) {
    const cells = this.#content.columns.map((column, index) => textOfCell(column, row.cells[index]));
    return [...cells, ...(row.frames ?? []).map(({ text }) => text)].join("\n");
  }

  #summary(kept, lines) {
    const { columns, leftOut } = this.#content;
    const counted = (count, one, many) => `${formatCount(count)} ${count === 1 ? one : many}`;
    const parts = [counted(lines, "row", "rows")];
    if (this.#filter.value.trim()) {
      const matches = matchesIn(kept);
      parts[0] = counted(matches.length, "match", "matches");
      const summed = columns.findIndex((column) => column.summed);
      const sum = d3.sum(matches, (row) => row.cells[summed] ?? 0);
      if (summed >= 0) parts.push(`${columns[summed].title} in all: ${FORMATS[columns[summed].kind](sum)}`);
    }
    if (lines > this.#limit) parts.push(`the first ${formatCount(this.#limit)} are shown`);
    if (leftOut) parts.push(`${formatCount(leftOut)} more are left out of the page`);
    return parts.join("; ");
  }

  *#visible(rows, above = []) {
    const isTree = above.length > 0 || rows.some((row) => row.children || row.frames);
    for (const row of this.#sorted(rows)) {
      const path = [...above, row.key ?? row.cells[0]];
      const key = path.join("\n");
      const isOpen = row.leadsToMatch || (this.#opened.get(key) ?? Boolean(row.startsOpen));
      yield { row, key, isOpen, isTree, depth: above.length };
      if (isOpen && row.children) yield* this.#visible(row.children, path);
    }
  }

  #sorted(rows) {
    const index = this.#content.columns.findIndex(({ title }) => title === this.#order?.title);
    if (index < 0) return rows;
    return [...rows].sort(({ cells: { [index]: one } }, { cells: { [index]: other } }) => {
      if (one === null || other === null) return (one === null) - (other === null);
      const ascending = typeof one === "string" ? one.localeCompare(other, "en", { numeric: true }) : one - other;
      return this.#order.direction === "descending" ? -ascending : ascending;
    });
  }

  #heading({ title, kind, meaning }) {
    const ariaSort = this.#order?.title === title ? this.#order.direction : "none";
    const first = kind === "text" ? "ascending" : "descending";
    const onclick = () => {
      this.#order = { title, direction: { none: first, ascending: "descending", descending: "ascending" }[ariaSort] };
      this.#drawFromTheTop();
    };
    const button = element("button", { name: `sort by ${title}`, title: meaning, onclick }, title);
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
      const onclick = () => {
        this.#opened.set(key, !isOpen);
        this.#draw();
      };
      cells[0].append(element("button", { name: key, ariaExpanded: String(isOpen), onclick }, ...cells[0].childNodes));
    }
    const line = element("tr", { className: row.leadsToMatch ? "context" : "" }, ...cells);
    return isOpen && row.frames ? [line, framesRow(row.frames, columns.length)] : [line];
  }
}
