// Charts by epoch. Each is a slider over its points, so a pointer, a finger and the arrow keys all read values.
import { write } from "./dom.js";
import { clock, number, seconds, sentence } from "./format.js";
import { epochs, linear, logarithmic } from "./scales.js";

const TOP = 10, BOTTOM = 22, GAP = 6, LEAST_DRAG = 8;
const STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -1e9, End: 1e9 };

function add(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

export class Chart {
  #plot; #svg; #readout; #cursor; #band; #x;
  #items = []; // Each has a key, an epoch and its words.
  #chosen; // A key. Without one, the newest is shown.

  /** `zoom` is told the epochs over which a mouse has dragged. */
  constructor(plot, zoom) {
    this.#plot = plot;
    Object.assign(plot, { className: "chart", tabIndex: 0, role: "slider", ariaValueMin: 0 });
    this.#svg = add(plot, "svg", { "aria-hidden": true });
    plot.after((this.#readout = document.createElement("p")));
    this.#readout.className = "readout";
    let start;
    const place = (event) => event.clientX - plot.getBoundingClientRect().left;
    plot.onpointerdown = (event) => {
      start = zoom && event.pointerType === "mouse" && event.button === 0 ? place(event) : undefined;
      plot.setPointerCapture(event.pointerId);
      this.#choose(this.#nearest(place(event)));
    };
    plot.onpointermove = (event) => {
      this.#choose(this.#nearest(place(event)));
      if (start !== undefined) this.#shade(start, place(event));
    };
    plot.onpointerup = (event) => {
      const ends = Math.abs(place(event) - start) > LEAST_DRAG && [start, place(event)].map((x) => this.#nearest(x));
      start = undefined;
      this.#shade(0, 0);
      if (ends?.[0]) zoom(...ends.map((item) => item.epoch).sort((a, b) => a - b));
    };
    plot.onpointerleave = (event) => event.pointerType === "mouse" && this.#choose();
    plot.onblur = () => this.#choose();
    plot.onkeydown = (event) => {
      if (!(event.key in STEPS) || event.altKey) return;
      event.preventDefault();
      this.#choose(this.#items[Math.min(Math.max(this.#index + STEPS[event.key], 0), this.#items.length - 1)]);
    };
  }

  clear(absence) {
    this.#svg.replaceChildren();
    this.#items = [];
    Object.assign(this.#plot, { ariaValueNow: 0, ariaValueMax: 0, ariaValueText: absence });
    write(this.#readout, absence);
  }

  /** The line breaks where a value is missing, and where the run went back. What it then gave up is faint. */
  drawCurve(points, { name, now, log = false, fromZero = false, absence }) {
    points = points.filter((point) => point.weight || point.is_broken);
    if (!points.length) return this.clear(absence);
    const isDrawn = (point) => point.weight > 0 && (!log || point.value > 0);
    const values = [...points.filter(isDrawn).map((point) => point.value), ...(fromZero ? [0] : [])];
    const scale = (log ? logarithmic : linear)(...(values.length ? [Math.min(...values), Math.max(...values)] : [1, 1]));
    const items = points.map((point) => ({
      key: `${point.stretch} ${point.epoch}`,
      epoch: point.epoch,
      words: `Epoch ${number(point.epoch)}: ${sentence(
        point.weight && `${name} ${number(point.value)}`,
        point.is_broken && "NaN or infinity",
        point.generation && `generation ${point.generation}`,
        `at ${clock(point.time, now)}`,
      )}`,
    }));
    const { x, y } = this.#begin(items, scale, 0);
    const lines = [];
    let resumed = Infinity; // The first epoch of any later stretch.
    for (const [index, point] of [...points.entries()].reverse()) {
      const next = points[index + 1], goesOn = next?.stretch === point.stretch;
      if (next && !goesOn) resumed = Math.min(resumed, next.epoch);
      const kind = point.epoch > resumed ? "undone" : "curve", corner = `${x(point.epoch)},${y(point.value)}`;
      if (point.is_broken) add(this.#svg, "line", { class: "broken", x1: x(point.epoch), x2: x(point.epoch), y1: TOP, y2: this.#floor });
      if (!isDrawn(point)) continue;
      const isJoined = goesOn && isDrawn(next);
      if (isJoined) lines.at(-1).corners.push(corner);
      if (!isJoined || lines.at(-1).kind !== kind) lines.push({ kind, corners: [corner, corner] });
    }
    for (const { kind, corners } of lines.reverse()) add(this.#svg, "polyline", { class: kind, points: corners.reverse().join(" ") });
    this.#end();
  }

  drawRounds(rounds) {
    if (!rounds.length) return this.clear("No round has ended yet.");
    const total = (round) => round.grouping_seconds + round.transfer_seconds;
    const items = rounds.map((round) => ({
      key: `${round.time} ${round.epoch}`,
      epoch: round.epoch,
      words: `Epoch ${number(round.epoch)}: ${sentence(
        round.failed && "failed",
        `${round.members} members`,
        `${seconds(round.grouping_seconds)} waiting`,
        `${seconds(round.transfer_seconds)} sending`,
        round.held_up_by.length && `last was ${round.held_up_by[0]}`,
      )}`,
    }));
    const { x, y } = this.#begin(items, linear(0, Math.max(...rounds.map(total))), 0.5);
    const width = Math.min(Math.max(x(1) - x(0) - 1, 1), 24);
    for (const round of rounds) {
      const bar = (kind, from, to) =>
        add(this.#svg, "rect", { class: round.failed ? "failure" : kind, x: x(round.epoch) - width / 2, width, y: y(to), height: y(from) - y(to) });
      bar("sending", 0, round.transfer_seconds);
      bar("waiting", round.transfer_seconds, total(round));
    }
    this.#end();
  }

  get #floor() {
    return this.#plot.clientHeight - BOTTOM;
  }

  get #index() {
    const index = this.#items.findLastIndex((item) => item.key === this.#chosen);
    return index < 0 ? this.#items.length - 1 : index;
  }

  /** Draws the axes, whose margins are as wide as their labels need. */
  #begin(items, scale, padding) {
    const svg = this.#svg, all = items.map((item) => item.epoch), floor = this.#floor;
    svg.replaceChildren();
    const y = (value) => floor - scale.share(value) * (floor - TOP);
    const labels = scale.ticks.map(([value, text]) => add(svg, "text", { y: y(value) + 4, "text-anchor": "end" }, text));
    const overhang = 4 * number(Math.max(...all)).length + 2;
    const left = Math.max(overhang, ...labels.map((label) => label.getComputedTextLength() + GAP + 1));
    const right = this.#plot.clientWidth - overhang, room = Math.floor((right - left) / (2 * overhang + 40));
    const axis = epochs(Math.min(...all) - padding, Math.max(...all) + padding, Math.min(Math.max(room, 2), 8));
    const x = (epoch) => left + axis.share(epoch) * (right - left);
    for (const label of labels) label.setAttribute("x", left - GAP);
    for (const [value] of scale.ticks) add(svg, "line", { x1: left, x2: right, y1: y(value), y2: y(value) });
    for (const [epoch, text] of axis.ticks) add(svg, "text", { x: x(epoch), y: floor + 17, "text-anchor": "middle" }, text);
    this.#items = items;
    this.#x = x;
    return { x, y };
  }

  #end() {
    this.#band = add(this.#svg, "rect", { class: "band", y: TOP, height: this.#floor - TOP });
    this.#cursor = add(this.#svg, "line", { class: "cursor", y1: TOP, y2: this.#floor });
    this.#read();
  }

  /** Of two at one epoch, the later. */
  #nearest(x) {
    const distance = (item) => Math.abs(this.#x(item.epoch) - x);
    return this.#items.reduce((best, item) => (distance(item) <= distance(best) ? item : best), this.#items[0]);
  }

  #choose(item) {
    this.#chosen = item?.key;
    if (this.#items.length) this.#read();
  }

  #read() {
    const index = this.#index, { key, epoch, words } = this.#items[index];
    for (const end of ["x1", "x2"]) this.#cursor.setAttribute(end, this.#x(epoch));
    this.#cursor.setAttribute("visibility", key === this.#chosen ? "visible" : "hidden");
    Object.assign(this.#plot, { ariaValueNow: index, ariaValueMax: this.#items.length - 1, ariaValueText: words });
    write(this.#readout, words);
  }

  #shade(from, to) {
    this.#band?.setAttribute("x", Math.min(from, to));
    this.#band?.setAttribute("width", Math.abs(to - from));
  }
}
