"""A monitor in this process, and made-up reports."""

import contextlib
import queue

from covey.monitor.history import RunHistory
from covey.monitor.watching import watch
from covey.run.background.telemetry import StatusReport
from covey.run.metrics import LogEntry, Mean, RoundSummary
from covey.run.progress import Progress
from covey.run.version import Version
from tests.optim.helpers import PATIENCE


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
def watched(dht, *sinks, saver=None):
    screen = Screen()
    watching = dht.run_coroutine(lambda _, node: watch(node, "run", [*sinks, screen], 0.02, saver), True)
    try:
        yield screen
    finally:
        assert watching.cancel()


def peer_named(run, name):
    return next((peer for peer in run.peers if peer.name == name), None)


def report(name, epoch, metrics=(), late=(), slowest=None, **changes):
    note = RoundSummary(Version(epoch - 1), 3, 2.0, 0.5, list(late), slowest, {}, None)
    entry = LogEntry(epoch, {name: Mean(value, 1) for name, value in dict(metrics).items()}, [], note)
    fields = {
        "progress": Progress(Version(epoch), samples_accumulated=4, samples_per_second=10),
        "fingerprint": b"same",
    }
    fields |= {"samples": 16 * epoch, "bytes_sent": 1000 * epoch, "bytes_received": 0, "reachability": "direct"}
    fields |= {"target_batch_size": 800, "inner_steps": None, "max_epochs": None, "clients": [], "farewells": []}
    return StatusReport(name=name, entries=[entry], **fields | changes)


class ScriptedHistory(RunHistory):
    """Its clock moves only when it is told to."""

    def __init__(self):
        self.seconds = 0
        super().__init__("run", lambda: self.seconds, 1.8e9)
