"""A run in the terminal: events as lines, and below them a live table, or in a pipe a line now and then."""

import math
import time
from typing import Self

from rich import filesize
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from covey.monitor.view import RunView

_LINE_SECONDS = 10.0
_STYLES = {"failure": "red", "warning": "yellow", "milestone": "bold"}
_COLUMNS = "peer", "activity", "epoch", "samples/s", "up/s", "down/s", "reach", "weights", "held up"
_OTHER_LINES = 8


class Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        self._last_event, self._printed_at, self._printed = 0, -math.inf, ("", 0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, run: RunView) -> None:
        for event in run.events:
            if event.serial > self._last_event:
                self._last_event = event.serial
                self._print(event.time, event.text, _STYLES.get(event.kind, ""))
        place = run.state, run.epoch, len(run.peers)
        if self._live:
            self._live.start()
            remark = [Text(run.remark, _STYLES["warning"])] * bool(run.remark) + [Text(run.stages)] * bool(run.stages)
            self._live.update(Group(Text(f"\n{_summary(run)}", "bold"), *remark, self._table(run)), refresh=True)
        elif place != self._printed and (run.state != self._printed[0] or run.time >= self._printed_at + _LINE_SECONDS):
            self._printed_at, self._printed = run.time, place
            self._print(run.time, ". ".join(filter(None, [_summary(run), run.stages])), "")

    def _print(self, moment: float, text: str, style: str) -> None:
        self._console.print(Text(f"{time.strftime('%H:%M:%S', time.localtime(moment))} {text}", style), soft_wrap=True)

    def _table(self, run: RunView) -> Table:
        """If not all peers fit, it shows those who have held the run up most."""
        room, peers = max(self._console.height - _OTHER_LINES, 1), run.peers
        table = Table(*_COLUMNS, box=None, show_header=bool(peers))
        if len(peers) > room:
            table.caption = f"and {len(peers) - room} more"
            peers = sorted(peers, key=lambda peer: -peer.held_up_seconds)[:room]
        for peer in peers:
            activity = peer.activity + ("" if peer.stage is None else f", stage {peer.stage}")
            cells = [peer.name, activity, str(peer.epoch), f"{peer.samples_per_second:,.1f}"]
            cells += [filesize.decimal(round(rate)) for rate in (peer.sent_per_second, peer.received_per_second)]
            cells += [peer.reachability, peer.fingerprint + "!" * peer.differs, f"{peer.held_up_seconds:.1f} s"]
            table.add_row(*(Text(cell, no_wrap=True) for cell in cells))
        return table


def _summary(run: RunView) -> str:
    facts = [f"epoch {run.epoch}" + (f" of {run.max_epochs}" if run.max_epochs else "")]
    if run.state == "training":
        facts += [f"{run.epoch_progress:.0%} to the next", f"{run.samples_per_second:,.1f} samples/s"]
    facts += [f"{len(run.peers)} peers", *(f"{name} {value:.4g}" for name, value in run.metrics.items())]
    facts += [f"waiting for {', '.join(run.waiting_for[:3])}"] * bool(run.waiting_for)
    return f"{run.run_id}: {run.state}, {', '.join(facts)}"
