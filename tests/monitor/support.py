"""A monitor in this process, and made-up reports."""

import contextlib
import http.server
import queue
import threading

from covey.monitor.history import RunHistory
from covey.monitor.store import Store
from covey.monitor.watching import Monitor, Options
from covey.run.background.telemetry import StatusReport
from covey.run.metrics import LogEntry, Mean, RoundSummary
from covey.run.progress import Progress
from covey.run.version import Version
from covey.run.vitals import Recent, Spent, Weights
from tests.optim.helpers import PATIENCE

ORIGIN = b"one"


class Screen:
    def __init__(self):
        self.seen, self._views = [], queue.SimpleQueue()
        self.show = self._views.put

    def until(self, condition):
        while not (self.seen and condition(self.seen[-1])):
            self.seen.append(self._views.get(timeout=PATIENCE))
        return self.seen[-1]

    def until_event(self, words):
        run = self.until(lambda run: any(words in event.text for event in run.events))
        return next(event for event in run.events if words in event.text)


@contextlib.contextmanager
def watched(dht, *sinks, run_id="run", server=None, **options):
    """At its end, the monitor has closed its history."""

    async def watch(_, node):
        try:
            await (server.watch(node, monitor) if server else monitor.watch(node))
        finally:
            has_ended.set()

    screen, has_ended = Screen(), threading.Event()
    screen.monitor = monitor = Monitor(run_id, Options(period=0.02, sinks=[*sinks, screen], **options))
    watching = dht.run_coroutine(watch, True)
    try:
        yield screen
    finally:
        assert watching.cancel(), watching.exception()
        assert has_ended.wait(PATIENCE)


class Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200)

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in [("Content-Type", "text/html"), ("Content-Length", str(len(body))), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def site(handler, **attributes):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def peer_named(run, name):
    return next((peer for peer in run.peers if peer.name == name), None)


def version(epoch, **fields):
    return Version(epoch, **{"history": b"%4d" % (epoch % 10_000), "origin": ORIGIN} | fields)


def recent(**changes):
    """That of a healthy peer, which has computed 8 samples a second."""
    fields = {"spent": Spent(5, 0.5, 0.5), "samples": 48, "epochs": 3, "bytes_sent": 3000, "speed": 10, "uptime": 60}
    fields |= {"usual_speed": 10, "epoch_seconds": 2, "batch_seconds": 0.4, "weights": Weights.USUAL}
    return Recent(**fields | changes)


def report(name, epoch, metrics=(), members=3, waited=0.0, **changes):
    note = RoundSummary(version(epoch - 1), members, waited, 0.5, [], {}, None)
    entry = LogEntry(epoch, {name: Mean(value, 1) for name, value in dict(metrics).items()}, [], note)
    fields = {"progress": Progress(version(epoch), samples_accumulated=4, samples_per_second=10), "recent": recent()}
    fields |= {"fingerprint": b"same", "bytes_sent": 1000 * epoch, "bytes_received": 0, "reachability": "direct"}
    fields |= {"target_batch_size": 800, "inner_steps": None, "max_epochs": None, "clients": [], "farewells": []}
    return StatusReport(name=name, entries=[entry], **{"heard": members - 1} | fields | changes)


class ScriptedWatch:
    """Stands for a `Watch`, with its real history and store. Its clock moves only when it is told to."""

    def __init__(self, folder=None, run_id="run", seconds=0):
        self.run_id, self.seconds, self.view, self.store = run_id, seconds, None, Store(run_id, folder)
        self.history = RunHistory(run_id, lambda: 1.8e9 + self.seconds, self.store.memory, self.store.events)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.store.__exit__()

    def read(self, *reports, seconds=2):
        """One reading, in which each peer's ID is its name."""
        self.seconds += seconds
        for each in reports:
            self.history.hear(each.name, each)
        view = self.history.view()
        self.store.add(view, self.history.fresh, self.history.memory())
        self.view = view
        return view
