// Asks the monitor for its run every second, and shows it.
import { showActions } from "./actions.js";
import { Chart } from "./charts.js";
import { chosenMetric, showCurves } from "./curves.js";
import { $, children, list, write } from "./dom.js";
import { clock, duration, metricOf, number, percent, sentence } from "./format.js";
import { showPeers } from "./peers.js";
import { act, get, hasKey } from "./server.js";

const POLL_MILLISECONDS = 1000;
const LEVELS = { ok: "OK", warning: "Warning", alarm: "Alarm" };

const roundChart = new Chart($("round-chart"));
let run, runId = new URLSearchParams(location.search).get("run");

function showVerdict(level, text) {
  $("verdict").className = `card ${level}`;
  write($("level"), LEVELS[level]);
  write($("finding"), text);
  document.title = sentence(level !== "ok" && LEVELS[level], run?.run_id ?? "covey monitor", run && `epoch ${number(run.epoch)}`);
}

function showRuns(runs) {
  $("runs").hidden = runs.every((each) => each.run_id === runId);
  list($("runs"), "a", runs, (link, { run_id, state, level }) => {
    write(link, `${run_id} (${level === "ok" ? state : level})`);
    link.href = `?${new URLSearchParams({ run: run_id })}`;
    link.ariaCurrent = run_id === runId ? "page" : null;
  });
}

async function showHowToJoin(waysIn) {
  const isWanted = !run || run.state === "waiting" || run.verdict.cause === "alone";
  const { invitation } = isWanted && hasKey() ? await act(undefined, { action: "look" }) : {};
  const way = JSON.stringify(invitation ?? (waysIn.length ? waysIn : "INVITATION")), name = JSON.stringify(runId ?? "my_run");
  write($("join-code"), `dht = covey.DHT(${way}, start=True)\nopt = covey.Optimizer(dht=dht, run_id=${name}, ...)`);
  $("about-invitation").hidden = Boolean(invitation || waysIn.length);
  $("joining").hidden = !isWanted;
}

function showFigures() {
  const metric = metricOf(run, chosenMetric());
  write($("epoch"), number(run.epoch));
  write($("last-epoch"), sentence(run.max_epochs && `of ${number(run.max_epochs)}`, run.generation && `generation ${run.generation}`));
  $("progress").value = run.epoch_progress;
  write($("progress-label"), run.state === "finished" ? "finished" : `${percent(run.epoch_progress)} of the next epoch`);
  write($("metric-name"), chosenMetric());
  write($("metric"), number(metric), Number.isNaN(metric) ? "failure" : "");
  write($("speed"), number(run.samples_per_second, 4));
  write($("time-left"), run.seconds_left === null ? "" : `about ${duration(run.seconds_left)} left`);
  write($("peer-count"), run.peers.length);
  write($("weights"), run.weights, run.peers.some((peer) => peer.differs) ? "failure" : "");
  write($("straggler"), run.holding_up ?? "nobody");
}

function showSaves() {
  const isFinal = run.state === "finished" && run.saves.some((save) => save.epoch === run.epoch);
  const saves = run.saves.filter((save) => isFinal || !save.is_export), [newest] = saves;
  write($("save-title"), isFinal ? "Final model" : "Newest checkpoint");
  write($("save"), newest ? `epoch ${number(newest.epoch)}` : "none");
  write($("save-age"), newest?.time ? `${duration(Math.max(run.time - newest.time, 0))} ago` : "");
  list($("save-places"), "div", saves, (line, save) => write(line, save.place));
}

function showAudience() {
  const { followers, follower_count: count, queue } = run;
  const lagging = followers.slice(0, 5).map(({ name, lag }) => (lag === null ? `${name} has no weights yet` : `${name} by ${number(lag)}`));
  $("audience").hidden = !count && !queue;
  write($("followers"), `Followers of the weights: ${number(count)}.${count ? ` Epochs behind: ${sentence(...lagging)}.` : ""}`);
  write($("queue"), queue ? `Rollouts of ${number(queue.workers)} workers: ${sentence(
    `${number(queue.waiting)} waiting`,
    `${number(queue.taken)} taken`,
    `${number(queue.stale)} dropped as stale`,
    `${number(queue.malformed)} as malformed`,
  )}.` : "");
}

function showEvents() {
  list($("events"), "li", run.events.toReversed(), (item, event) => {
    const [time, text] = children(item, "time", "bdi");
    write(time, clock(event.time, run.time));
    write(text, event.text, event.kind);
  });
}

function show() {
  $("details").hidden = !run || (run.state === "waiting" && !run.origin);
  if (!run) return;
  write($("run"), run.run_id);
  write($("remark"), run.remark);
  write($("stages"), run.about_stages);
  showCurves(run);
  showFigures();
  showSaves();
  showPeers(run, chosenMetric());
  showAudience();
  showEvents();
  showActions(run);
  roundChart.drawRounds(run.rounds);
}

async function refresh() {
  const swarm = await get("runs.json");
  runId ??= (swarm?.runs.find(({ state }) => state === "training") ?? swarm?.runs[0])?.run_id;
  const isListed = swarm?.runs.some((each) => each.run_id === runId);
  const latest = isListed ? await get("run.json", { run: runId }) : undefined;
  if (!swarm || (isListed && !latest)) {
    const past = run ? ` What follows is the run as it was at ${clock(run.time, Date.now() / 1000)}.` : "";
    return showVerdict("alarm", `The monitor does not answer, or is still joining its swarm.${past}`);
  }
  run = latest;
  if (run) showVerdict(run.verdict.level, run.verdict.text);
  else showVerdict("warning", runId ? "This monitor watches no run of that name." : "No run has begun in this swarm yet.");
  showRuns(swarm.runs);
  show();
  await showHowToJoin(swarm.ways_in);
}

function poll() {
  refresh().finally(() => setTimeout(poll, POLL_MILLISECONDS));
}

for (const id of ["filter", "order", "chosen-metric"]) $(id).addEventListener("input", show);
addEventListener("resize", show);
poll();
