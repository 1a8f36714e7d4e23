// The stacked chart of memory over time, and what the pointer does on it. D3 makes its scales, axes and curves.
//
// The chart is SVG, which `explorer.css` colours. Distances are pixels, chosen by eye.

import { drawMarks, heightAbovePlot } from "./chart_marks.js";
import { shape } from "./dom.js";
import { formatCount, unitFor } from "./format.js";
import { clamped } from "./lists.js";
import { showTip } from "./readout.js";

const MARGIN = { left: 70, right: 8, bottom: 40 };
const PIXELS_PER_SIZE_TICK = 42;
const PIXELS_PER_EVENT_TICK = 140;
const CLICK_PIXELS = 4;

function drawAxes(layer, { x, y, left, right, top, bottom }, timeline) {
  const [unit, unitName] = unitFor(y.domain()[1]);
  const sizes = d3
    .axisLeft(y.copy().domain(y.domain().map((bytes) => bytes / unit)))
    .ticks((bottom - top) / PIXELS_PER_SIZE_TICK)
    .tickFormat((size) => `${size} ${unitName}`)
    .tickSize(left - right)
    .tickPadding(6);
  const ticks = x.ticks((right - left) / PIXELS_PER_EVENT_TICK).filter(Number.isInteger);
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
  for (const { colour, levels, blamed } of timeline.categories) {
    const stacked = (sizes) => rows.map((row, pixel) => floors[pixel] + sizes[row]);
    const lower = floors.map(y);
    const drawBand = (sizes, fill) => {
      const upper = stacked(sizes).map(y);
      area.y0((pixel) => lower[pixel]).y1((pixel) => upper[pixel]);
      return shape(layer, "path", { fill, d: area(cornersOf(lower, upper)) });
    };
    drawBand(levels, colour).classed("faded", onlyCulprit);
    if (blamed) {
      drawBand(blamed, colour);
      drawBand(blamed, hatching);
    }
    floors = stacked(levels);
  }
}

function drawLines(layer, { y, left, right, rows }, { reserved, ceilings }) {
  const [low, high] = y.domain();
  // Half a pixel down, a line covers one row of pixels and stays sharp.
  const heightOf = (bytes) => (low <= bytes && bytes <= high ? y(bytes) + 0.5 : null);
  if (reserved) {
    const heights = rows.map((row) => heightOf(reserved[row]));
    const line = d3.line().curve(d3.curveStepAfter);
    line.defined(([, height]) => height !== null);
    const points = cornersOf(heights).map((pixel) => [left + pixel, heights[pixel]]);
    shape(layer, "path", { class: "reserved", d: line(points) });
  }
  ceilings.forEach(({ bytes }, index) => {
    if (heightOf(bytes) === null) return;
    shape(layer, "path", { class: index ? "ceiling dotted" : "ceiling", d: `M${left},${heightOf(bytes)}H${right}` });
  });
}

export class Chart {
  #svg;
  #scene = null;
  #plot = null;

  // `actions` has choose(row), showBetween(from, to) and undoChoiceAndShowAll().
  constructor(svg, tip, actions) {
    this.#svg = svg;
    this.#listenToPointer(tip, actions);
    new ResizeObserver(() => {
      if (svg.clientWidth !== svg.viewBox.baseVal?.width) this.#draw();
    }).observe(svg);
  }

  show(scene) {
    this.#scene = scene;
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
      showTip(tip, this.#scene.timeline, this.#rowAt(offsetX), offsetX);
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
      if (!wasDragged && detail === 1) actions.choose(this.#rowAt(offsetX));
    };
    svg.ondblclick = () => actions.undoChoiceAndShowAll();
  }

  #rowAt(offsetX) {
    const { rows, left } = this.#plot;
    return rows[clamped(Math.round(offsetX) - left, 0, rows.length - 1)];
  }

  #draw() {
    if (!this.#scene) return;
    const { clientWidth, clientHeight } = this.#svg;
    const [left, right] = [MARGIN.left, clientWidth - MARGIN.right];
    // The chart has no width while it is hidden.
    if (right <= left) return;
    const { timeline, view, bytes } = this.#scene;
    const [top, bottom] = [heightAbovePlot(timeline), clientHeight - MARGIN.bottom];
    const x = d3.scaleLinear(view, [left, right]).clamp(true);
    const y = d3.scaleLinear().domain(bytes).rangeRound([bottom, top]).clamp(true);
    // Each pixel shows the highest instant under it, so that no peak is lost at any zoom.
    const rows = d3.range(left, right).map((pixel) => timeline.highestRowBetween(x.invert(pixel), x.invert(pixel + 1)));
    // The last row is repeated, so that the curves reach the right edge of the last pixel.
    this.#plot = { x, y, left, right, top, bottom, rows: [...rows, rows.at(-1)] };
    // With a view box, the chart shrinks to fit a printed page.
    const layer = d3.select(this.#svg).attr("viewBox", [0, 0, clientWidth, clientHeight]).select(".drawing");
    layer.selectChildren().remove();
    drawAxes(layer, this.#plot, timeline);
    drawCategories(layer, this.#plot, this.#scene, `url(#${this.#svg.querySelector("pattern").id})`);
    drawLines(layer, this.#plot, timeline);
    drawMarks(layer, this.#plot, this.#scene);
  }
}
