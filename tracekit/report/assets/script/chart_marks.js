// The strips above the chart, and the marks of the chosen instant, the peak and the failure.
// Distances are pixels, chosen by eye.

import { shape } from "./dom.js";
import { formatBytes } from "./format.js";
import { clamped } from "./numbers.js";

const STRIP_TITLES = { activities: "activity", traced: "trace", steps: "step", phases: "phase" };
const STRIP_PITCH = 18;
const STRIP_HEIGHT = 16;
const LABEL_PITCH = 16;
const LABELS_GAP = 14;
const REQUEST_WIDTH = 10;
// A request is drawn at least this far past the limit that it crossed, or a small one would seem to fit.
const LEAST_OVERSHOOT = 6;

function stripsOf(timeline) {
  return Object.entries(STRIP_TITLES).filter(([strip]) => timeline[strip].length);
}

function widthOf(text) {
  return text.node().getComputedTextLength();
}

export function heightAbovePlot(timeline) {
  return stripsOf(timeline).length * STRIP_PITCH + (timeline.failure === null ? 1 : 2) * LABEL_PITCH + LABELS_GAP;
}

export function drawMarks(layer, plot, { timeline, eventRange: [from, to], row }) {
  const { x, y, top, bottom } = plot;
  const { peak, failure, request } = timeline;
  const shows = (event) => event !== null && from <= event && event < to;
  const allocatedAt = (event) => timeline.allocated[timeline.rowOf(event)];
  drawStrips(layer, plot, timeline);
  const chosen = timeline.events[row];
  if (shows(chosen)) {
    shape(layer, "path", { class: "chosen", d: `M${x(chosen + 0.5)},${top}V${bottom}` });
    shape(layer, "text", { class: "chosen", x: x(chosen + 0.5), y: bottom + 8 }).text("\u25b2");
  }
  const marks = [];
  if (shows(peak)) marks.push({ kind: "peak", event: peak, words: `peak ${formatBytes(allocatedAt(peak))}` });
  if (shows(failure)) {
    const words = request ? `out of memory: wanted ${formatBytes(request.size)}` : "out of memory";
    marks.push({ kind: "failure", event: failure, words });
  }
  drawLabels(
    layer,
    plot,
    marks.map((mark) => ({ ...mark, across: x(mark.event + 0.5), foot: y(allocatedAt(mark.event)) })),
  );
  if (shows(failure) && request) drawRequest(layer, plot, timeline);
  if (shows(peak)) shape(layer, "circle", { class: "peak", cx: x(peak + 0.5), cy: y(allocatedAt(peak)), r: 3 });
}

// The failure is one instant, and is widened to a column. No piece of the cache could serve the request, so that stands
// on all that was reserved.
function drawRequest(layer, { x, y }, timeline) {
  const { failure, request, limits, categories } = timeline;
  const box = (foot, head) =>
    shape(layer, "rect", {
      x: x(failure + 0.5) - REQUEST_WIDTH / 2,
      y: head,
      width: REQUEST_WIDTH,
      height: foot - head,
    });
  const foot = y(request.start);
  box(y(0), foot).classed("cached", true);
  let level = 0;
  for (const { colour, levels } of categories) {
    const size = levels[timeline.rowOf(failure)];
    box(y(level), y(level + size)).attr("fill", colour);
    level += size;
  }
  const head = Math.min(y(request.end), (request.crossesLimit ? y(limits[0].size) : foot) - LEAST_OVERSHOOT);
  box(foot, head).classed("request", true);
}

// Each label has a line of its own, and ends or starts at its own mark. They all run towards the middle of the chart,
// and the outermost is highest, so that no mark passes through another's label.
function drawLabels(layer, { left, right, top }, marks) {
  const runsLeft = d3.mean(marks, ({ across }) => across) > (left + right) / 2;
  d3.sort(marks, ({ across }) => (runsLeft ? across : -across)).forEach(({ kind, words, across, foot }, line) => {
    const y = top - LABELS_GAP / 2 - line * LABEL_PITCH;
    shape(layer, "path", { class: kind, d: `M${across},${foot}V${y - 10}` });
    const text = shape(layer, "text", { class: kind, y }).text(words);
    const half = widthOf(text) / 2;
    text.attr("x", clamped(runsLeft ? across - half - 5 : across + half + 5, half, right - half));
  });
}

function drawStrips(layer, { x, left }, timeline) {
  const names = [];
  stripsOf(timeline).forEach(([strip, title], index) => {
    const top = 2 + index * STRIP_PITCH;
    const y = top + STRIP_HEIGHT - 4;
    shape(layer, "text", { class: "strip-title", x: left - 6, y }).text(title);
    const boxes = timeline[strip].map((stretch) => ({ ...stretch, width: x(stretch.stop) - x(stretch.start) }));
    // Neighbours of one colour are parted by a gap, where there is room for one.
    const outlineOf = ({ start, width }) =>
      width ? `M${x(start)},${top}h${width > STRIP_HEIGHT ? width - 1 : width}v${STRIP_HEIGHT}H${x(start)}Z` : "";
    // A long history has thousands of stretches, so those of one colour are one path.
    for (const [fill, alike] of d3.group(boxes, ({ colour }) => colour)) {
      shape(layer, "path", { fill, d: alike.map(outlineOf).join("") });
    }
    for (const { start, width, name, ink } of boxes.filter(({ width }) => width > STRIP_HEIGHT)) {
      const text = shape(layer, "text", { x: x(start) + width / 2, y });
      names.push([text.text(name).style("fill", ink ?? "var(--ink)"), width]);
    }
  });
  // All the names are measured before any is removed, since a measurement after a change lays the page out again.
  for (const [text] of names.filter(([text, room]) => widthOf(text) + 5 >= room)) text.remove();
}
