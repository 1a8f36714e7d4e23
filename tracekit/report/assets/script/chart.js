// The stacked chart of memory over time, with its legend, its tip and what the pointer does on it.
//
// D3 makes the scales, axes and curves in SVG, and `explorer.css` colours them. Distances are pixels, chosen by eye.
// A "plot" has the scales `x` and `y`, the edges of the area between the axes, and the `rows` that its pixels show.

import { drawMarks, heightAbovePlot } from "./chart_marks.js";
import { element, hint, shape, swatch } from "./dom.js";
import { formatBytes, formatCount, unitFor } from "./format.js";
import { areSame, clamped } from "./numbers.js";

const MARGIN = { left: 70, right: 14, bottom: 40 };
const PIXELS_PER_SIZE_TICK = 42;
const PIXELS_PER_EVENT_TICK = 140;
const CLICK_PIXELS = 4;
const TIP_GAP_PIXELS = 16;

function drawAxes(layer, { x, y, left, right, top, bottom }, timeline) {
  const [unit, unitName] = unitFor(y.domain()[1]);
  const sizes = d3
    .axisLeft(y.copy().domain(y.domain().map((bytes) => bytes / unit)))
    .ticks((bottom - top) / PIXELS_PER_SIZE_TICK)
    .tickFormat((size) => `${size} ${unitName}`)
    .tickSize(left - right)
    .tickPadding(6);
  const ticks = x
    .ticks((right - left) / PIXELS_PER_EVENT_TICK)
    .filter((event) => Number.isInteger(event) && event <= timeline.last);
  const events = d3.axisBottom(x).tickValues(ticks).tickFormat(formatCount).tickSize(4).tickPadding(7);
  shape(layer, "g", { class: "sizes", transform: `translate(${left})` }).call(sizes);
  const labels = shape(layer, "g", { class: "events", transform: `translate(0 ${bottom})` }).call(events);
  // The last label moves left if it would cross the edge.
  const last = labels.select(".tick:last-of-type text");
  last.attr("dx", (event) => Math.min(0, right - x(event) - last.node().getComputedTextLength() / 2));
  const title = timeline.nodes ? "the graph's nodes, in order" : "allocator events, in order";
  shape(layer, "text", { x: (left + right) / 2, y: bottom + 36 }).text(title);
}

// Returns the pixels at which any of the curves' heights turns. A flat run needs only its two ends.
function cornersOf(...curves) {
  const turnsAt = (heights, pixel) => heights[pixel] !== heights[pixel - 1] || heights[pixel] !== heights[pixel + 1];
  return d3.range(curves[0].length).filter((pixel) => curves.some((heights) => turnsAt(heights, pixel)));
}

function drawCategories(layer, { y, left, rows }, { timeline, onlyCulprit }, hatching) {
  const area = d3.area((pixel) => left + pixel).curve(d3.curveStepAfter);
  let floors = rows.map(() => 0);
  for (const { colour, levels, culpritLevels } of timeline.categories) {
    const stacked = (sizes) => rows.map((row, pixel) => floors[pixel] + sizes[row]);
    const lower = floors.map(y);
    const drawBand = (sizes, fill) => {
      const upper = stacked(sizes).map(y);
      area.y0((pixel) => lower[pixel]).y1((pixel) => upper[pixel]);
      return shape(layer, "path", { fill, d: area(cornersOf(lower, upper)) });
    };
    drawBand(levels, colour).classed("faded", onlyCulprit);
    if (culpritLevels) {
      drawBand(culpritLevels, colour);
      drawBand(culpritLevels, hatching);
    }
    floors = stacked(levels);
  }
}

