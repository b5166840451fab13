"""Saving and restoring a whole peer in one call, and saving every few epochs."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from covey.errors import CheckpointError
from covey.optim import checkpoint_files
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
    last_epoch: int


class Checkpoints:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._habit: _Habit | None = None

    def save(self, path: Path, scaler: Scaler | None, extra: Any) -> None:
        with self._content(_check_scaler(scaler), extra) as content:
            checkpoint_files.write(path.expanduser(), content)

    def load(self, path: Path, scaler: Scaler | None) -> Any:
        path, scaler = path.expanduser(), _check_scaler(scaler)
        content = checkpoint_files.read_newest(path) if os.path.isdir(path) else checkpoint_files.read(path)
        try:
            self._saver.restore(content)
        except (ValueError, TypeError, LookupError) as error:
            raise CheckpointError(f"{path} does not fit this run: {printable(str(error), 300)}") from error
        if scaler and content["scaler"]:
            scaler.load_state_dict(content["scaler"])
        elif scaler and scaler.is_enabled():
            logger.warning("%s was saved without a scaler, so the loss scale stays as it is", path)
        if self._habit:
            self._habit.last_epoch = self._saver.epoch
        return content["extra"]

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None, epoch: int) -> None:
        self._saver.check_has_state()
        folder = folder.expanduser().absolute()
        habit = _Habit(folder, check_count("every", every), check_count("keep", keep), _check_scaler(scaler), epoch)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None
        self._habit = habit

    def save_if_due(self, epoch: int) -> None:
        """A download may jump over a multiple of `every`, which still counts. A failure does not stop training."""
        habit = self._habit
        if habit is None or epoch // habit.every <= habit.last_epoch // habit.every:
            return
        habit.last_epoch = epoch
        try:
            with self._content(habit.scaler, None) as content:
                checkpoint_files.write_numbered(habit.folder, self._saver.epoch, content, habit.keep)
        except CheckpointError as error:
            logger.error("Training goes on without a checkpoint of epoch %d: %s", epoch, error)

    @contextlib.contextmanager
    def _content(self, scaler: Scaler | None, extra: Any) -> Iterator[dict[str, Any]]:
        with self._saver.checkpoint() as content:
            yield content | {"scaler": scaler and scaler.state_dict(), "extra": extra}


def _check_scaler(scaler: Scaler | None) -> Scaler | None:
    if scaler is not None and not isinstance(scaler, Scaler):
        raise TypeError(f"scaler must be a GradScaler, not a {type(scaler).__name__}")
    return scaler
