// What was alive at one row of a timeline, as a tree for a flame graph and as the rows of a table.
//
// A "group" is the `size` and the number of `blocks` that share a reference, a category, a module and a stack.

const NO_MODULE = ["(no module)"];
const NO_REFERENCE = "(no known reference)";
// A reference such as model.layers[*].weight is cut before each attribute and each index.
const BEFORE_ATTRIBUTE_OR_INDEX = /(?=[.[])(?![^[]*'\])/;
const LOST_EVENTS = "(events that the capture lost)";
// A module is open at first if it holds this share of what the modules beside it do, so that wrappers hide nothing.
const OPEN_FROM_SHARE = 0.4;
const CATEGORY_COLUMN = {
  title: "category",
  kind: "text",
  meaning: "What the memory is. `tracekit explain` describes each.",
};
const NAME_COLUMNS = {
  category: [CATEGORY_COLUMN],
  holder: [
    {
      title: "holder",
      kind: "text",
      meaning: "The reference that kept it when the recorder looked. A block that was not alive then has none.",
    },
    CATEGORY_COLUMN,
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
    CATEGORY_COLUMN,
  ],
};
const FIGURE_COLUMNS = [
  { title: "size", kind: "bytes", summed: true, meaning: "The bytes alive at the chosen instant." },
  { title: "share", kind: "share", meaning: "That size as a share of all that was allocated then." },
  { title: "blocks", kind: "count", meaning: "How many allocations make it up." },
];
const ROW_MAKERS = { category: categoryRows, holder: holderRows, module: moduleRows, stack: siteRows };
const CULPRIT_COLUMN = { title: "culprit", kind: "bytes", meaning: "The part of the size that the verdict blames." };

export function groupsAliveAt(timeline, row, onlyCulprit = false) {
  const { first, length, size, holder } = timeline.blocks;
  const sizes = new Float64Array(timeline.holders.length);
  const counts = new Uint32Array(timeline.holders.length);
  for (let block = d3.bisectRight(first, row) - 1; block >= 0; block--) {
    if (first[block] + length[block] <= row) continue;
    sizes[holder[block]] += size[block];
    counts[holder[block]] += 1;
  }
  const groups = timeline.holders.flatMap((shared, index) => {
    if (!counts[index]) return [];
    const { site, all, brief } = timeline.stacks[shared.stack];
    const [frames, briefFrames] = [all, brief].map((numbers) => numbers.map((number) => timeline.frames[number]));
    const module = timeline.modules[shared.module] ?? NO_MODULE;
    return [{ ...shared, site, frames, briefFrames, module, size: sizes[index], blocks: counts[index] }];
  });
  const all = [...groups, ...unaccountedGroups(timeline, row, groups)];
  const coloured = all.map((group) => ({ ...group, colour: timeline.colourOf(group.category) }));
  return onlyCulprit ? coloured.filter(({ blamed }) => blamed) : coloured;
}

// Where a category's blocks do not add up to its total, the total is trusted and the difference becomes a group.
function unaccountedGroups(timeline, row, groups) {
  const byCategory = d3.group(groups, ({ category }) => category);
  const site = timeline.nodes ? null : LOST_EVENTS;
  return timeline.categories.flatMap(({ name, levels }) => {
    const size = levels[row] - d3.sum(byCategory.get(name) ?? [], (group) => group.size);
    return size ? [{ category: name, site, frames: [], briefFrames: [], module: NO_MODULE, size, blocks: 0 }] : [];
  });
}

// A step of a path has a `name` to show, and a `key` that is the same in two runs of one program.
function stepOf(name) {
  return { key: name, name };
}

// Returns the steps from the root of a tree down to a group.
export function pathOf(group, by, everyFrame) {
  const category = { ...stepOf(group.category), colour: group.colour };
  if (by === "module") return [...group.module.map(stepOf), category];
  if (by === "holder") {
    return [...(group.reference?.split(BEFORE_ATTRIBUTE_OR_INDEX) ?? [NO_REFERENCE]).map(stepOf), category];
  }
  if (by === "category") return group.site ? [category, stepOf(group.site)] : [category];
  const frames = [...(everyFrame ? group.frames : group.briefFrames)].reverse();
  const withoutStack = [group.site, group.operator].filter(Boolean).map(stepOf);
  return [...(frames.length ? frames : withoutStack), category];
}

// Returns a node for each distinct first step of the groups' `path`s, and so on down, the heaviest first.
// A node's `size` is the sum of its children's. Its `weight` is that sum with no signs.
export function treeOf(groups, depth = 0) {
  const deeper = groups.filter(({ path }) => path.length > depth);
  const nodes = [...d3.group(deeper, ({ path }) => path[depth].name).values()].map((members) => {
    const size = d3.sum(members, (group) => group.size);
    const children = treeOf(members, depth + 1);
    const weight = children.length ? d3.sum(children, (child) => child.weight) : Math.abs(size);
    return { ...members[0].path[depth], groups: members, size, weight, children };
  });
  return nodes.sort((one, other) => other.weight - one.weight);
}

// Returns the `columns` and `rows` that a Table shows.
export function aliveTable(groups, { timeline, row, by }) {
  const figuresOf = (members) => {
    const size = d3.sum(members, (group) => group.size);
    const blamed = d3.sum(members, (group) => (group.blamed ? group.size : 0));
    const blocks = d3.sum(members, (group) => group.blocks);
    return [size, size / (timeline.allocated[row] || 1), blocks || null, blamed || null];
  };
  const rows = ROW_MAKERS[by](groups, figuresOf);
  const figures = timeline.nodes ? FIGURE_COLUMNS.slice(0, 2) : FIGURE_COLUMNS;
  return { columns: [...NAME_COLUMNS[by], ...figures, ...(timeline.hasCulprit ? [CULPRIT_COLUMN] : [])], rows };
}

// Returns a [key, members] pair for each distinct key of the groups.
function largestFirst(groups, keyOf) {
  return d3.sort(d3.group(groups, keyOf), ([, members]) => -d3.sum(members, ({ size }) => size));
}

// The sites under a category are those that the flame graph shows, so that the filter finds them.
function categoryRows(groups, figuresOf) {
  const siteRowsOf = (members) =>
    largestFirst(members, ({ site }) => site).map(([site, own]) => ({ cells: [site, ...figuresOf(own)] }));
  return largestFirst(groups, ({ category }) => category).map(([category, members]) => ({
    cells: [category, ...figuresOf(members)],
    colours: [members[0].colour],
    children: members[0].site ? siteRowsOf(members) : null,
  }));
}

function holderRows(groups, figuresOf) {
  return largestFirst(groups, ({ reference, category }) => `${reference} ${category}`).map(([key, members]) => ({
    key,
    cells: [members[0].reference ?? NO_REFERENCE, members[0].category, ...figuresOf(members)],
    colours: [null, members[0].colour],
  }));
}

function moduleRows(groups, figuresOf) {
  const rowsOf = (nodes) => {
    const total = d3.sum(nodes, ({ size }) => size);
    return nodes.map(({ name, colour, size, groups: members, children }) => ({
      cells: [name, ...figuresOf(members)],
      colours: [colour],
      children: children.length ? rowsOf(children) : null,
      startsOpen: size >= OPEN_FROM_SHARE * total,
    }));
  };
  return rowsOf(treeOf(groups.map((group) => ({ ...group, path: pathOf(group, "module") }))));
}

// These are the rows of "Largest allocation sites", with the same figures.
function siteRows(groups, figuresOf) {
  return largestFirst(groups, ({ site, category }) => `${site} ${category}`).map(([key, members]) => {
    const rowOf = (name, own) => ({
      cells: [name, own[0].category, ...figuresOf(own)],
      colours: [null, own[0].colour],
    });
    const framesOf = ([{ frames }]) => (frames.length ? frames : null);
    const stacks = largestFirst(members, ({ stack, operator }) => `${stack} ${operator}`);
    if (stacks.length === 1 && !members[0].operator) {
      return { key, ...rowOf(members[0].site, members), frames: framesOf(members) };
    }
    const children = stacks.map(([stack, own]) => ({
      key: stack,
      ...rowOf(nameOfStack(own[0], members), own),
      frames: framesOf(own),
    }));
    return { key, ...rowOf(members[0].site, members), children };
  });
}

// Names a stack by the frames that the other stacks of its site do not all have, or else by its operator.
function nameOfStack({ frames, briefFrames, operator }, others) {
  const isOwn = (frame) => !others.every((other) => other.frames.includes(frame));
  const own = briefFrames.some(isOwn) ? briefFrames.filter(isOwn) : frames.filter(isOwn);
  const names = own.slice(0, 2).map(({ name }) => name);
  if (names.length) return `through ${names.join(" \u2190 ")}`;
  return operator ?? "(the rest)";
}
