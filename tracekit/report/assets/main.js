// Brings the page's timelines and tables to life.

async function readTimeline(script) {
  const data = await unpack(script);
  for (const name of ["events", "microseconds", "allocated", "reserved"]) data[name] = accumulated(data[name]);
  for (const category of data.categories) category.levels = accumulated(category.levels);
  data.blocks.first = accumulated(data.blocks.first);
  return data;
}

function legendOf(data) {
  const entry = (...parts) => element("span", {}, ...parts);
  const line = (style) => element("span", { className: "line", style });
  const ceiling = ([name, bytes, near], index) => {
    const label = `${name} ${formatBytes(bytes)}`;
    const style = `color:${COLOURS.alarm};border-top-style:${index ? "dotted" : "dashed"}`;
    return near ? entry(line(style), label) : entry(`${label}, off the scale`);
  };
  const [kept, all] = [data.events.length - 1, data.events.at(-1) + 1].map(formatCount);
  return [
    ...data.categories.map(({ name, colour }) => entry(swatch(colour), name)),
    data.reserved ? entry(line(""), "reserved") : "",
    ...data.ceilings.map(ceiling),
    kept === all ? "" : element("span", { className: "hint" }, `Thinned to ${kept} of ${all} events, peaks kept`),
  ];
}

async function explore(root) {
  const find = (selector) => root.querySelector(selector);
  const each = (selector, visit) => root.querySelectorAll(selector).forEach(visit);
  const scripts = [...root.querySelectorAll("script")];
  const table = new Table(find(".alive"));
  let alive;
  let by = "category";

  const chart = new Chart(find("canvas"), find(".tip"), (row) => {
    const { allocated, events, failure, peak } = chart.data;
    const landmark = events[row] === failure ? " (the failure)" : events[row] === peak ? " (the peak)" : "";
    const when = events.length === 1 ? "at the dump" : `${events[row] < 0 ? "" : "at "}${chart.when(row)}${landmark}`;
    find(".instant").textContent = `${formatBytes(allocated[row])} alive ${when}`;
    each("[data-by]", (button) => (button.ariaPressed = String(button.dataset.by === by)));
    table.show(alive.at(row, by));
  });

  async function load(script) {
    const data = await readTimeline(script);
    alive = new Alive(data);
    find(".legend").replaceChildren(...legendOf(data));
    find("[data-go=failure]").hidden = data.failure === null;
    // A snapshot without a history has one instant, and nothing to draw.
    each(".chart, .legend, .moves", (part) => (part.hidden = data.events.length === 1));
    chart.show(data);
  }

  const devices = find("select");
  devices.append(...scripts.map((script) => element("option", {}, script.dataset.device)));
  devices.onchange = () => load(scripts[devices.selectedIndex]);
  await load(scripts[0]);
  each("[data-go]", (button) => (button.onclick = () => chart.choose(chart.rowOf(chart.data[button.dataset.go]))));
  each("[data-zoom]", (button) => (button.onclick = () => chart.zoom(Number(button.dataset.zoom))));
  each("[data-by]", (button) => {
    button.onclick = () => {
      by = button.dataset.by;
      chart.choose(chart.chosen);
    };
  });
}

async function tabulate(root) {
  new Table(root).show(await unpack(root.querySelector("script")));
}

Promise.all([
  ...Array.from(document.querySelectorAll(".explorer"), explore),
  ...Array.from(document.querySelectorAll(".frame"), tabulate),
]).then(() => (document.body.dataset.ready = Math.round(performance.now())));
