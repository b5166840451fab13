// Text from peers reaches the page only through textContent.
import { drawCurve, drawRounds } from "./charts.js";
import { bytes, clock, number, seconds } from "./format.js";

const POLL_MILLISECONDS = 1000;
const $ = (id) => document.getElementById(id);
const chosenMetric = () => $("chosen-metric").value;
const metricOf = (owner) => (Object.hasOwn(owner.metrics, chosenMetric()) ? owner.metrics[chosenMetric()] : undefined);
const perSecond = (value) => `${bytes(value)}/s`;

const COLUMNS = [
  { title: "Peer", of: (peer) => peer.name },
  { title: "Activity", of: (peer) => peer.activity + (peer.stage === null ? "" : `, stage ${peer.stage}`) },
  { title: "Reachable", of: (peer) => peer.reachability },
  { title: "Epoch", of: (peer) => peer.epoch },
  { title: "Metric", of: metricOf, format: number },
  { title: "Samples/s", of: (peer) => peer.samples_per_second, format: number },
  { title: "Up", of: (peer) => peer.sent_per_second, format: perSecond },
  { title: "Down", of: (peer) => peer.received_per_second, format: perSecond },
  { title: "Sent", of: (peer) => peer.bytes_sent, format: bytes },
  { title: "Held up", of: (peer) => peer.held_up_seconds, format: seconds },
  { title: "Fingerprint", of: (peer) => (peer.differs ? "≠ " : "") + peer.fingerprint },
];

let run;
let order = { column: COLUMNS[0], sign: 1 };

/** Nodes are reused, and text is set only when it changes, so that scrolling and a selection survive an update. */
function children(parent, tag, count) {
  while (parent.children.length > count) parent.lastChild.remove();
  while (parent.children.length < count) parent.append(document.createElement(tag));
  return [...parent.children];
}

function write(node, text, className) {
  if (node.textContent !== String(text)) node.textContent = text;
  if (className !== undefined) node.className = className;
}

function showFigures() {
  document.title = `${run.run_id}: epoch ${run.epoch}`;
  write($("run"), run.run_id);
  write($("state"), run.state, `pill ${run.state}`);
  const absence = run.state === "waiting" ? `No peer is in a run named '${run.run_id}'. Waiting for one.` : "";
  const delay = run.waiting_for.length ? `The epoch is waiting for ${run.waiting_for.slice(0, 5).join(", ")}.` : "";
  write($("notice"), [delay, absence, run.remark].filter(Boolean).join(" "));
  write($("stages"), run.stages);
  write($("epoch"), run.epoch.toLocaleString("en"));
  const limit = run.max_epochs && `of ${run.max_epochs.toLocaleString("en")}`;
  write($("last-epoch"), [limit, run.generation && `generation ${run.generation}`].filter(Boolean).join(", "));
  $("progress").value = run.epoch_progress;
  write($("metric-name"), chosenMetric());
  write($("metric"), number(metricOf(run)));
  write($("speed"), number(run.samples_per_second));
  write($("peer-count"), run.peers.length);
  const [worst] = [...run.peers].sort((a, b) => b.held_up_seconds - a.held_up_seconds);
  write($("straggler"), run.peers.length > 1 && worst.held_up_seconds ? worst.name : "–");
}

function offerMetrics() {
  const names = Object.keys(run.metrics), chosen = chosenMetric();
  if (!names.length) return;
  children($("chosen-metric"), "option", names.length).forEach((option, index) => {
    write(option, names[index]);
    option.value = names[index];
  });
  $("chosen-metric").value = names.includes(chosen) ? chosen : names[0];
}

function showPeers() {
  const wanted = $("filter").value.trim().toLowerCase(), { column, sign } = order;
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a ?? 0) - (b ?? 0));
  const peers = run.peers
    .filter((peer) => [peer.name, peer.id, peer.activity, peer.reachability].join(" ").toLowerCase().includes(wanted))
    .sort((a, b) => sign * compare(column.of(a), column.of(b)));
  COLUMNS.forEach((own, index) => {
    const header = $("columns").children[index];
    write(header.firstChild, own.of === metricOf ? chosenMetric() : own.title);
    header.setAttribute("aria-sort", own !== column ? "none" : sign > 0 ? "ascending" : "descending");
  });
  children($("peers"), "tr", peers.length).forEach((row, index) => {
    const peer = peers[index];
    row.title = peer.id;
    children(row, "td", COLUMNS.length).forEach((cell, place) => {
      const { of, format = String } = COLUMNS[place];
      write(cell, format(of(peer)));
    });
    row.lastChild.className = peer.differs ? "differs" : "";
  });
}

function showEvents() {
  children($("events"), "li", run.events.length).forEach((item, index) => {
    const event = run.events.at(-1 - index);
    if (!item.firstChild) item.append(document.createElement("time"), document.createElement("bdi"));
    write(item.firstChild, clock(event.time, run.time - event.time > 86400));
    write(item.lastChild, event.text, event.kind);
  });
}

function show() {
  if (!run) return;
  offerMetrics();
  showFigures();
  showPeers();
  showEvents();
  drawCurve($("metric-chart"), run.series, metricOf, { absence: "Peers report with opt.publish_metrics(loss=loss)" });
  drawCurve($("speed-chart"), run.series, (point) => point.samples_per_second, { fromZero: true, absence: "Nothing yet" });
  drawRounds($("round-chart"), run.rounds, run.events);
}

async function poll() {
  const response = await fetch("run.json", { signal: AbortSignal.timeout(10_000) }).catch(() => undefined);
  const latest = response?.ok ? await response.json().catch(() => undefined) : undefined;
  setTimeout(poll, POLL_MILLISECONDS);
  if (latest) {
    run = latest;
    show();
  } else {
    write($("state"), response ? "connecting" : "offline", "pill");
    write($("notice"), response ? "" : "The monitor does not answer. This is the last that it showed.");
  }
}

children($("columns"), "th", COLUMNS.length).forEach((header, index) => {
  const column = COLUMNS[index], button = header.appendChild(document.createElement("button"));
  button.textContent = column.title;
  button.onclick = () => {
    order = { column, sign: order.column === column ? -order.sign : column.format ? -1 : 1 };
    show();
  };
});
$("filter").oninput = $("chosen-metric").onchange = window.onresize = show;
poll();
