// What was alive at one row of a timeline, as the columns and rows of a table.

const FIGURES = [
  { name: "size", kind: "bytes", summed: true },
  { name: "share", kind: "share" },
  { name: "blocks", kind: "count" },
];

class Alive {
  constructor(data) {
    const colours = new Map(data.categories.map(({ name, colour }) => [name, colour]));
    const labelled = (name) => [swatch(colours.get(name) ?? "none"), name];
    const category = { name: "category", kind: "text", draw: labelled };
    const stack = { name: "stack", kind: "text", wraps: true, draw: (site, row) => [this.stack(site, row.at(-1))] };
    this.data = data;
    this.columns = {
      category: [category, ...FIGURES],
      module: [{ name: "module", kind: "text" }, category, ...FIGURES],
      stack: [stack, category, ...FIGURES],
    };
  }

  // Bytes and blocks by the key that `keyOf` gives their category, module, stack and operator.
  sums(row, keyOf) {
    const { blocks, holders } = this.data;
    const sums = new Map();
    for (let block = 0, born = countUpTo(blocks.first, row); block < born; block++) {
      if (blocks.first[block] + blocks.length[block] <= row) continue;
      const holder = holders[blocks.holder[block]];
      const key = keyOf(holder);
      if (!sums.has(key)) sums.set(key, { holder, size: 0, count: 0 });
      sums.get(key).size += blocks.size[block];
      sums.get(key).count += 1;
    }
    return sums;
  }

  at(row, by) {
    const { allocated, categories, stacks, frames } = this.data;
    const figures = (size, count) => [size, size / (allocated[row] || 1), count];
    let rows;
    if (by === "category") {
      const sums = this.sums(row, ([category]) => category);
      const present = categories.filter(({ levels }) => levels[row]);
      rows = present.map(({ name, levels }) => [name, ...figures(levels[row], sums.get(name)?.count ?? null)]);
    } else {
      const place = ([, module, stack, operator]) => (by === "module" ? module : `${stack} ${operator}`);
      const sums = this.sums(row, (holder) => `${holder[0]} ${place(holder)}`);
      rows = [...sums.values()].map(({ holder: [category, module, stack, operator], size, count }) => {
        if (by === "module") return [module ?? "(no module known)", category, ...figures(size, count)];
        const [site, numbers] = stacks[stack];
        const calls = numbers.map((number) => frames[number]);
        const searched = calls.map(([text]) => text).join("\n");
        return [site || calls[0]?.[0] || operator || "(no stack)", category, ...figures(size, count), searched, calls];
      });
    }
    const size = by === "category" ? 1 : 2;
    return { columns: this.columns[by], rows: rows.sort((a, b) => b[size] - a[size]) };
  }

  // Innermost call first, with the user's own code in bold. Drawn only once it is opened.
  stack(site, calls) {
    if (!calls.length) return site;
    const list = element("ol");
    const lines = () => calls.map(([text, own]) => element("li", { className: own ? "own" : "" }, text));
    return element("details", { ontoggle: () => list.replaceChildren(...lines()) }, element("summary", {}, site), list);
  }
}
