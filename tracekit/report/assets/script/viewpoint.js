// The zoom and the chosen instant of one timeline, read from the address and written to it.

// All of these are chosen by eye. A zoomed axis leaves out zero once the data use less than this share of it.
const CUT_BELOW_SHARE = 0.25;
const PADDING_SHARE = 0.1;
// Reserved memory or a ceiling is taken into view if that stretches the axis by no more than this factor.
const NEAR_FACTOR = 1.6;

// Returns the bytes that the y axis spans in order to show what a view holds.
function fittedBytes(timeline, [from, to]) {
  const { allocated, reserved, failure, request, ceilings, top } = timeline;
  let [least, most, mostReserved] = [Number.POSITIVE_INFINITY, 1, 0];
  for (let row = timeline.rowOf(from), last = timeline.rowOf(to - 1); row <= last; row++) {
    least = Math.min(least, allocated[row]);
    most = Math.max(most, allocated[row]);
    mostReserved = Math.max(mostReserved, reserved?.[row] ?? 0);
  }
  if (failure !== null && from <= failure && failure < to) {
    most = Math.max(most, Math.min(top, allocated[timeline.rowOf(failure)] + request));
  }
  const span = most - least;
  const low = span > 0 && span < CUT_BELOW_SHARE * most ? Math.floor(least - 2 * PADDING_SHARE * span) : 0;
  const lines = [mostReserved, ...ceilings.map(({ bytes }) => bytes)];
  const high = Math.max(most, ...lines.filter((bytes) => bytes - low <= NEAR_FACTOR * (most - low)));
  return [low, Math.ceil(high + (PADDING_SHARE / 2) * (high - low))];
}

export class Viewpoint {
  #address;
  #settings;

  // `settings` has the `section`, the `prefix` of its keys in the address, the landmark that it `opensAt`, and the
  // `top` of the scale that all the page's timelines share.
  constructor(address, settings) {
    this.#address = address;
    this.#settings = settings;
  }

  #read(key) {
    return this.#address.number(this.#settings.prefix + key);
  }

  // Returns what is to be drawn of a timeline.
  sceneOf(timeline) {
    const [from, to, low, high] = ["from", "to", "low", "high"].map((key) => this.#read(key));
    const isZoomed = from !== null && to !== null && from < to;
    const view = isZoomed ? timeline.viewAround((from + to) / 2, to - from) : timeline.whole;
    let bytes = isZoomed ? fittedBytes(timeline, view) : [0, this.#settings.top];
    if (isZoomed && low !== null && high !== null) bytes = [Math.min(low, bytes[0]), Math.max(high, bytes[1])];
    const row = timeline.rowOf(this.#read("at") ?? timeline[this.#settings.opensAt] ?? timeline.peak);
    return { timeline, view, bytes, row, isZoomed };
  }

  #prefixed(changes) {
    return Object.fromEntries(Object.entries(changes).map(([key, value]) => [this.#settings.prefix + key, value]));
  }

  #change(changes, gesture) {
    this.#address.change({ section: this.#settings.section, ...this.#prefixed(changes) }, gesture);
  }

  #viewing(timeline, centre, span) {
    const [from, to] = timeline.viewAround(centre, span);
    const isWhole = to - from === timeline.whole[1] - timeline.whole[0];
    return { from: isWhole ? null : from, to: isWhole ? null : to, low: null, high: null };
  }

  // The view follows an instant that would lie outside it.
  choose({ timeline, view: [from, to] }, row, gesture) {
    const at = timeline.events[row];
    this.#change(from <= at && at < to ? { at } : { at, ...this.#viewing(timeline, at, to - from) }, gesture);
  }

  zoom({ timeline, view: [from, to], row }, factor, gesture) {
    const at = timeline.events[row];
    const centre = from <= at && at < to ? at : (from + to) / 2;
    this.#change(this.#viewing(timeline, centre, (to - from) * factor), gesture);
  }

  showBetween({ timeline }, from, to) {
    this.#change(this.#viewing(timeline, (from + to) / 2, to - from));
  }

  showAllAt({ timeline }, row, gesture) {
    this.#change({ at: timeline.events[row], ...this.#viewing(timeline, 0, Number.POSITIVE_INFINITY) }, gesture);
  }

  // Returns the changes to the address that show the same stretch and instant of another device, on the same axis.
  carriedTo({ timeline, view, bytes: [low, high], row, isZoomed }, other) {
    const there = (event) => timeline.counterpart(event, other);
    const at = there(timeline.events[row]);
    if (isZoomed) return this.#prefixed({ at, from: there(view[0]), to: there(view[1] - 1) + 1, low, high });
    // Until the reader has chosen anything, each device opens at its own peak or failure.
    return this.#read("at") === null ? {} : this.#prefixed({ at });
  }
}
