"""Saving and restoring a whole peer in one call, and saving every few epochs."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from covey.errors import CheckpointError
from covey.optim import checkpoint_files
from covey.optim.progress import Stamp
from covey.optim.rollback import Rollback
from covey.optim.saving import Saver
from covey.utils.checks import check_count
from covey.utils.text import printable

logger = logging.getLogger(__name__)

Scaler = torch.amp.GradScaler


@dataclasses.dataclass
class _Habit:
    folder: Path
    every: int
    keep: int
    scaler: Scaler | None
    last: Stamp


class Checkpoints:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._habit: _Habit | None = None
        self.failure: str | None = None  # Why the last state is not on disk.

    @property
    def folder(self) -> Path | None:
        return self._habit.folder if self._habit else None

    def close(self) -> None:
        self._habit = None

    def save(self, path: Path, scaler: Scaler | None, extra: Any, frozen: bool) -> None:
        with self._content(_check_scaler(scaler), extra, frozen) as content:
            checkpoint_files.write(path.expanduser(), content)

    def load(self, path: Path, scaler: Scaler | None, rollback: Rollback | None) -> Any:
        path, scaler = path.expanduser(), _check_scaler(scaler)
        content = checkpoint_files.read_any(path)
        try:
            self._saver.restore(content, rollback)
        except (ValueError, TypeError, LookupError) as error:
            raise CheckpointError(f"{path} does not fit this run: {printable(str(error), 300)}") from error
        if scaler and content["scaler"]:
            scaler.load_state_dict(content["scaler"])
        elif scaler and scaler.is_enabled():
            logger.warning("%s was saved without a scaler, so the loss scale stays as it is", path)
        if self._habit and not rollback:
            self._habit.last = self._saver.stamp
        return content["extra"]

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        self._saver.check_has_state()
        folder = folder.expanduser().absolute()
        habit = _Habit(
            folder, check_count("every", every), check_count("keep", keep), _check_scaler(scaler), self._saver.stamp
        )
        checkpoint_files.make_folder(folder)
        self._habit = habit

    def prepare_to_resume(self) -> bool:
        """Return whether to load the newest. A final state that came with joining is kept: its donors may be gone."""
        paths, stamp = checkpoint_files.numbered_files(self._habit.folder) if self._habit else [], self._saver.stamp
        if not (stamp.is_final and stamp.epoch):
            return bool(paths)
        ours, newest = (stamp.generation, stamp.epoch), max(map(checkpoint_files.place_of, paths), default=(0, 0))
        if ours > newest:
            self.save_last()
        return ours < newest

    def save_if_due(self) -> None:
        """A download may jump over a multiple of `every`, which still counts. So do a rollback and the end."""
        if habit := self._habit:
            last, now = ((s.generation, s.epoch // habit.every, s.is_final) for s in (habit.last, self._saver.stamp))
            if now > last:
                self._save(is_last=self._saver.stamp.is_final)

    def save_last(self) -> None:
        """Where periodic checkpoints go, if anywhere. The peer must yet hand over, so an error is kept as `failure`."""
        self._save(is_last=True)

    def _save(self, *, is_last: bool) -> None:
        if habit := self._habit:
            self.failure = None
            habit.last = stamp = self._saver.stamp
            try:
                with self._content(habit.scaler, None, False) as content:
                    checkpoint_files.write_numbered(
                        habit.folder, self._saver.epoch, content, habit.keep, stamp.generation
                    )
            except CheckpointError as error:
                if is_last:
                    self.failure = (
                        f"the last state, of epoch {stamp.epoch}, is not saved: {error}. "
                        "Catch this error, and call save_checkpoint with another path"
                    )
                else:
                    logger.error("Training goes on without a checkpoint of epoch %d: %s", stamp.epoch, error)

    @contextlib.contextmanager
    def _content(self, scaler: Scaler | None, extra: Any, frozen: bool) -> Iterator[dict[str, Any]]:
        with self._saver.checkpoint(frozen) as content:
            yield content | {"scaler": scaler and scaler.state_dict(), "extra": extra}


def _check_scaler(scaler: Scaler | None) -> Scaler | None:
    if scaler is not None and not isinstance(scaler, Scaler):
        raise TypeError(f"scaler must be a GradScaler, not a {type(scaler).__name__}")
    return scaler
