// The table of peers. On a narrow screen, the style sheet makes a card of each row.
import { $, children, list, offer, write } from "./dom.js";
import { bytes, metricOf, number, percent, seconds, sentence } from "./format.js";

function showShares(cell, { shares }) {
  const [bar, words] = children(cell, "div", "small"), parts = Object.entries(shares);
  bar.className = "bar";
  list(bar, "i", parts, (part, [kind, share]) => {
    part.className = kind;
    part.style.flexGrow = 100 * share;
  });
  const notable = parts.filter(([, share]) => share >= 0.005);
  write(words, sentence(...notable.map(([kind, share]) => `${percent(share)}\u00a0${kind.replace("_", " ")}`)));
}

/** Shows a line, and a lesser one below it. `isBad` marks the first. */
const lines = (first, second = () => "", isBad = () => false) => (cell, peer, metric) => {
  const [main, aside] = children(cell, "bdi", "small");
  write(main, first(peer, metric), isBad(peer, metric) ? "failure" : "");
  write(aside, second(peer));
};

// Sorting puts first what has the lowest key.
const COLUMNS = [
  {
    title: "Peer",
    key: (peer) => peer.name,
    show: lines((peer) => peer.name, (peer) => sentence(peer.address, peer.reachability, `ID\u00a0${peer.id.slice(-8)}`)),
  },
  {
    title: "Activity",
    key: (peer) => peer.activity,
    show: lines(
      (peer) => sentence(peer.activity, peer.stage !== null && `stage ${peer.stage}`),
      (peer) => peer.left_out_because ?? "",
      (peer) => peer.activity === "silent" || peer.left_out_because,
    ),
  },
  { title: "Epoch", key: (peer) => peer.epoch, show: lines((peer) => number(peer.epoch)) },
  {
    title: "Metric",
    key: (peer, metric) => (peer.non_finite.includes(metric) ? -Infinity : -(metricOf(peer, metric) ?? -Infinity)),
    show: lines((peer, metric) => number(metricOf(peer, metric)), undefined, (peer, metric) => peer.non_finite.includes(metric)),
  },
  { title: "Samples a second", key: (peer) => peer.samples_per_second, show: lines((peer) => number(peer.samples_per_second, 4)) },
  { title: "Where its time goes", key: (peer) => peer.shares.computing, show: showShares },
  {
    title: "Traffic",
    key: (peer) => -peer.sent_per_second,
    show: lines(
      (peer) => `${bytes(peer.sent_per_second)}/s\u00a0up, ${bytes(peer.received_per_second)}/s\u00a0down`,
      (peer) => `${bytes(peer.bytes_sent)} sent in all`,
    ),
  },
  {
    title: "Held up lately",
    key: (peer) => -peer.held_up_lately,
    show: lines((peer) => seconds(peer.held_up_lately), (peer) => `${seconds(peer.held_up_seconds)} in all`),
  },
  {
    title: "Weights",
    key: (peer) => -peer.differs,
    show: lines(
      (peer) => (peer.differs ? "differ" : peer.is_compared ? "agree" : "not compared"),
      (peer) => peer.fingerprint,
      (peer) => peer.differs,
    ),
  },
];

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));

/** Those whom the verdict names come first. */
export function showPeers(run, metric) {
  const wanted = $("filter").value.trim().toLowerCase(), { key } = COLUMNS[$("order").value];
  const isBlamed = (peer) => run.verdict.peers.includes(peer.name);
  const peers = run.peers
    .filter((peer) => `${peer.name} ${peer.id} ${peer.address} ${peer.activity}`.toLowerCase().includes(wanted))
    .sort((a, b) => isBlamed(b) - isBlamed(a) || compare(key(a, metric), key(b, metric)));
  const titles = COLUMNS.map(({ title }) => (title === "Metric" ? metric : title));
  list($("columns"), "th", titles, write);
  list($("peers"), "tr", peers, (row, peer) => {
    row.className = isBlamed(peer) ? "blamed" : "";
    children(row, ...COLUMNS.map(() => "td")).forEach((cell, index) => {
      cell.dataset.title = titles[index];
      COLUMNS[index].show(cell, peer, metric);
    });
  });
}

offer($("order"), COLUMNS.map(({ title }, index) => [index, title]));
