"""A monitor in this process, and made-up bulletins."""

import contextlib
import queue

from covey.monitor.history import RunHistory
from covey.monitor.watching import watch
from covey.optim.bulletins import Bulletin
from covey.optim.journal import Mean, Page, RoundNote
from covey.optim.progress import Progress, Stamp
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


def bulletin(name, epoch, metrics=(), late=(), slowest=None, **changes):
    note = RoundNote(Stamp(epoch - 1), 3, 2.0, 0.5, list(late), slowest, {}, None)
    page = Page(epoch, {name: Mean(value, 1) for name, value in dict(metrics).items()}, [], note)
    fields = {"progress": Progress(Stamp(epoch), samples_accumulated=4, samples_per_second=10), "fingerprint": b"same"}
    fields |= {"samples": 16 * epoch, "bytes_sent": 1000 * epoch, "bytes_received": 0, "reachability": "direct"}
    fields |= {"target_batch_size": 800, "inner_steps": None, "max_epochs": None, "clients": [], "farewells": []}
    return Bulletin(name=name, pages=[page], **fields | changes)


class ScriptedHistory(RunHistory):
    """Its clock moves only when it is told to."""

    def __init__(self):
        self.seconds = 0
        super().__init__("run", lambda: self.seconds, 1.8e9)
