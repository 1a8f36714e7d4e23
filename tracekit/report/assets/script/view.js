// Which part of a timeline is shown and which instant is chosen, and how zooming and the keys change that.
//
// A "view" has the `timeline`, the `eventRange` and the `byteRange` of the chart's axes, the chosen `row`, and whether
// it `isZoomed`. An event range includes its start but not its end.

import { clamped } from "./numbers.js";

// All of these are chosen by eye. A zoomed y axis omits zero if memory varies by less than this share of its peak.
const CUT_BELOW_SHARE = 0.25;
const PADDING_SHARE = 0.1;
// Reserved memory or a limit is taken into view if that stretches the axis by no more than this factor.
const NEAR_FACTOR = 1.6;
// An arrow crosses the view in this many presses, and so does Page Down where there are no phases.
const ARROW_PRESSES = 50;
const PAGE_PRESSES = 10;
// Going to the peak or the failure zooms in on this share of the history.
const LANDMARK_SHARE = 0.1;
const DIRECTIONS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -1, PageDown: 1 };

// Returns the range of the y axis that fits the memory of a range of events.
function fittedByteRange(timeline, [from, to]) {
  const { allocated, reserved, failure, request, limits, top } = timeline;
  let [least, most, mostReserved] = [Number.POSITIVE_INFINITY, 1, 0];
  for (let row = timeline.rowOf(from), last = timeline.rowOf(to - 1); row <= last; row++) {
    least = Math.min(least, allocated[row]);
    most = Math.max(most, allocated[row]);
    mostReserved = Math.max(mostReserved, reserved?.[row] ?? 0);
  }
  if (request && from <= failure && failure < to) most = Math.max(most, Math.min(top, request.end));
  const span = most - least;
  const low = span > 0 && span < CUT_BELOW_SHARE * most ? Math.floor(least - 2 * PADDING_SHARE * span) : 0;
  const lines = [mostReserved, ...limits.map(({ size }) => size)];
  const high = Math.max(most, ...lines.filter((bytes) => bytes - low <= NEAR_FACTOR * (most - low)));
  return [low, Math.ceil(high + (PADDING_SHARE / 2) * (high - low))];
}

// Returns the row to choose, or null for a key that moves nothing.
export function rowAfterKey({ key, shiftKey }, { timeline, eventRange, row }) {
  const lastRow = timeline.events.length - 1;
  const landmarks = { Home: timeline.events[0], End: timeline.last, p: timeline.peak, f: timeline.failure };
  if ((landmarks[key] ?? null) !== null) return timeline.rowOf(landmarks[key]);
  const direction = DIRECTIONS[key];
  if (!direction) return null;
  const isArrow = key.startsWith("Arrow");
  const strip = shiftKey ? timeline.steps : timeline.phases;
  if (!isArrow && strip.length) {
    const starts = [0, ...strip.map(({ start }) => timeline.rowOf(start - 1) + 1), lastRow];
    const next = direction > 0 ? starts.find((start) => start > row) : starts.findLast((start) => start < row);
    return Math.min(next ?? row, lastRow);
  }
  const events = isArrow && shiftKey ? 0 : (eventRange[1] - eventRange[0]) / (isArrow ? ARROW_PRESSES : PAGE_PRESSES);
  const reached = timeline.rowOf(timeline.events[row] + direction * Math.round(events));
  return clamped(reached === row ? row + direction : reached, 0, lastRow);
}

// Reads one timeline's view from the address, and writes changes of it there.
export class ViewState {
  #keys;
  #settings;

  // `settings` says whether it `opensAt` the "peak" or the "failure", and has the `top` of the y axis that all the page's
  // timelines share.
  constructor(keys, settings) {
    this.#keys = keys;
    this.#settings = settings;
  }

  viewOf(timeline) {
    const [from, to, low, high] = ["from", "to", "low", "high"].map((key) => this.#keys.number(key));
    const isZoomed = from !== null && to !== null && from < to;
    const eventRange = isZoomed ? timeline.rangeAround((from + to) / 2, to - from) : timeline.fullRange;
    let byteRange = isZoomed ? fittedByteRange(timeline, eventRange) : [0, this.#settings.top];
    // After a switch of device, the address holds the axis of the one before, so that the two can be compared.
    if (isZoomed && low !== null && high !== null) {
      byteRange = [Math.min(low, byteRange[0]), Math.max(high, byteRange[1])];
    }
    const row = timeline.rowOf(this.#keys.number("at") ?? timeline[this.#settings.opensAt] ?? timeline.peak);
    return { timeline, eventRange, byteRange, row, isZoomed };
  }

  // Returns the changes to the address that show `span` events around `centre`, on a y axis that fits them.
  #zoomChanges(timeline, centre, span) {
    const [from, to] = timeline.rangeAround(centre, span);
    const isWhole = to - from === timeline.fullRange[1] - timeline.fullRange[0];
    return { from: isWhole ? null : from, to: isWhole ? null : to, low: null, high: null };
  }

  // The view follows an instant that would lie outside it.
  choose({ timeline, eventRange: [from, to] }, row, gesture) {
    const at = timeline.events[row];
    this.#keys.change(from <= at && at < to ? { at } : { at, ...this.#zoomChanges(timeline, at, to - from) }, gesture);
  }

  // Chooses an event and zooms in on it, unless the view is closer already.
  goTo({ timeline, eventRange: [from, to] }, at) {
    const [first, stop] = timeline.fullRange;
    const span = Math.min(to - from, LANDMARK_SHARE * (stop - first));
    this.#keys.change({ at, ...this.#zoomChanges(timeline, at, span) });
  }

  // Multiplies the width of the view by `factor`, around the chosen instant if that is in view.
  zoom({ timeline, eventRange: [from, to], row }, factor, gesture) {
    const at = timeline.events[row];
    const centre = from <= at && at < to ? at : (from + to) / 2;
    this.#keys.change(this.#zoomChanges(timeline, centre, (to - from) * factor), gesture);
  }

  showBetween({ timeline }, from, to) {
    this.#keys.change(this.#zoomChanges(timeline, (from + to) / 2, to - from));
  }

  showAllAt({ timeline }, row, gesture) {
    this.#keys.change(
      { at: timeline.events[row], ...this.#zoomChanges(timeline, 0, Number.POSITIVE_INFINITY) },
      gesture,
    );
  }

  // Returns the changes to the address that show the same stretch and instant of another device, on the same axis.
  changesToMatch({ timeline, eventRange, byteRange: [low, high], row, isZoomed }, other) {
    const there = (event) => timeline.matchingEvent(event, other);
    const at = there(timeline.events[row]);
    if (isZoomed) {
      return this.#keys.spelled({ at, from: there(eventRange[0]), to: there(eventRange[1] - 1) + 1, low, high });
    }
    // Until the reader has chosen anything, each device opens at its own peak or failure.
    return this.#keys.number("at") === null ? {} : this.#keys.spelled({ at });
  }
}