// Draws what takes room and is no tensor: the allocator's cache, and under the capacity what PyTorch cannot have.
function drawBeyondTensors(layer, { y, left, right, bottom, rows }, { reserved, bands }) {
  for (const { start, size, colour } of bands) {
    shape(layer, "path", {
      class: "band",
      fill: colour,
      d: `M${left},${y(start)}H${right}V${y(start + size)}H${left}Z`,
    });
  }
  if (!reserved) return;
  // Half a pixel down, a line covers one row of pixels and stays sharp.
  const heights = rows.map((row) => y(reserved[row]) + 0.5);
  const area = d3
    .area(
      (pixel) => left + pixel,
      bottom,
      (pixel) => heights[pixel],
    )
    .curve(d3.curveStepAfter);
  const outline = area.lineY1().defined((pixel) => reserved[rows[pixel]] <= y.domain()[1]);
  shape(layer, "path", { class: "cached", d: area(cornersOf(heights)) });
  shape(layer, "path", { class: "reserved", d: outline(cornersOf(heights)) });
}

// The tightest limit has its name on the chart, and the others only in the legend.
function drawLimits(layer, { y, left, right }, { limits }) {
  const [low, high] = y.domain();
  limits.forEach(({ name, size }, index) => {
    if (size < low || size > high) return;
    shape(layer, "path", {
      class: index ? "limit further" : "limit",
      d: `M${left},${y(size)}H${right + MARGIN.right}`,
    });
    if (!index)
      shape(layer, "text", { class: "limit", x: left + 6, y: y(size) + 15 }).text(`${name} ${formatBytes(size)}`);
  });
}

function hatchedSwatch() {
  return element("span", { className: "swatch hatched" });
}

function legendOf(timeline, [low, high]) {
  const entry = (...parts) => element("span", {}, ...parts);
  const line = (kind) => element("span", { className: `line ${kind}` });
  const entries = timeline.categories.map(({ name, colour }) => entry(swatch(colour), name));
  if (timeline.hasCulprit) entries.push(entry(hatchedSwatch(), "the culprit, which the verdict names"));
  if (timeline.reserved) entries.push(entry(swatch("var(--cached)"), "cached"));
  for (const { name, size, colour } of timeline.bands) {
    const key = element("span", { className: "swatch band", style: `background:${colour}` });
    entries.push(entry(key, `${name}: ${formatBytes(size)} at the failure`));
  }
  timeline.limits.forEach(({ name, size }, index) => {
    const label = `${name} ${formatBytes(size)}`;
    const isDrawn = low <= size && size <= high;
    entries.push(isDrawn ? entry(line(index ? "further" : ""), label) : entry(`${label}, off the scale`));
  });
  // A narrow stretch of a strip has no room for its name.
  const stretches = new Map([...timeline.activities, ...timeline.phases].map(({ name, colour }) => [name, colour]));
  const strips = [...stretches].map(([name, colour]) => entry(swatch(colour), name));
  if (low) entries.push(element("b", {}, `The axis starts at ${formatBytes(low)}`));
  // The state before the first event has a row too, with a negative event.
  const [kept, all] = [timeline.events.length - d3.bisectLeft(timeline.events, 0), timeline.last + 1].map(formatCount);
  if (kept !== all) entries.push(hint(`Thinned to ${kept} of ${all} events, peaks kept`));
  return [...entries, element("div", { className: "legend strips" }, ...strips)];
}

function showTip(tip, timeline, row, x) {
  const line = (bytes, ...label) => element("div", {}, element("span", {}, ...label), formatBytes(bytes));
  const present = timeline.categories.filter(({ levels }) => levels[row]).reverse();
  const ofCulprit = d3.sum(present, (category) => (category.culpritLevels ? category.culpritLevels[row] : 0));
  tip.replaceChildren(
    element("b", {}, timeline.describe(row)),
    ...present.map(({ name, colour, levels }) => line(levels[row], swatch(colour), name)),
    line(timeline.allocated[row], element("b", {}, "allocated")),
    ofCulprit ? line(ofCulprit, hatchedSwatch(), "of it, the culprit") : "",
    timeline.reserved ? line(timeline.reserved[row], "reserved") : "",
  );
  tip.hidden = false;
  const room = tip.parentElement.clientWidth;
  const beside = x > room / 2 ? x - tip.offsetWidth - TIP_GAP_PIXELS : x + TIP_GAP_PIXELS;
  tip.style.left = `${clamped(beside, 0, room - tip.offsetWidth)}px`;
}

export class Chart {
  #svg;
  #legend;
  #view = null;
  #plot = null;

