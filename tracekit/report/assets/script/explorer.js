// An "explorer" is a timeline's chart with what was alive at its chosen instant. `explorer.html` has the markup.
// The page of a diff has two.

import { Keys } from "./address.js";
import { aliveTable, groupsAliveAt, pathOf, treeOf } from "./alive.js";
import { Chart } from "./chart.js";
import { GroupingButtons } from "./controls.js";
import { BY_SIZE, Flame } from "./flame.js";
import { formatBytes } from "./format.js";
import { areSame } from "./numbers.js";
import { payloadsIn } from "./payload.js";
import { Table } from "./table.js";
import { Timeline } from "./timeline.js";
import { rowAfterKey, ViewState } from "./view.js";

// Each key multiplies the width of the view by this.
const ZOOM_KEYS = { "+": 0.5, "=": 0.5, "-": 2, 0: Number.POSITIVE_INFINITY };

export function instantInWords({ timeline, row }) {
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
  #keys;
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
    this.#keys = new Keys(address, root, prefix);
    this.#viewState = new ViewState(this.#keys, { opensAt, top: Number(top) });
    this.#grouping = new GroupingButtons(root, this.#keys);
    this.#timelineOf = payloadsIn(root, (data) => new Timeline(data));
    this.#flame = new Flame(this.#find(".flame"), BY_SIZE, this.#keys);
    this.#table = new Table(this.#find(".alive"), this.#keys);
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
      button.onclick = () => this.#viewState.goTo(this.#view, this.#view.timeline[button.dataset.go]);
    }
    for (const button of this.#root.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.#viewState.zoom(this.#view, Number(button.dataset.zoom));
    }
  }

  // Returns the view that the address asks for, with its grouping, or null for a device without a history.
  async view() {
    const timeline = await this.#devices.current(this.#timelineOf);
    if (!timeline) return null;
    const onlyCulprit = Boolean(timeline.hasCulprit) && this.#grouping.isOn("culprit");
    const by = timeline.nodes ? "category" : this.#grouping.by("category");
    return { ...this.#viewState.viewOf(timeline), by, onlyCulprit };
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
    this.#find("[data-switch=culprit]").hidden = !timeline.hasCulprit;
    this.#find("[data-by=holder]").hidden = !timeline.holders.some(({ reference }) => reference);
    this.#grouping.draw(view.by);
    this.#chart.show(view);
    this.#drawAlive(view, this.#grouping.isOn("frames"));
  }

  #drawAlive(view, everyFrame) {
    const { timeline, row, by, onlyCulprit } = view;
    // A zoom changes none of these, and so leaves the flame graph and the table as they are.
    const inputs = [timeline, row, by, onlyCulprit, everyFrame, this.#keys.text("drill")];
    if (areSame(inputs, this.#aliveInputs)) return;
    this.#aliveInputs = inputs;
    const groups = groupsAliveAt(timeline, row, onlyCulprit);
    const withPaths = groups.map((group) => ({ ...group, path: pathOf(group, by, everyFrame) }));
    this.#find(".instant").textContent = `${formatBytes(timeline.allocated[row])} alive ${instantInWords(view)}`;
    this.#find(".remark").textContent = remarkOn(view, groups);
    const name = onlyCulprit ? "the culprit" : "allocated";
    const widened = this.#flame.show(name, withPaths, treeOf(withPaths));
    this.#table.show({
      ...aliveTable(widened.groups, view),
      within: widened.groups === withPaths ? null : widened.name,
    });
  }
}
