// An "explorer" is a timeline's chart with what was alive at its chosen instant. `explorer.html` has the markup.
// The page of a diff has two, and a flame graph of the difference between them.

import { aliveTable, groupsAliveAt, pathOf, treeOf } from "./alive.js";
import { Chart } from "./chart.js";
import { GroupingButtons } from "./controls.js";
import { BY_CHANGE, BY_SIZE, Flame } from "./flame.js";
import { formatBytes } from "./format.js";
import { payloadsIn } from "./payload.js";
import { Table } from "./table.js";
import { Timeline } from "./timeline.js";
import { rowAfterKey, ViewState } from "./view.js";

// Each key multiplies the width of the view by this.
const ZOOM_KEYS = { "+": 0.5, "=": 0.5, "-": 2, 0: Number.POSITIVE_INFINITY };

function instantInWords({ timeline, row }) {
  const landmarks = { [timeline.peak]: " (the peak)", [timeline.failure]: " (the failure)" };
  const landmark = !timeline.isDump && landmarks[timeline.events[row]];
  return timeline.describe(row) + (landmark || "");
}

// Returns the caveat that is shown beside the buttons that group memory.
function remarkOn({ timeline, by }, groups) {
  if (by === "holder") return "A block has a holder if it was alive when the recorder looked, as at a failure.";
  if (by !== "module") return "";
  const inferred = d3.sum(groups, ({ isModuleInferred, size }) => (isModuleInferred ? size : 0));
  if (!inferred) return timeline.moduleRemark;
  return `${formatBytes(inferred)} were allocated outside the trace. Their modules are inferred from a traced step.`;
}

export class Explorer {
  #root;
  #devices;
  #viewState;
  #grouping;
  #timelineOf;
  #chart;
  #flame;
  #table;
  #view = null;
  #aliveInputs = null;

  constructor(root, address, devices) {
    const { prefix, opensAt, top } = root.dataset;
    [this.#root, this.#devices] = [root, devices];
    this.#viewState = new ViewState(address, {
      section: root.closest("section").id,
      prefix,
      opensAt,
      top: Number(top),
    });
    this.#grouping = new GroupingButtons(root, address, prefix);
    this.#timelineOf = payloadsIn(root, (data) => new Timeline(data));
    this.#flame = new Flame(this.#find(".flame"), BY_SIZE);
    this.#table = new Table(this.#find(".alive"));
    this.#chart = new Chart(this.#find(".history"), this.#pointerActions());
    this.#listenToKeysAndButtons();
    address.watch(() => this.#draw());
  }

  #find(selector) {
    return this.#root.querySelector(selector);
  }

  #pointerActions() {
    // The first click of a double click cannot be told from a single one, so it is undone afterwards.
    let beforeClick = null;
    return {
      choose: (row) => {
        beforeClick = { row: this.#view.row, gesture: Symbol("click") };
        this.#viewState.choose(this.#view, row, beforeClick.gesture);
      },
      undoChoiceAndShowAll: () => {
        const { row, gesture } = beforeClick ?? this.#view;
        this.#viewState.showAllAt(this.#view, row, gesture);
      },
      showBetween: (from, to) => this.#viewState.showBetween(this.#view, from, to),
    };
  }

  #listenToKeysAndButtons() {
    this.#find(".chart svg").onkeydown = (event) => {
      // With these held, a key is the browser's own: Back, find, or the page's zoom.
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      const row = rowAfterKey(event, this.#view);
      if (row !== null) this.#viewState.choose(this.#view, row, "keys");
      else if (event.key in ZOOM_KEYS) this.#viewState.zoom(this.#view, ZOOM_KEYS[event.key], "keys");
      else return;
      event.preventDefault();
    };
    for (const button of this.#root.querySelectorAll("[data-go]")) {
      button.onclick = () => {
        const { timeline } = this.#view;
        this.#viewState.choose(this.#view, timeline.rowOf(timeline[button.dataset.go]));
      };
    }
    for (const button of this.#root.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.#viewState.zoom(this.#view, Number(button.dataset.zoom));
    }
  }

  // Returns the view that the address asks for, with its grouping, or null for a device without a history.
  async view() {
    const timeline = await this.#devices.current(this.#timelineOf);
    if (!timeline) return null;
    const onlyCulprit = Boolean(timeline.culprit) && this.#grouping.isOn("culprit");
    return { ...this.#viewState.viewOf(timeline), by: timeline.nodes ? "category" : this.#grouping.by, onlyCulprit };
  }

  // Returns the changes to the address that keep the reader's place on a switch to another device.
  async changesForDevice(device) {
    const other = await this.#timelineOf(device);
    return this.#view && other ? this.#viewState.changesToMatch(this.#view, other) : {};
  }

  async #draw() {
    const view = await this.view();
    this.#find(".present").hidden = !view;
    this.#find(".absent").hidden = Boolean(view);
    if (!view) return;
    this.#view = view;
    const { timeline } = view;
    this.#find(".history").hidden = timeline.isDump;
    this.#find(".blocks").hidden = Boolean(timeline.nodes);
    this.#find("[data-go=failure]").hidden = timeline.failure === null;
    this.#find("[data-switch=culprit]").hidden = !timeline.culprit;
    this.#find("[data-by=holder]").hidden = !timeline.holders.some(({ reference }) => reference);
    this.#grouping.draw();
    this.#chart.show(view);
    this.#drawAlive(view, this.#grouping.isOn("frames"));
  }

  #drawAlive(view, everyFrame) {
    const { timeline, row, by, onlyCulprit } = view;
    // A zoom changes none of these, and so leaves the flame graph and the table as they are.
    const inputs = [timeline, row, by, onlyCulprit, everyFrame];
    if (inputs.every((part, index) => part === this.#aliveInputs?.[index])) return;
    this.#aliveInputs = inputs;
    const groups = groupsAliveAt(timeline, row, onlyCulprit);
    const withPaths = groups.map((group) => ({ ...group, path: pathOf(group, by, everyFrame) }));
    this.#find(".instant").textContent = `${formatBytes(timeline.allocated[row])} alive ${instantInWords(view)}`;
    this.#find(".remark").textContent = remarkOn(view, groups);
    this.#flame.show(onlyCulprit ? `the culprit: ${timeline.culprit}` : "allocated", withPaths, treeOf(withPaths));
    this.#table.show(aliveTable(groups, view));
  }
}

// A line that moved is no change, so frames are matched and named by their function alone.
function signedGroups({ timeline, row }, isAfter, by, everyFrame) {
  return groupsAliveAt(timeline, row).map((group) => {
    const path = pathOf(group, by, everyFrame).map((step) => ({ ...step, name: step.key }));
    return { ...group, path, isAfter, size: isAfter ? group.size : -group.size };
  });
}

// Shows what B holds at its chosen instant, less what A holds at its own.
export function showDifference(root, address, explorers) {
  const grouping = new GroupingButtons(root, address, "change.");
  const flame = new Flame(root.querySelector(".flame"), BY_CHANGE);
  address.watch(async () => {
    const views = await Promise.all(explorers.map((explorer) => explorer.view()));
    const groups = views.flatMap((view, side) => signedGroups(view, side === 1, grouping.by, grouping.isOn("frames")));
    const tree = treeOf(groups);
    const [before, after] = views.map(instantInWords);
    root.querySelector(".sides").textContent = `B ${after}, less A ${before}.`;
    grouping.draw();
    flame.show(tree.some(({ weight }) => weight) ? "allocated" : "nothing differs", groups, tree);
  });
}
