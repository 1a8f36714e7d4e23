// The flame graph of a diff: what B holds at its chosen instant, less what A holds at its own.

import { Keys } from "./address.js";
import { groupsAliveAt, pathOf, treeOf } from "./alive.js";
import { GroupingButtons } from "./controls.js";
import { instantInWords } from "./explorer.js";
import { BY_CHANGE, Flame } from "./flame.js";
import { areSame } from "./numbers.js";

const MOST_LINES_NAMED = 3;

// Returns the lines at which each function of a run allocates or calls, by the function's key.
function linesByFunction({ frames }) {
  const linesOf = (alike) => d3.sort(new Set(alike.map(({ line }) => line)));
  return d3.rollup(Object.values(frames), linesOf, ({ key }) => key);
}

// Returns a function that names a step of a path alike in both runs. A line that an edit moved is no change, so the
// lines of a function that only A has share a box with those that only B has.
function namerOf(timelines) {
  const [inA, inB] = timelines.map(linesByFunction);
  const listed = (lines) => lines.slice(0, MOST_LINES_NAMED).join(", ") + (lines[MOST_LINES_NAMED] ? ", \u2026" : "");
  return ({ key, name, line }) => {
    const [before, after] = [inA.get(key) ?? [], inB.get(key) ?? []];
    const [onlyBefore, onlyAfter] = [[...d3.difference(before, after)], [...d3.difference(after, before)]];
    const mayHaveMoved = onlyBefore.length && onlyAfter.length && !(before.includes(line) && after.includes(line));
    return mayHaveMoved ? `${key}:${listed(onlyBefore)} in A and ${listed(onlyAfter)} in B` : name;
  };
}

export function showDifference(root, address, explorers) {
  const keys = new Keys(address, root, "change.");
  const grouping = new GroupingButtons(root, keys);
  const flame = new Flame(root.querySelector(".flame"), BY_CHANGE, keys);
  let drawnInputs = null;
  address.watch(async () => {
    const views = await Promise.all(explorers.map((explorer) => explorer.view()));
    const [by, everyFrame] = [grouping.by("stack"), grouping.isOn("frames")];
    const inputs = [...views.map(({ row }) => row), by, everyFrame, keys.text("drill")];
    if (areSame(inputs, drawnInputs)) return;
    drawnInputs = inputs;
    const nameOf = namerOf(views.map(({ timeline }) => timeline));
    const groups = views.flatMap(({ timeline, row }, side) =>
      groupsAliveAt(timeline, row).map((group) => {
        const path = pathOf(group, by, everyFrame).map((step) => ({ ...step, name: nameOf(step) }));
        return { ...group, path, isAfter: side === 1, size: side === 1 ? group.size : -group.size };
      }),
    );
    const tree = treeOf(groups);
    const [before, after] = views.map(instantInWords);
    root.querySelector(".sides").textContent = `B ${after}, less A ${before}.`;
    grouping.draw(by);
    flame.show(tree.some(({ weight }) => weight) ? "allocated" : "nothing differs", groups, tree);
  });
}
