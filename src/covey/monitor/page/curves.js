// The two curves, and the controls that choose what they show.
import { Chart } from "./charts.js";
import { $, offer, write } from "./dom.js";
import { get } from "./server.js";

let run, asked, loaded; // The last two are about the same thing once its answer has come.
const metricChart = new Chart($("metric-chart"), zoom), speedChart = new Chart($("speed-chart"), zoom);

export const chosenMetric = () => $("chosen-metric").value || "loss";

export function showCurves(latest) {
  run = latest;
  const names = Object.keys(run.metrics).sort((a, b) => (b === "loss") - (a === "loss"));
  offer($("chosen-metric"), (names.length ? names : ["loss"]).map((name) => [name, name]));
  return load();
}

function zoom(first, last) {
  $("first").value = first;
  $("last").value = last;
  load();
}

async function load() {
  const ends = ["first", "last"].filter((end) => $(end).value && $(end).validity.valid);
  const query = { run: run.run_id, ...Object.fromEntries(ends.map((end) => [end, BigInt($(end).valueAsNumber)])) };
  const metric = chosenMetric(), subject = `${new URLSearchParams({ ...query, metric })}`;
  if (asked?.subject === subject && (asked.time === run.time || asked !== loaded)) return;
  $("csv").href = `history.csv?${new URLSearchParams(query)}`;
  write($("metric-title"), `${metric} by epoch`);
  if (asked?.metric !== metric) metricChart.clear("Loading…");
  const mine = (asked = { subject, metric, time: run.time, isZoomed: ends.length > 0 });
  const curves = await Promise.all([metric, ""].map((name) => get("curve.json", { ...query, metric: name })));
  if (asked !== mine) return;
  if (curves.every(Boolean)) [mine.values, mine.speeds] = curves;
  loaded = mine;
  draw();
}

function draw() {
  if (!loaded?.values || loaded !== asked) return;
  const options = (absence) => ({ now: run.time, absence: loaded.isZoomed ? "Nothing is known of these epochs." : absence });
  const advice = "Nothing yet. Peers report with opt.publish_metrics(loss=loss).";
  metricChart.drawCurve(loaded.values, { ...options(advice), name: loaded.metric, log: $("log").checked });
  speedChart.drawCurve(loaded.speeds, { ...options("Nothing yet."), name: "samples a second", fromZero: true });
}

for (const id of ["chosen-metric", "first", "last"]) $(id).addEventListener("input", load);
$("whole").onclick = () => zoom("", "");
$("log").onchange = draw;
addEventListener("resize", draw);
