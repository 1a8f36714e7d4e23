// The stacked timeline. Its x axis counts the allocator's events; a "row" is an index into those that were kept.

const MARGIN = { left: 64, right: 14, top: 62, bottom: 40 };
const COLOURS = { ink: "#1c2128", muted: "#6a737d", grid: "#eaeef2", alarm: "#c1121f", chosen: "#0a58a8" };
const CEILING_DASHES = [[6, 4], [2, 3]];
const FEWEST_EVENTS = 12;
const CLICK_PIXELS = 4;

function ticks(from, to, most) {
  const rough = Math.max((to - from) / most, Number.MIN_VALUE);
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((s) => s >= rough);
  const found = [];
  for (let n = Math.ceil(from / step); n * step <= to; n++) found.push(Number((n * step).toPrecision(12)) + 0);
  return found;
}

class Chart {
  constructor(canvas, tip, onChoice) {
    Object.assign(this, { canvas, tip, onChoice });
    canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      this.drag = [event.offsetX, event.offsetX];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => this.move(event.offsetX);
    canvas.onpointerup = (event) => this.release(event.offsetX);
    canvas.onpointercancel = () => (this.drag = null);
    canvas.onpointerleave = () => (tip.hidden = true);
    canvas.ondblclick = () => this.zoom(Infinity);
    canvas.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.choose(Math.max(0, Math.min(this.data.events.length - 1, this.chosen + step)));
    };
    new ResizeObserver(() => this.data && this.draw()).observe(canvas);
  }

  show(data) {
    this.data = data;
    // The last state is held for a while, or a failure would be a sliver at the edge.
    this.whole = [data.events[0], (data.events.at(-1) + 1) * 1.025 + 1];
    this.view = this.whole;
    this.choose(this.rowOf(data.failure ?? data.peak));
  }

  rowOf(event) {
    return Math.max(0, countUpTo(this.data.events, event) - 1);
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - MARGIN.left - MARGIN.right);
  }

  xOf(event) {
    return MARGIN.left + ((event - this.view[0]) / (this.view[1] - this.view[0])) * this.width;
  }

  eventAt(x) {
    const share = Math.max(0, Math.min(1, (x - MARGIN.left) / this.width));
    return this.view[0] + share * (this.view[1] - this.view[0]);
  }

  // A pixel stands for the highest instant under it, so that no peak is lost at any zoom.
  rowAt(x) {
    const { allocated } = this.data;
    let best = this.rowOf(this.eventAt(x));
    for (let row = best, last = this.rowOf(this.eventAt(x + 0.999)); row <= last; row++) {
      if (allocated[row] > allocated[best]) best = row;
    }
    return best;
  }

  choose(row) {
    const event = this.data.events[row];
    this.chosen = row;
    if (event < this.view[0] || event >= this.view[1]) this.setView(event, this.view[1] - this.view[0]);
    else this.draw();
    this.onChoice(row);
  }

  zoom(factor) {
    const event = this.data.events[this.chosen];
    const inView = event >= this.view[0] && event < this.view[1];
    this.setView(inView ? event : (this.view[0] + this.view[1]) / 2, (this.view[1] - this.view[0]) * factor);
  }

  setView(centre, span) {
    const [first, stop] = this.whole;
    span = Math.min(stop - first, Math.max(FEWEST_EVENTS, span));
    const from = Math.max(first, Math.min(stop - span, centre - span / 2));
    this.view = [from, from + span];
    this.draw();
  }

  move(x) {
    if (!this.data) return;
    if (this.drag) {
      this.drag[1] = x;
      this.draw();
    }
    this.describe(x);
  }

  release(x) {
    if (!this.drag || !this.data) return;
    const start = this.drag[0];
    const [a, b] = [this.eventAt(start), this.eventAt(x)];
    this.drag = null;
    if (Math.abs(x - start) <= CLICK_PIXELS) this.choose(this.rowAt(Math.round(x)));
    else this.setView((a + b) / 2, Math.abs(b - a));
  }

  when(row) {
    const { events, microseconds, phases, steps } = this.data;
    const event = events[row];
    if (event < 0) return "before the first event";
    const phase = phases[countUpTo(phases, event, ([start]) => start) - 1]?.[2];
    const step = steps[countUpTo(steps, event, ([start]) => start) - 1]?.[1];
    const parts = [
      `event ${formatCount(event)}`,
      microseconds && `${(microseconds[row] / 1e6).toFixed(3)} s`,
      step && `step ${step}`,
      phase === "between" ? "between steps" : phase,
    ];
    return parts.filter(Boolean).join(", ");
  }

  describe(x) {
    const { data, tip } = this;
    const row = this.rowAt(Math.round(x));
    const line = (bytes, ...label) => element("div", {}, element("span", {}, ...label), formatBytes(bytes));
    const present = data.categories.filter(({ levels }) => levels[row]).reverse();
    tip.replaceChildren(
      element("b", {}, this.when(row)),
      ...present.map(({ name, colour, levels }) => line(levels[row], swatch(colour), name)),
      line(data.allocated[row], element("b", {}, "allocated")),
      data.reserved ? line(data.reserved[row], "reserved") : "",
    );
    tip.hidden = false;
    tip.style.left = `${x > this.canvas.clientWidth / 2 ? x - tip.offsetWidth - 16 : x + 16}px`;
  }

  draw() {
    const { canvas, data } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((size) => size * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    this.floor = canvas.clientHeight - MARGIN.bottom;
    this.yOf = (bytes) => this.floor - Math.min(1, bytes / data.top) * (this.floor - MARGIN.top);
    this.drawAxes(pen);
    this.drawLevels(pen);
    this.drawPhasesAndSteps(pen);
    this.drawMarks(pen);
    if (this.drag) {
      pen.fillStyle = `${COLOURS.chosen}30`;
      pen.fillRect(this.drag[0], MARGIN.top, this.drag[1] - this.drag[0], this.floor - MARGIN.top);
    }
  }

  stroke(pen, points, colour, width = 1, dashes = []) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: width });
    pen.setLineDash(dashes);
    pen.beginPath();
    for (const [x, y] of points) pen.lineTo(x, y);
    pen.stroke();
  }

  write(pen, text, x, y, textAlign, fillStyle = COLOURS.muted) {
    Object.assign(pen, { textAlign, fillStyle }).fillText(text, x, y);
  }

  drawAxes(pen) {
    const [unit, name] = unitFor(this.data.top);
    const right = MARGIN.left + this.width;
    for (const tick of ticks(0, this.data.top / unit, 8)) {
      const y = Math.round(this.yOf(tick * unit)) + 0.5;
      this.stroke(pen, [[MARGIN.left, y], [right, y]], COLOURS.grid);
      this.write(pen, `${tick} ${name}`, MARGIN.left - 6, y + 4, "right");
    }
    for (const tick of ticks(...this.view, this.width / 110).filter(Number.isInteger)) {
      const x = this.xOf(tick);
      this.stroke(pen, [[x, this.floor], [x, this.floor + 4]], COLOURS.muted);
      this.write(pen, formatCount(tick), x, this.floor + 20, x > right - 20 ? "right" : "center");
    }
    this.write(pen, "allocator events, in order", MARGIN.left + this.width / 2, this.floor + 36, "center");
  }

  drawLevels(pen) {
    const { categories, reserved, ceilings } = this.data;
    const rows = Array.from({ length: this.width }, (_, pixel) => this.rowAt(MARGIN.left + pixel));
    const below = rows.map(() => 0);
    for (const { colour, levels } of categories) {
      pen.fillStyle = colour;
      rows.forEach((row, pixel) => {
        const bottom = Math.round(this.yOf(below[pixel]));
        const top = Math.round(this.yOf((below[pixel] += levels[row])));
        if (top < bottom) pen.fillRect(MARGIN.left + pixel, top, 1, bottom - top);
      });
    }
    if (reserved) this.stroke(pen, rows.map((row, i) => [MARGIN.left + i, this.yOf(reserved[row])]), COLOURS.ink);
    ceilings.forEach(([, bytes, near], index) => {
      const across = [MARGIN.left, MARGIN.left + this.width].map((x) => [x, this.yOf(bytes)]);
      if (near) this.stroke(pen, across, COLOURS.alarm, 1, CEILING_DASHES[index]);
    });
  }

  drawPhasesAndSteps(pen) {
    const [from, to] = this.view;
    for (const [start, stop, phase] of this.data.phases) {
      if (stop <= from || start >= to) continue;
      const [a, b] = [this.xOf(Math.max(start, from)), this.xOf(Math.min(stop, to))];
      pen.fillStyle = this.data.phaseColours[phase];
      pen.fillRect(a, 18, b - a, 16);
      const ink = phase === "optimizer" ? "#fff" : COLOURS.ink;
      if (b - a > pen.measureText(phase).width + 6) this.write(pen, phase, (a + b) / 2, 30, "center", ink);
    }
    let freeFrom = MARGIN.left;
    for (const [start, number] of this.data.steps) {
      const x = this.xOf(start);
      if (x < freeFrom || x > MARGIN.left + this.width - 40) continue;
      this.stroke(pen, [[x, 3], [x, 34]], COLOURS.muted);
      this.write(pen, `step ${number}`, x + 4, 13, "left");
      freeFrom = x + 70;
    }
  }

  drawMarks(pen) {
    const { allocated, events, peak, failure, request } = this.data;
    const inView = (event) => event !== null && event + 1 > this.view[0] && event < this.view[1];
    const at = (event) => Math.max(MARGIN.left, Math.min(MARGIN.left + this.width, this.xOf(event + 0.5)));
    const level = (event) => allocated[this.rowOf(event)];
    const chosen = events[this.chosen];
    if (inView(chosen)) {
      this.stroke(pen, [[at(chosen), MARGIN.top], [at(chosen), this.floor]], COLOURS.chosen, 1, [3, 3]);
      this.write(pen, "\u25b2", at(chosen), this.floor + 8, "center", COLOURS.chosen);
    }
    let labels = [];
    if (inView(peak)) {
      this.stroke(pen, [[at(peak), this.yOf(level(peak))], [at(peak), MARGIN.top - 8]], COLOURS.ink);
      labels.push([at(peak), `peak ${formatBytes(level(peak))}`, COLOURS.ink]);
    }
    if (inView(failure)) {
      const [x, held] = [at(failure), level(failure)];
      this.stroke(pen, [[x, this.yOf(held)], [x, MARGIN.top - 8]], COLOURS.alarm);
      this.stroke(pen, [[x, this.yOf(held)], [x, this.yOf(held + request)]], COLOURS.alarm, 3);
      labels.push([x, `out of memory: wanted ${formatBytes(request)}`, COLOURS.alarm]);
    }
    if (labels.length === 2 && Math.abs(labels[0][0] - labels[1][0]) < 280) {
      labels = [[labels[1][0], `${labels[0][1]}; ${labels[1][1]}`, COLOURS.alarm]];
    }
    for (const [x, text, colour] of labels) {
      const half = pen.measureText(text).width / 2;
      const centre = Math.max(MARGIN.left + half, Math.min(MARGIN.left + this.width - half, x));
      this.write(pen, text, centre, MARGIN.top - 12, "center", colour);
    }
  }
}