  // `actions` has choose(row), showBetween(from, to) and undoChoiceAndShowAll().
  constructor(root, actions) {
    const [svg, tip, legend] = ["svg", ".tip", ".legend"].map((part) => root.querySelector(part));
    [this.#svg, this.#legend] = [svg, legend];
    this.#listenToPointer(tip, actions);
    new ResizeObserver(() => {
      if (svg.clientWidth !== svg.viewBox.baseVal?.width) this.#draw();
    }).observe(svg);
  }

  show(view) {
    const inputsOf = (one) => [one.timeline, one.row, one.onlyCulprit, ...one.eventRange, ...one.byteRange];
    if (this.#view && areSame(inputsOf(view), inputsOf(this.#view))) return;
    this.#view = view;
    this.#legend.replaceChildren(...legendOf(view.timeline, view.byteRange));
    this.#draw();
  }

  // The drag is not d3.brush, which would keep a finger on the chart from scrolling the page.
  #listenToPointer(tip, actions) {
    const svg = this.#svg;
    const selection = d3.select(svg).select(".selection");
    let dragStart = null;
    let wasDragged = false;
    const endDrag = () => {
      dragStart = null;
      selection.attr("d", null);
    };
    svg.onpointerdown = ({ button, offsetX, pointerId }) => {
      if (button !== 0) return;
      dragStart = offsetX;
      svg.setPointerCapture(pointerId);
    };
    svg.onpointermove = ({ offsetX }) => {
      const { top, bottom } = this.#plot;
      if (dragStart !== null) selection.attr("d", `M${dragStart},${top}H${offsetX}V${bottom}H${dragStart}Z`);
      showTip(tip, this.#view.timeline, this.#plot.rowAt(Math.round(offsetX)), offsetX);
    };
    svg.onpointerup = ({ offsetX }) => {
      wasDragged = dragStart !== null && Math.abs(offsetX - dragStart) > CLICK_PIXELS;
      if (wasDragged) actions.showBetween(...d3.extent([dragStart, offsetX], this.#plot.x.invert));
      endDrag();
    };
    svg.onpointercancel = endDrag;
    svg.onpointerleave = () => {
      tip.hidden = true;
    };
    // `detail` counts the clicks in a row, and the second belongs to the double click.
    svg.onclick = ({ detail, offsetX }) => {
      if (!wasDragged && detail === 1) actions.choose(this.#plot.rowAt(Math.round(offsetX)));
    };
    svg.ondblclick = () => actions.undoChoiceAndShowAll();
  }

  #draw() {
    if (!this.#view) return;
    const { clientWidth, clientHeight } = this.#svg;
    const [left, right] = [MARGIN.left, clientWidth - MARGIN.right];
    // The chart has no width while it is hidden.
    if (right <= left) return;
    const { timeline, eventRange, byteRange } = this.#view;
    const [top, bottom] = [heightAbovePlot(timeline), clientHeight - MARGIN.bottom];
    const x = d3.scaleLinear(eventRange, [left, right]).clamp(true);
    const y = d3.scaleLinear().domain(byteRange).rangeRound([bottom, top]).clamp(true);
    // Each pixel shows the highest instant under it, so that no peak is lost at any zoom.
    const rowAt = (pixel) =>
      timeline.highestRowBetween(Math.min(x.invert(pixel), eventRange[1] - 1), x.invert(pixel + 1));
    this.#plot = { x, y, left, right, top, bottom, rowAt, rows: d3.range(left, right + 1).map(rowAt) };
    // With a view box, the chart shrinks to fit a printed page.
    const layer = d3.select(this.#svg).attr("viewBox", [0, 0, clientWidth, clientHeight]).select(".drawing");
    layer.selectChildren().remove();
    drawAxes(layer, this.#plot, timeline);
    drawBeyondTensors(layer, this.#plot, timeline);
    drawCategories(layer, this.#plot, this.#view, `url(#${this.#svg.querySelector("pattern").id})`);
    drawLimits(layer, this.#plot, timeline);
    drawMarks(layer, this.#plot, this.#view);
  }
}
