"""Shows how far long work has got: as a bar on a terminal, and otherwise as a line in the log now and then."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from covey.utils.logging import has_terminal

if TYPE_CHECKING:
    from rich.progress import Progress

logger = logging.getLogger(__name__)

_QUIET_SECONDS, _REDRAW_SECONDS, _LOG_SECONDS = 1.0, 0.2, 15.0


class ProgressBar:
    """Counts bytes. Work that ends within a second shows nothing, and a bar needs no thread."""

    def __init__(self, description: str) -> None:
        self._description, self._started = description, time.monotonic()
        self._draws = has_terminal()
        self._due = self._started + (_QUIET_SECONDS if self._draws else _LOG_SECONDS)
        self._bar: Progress | None = None

    def update(self, done: int, total: int) -> None:
        if (now := time.monotonic()) < self._due or os.environ.get("COVEY_PROGRESS", "").strip() == "0":
            return
        self._due = now + (_REDRAW_SECONDS if self._draws else _LOG_SECONDS)
        if self._draws:
            self._bar = self._bar or self._start(done, total)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)
        else:
            logger.info(
                "%s: %.0f of %.0f MB after %.0f s", self._description, done / 1e6, total / 1e6, now - self._started
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar:
            self._bar.stop()

    def _start(self, done: int, total: int) -> "Progress":
        from rich import console, progress  # Most processes never show a bar.

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(self._description, completed=done, total=total)
        bar.start()
        return bar


def with_progress(description: str, arrays: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The items, whose `nbytes` count as done once the caller asks for the next."""
    done, total = 0, sum(array.nbytes for array in arrays.values())
    with ProgressBar(description) as bar:
        for name, array in arrays.items():
            yield name, array
            done += array.nbytes
            bar.update(done, total)
