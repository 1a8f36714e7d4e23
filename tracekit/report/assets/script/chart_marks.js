// The strips above the chart, and the marks of the chosen instant, the peak and the failure.
// Distances are pixels, chosen by eye.

import { shape } from "./dom.js";
import { formatBytes } from "./format.js";
import { clamped } from "./numbers.js";

const STRIP_TITLES = { activities: "activity", traced: "trace", steps: "step", phases: "phase" };
const STRIP_PITCH = 18;
const STRIP_HEIGHT = 16;
const LABELS_HEIGHT = 28;
const LEAST_REQUEST_HEIGHT = 4;

function stripsOf(timeline) {
  return Object.entries(STRIP_TITLES).filter(([strip]) => timeline[strip].length);
}

function widthOf(text) {
  return text.node().getComputedTextLength();
}

export function heightAbovePlot(timeline) {
  return stripsOf(timeline).length * STRIP_PITCH + LABELS_HEIGHT;
}

export function drawMarks(layer, plot, { timeline, eventRange: [from, to], row }) {
  const { x, y, top, bottom } = plot;
  const { peak, failure, request } = timeline;
  const shows = (event) => event !== null && from <= event && event < to;
  const allocatedAt = (event) => timeline.allocated[timeline.rowOf(event)];
  const mark = (kind, event, fromY, toY) =>
    shape(layer, "path", { class: kind, d: `M${x(event + 0.5)},${fromY}V${toY}` });
  const label = (kind, event, words) =>
    shape(layer, "text", { class: kind, x: x(event + 0.5), y: top - 12 }).text(words);
  drawStrips(layer, plot, timeline);
  const chosen = timeline.events[row];
  if (shows(chosen)) {
    mark("chosen", chosen, top, bottom);
    label("chosen", chosen, "\u25b2").attr("y", bottom + 8);
  }
  const labels = [];
  if (shows(peak)) {
    mark("peak", peak, y(allocatedAt(peak)), top - 8);
    labels.push(label("peak", peak, `peak ${formatBytes(allocatedAt(peak))}`));
  }
  if (shows(failure)) {
    const foot = y(allocatedAt(failure));
    mark("failure", failure, foot, top - 8);
    mark("failure request", failure, foot, Math.min(y(allocatedAt(failure) + request), foot - LEAST_REQUEST_HEIGHT));
    labels.push(label("failure", failure, `out of memory: wanted ${formatBytes(request)}`));
  }
  if (labels.length === 2) mergeIfClose(...labels, plot.right);
  for (const text of labels) text.attr("x", clamped(text.attr("x"), widthOf(text) / 2, plot.right - widthOf(text) / 2));
}

// Labels that would run into each other become one. Where that would be too wide, the failure's alone is kept.
function mergeIfClose(peak, failure, room) {
  const both = peak.clone().text(`${peak.text()}; ${failure.text()}`);
  if (Math.abs(peak.attr("x") - failure.attr("x")) <= widthOf(both)) {
    if (widthOf(both) < room) failure.text(both.text());
    peak.remove();
  }
  both.remove();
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
