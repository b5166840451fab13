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
from covey.optim.checkpoint_files import Label, Numbered
from covey.optim.checkpoint_slots import Slot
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
    seen: Stamp
    failures: int = 0  # In a row.
    failed_at: int = 0  # The epoch of the last of them.

    def is_due(self, now: Stamp) -> bool:
        """A download may jump over a multiple of `every`, which still counts. So do a rollback and the end."""
        seen = self.seen
        if now.is_final:
            return not seen.is_final or now.history != seen.history
        if now.generation != seen.generation:
            return now.generation > seen.generation
        if now.epoch < seen.epoch:  # After a fork, the folder must not go on offering the side that lost.
            return now.samples > seen.samples
        is_retry = self.failures > 0 and now.epoch >= self.failed_at + 2 ** (self.failures - 1)
        return is_retry or now.epoch // self.every > seen.epoch // self.every


class Checkpoints:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._habit: _Habit | None = None
        self._slots: dict[Path, Slot] = {}
        self.failure: str | None = None  # Why the last state is not on disk.

    @property
    def folder(self) -> Path | None:
        """Where periodic checkpoints go."""
        return self._habit.folder if self._habit else None

    def close(self) -> None:
        self._habit = None
        while self._slots:
            self._slots.popitem()[1].close()

    def save(self, path: Path, scaler: Scaler | None, extra: Any, frozen: bool) -> None:
        with self._content(_check_scaler(scaler), extra, frozen) as content:
            checkpoint_files.write(path.expanduser(), content, Label(self._saver.run_id, self._saver.stamp.samples))

    def load(self, path: Path, scaler: Scaler | None, rollback: Rollback | None) -> Any:
        path, scaler = path.expanduser(), _check_scaler(scaler)
        content = self._read_newest(path) if os.path.isdir(path) else checkpoint_files.read(path)
        try:
            self._saver.restore(content, rollback)
        except (ValueError, TypeError, LookupError) as error:
            raise CheckpointError(f"{path} does not fit this run: {printable(str(error), 300)}") from error
        if scaler and content["scaler"]:
            scaler.load_state_dict(content["scaler"])
        elif scaler and scaler.is_enabled():
            logger.warning("%s was saved without a scaler, so the loss scale stays as it is", path)
        if self._habit and not rollback:
            self._habit.seen = self._saver.stamp
        return content["extra"]

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        self._saver.check_has_state()
        folder = folder.expanduser().absolute()
        habit = _Habit(
            folder, check_count("every", every), check_count("keep", keep), _check_scaler(scaler), self._saver.stamp
        )
        checkpoint_files.make_folder(folder)
        self._slot_in(folder)
        self._habit = habit

    def prepare_to_resume(self) -> bool:
        """Return whether to load the newest. A final state that came with joining is kept: its donors may be gone."""
        if not self._habit:
            return False
        folder, run, stamp = self._habit.folder, self._saver.run_id, self._saver.stamp
        files = checkpoint_files.of_run(everything := checkpoint_files.listing(folder), run)
        if everything and not files:
            logger.warning(
                "%s holds no checkpoint of run '%s', only of %s. To go on from one of those, call load_checkpoint",
                folder,
                printable(run),
                ", ".join(checkpoint_files.runs_in(everything)),
            )
        if not (stamp.is_final and stamp.epoch):
            return bool(files)
        here = Numbered(folder, stamp.generation, stamp.epoch, 0, Label(run, stamp.samples))
        ours, *saved = (checkpoint_files.training_of(file, [here, *files]) for file in [here, *files])
        if all(ours > other for other in saved):
            self.save_last()
        return any(ours < other for other in saved)

    def save_if_due(self) -> None:
        if habit := self._habit:
            stamp = self._saver.stamp
            if habit.is_due(stamp):
                self._save(is_last=stamp.is_final)
            else:
                habit.seen = stamp

    def save_last(self) -> None:
        """Where periodic checkpoints go, if anywhere. The peer must yet hand over, so an error is kept as `failure`."""
        self._save(is_last=True)

    def _save(self, *, is_last: bool) -> None:
        if habit := self._habit:
            self.failure = None
            habit.seen = stamp = self._saver.stamp
            try:
                with self._content(habit.scaler, None, False) as content:
                    now, slot = self._saver.stamp, self._slot_in(habit.folder)
                    slot.write(content, now.generation, self._saver.epoch, now.samples, habit.keep)
                habit.failures = 0
            except CheckpointError as error:
                habit.failures, habit.failed_at = habit.failures + 1, stamp.epoch
                if is_last:
                    self.failure = (
                        f"the last state, of epoch {stamp.epoch}, is not saved: {error}. "
                        "Catch this error, and call save_checkpoint with another path"
                    )
                else:
                    logger.error("Training goes on without a checkpoint of epoch %d: %s", stamp.epoch, error)

    def _slot_in(self, folder: Path) -> Slot:
        if (key := Path(os.path.realpath(folder))) not in self._slots:
            self._slots[key] = Slot(folder.absolute(), self._saver.run_id)
        return self._slots[key]

    def _read_newest(self, folder: Path) -> dict[str, Any]:
        """A run must count each peer's local steps and error feedback once, so they stay with their slot."""
        slot = self._slot_in(folder)
        file, content = checkpoint_files.find_newest(folder, self._saver.run_id, slot.number)
        if file.slot != slot.number:
            _drop_private_state(content)
        return content

    @contextlib.contextmanager
    def _content(self, scaler: Scaler | None, extra: Any, frozen: bool) -> Iterator[dict[str, Any]]:
        with self._saver.checkpoint(frozen) as content:
            yield content | {"scaler": scaler and scaler.state_dict(), "extra": extra}


def _drop_private_state(content: dict[str, Any]) -> None:
    """What is left is what a joiner gets."""
    own = content.get("optimizer", {}).get("covey", {})
    own.update(steps=0, samples=0)
    tensors = own.get("tensors", {})
    for key, tensor in list(tensors.items()):
        kind, _, name = key.partition("/")
        if kind == "private":
            tensors[key] = torch.zeros_like(tensor)
        elif kind == "outer":
            content["model"][name] = tensor.to(content["model"][name].dtype)
            if f"offloaded/{name}" in tensors:
                tensors[f"offloaded/{name}"] = tensor


def _check_scaler(scaler: Scaler | None) -> Scaler | None:
    if scaler is not None and not isinstance(scaler, Scaler):
        raise TypeError(f"scaler must be a GradScaler, not a {type(scaler).__name__}")
    return scaler
