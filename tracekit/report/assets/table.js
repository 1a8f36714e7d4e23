// A table that sorts and filters. A column has a name, a kind, and perhaps its own way to draw a cell.

const ROWS_AT_ONCE = 100;
const FORMATS = {
  bytes: formatBytes,
  count: formatCount,
  ms: (ms) => ms.toFixed(2),
  share: (share) => `${(100 * share).toFixed(1)}%`,
};

class Table {
  constructor(parent) {
    this.filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
    this.count = element("span", { className: "hint" });
    this.more = element("button", {}, "Show more");
    this.grid = element("table", { className: "grid" });
    this.filter.oninput = () => this.draw();
    this.more.onclick = () => this.draw(this.limit * 5);
    parent.append(
      element("div", { className: "controls" }, this.filter, this.count, this.more),
      element("div", { className: "scroll" }, this.grid),
    );
  }

  // A row may go on past the columns with text that only the filter reads.
  show({ columns, rows, leftOut = 0 }) {
    if (columns !== this.columns) this.order = null;
    Object.assign(this, { columns, rows, leftOut });
    this.draw();
  }

  sortBy(index) {
    const largestFirst = this.columns[index].kind !== "text";
    this.order = { index, descending: this.order?.index === index ? !this.order.descending : largestFirst };
    this.draw();
    this.grid.querySelectorAll("th button")[index].focus();
  }

  compare(a, b) {
    const [x, y] = [a[this.order.index], b[this.order.index]];
    if (x === null || y === null) return (x === null) - (y === null);
    const ascending = typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y;
    return this.order.descending ? -ascending : ascending;
  }

  draw(limit = ROWS_AT_ONCE) {
    const words = this.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const has = (row, word) => row.some((cell) => typeof cell === "string" && cell.toLowerCase().includes(word));
    const rows = this.rows.filter((row) => words.every((word) => has(row, word)));
    if (this.order) rows.sort((a, b) => this.compare(a, b));
    const shown = rows.slice(0, limit);
    const total = this.rows.length + this.leftOut;
    this.limit = limit;
    this.more.hidden = shown.length === rows.length;
    this.count.textContent = `${formatCount(shown.length)} of ${formatCount(total)} rows`;
    const summed = this.columns.findIndex((column) => column.summed);
    if (summed >= 0 && words.length) {
      this.count.textContent += `; the matches hold ${formatBytes(rows.reduce((sum, row) => sum + row[summed], 0))}`;
    }
    const line = (row) => element("tr", {}, ...this.columns.map((column, i) => this.cell(column, row[i], row)));
    this.grid.replaceChildren(
      element("thead", {}, element("tr", {}, ...this.columns.map((column, i) => this.heading(column, i)))),
      element("tbody", {}, ...shown.map(line)),
    );
  }

  heading(column, index) {
    const name = column.name.replace(/_bytes$/, "").replace(/_ms$/, " (ms)").replace(/^backward_/, "backward ");
    const button = element("button", { onclick: () => this.sortBy(index) }, name);
    const ariaSort = this.order?.index !== index ? "none" : this.order.descending ? "descending" : "ascending";
    return element("th", { className: column.kind === "text" ? "" : "number", ariaSort }, button);
  }

  cell(column, value, row) {
    if (column.kind === "text") {
      const className = !column.wraps && /^\S{0,28}$/.test(value) ? "word" : "";
      return element("td", { className }, ...(column.draw?.(value, row) ?? [value ?? ""]));
    }
    if (value === null) return element("td");
    const title = column.kind === "bytes" ? `${formatCount(value)} bytes` : "";
    return element("td", { className: "number", title }, FORMATS[column.kind](value));
  }
}
