// One device's history, as `page/history.py` packed it.
//
// An "event" counts the allocator's events. A "row" is an index into those that thinning kept.

import { formatCount } from "./format.js";
import { clamped, lastUpTo, runningSums } from "./lists.js";

// The last state is held for this share of the history, or a failure would be a sliver at the edge.
const LAST_STATE_HELD = 0.025;
const FEWEST_EVENTS = 12;

export class Timeline {
  constructor(data) {
    Object.assign(this, data);
    for (const name of ["events", "microseconds", "allocated", "reserved"]) {
      this[name] = data[name] && runningSums(data[name]);
    }
    this.blocks.first = runningSums(data.blocks.first);
    for (const category of this.categories) {
      category.levels = runningSums(category.levels);
      category.blamed = this.culprit && this.#culpritLevels(category.name);
    }
    // A snapshot without a history has one instant.
    this.isDump = this.events.length === 1 && !this.nodes;
    this.last = this.events.at(-1);
    this.whole = [this.events[0], Math.ceil((this.last + 1) * (this.nodes ? 1 : 1 + LAST_STATE_HELD))];
  }

  #culpritLevels(category) {
    const { first, length, size, holder } = this.blocks;
    const changes = new Float64Array(this.events.length + 1);
    first.forEach((row, block) => {
      const held = this.holders[holder[block]];
      if (!held.blamed || held.category !== category) return;
      changes[row] += size[block];
      changes[row + length[block]] -= size[block];
    });
    return runningSums(changes);
  }

  rowOf(event) {
    return Math.max(0, lastUpTo(this.events, event));
  }

  // Returns the row with the most allocated, from event `from` up to but not including `to`. Both may be fractions.
  highestRowBetween(from, to) {
    let highest = this.rowOf(from);
    for (let row = highest + 1; this.events[row] < to; row++) {
      if (this.allocated[row] > this.allocated[highest]) highest = row;
    }
    return highest;
  }

  colourOf(category) {
    return this.categories.find(({ name }) => name === category)?.colour;
  }

  // Returns the view of `span` events around `centre`, moved or cut to lie within the history.
  viewAround(centre, span) {
    const [first, stop] = this.whole;
    const length = Math.min(stop - first, Math.max(FEWEST_EVENTS, Math.round(span)));
    const from = clamped(Math.round(centre - length / 2), first, stop - length);
    return [from, from + length];
  }

  // Returns the stretch of a strip, such as "phases", that holds an event.
  stretchAt(strip, event) {
    const stretch = this[strip][lastUpTo(this[strip], event, ({ start }) => start)];
    return stretch && event < stretch.stop ? stretch : null;
  }

  // Returns the event of `other` that lies as far into the same phase. Ranks differ in how many events a phase has.
  counterpart(event, other) {
    const phase = this.stretchAt("phases", event);
    const twin = phase && other.phases.find(({ name, number }) => name === phase.name && number === phase.number);
    if (!twin) return Math.round(((event + 1) * other.whole[1]) / Math.max(1, this.whole[1])) - 1;
    return (
      twin.start +
      Math.round(((event - phase.start) * (twin.stop - twin.start - 1)) / (phase.stop - phase.start - 1 || 1))
    );
  }

  when(row) {
    const event = this.events[row];
    if (this.isDump) return "at the dump";
    if (event < 0) return "before the first event";
    if (this.nodes) return `at node ${this.nodes[event]}`;
    const phase = this.stretchAt("phases", event);
    const parts = [
      `at event ${formatCount(event)}`,
      this.microseconds && `${(this.microseconds[row] / 1e6).toFixed(3)} s`,
      this.stretchAt("activities", event)?.name,
      this.stretchAt("steps", event)?.name,
      phase?.words ?? phase?.name,
    ];
    return [...new Set(parts.filter(Boolean))].join(", ");
  }
}
