// A timeline with what was alive at its chosen instant. `explorer.html` has the markup.

import { holdingsAt, pathOf, treeOf } from "./alive.js";
import { aliveTable } from "./alive_rows.js";
import { Chart } from "./chart.js";
import { BY_SIZE, Flame } from "./flame.js";
import { formatBytes } from "./format.js";
import { Grouping } from "./grouping.js";
import { rowAfterKey } from "./keys.js";
import { sumOf } from "./lists.js";
import { payloadsIn } from "./payload.js";
import { legendOf } from "./readout.js";
import { Table } from "./table.js";
import { Timeline } from "./timeline.js";
import { Viewpoint } from "./viewpoint.js";

const ZOOM_KEYS = { "+": 0.5, "=": 0.5, "-": 2, 0: Number.POSITIVE_INFINITY };

export function instantInWords({ timeline, row }) {
  const landmarks = { [timeline.peak]: " (the peak)", [timeline.failure]: " (the failure)" };
  const landmark = !timeline.isDump && landmarks[timeline.events[row]];
  return timeline.when(row) + (landmark || "");
}

function remarkOn({ timeline, by }, holdings) {
  if (by === "holder") return "A block has a holder if it was alive when the recorder looked, as at a failure.";
  if (by !== "module") return "";
  const inferred = sumOf(holdings, ({ isModuleInferred, size }) => (isModuleInferred ? size : 0));
  if (!inferred) return timeline.moduleRemark;
  return `${formatBytes(inferred)} were allocated outside the trace. Their modules are inferred from a traced step.`;
}

export class Explorer {
  #root;
  #devices;
  #viewpoint;
  #grouping;
  #timelineOf;
  #chart;
  #flame;
  #table;
  #scene = null;
  #shown = null;

  constructor(root, address, devices) {
    const { prefix, opensAt, top } = root.dataset;
    [this.#root, this.#devices] = [root, devices];
    this.#viewpoint = new Viewpoint(address, {
      section: root.closest("section").id,
      prefix,
      opensAt,
      top: Number(top),
    });
    this.#grouping = new Grouping(root, address, prefix);
    this.#timelineOf = payloadsIn(root, (data) => new Timeline(data));
    this.#flame = new Flame(this.#find(".flame"), BY_SIZE);
    this.#table = new Table(this.#find(".alive"));
    this.#chart = new Chart(this.#find(".chart svg"), this.#find(".tip"), this.#pointerActions());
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
        beforeClick = { row: this.#scene.row, gesture: Symbol("click") };
        this.#viewpoint.choose(this.#scene, row, beforeClick.gesture);
      },
      undoChoiceAndShowAll: () => {
        const { row, gesture } = beforeClick ?? this.#scene;
        this.#viewpoint.showAllAt(this.#scene, row, gesture);
      },
      showBetween: (from, to) => this.#viewpoint.showBetween(this.#scene, from, to),
    };
  }

  #listenToKeysAndButtons() {
    this.#find(".chart svg").onkeydown = (event) => {
      // With these held, a key is the browser's own: Back, find, or the page's zoom.
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      const row = rowAfterKey(event, this.#scene);
      if (row !== null) this.#viewpoint.choose(this.#scene, row, "keys");
      else if (event.key in ZOOM_KEYS) this.#viewpoint.zoom(this.#scene, ZOOM_KEYS[event.key], "keys");
      else return;
      event.preventDefault();
    };
    for (const button of this.#root.querySelectorAll("[data-go]")) {
      button.onclick = () => {
        const { timeline } = this.#scene;
        this.#viewpoint.choose(this.#scene, timeline.rowOf(timeline[button.dataset.go]));
      };
    }
    for (const button of this.#root.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.#viewpoint.zoom(this.#scene, Number(button.dataset.zoom));
    }
  }

  // Returns what the address asks for, or null for a device without a history.
  async scene() {
    const timeline = await this.#devices.current(this.#timelineOf);
    if (!timeline) return null;
    const onlyCulprit = Boolean(timeline.culprit) && this.#grouping.isOn("culprit");
    return { ...this.#viewpoint.sceneOf(timeline), by: timeline.nodes ? "category" : this.#grouping.by, onlyCulprit };
  }

  async carriedTo(device) {
    const other = await this.#timelineOf(device);
    return this.#scene && other ? this.#viewpoint.carriedTo(this.#scene, other) : {};
  }

  async #draw() {
    const scene = await this.scene();
    this.#find(".present").hidden = !scene;
    this.#find(".absent").hidden = Boolean(scene);
    if (!scene) return;
    this.#scene = scene;
    const { timeline, bytes } = scene;
    this.#find(".history").hidden = timeline.isDump;
    this.#find(".blocks").hidden = Boolean(timeline.nodes);
    this.#find("[data-go=failure]").hidden = timeline.failure === null;
    this.#find("[data-switch=culprit]").hidden = !timeline.culprit;
    this.#find("[data-by=holder]").hidden = !timeline.holders?.some(({ reference }) => reference);
    this.#find(".legend").replaceChildren(...legendOf(timeline, bytes));
    this.#grouping.draw();
    this.#chart.show(scene);
    this.#drawAlive(scene, this.#grouping.isOn("frames"));
  }

  #drawAlive(scene, everyFrame) {
    const { timeline, row, by, onlyCulprit } = scene;
    const wanted = [timeline, row, by, onlyCulprit, everyFrame];
    if (wanted.every((part, index) => part === this.#shown?.[index])) return;
    this.#shown = wanted;
    const holdings = holdingsAt(timeline, row, onlyCulprit);
    const placed = holdings.map((holding) => ({ ...holding, path: pathOf(holding, by, everyFrame) }));
    this.#find(".instant").textContent = `${formatBytes(timeline.allocated[row])} alive ${instantInWords(scene)}`;
    this.#find(".remark").textContent = remarkOn(scene, holdings);
    this.#flame.show(onlyCulprit ? `the culprit: ${timeline.culprit}` : "allocated", placed, treeOf(placed));
    this.#table.show(aliveTable(holdings, scene));
  }
}
