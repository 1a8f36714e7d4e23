// One device's history, as `page/history.py` packed it.
//
// An "event" is the number of one of the allocator's events. A long history is thinned, and a "row" is an index into
// the events that were kept. A "strip" is a list of named stretches of events, such as the steps or the phases.

import { formatCount } from "./format.js";
import { clamped, runningSums } from "./numbers.js";

const FEWEST_EVENTS_IN_VIEW = 12;

export class Timeline {
  constructor(data) {
    Object.assign(this, data);
    // These are packed as the differences between neighbours.
    for (const name of ["events", "microseconds", "allocated", "reserved"]) {
      this[name] = data[name] && runningSums(data[name]);
    }
    this.blocks.first = runningSums(data.blocks.first);
    for (const category of this.categories) {
      category.levels = runningSums(category.levels);
      category.culpritLevels = this.hasCulprit && this.#culpritLevelsOf(category.name);
    }
    // A snapshot without a history has one instant.
    this.isDump = this.events.length === 1 && !this.nodes;
    this.last = this.events.at(-1);
    this.fullRange = [this.events[0], this.last + 1];
  }

  // Returns the bytes that the culprit holds in a category, at each row.
  #culpritLevelsOf(category) {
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

  // Returns the last row at or before an event.
  rowOf(event) {
    return Math.max(0, d3.bisectRight(this.events, event) - 1);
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

  // Returns the range of `span` events around `centre`, moved or cut to lie within the history.
  rangeAround(centre, span) {
    const [first, stop] = this.fullRange;
    const length = Math.min(stop - first, Math.max(FEWEST_EVENTS_IN_VIEW, Math.round(span)));
    const from = clamped(Math.round(centre - length / 2), first, stop - length);
    return [from, from + length];
  }

  // Returns the stretch of a strip, such as "phases", that holds an event.
  stretchAt(strip, event) {
    const stretch = this[strip][d3.bisector(({ start }) => start).right(this[strip], event) - 1];
    return stretch && event < stretch.stop ? stretch : null;
  }

  // Returns the event of `other` that lies as far into the same phase. Ranks differ in how many events a phase has.
  matchingEvent(event, other) {
    const phase = this.stretchAt("phases", event);
    const samePhase = phase && other.phases.find(({ name, number }) => name === phase.name && number === phase.number);
    if (!samePhase) return Math.round(((event + 1) * other.fullRange[1]) / Math.max(1, this.fullRange[1])) - 1;
    return (
      samePhase.start +
      Math.round(((event - phase.start) * (samePhase.stop - samePhase.start - 1)) / (phase.stop - phase.start - 1 || 1))
    );
  }

  // Returns words such as "at event 1,200, 9.167 s, training, step 2, forward pass 2".
  describe(row) {
    const event = this.events[row];
    if (this.isDump) return "at the dump";
    if (event < 0) return "before the first event";
    if (this.nodes) return `at node ${this.nodes[event]}`;
    const wordsOf = (strip) => {
      const stretch = this.stretchAt(strip, event);
      return stretch?.words ?? stretch?.name;
    };
    const parts = [
      `at event ${formatCount(event)}`,
      this.microseconds && `${(this.microseconds[row] / 1e6).toFixed(3)} s`,
      ...["activities", "steps", "phases"].map(wordsOf),
    ];
    return [...new Set(parts.filter(Boolean))].join(", ");
  }
}
