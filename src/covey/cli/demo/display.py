"""What the user sees: a live table on a terminal, and plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from covey.cli.demo.process import PeerProcess
from covey.utils.text import printable

_TABLE_SECONDS, _LINES_SECONDS = 0.25, 5.0
_COLUMNS = ("peer", "state", "epoch", "loss", "samples/s", "sent", "received", "weights")
_STYLES = {"starting": "yellow", "joining": "yellow", "killed": "red", "failed": "bold red", "done": "green"}


class Display:
    def __init__(self) -> None:
        self._console = Console()
        is_live = sys.stdout.isatty() and self._console.is_interactive
        self._live = Live(console=self._console, auto_refresh=False) if is_live else None
        self._shown_at = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._live or contextlib.nullcontext():
            yield

    def say(self, line: str, style: str = "") -> None:
        """Print one line as mere text, whatever it holds. It is never wrapped, so a command in it can be copied."""
        encoding = self._console.encoding
        line = printable(line).encode(encoding, "replace").decode(encoding)
        if self._live:
            self._console.print(Text(line, style), soft_wrap=True)
        else:
            print(line, flush=True)

    def show_log(self, peer: PeerProcess) -> None:
        for line in peer.log.copy():
            self.say(f"{peer.name} | {line}")

    def show(self, peers: list[PeerProcess], elapsed: float, seconds: float | None, *, is_last: bool = False) -> None:
        """Show where the peers stand, unless that was done a moment ago."""
        if elapsed - self._shown_at < (_TABLE_SECONDS if self._live else _LINES_SECONDS) and not is_last:
            return
        self._shown_at = elapsed
        if self._live:
            self._live.update(_table(peers, _caption(peers, elapsed, seconds)), refresh=True)
            return
        for name, state, *figures in map(_cells, peers):
            labelled = [f"{column} {figure}" for column, figure in zip(_COLUMNS[2:], figures, strict=False)]
            self.say(f"{elapsed:3.0f} s  {name}  {state:<8}  {'  '.join(labelled)}".rstrip())


def _cells(peer: PeerProcess) -> list[str]:
    if not (status := peer.status):
        return [peer.name, peer.state]
    return [
        peer.name,
        peer.state,
        str(status.epoch),
        f"{status.loss:.2f}",
        "0" if peer.was_killed else f"{status.samples_per_second:.0f}",
        describe_size(status.bytes_sent),
        describe_size(status.bytes_received),
        status.fingerprint[:8],
    ]


def _table(peers: list[PeerProcess], caption: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="right", pad_edge=False, collapse_padding=True)
    for index, column in enumerate(_COLUMNS):
        table.add_column(column, justify="left" if index < 2 else "right", min_width=8 if index else 6, no_wrap=True)
    for peer in peers:
        table.add_row(*map(Text, _cells(peer)), style=_STYLES.get(peer.state))
    return table


def _caption(peers: list[PeerProcess], elapsed: float, seconds: float | None) -> str:
    if seconds is None:
        return f"{elapsed:.0f} s; ends when the demo does"
    guests = max((peer.status.guests for peer in peers if peer.status and not peer.was_killed), default=0)
    return (f"guests: {guests}; " if guests else "") + f"{elapsed:.0f} s; training stops at {seconds:.0f} s"


def describe_size(count: int) -> str:
    if count < 1e7:
        return f"{count / 1e6:.1f} MB"
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:.2f} GB"
