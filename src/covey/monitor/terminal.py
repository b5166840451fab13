"""Runs in the terminal: events as lines, and below them a live table, or in a pipe a line now and then."""

import math
import threading
import time
from typing import Self

from rich import filesize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from covey.monitor.verdict import duration
from covey.monitor.view import RunView

_LINE_SECONDS = 10.0
_STYLES = {"failure": "red", "alarm": "bold red", "warning": "yellow", "milestone": "bold", "ok": "green"}
_COLUMNS = "peer", "activity", "epoch", "samples/s", "computing", "up/s", "down/s", "weights", "holds up"
_OTHER_LINES = 8


class Terminal:
    """Each run's loop calls it from a worker."""

    def __init__(self) -> None:
        self._console, self._lock, self._started_at = Console(highlight=False), threading.Lock(), time.time()
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        self._runs: dict[str, RunView] = {}
        self._printed: dict[str, tuple[float, tuple[str, int, int]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, run: RunView) -> None:
        with self._lock:
            before, self._runs[run.run_id] = self._runs.get(run.run_id), run
            last, prefix = (
                before.events[-1].serial if before and before.events else 0,
                f"{run.run_id}: " * (len(self._runs) > 1),
            )
            for event in run.events:
                if event.serial > last and event.time >= self._started_at:
                    self._print(event.time, prefix + event.text, _STYLES.get(event.kind, ""))
            if self._live:
                self._live.start()
                self._live.update(Group(*map(self._panel, self._runs.values())), refresh=True)
            else:
                self._print_now_and_then(run)

    def _print_now_and_then(self, run: RunView) -> None:
        place, (moment, printed) = (
            (run.state, run.epoch, len(run.peers)),
            self._printed.get(run.run_id, (-math.inf, ("", 0, 0))),
        )
        if place != printed and (run.state != printed[0] or run.time >= moment + _LINE_SECONDS):
            self._printed[run.run_id] = run.time, place
            self._print(run.time, ". ".join(filter(None, [summary(run), run.about_stages, run.verdict.text])), "")

    def _print(self, moment: float, text: str, style: str) -> None:
        self._console.print(Text(f"{time.strftime('%H:%M:%S', time.localtime(moment))} {text}", style), soft_wrap=True)

    def _panel(self, run: RunView) -> RenderableType:
        lines = [Text(f"\n{summary(run)}", "bold"), Text(run.verdict.text, _STYLES[run.verdict.level])]
        lines += [Text(line) for line in remarks(run)]
        return Group(*lines, *[self._table(run)] * (len(self._runs) == 1))

    def _table(self, run: RunView) -> Table:
        """If not all peers fit, it shows those at fault, and those who hold the run up most."""
        room, peers = max(self._console.height - _OTHER_LINES - len(remarks(run)), 1), run.peers
        table = Table(*_COLUMNS, box=None, show_header=bool(peers))
        if len(peers) > room:
            table.caption = f"and {len(peers) - room} more"
            peers = sorted(peers, key=lambda peer: (peer.name not in run.verdict.peers, -peer.held_up_lately))[:room]
        for peer in peers:
            activity = peer.activity + ("" if peer.stage is None else f", stage {peer.stage}")
            cells = [
                peer.name,
                activity,
                str(peer.epoch),
                f"{peer.samples_per_second:,.1f}",
                f"{peer.shares.computing:.0%}",
            ]
            cells += [filesize.decimal(round(rate)) for rate in (peer.sent_per_second, peer.received_per_second)]
            cells += ["differ" if peer.differs else peer.fingerprint, f"{peer.held_up_lately:.1f} s"]
            table.add_row(*(Text(cell, no_wrap=True) for cell in cells))
        return table


def summary(run: RunView) -> str:
    facts = [f"epoch {run.epoch}" + (f" of {run.max_epochs}" if run.max_epochs else "")]
    facts += [f"generation {run.generation}"] * bool(run.generation)
    facts += [
        f"{run.samples_per_second:,.1f} samples/s" if run.state == "training" else run.state,
        f"{len(run.peers)} peer{'s' * (len(run.peers) != 1)}",
    ]
    facts += [f"{name} {math.nan if name in run.non_finite else value:.6g}" for name, value in run.metrics.items()]
    facts += [f"{duration(run.seconds_left)} left"] if run.seconds_left is not None else []
    return f"{run.run_id}: {', '.join(facts)}"


def remarks(run: RunView) -> list[str]:
    lines = [run.about_stages]
    if run.state != "finished" and (save := next((each for each in run.saves if not each.is_export), None)):
        age = f", {duration(run.time - save.time)} ago" if save.time is not None else ""
        lines.append(f"Newest checkpoint: epoch {save.epoch}{age}, in {save.place}")
    if run.followers:
        lines.append(f"Followers: {run.follower_count}, with a lag of at most {run.followers[0].lag or 0} in epochs")
    if queue := run.queue:
        dropped = f"{queue.stale} dropped as stale, {queue.malformed} as malformed"
        lines.append(f"Rollouts of {queue.workers} workers: {queue.waiting} waiting, {queue.taken} taken, {dropped}")
    return list(filter(None, [*lines, run.remark]))
