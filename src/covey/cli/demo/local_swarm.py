"""The peer processes of one command: started, watched, and never left behind."""

import contextlib
import math
import queue
import time
from collections.abc import Callable
from typing import Self

from covey.cli.demo.display import Display
from covey.cli.demo.errors import DemoError
from covey.cli.demo.messages import Report
from covey.cli.demo.process import PeerProcess

_TICK_SECONDS = 0.25
_STALL_SECONDS = 120.0  # Enough for a slow disk to deliver torch.


class LocalSwarm:
    def __init__(self, display: Display, seconds: float | None) -> None:
        self.peers: list[PeerProcess] = []
        self._display, self._seconds, self._started_at = display, seconds, time.monotonic()
        self._inbox: queue.SimpleQueue[tuple[PeerProcess, Report | None]] = queue.SimpleQueue()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self._display.watching())
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._cleanup:
            self._display.show(self.peers, self.elapsed, self._seconds, is_last=True)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def survivors(self) -> list[PeerProcess]:
        return [peer for peer in self.peers if not peer.was_killed]

    def start(self, name: str) -> PeerProcess:
        peer = PeerProcess(name, self._inbox)
        self._cleanup.callback(peer.kill)
        self.peers.append(peer)
        return peer

    def watch_until(self, condition: Callable[[], object], what: str, patience: float = _STALL_SECONDS) -> None:
        """Take in reports until `condition()` holds. Raise if a peer fails, or if `what` takes too long."""
        deadline = self.elapsed + patience
        while not condition():
            if self.elapsed > deadline:
                self.show_logs()
                raise DemoError(f"gave up waiting for {what} after {patience:.0f} s; is this machine overloaded?")
            with contextlib.suppress(queue.Empty):
                self._take(*self._inbox.get(timeout=_TICK_SECONDS))
            self._display.show(self.peers, self.elapsed, self._seconds)

    def watch_until_second(self, second: float) -> None:
        self.watch_until(lambda: self.elapsed >= second, "the clock", math.inf)

    def show_logs(self) -> None:
        for peer in self.peers:
            self._display.show_log(peer)

    def _take(self, peer: PeerProcess, report: Report | None) -> None:
        if report is not None:
            peer.record(report)
        elif not peer.was_killed and not peer.result:
            # A peer that exits prints its error last. After a signal, the last line explains nothing.
            cause = peer.log.pop() if peer.log and peer.exit_status > 0 else None
            self._display.show_log(peer)
            ending = f"signal {-peer.exit_status}" if peer.exit_status < 0 else f"exit status {peer.exit_status}"
            raise DemoError(f"{peer.name} failed: {cause}" if cause else f"{peer.name} ended with {ending}")
