// The chart's legend, and the tip that follows the pointer.

import { element, hint, swatch } from "./dom.js";
import { formatBytes, formatCount } from "./format.js";
import { clamped, sumOf } from "./lists.js";

const TIP_GAP_PIXELS = 16;

function hatching() {
  return element("span", { className: "swatch hatched" });
}

export function legendOf(timeline, [low, high]) {
  const entry = (...parts) => element("span", {}, ...parts);
  const line = (kind) => element("span", { className: `line ${kind}` });
  const entries = timeline.categories.map(({ name, colour }) => entry(swatch(colour), name));
  if (timeline.culprit) entries.push(entry(hatching(), `the culprit: ${timeline.culprit}`));
  if (timeline.reserved) entries.push(entry(line("solid"), "reserved"));
  timeline.ceilings.forEach(({ name, bytes }, index) => {
    const label = `${name} ${formatBytes(bytes)}`;
    const isDrawn = low <= bytes && bytes <= high;
    entries.push(isDrawn ? entry(line(index ? "dotted" : "dashed"), label) : entry(`${label}, off the scale`));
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

export function showTip(tip, timeline, row, x) {
  const line = (bytes, ...label) => element("div", {}, element("span", {}, ...label), formatBytes(bytes));
  const present = timeline.categories.filter(({ levels }) => levels[row]).reverse();
  const blamed = sumOf(present, (category) => category.blamed?.[row] ?? 0);
  tip.replaceChildren(
    element("b", {}, timeline.when(row)),
    ...present.map(({ name, colour, levels }) => line(levels[row], swatch(colour), name)),
    line(timeline.allocated[row], element("b", {}, "allocated")),
    blamed ? line(blamed, hatching(), "of it, the culprit") : "",
    timeline.reserved ? line(timeline.reserved[row], "reserved") : "",
  );
  tip.hidden = false;
  const room = tip.parentElement.clientWidth;
  const beside = x > room / 2 ? x - tip.offsetWidth - TIP_GAP_PIXELS : x + TIP_GAP_PIXELS;
  tip.style.left = `${clamped(beside, 0, room - tip.offsetWidth)}px`;
}
