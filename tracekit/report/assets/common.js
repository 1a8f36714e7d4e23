// Text from a capture reaches the page only as text nodes, through element().

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(colour) {
  return element("span", { className: "swatch", style: `background:${colour}` });
}

async function unpack(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return JSON.parse(await new Response(stream).text());
}

function accumulated(steps) {
  let sum = 0;
  return steps && Float64Array.from(steps, (step) => (sum += step));
}

// How many of the sorted items have a key of `value` or less.
function countUpTo(items, value, key = (item) => item) {
  let low = 0;
  let high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const UNITS = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]];

function unitFor(bytes) {
  return UNITS.find(([unit]) => Math.abs(bytes) >= unit) ?? UNITS.at(-1);
}

// With the same digits as the terminal's report.
function formatBytes(bytes) {
  const [unit, name] = unitFor(bytes);
  const places = name === "GiB" ? 2 : name === "MiB" && Math.abs(bytes) < 10 * unit ? 1 : 0;
  return `${(bytes / unit).toFixed(places)} ${name}`;
}

function formatCount(count) {
  return count.toLocaleString("en-US");
}
