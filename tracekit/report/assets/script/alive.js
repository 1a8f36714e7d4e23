// What was alive at one row of a timeline, and the trees that it forms.
//
// A "holding" is the `size` and the number of `blocks` that share a reference, a category, a module and a stack.

import { grouped, lastUpTo, sumOf } from "./lists.js";

const NO_MODULE = ["(no module)"];
export const NO_REFERENCE = "(no known reference)";
// A path such as model.layers[*].weight is cut before each attribute and each index.
const BEFORE_A_LINK = /(?=[.[])(?![^[]*'\])/;
const LOST = "(events that the capture lost)";

export function holdingsAt(timeline, row, onlyCulprit = false) {
  const { first, length, size, holder } = timeline.blocks;
  const sizes = new Float64Array(timeline.holders.length);
  const counts = new Uint32Array(timeline.holders.length);
  for (let block = lastUpTo(first, row); block >= 0; block--) {
    if (first[block] + length[block] <= row) continue;
    sizes[holder[block]] += size[block];
    counts[holder[block]] += 1;
  }
  const holdings = timeline.holders.flatMap((held, index) => {
    if (!counts[index]) return [];
    const { site, all, brief } = timeline.stacks[held.stack];
    const [frames, briefFrames] = [all, brief].map((numbers) => numbers.map((number) => timeline.frames[number]));
    const module = timeline.modules[held.module] ?? NO_MODULE;
    return [{ ...held, site, frames, briefFrames, module, size: sizes[index], blocks: counts[index] }];
  });
  const all = [...holdings, ...remainders(timeline, row, holdings)];
  const coloured = all.map((holding) => ({ ...holding, colour: timeline.colourOf(holding.category) }));
  return onlyCulprit ? coloured.filter(({ blamed }) => blamed) : coloured;
}

// The allocator's totals rule. Where the blocks disagree with them, the difference is shown, so that all adds up.
function remainders(timeline, row, holdings) {
  const byCategory = grouped(holdings, ({ category }) => category);
  const site = timeline.nodes ? null : LOST;
  return timeline.categories.flatMap(({ name, levels }) => {
    const size = levels[row] - sumOf(byCategory.get(name) ?? [], (holding) => holding.size);
    return size ? [{ category: name, site, frames: [], briefFrames: [], module: NO_MODULE, size, blocks: 0 }] : [];
  });
}

// A step of a path has a `name` to show, and a `key` that is the same in two runs of one program.
function stepOf(name) {
  return { key: name, name };
}

// Returns the steps from the root of a tree down to a holding.
export function pathOf(holding, by, everyFrame) {
  const category = { ...stepOf(holding.category), colour: holding.colour };
  if (by === "module") return [...holding.module.map(stepOf), category];
  if (by === "holder") return [...(holding.reference?.split(BEFORE_A_LINK) ?? [NO_REFERENCE]).map(stepOf), category];
  if (by === "category") return holding.site ? [category, stepOf(holding.site)] : [category];
  const frames = [...(everyFrame ? holding.frames : holding.briefFrames)].reverse();
  const withoutStack = [holding.site, holding.operator].filter(Boolean).map(stepOf);
  return [...(frames.length ? frames : withoutStack), category];
}

// Returns a node for each distinct first step of the holdings' `path`s, and so on down, the heaviest first.
// A node's `size` is the sum of its children's. Its `weight` is that sum with no signs.
export function treeOf(holdings, depth = 0) {
  const deeper = holdings.filter(({ path }) => path.length > depth);
  const nodes = [...grouped(deeper, ({ path }) => path[depth].name).values()].map((held) => {
    const size = sumOf(held, (holding) => holding.size);
    const children = treeOf(held, depth + 1);
    const weight = children.length ? sumOf(children, (child) => child.weight) : Math.abs(size);
    return { ...held[0].path[depth], holdings: held, size, weight, children };
  });
  return nodes.sort((one, other) => other.weight - one.weight);
}
