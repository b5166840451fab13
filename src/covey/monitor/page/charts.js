import { clock, number, seconds } from "./format.js";

const LEFT = 56, RIGHT = 8, TOP = 14, BOTTOM = 20;

function add(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

/** Draws the grid for these values, and returns the scales: x takes a share of the width, and y a value. */
function axes(svg, values, first, last) {
  const { width, height } = svg.getBoundingClientRect();
  const least = Math.min(...values), most = Math.max(...values);
  const rough = Math.max(most - least || Math.abs(most) || 1, Math.abs(most) * 1e-6, 1e-300) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const low = Math.floor(least / step), high = Math.max(Math.ceil(most / step), low + 1);
  const x = (share) => LEFT + share * (width - LEFT - RIGHT);
  const y = (value) => TOP + ((high - value / step) / (high - low)) * (height - TOP - BOTTOM);
  for (let tick = low; tick <= high; tick++) {
    add(svg, "line", { x1: x(0), x2: x(1), y1: y(tick * step), y2: y(tick * step) });
    add(svg, "text", { x: LEFT - 6, y: y(tick * step) + 4, "text-anchor": "end" }, number(tick * step));
  }
  add(svg, "text", { x: x(0), y: height - 4 }, first);
  add(svg, "text", { x: x(1), y: height - 4, "text-anchor": "end" }, last);
  const hint = (from, to, text) => {
    const box = { class: "target", x: x(from), width: x(to) - x(from), y: 0, height: height - BOTTOM };
    add(add(svg, "rect", box), "title", {}, text);
  };
  return { x, y, hint };
}

/** Returns whether there is something to draw. A chart under the pointer stays, so that its hints can be read. */
function begin(svg, items, absence) {
  if (svg.matches(":hover") && svg.querySelector(".target")) return false;
  svg.replaceChildren();
  if (!items.length) add(svg, "text", { x: "50%", y: "50%", "text-anchor": "middle" }, absence);
  return items.length > 0;
}

export function drawCurve(svg, series, valueOf, { fromZero = false, absence }) {
  const points = series.filter((point) => valueOf(point) !== undefined);
  if (!begin(svg, points, absence)) return;
  const start = series[0].time, span = series.at(-1).time - start || 1;
  const label = (point) => `${clock(point.time, span > 86400)}, epoch ${point.epoch}`;
  const values = [...points.map(valueOf), ...(fromZero ? [0] : [])];
  const { x, y, hint } = axes(svg, values, label(series[0]), label(series.at(-1)));
  const shares = points.map((point) => (point.time - start) / span);
  const corners = points.map((point, index) => `${x(shares[index])},${y(valueOf(point))}`);
  add(svg, "polyline", { points: [corners[0], ...corners].join(" ") });
  points.forEach((point, index) => hint(shares[index - 1] ?? 0, shares[index], `${label(point)}: ${number(valueOf(point))}`));
}

export function drawRounds(svg, rounds, events) {
  if (!begin(svg, rounds, "No round has ended yet")) return;
  const total = (round) => round.grouping_seconds + round.transfer_seconds;
  const { x, y, hint } = axes(svg, [0, ...rounds.map(total)], `epoch ${rounds[0].epoch}`, `epoch ${rounds.at(-1).epoch}`);
  const slots = Math.max(rounds.length, 20), offset = slots - rounds.length;
  rounds.forEach((round, index) => {
    const from = (offset + index) / slots, to = from + 1 / slots;
    const bar = { x: x(from), width: Math.max(x(to) - x(from) - 1, 1) };
    const transfer = round.transfer_seconds;
    add(svg, "rect", { ...bar, class: round.failed ? "failure" : "transfer", y: y(transfer), height: y(0) - y(transfer) });
    add(svg, "rect", { ...bar, class: "grouping", y: y(total(round)), height: y(transfer) - y(total(round)) });

    const since = rounds[index - 1]?.time ?? round.time;
    const news = events.filter((event) => event.time > since && event.time <= round.time);
    const marked = ["failure", "join", "leave"].find((kind) => news.some((event) => event.kind === kind));
    if (marked) add(svg, "circle", { class: marked, cx: x((from + to) / 2), cy: 5, r: 4 });
    hint(from, to, [
      `Epoch ${round.epoch}, ${round.members} members`,
      `${seconds(round.grouping_seconds)} awaiting a peer, ${seconds(transfer)} transfer`,
      ...(round.held_up_by.length ? [`Held up by ${round.held_up_by.join(", ")}`] : []),
      ...news.map((event) => event.text),
    ].join("\n"));
  });
}
