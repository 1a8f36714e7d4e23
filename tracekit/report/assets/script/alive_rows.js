// What was alive at an instant, as the columns and rows of a table.

import { NO_REFERENCE, pathOf, treeOf } from "./alive.js";
import { grouped, sumOf } from "./lists.js";

// A module is open at first if it holds this share of what the modules beside it do, so that wrappers hide nothing.
const OPEN_FROM_SHARE = 0.4;
const CATEGORY = { title: "category", kind: "text", meaning: "What the memory is. `tracekit explain` describes each." };
const NAMES = {
  category: [CATEGORY],
  holder: [
    {
      title: "holder",
      kind: "text",
      meaning: "The reference that kept it when the recorder looked. A block that was not alive then has none.",
    },
    CATEGORY,
  ],
  module: [
    {
      title: "module",
      kind: "text",
      meaning: "The module that allocated it, or whose work backward undoes. A module sums the rows under it.",
    },
  ],
  stack: [
    {
      title: "site",
      kind: "text",
      meaning: "The line that allocated it, and your line that led there. It sums the different stacks under it.",
    },
    CATEGORY,
  ],
};
const FIGURES = [
  { title: "size", kind: "bytes", summed: true, meaning: "The bytes alive at the chosen instant." },
  { title: "share", kind: "share", meaning: "That size as a share of all that was allocated then." },
  { title: "blocks", kind: "count", meaning: "How many allocations make it up." },
];
const ROWS = { category: categoryRows, holder: holderRows, module: moduleRows, stack: siteRows };
const BLAMED = { title: "culprit", kind: "bytes", meaning: "The part of the size that the verdict blames." };

export function aliveTable(holdings, { timeline, row, by }) {
  const figuresOf = (held) => {
    const size = sumOf(held, (holding) => holding.size);
    const blamed = sumOf(held, (holding) => (holding.blamed ? holding.size : 0));
    return [size, size / (timeline.allocated[row] || 1), sumOf(held, ({ blocks }) => blocks) || null, blamed || null];
  };
  const rows = ROWS[by](holdings, figuresOf);
  const figures = timeline.nodes ? FIGURES.slice(0, 2) : FIGURES;
  return { columns: [...NAMES[by], ...figures, ...(timeline.culprit ? [BLAMED] : [])], rows };
}

function largestFirst(holdings, keyOf) {
  const sizeOf = (held) => sumOf(held, ({ size }) => size);
  return [...grouped(holdings, keyOf)].sort(([, one], [, other]) => sizeOf(other) - sizeOf(one));
}

function categoryRows(holdings, figuresOf) {
  return largestFirst(holdings, ({ category }) => category).map(([category, held]) => ({
    cells: [category, ...figuresOf(held)],
    colours: [held[0].colour],
  }));
}

function holderRows(holdings, figuresOf) {
  return largestFirst(holdings, ({ reference, category }) => `${reference} ${category}`).map(([key, held]) => ({
    key,
    cells: [held[0].reference ?? NO_REFERENCE, held[0].category, ...figuresOf(held)],
    colours: [null, held[0].colour],
  }));
}

function moduleRows(holdings, figuresOf) {
  const rowsOf = (nodes) => {
    const total = sumOf(nodes, ({ size }) => size);
    return nodes.map(({ name, colour, size, holdings: held, children }) => ({
      cells: [name, ...figuresOf(held)],
      colours: [colour],
      children: children.length ? rowsOf(children) : null,
      startsOpen: size >= OPEN_FROM_SHARE * total,
    }));
  };
  return rowsOf(treeOf(holdings.map((holding) => ({ ...holding, path: pathOf(holding, "module") }))));
}

// These are the rows of "Largest allocation sites", with the same figures.
function siteRows(holdings, figuresOf) {
  return largestFirst(holdings, ({ site, category }) => `${site} ${category}`).map(([key, held]) => {
    const rowOf = (name, own) => ({
      cells: [name, own[0].category, ...figuresOf(own)],
      colours: [null, own[0].colour],
    });
    const framesOf = ([{ frames }]) => (frames.length ? frames : null);
    const stacks = largestFirst(held, ({ stack, operator }) => `${stack} ${operator}`);
    if (stacks.length === 1 && !held[0].operator) return { key, ...rowOf(held[0].site, held), frames: framesOf(held) };
    const children = stacks.map(([stack, own]) => ({
      key: stack,
      ...rowOf(distinction(own[0], held), own),
      frames: framesOf(own),
    }));
    return { key, ...rowOf(held[0].site, held), children };
  });
}

// Names a stack by the frames that the other stacks of its site do not all have, or else by its operator.
function distinction({ frames, briefFrames, operator }, others) {
  const isOwn = (frame) => !others.every((other) => other.frames.includes(frame));
  const own = briefFrames.some(isOwn) ? briefFrames.filter(isOwn) : frames.filter(isOwn);
  if (own.length)
    return `through ${own
      .slice(0, 2)
      .map(({ name }) => name)
      .join(" <- ")}`;
  return operator ?? "(the rest)";
}
