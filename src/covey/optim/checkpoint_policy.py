"""When an Optimizer writes a checkpoint, and which one it reads: on request, every few epochs, and at the end."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from covey.checkpoint import folder as folders
from covey.checkpoint.export import value_of
from covey.checkpoint.folder import Numbered, Slot
from covey.checkpoint.format import Label, read, write
from covey.errors import CheckpointError
from covey.optim.checkpoint_content import Rollback, Saver
from covey.run.background.rollback import Order
from covey.run.saves import Save
from covey.run.service import Waiter
from covey.run.version import Version
from covey.utils.checks import check_count
from covey.utils.text import printable

logger = logging.getLogger(__name__)

Scaler = torch.amp.GradScaler


@dataclasses.dataclass
class _Periodic:
    folder: Path
    every: int
    keep: int
    scaler: Scaler | None
    seen: Version
    failures: int = 0  # In a row.
    failed_at: int = 0  # The epoch of the last of them.

    def is_due(self, now: Version) -> bool:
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


class CheckpointPolicy:
    def __init__(self, saver: Saver, service: Waiter) -> None:
        self._saver, self._service = saver, service
        self._periodic: _Periodic | None = None
        self._slots: dict[Path, Slot] = {}
        self.failure: str | None = None  # Why the last state is not on disk.

    def close(self) -> None:
        self._periodic = None
        while self._slots:
            self._slots.popitem()[1].close()

    def save(self, path: Path, scaler: Scaler | None, extra: Any, frozen: bool) -> None:
        with self._content(_check_scaler(scaler), extra, frozen) as content:
            write(path.expanduser(), content, Label(self._saver.run_id, self._saver.version.samples))
        self._note(path.expanduser())

    def load(self, path: Path, scaler: Scaler | None, rollback: Rollback | None) -> Any:
        path, scaler = path.expanduser(), _check_scaler(scaler)
        content = self._read_newest(path) if os.path.isdir(path) else read(path)
        try:
            self._saver.restore(content, rollback)
        except (ValueError, TypeError, LookupError) as error:
            raise CheckpointError(f"{path} does not fit this run: {printable(str(error), 300)}") from error
        if scaler and content["scaler"]:
            scaler.load_state_dict(content["scaler"])
        elif scaler and scaler.is_enabled():
            logger.warning("%s was saved without a scaler, so the loss scale stays as it is", path)
        if self._periodic and not rollback:
            self._periodic.seen = self._saver.version
        return content["extra"]

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        self._saver.check_has_state()
        folder = folder.expanduser().absolute()
        periodic = _Periodic(
            folder, check_count("every", every), check_count("keep", keep), _check_scaler(scaler), self._saver.version
        )
        folders.make_folder(folder)
        self._slot_in(folder)
        self._periodic = periodic
        if files := self._list_restorable():
            newest = folders.ranked(files)[-1]
            self._service.telemetry.note_save(Save.at(newest.path, newest.generation, newest.epoch))

    @contextlib.contextmanager
    def file_for(self, order: Order) -> Iterator[Path]:
        """The checkpoint to which someone has asked us to roll back."""
        if order.checkpoint:
            with tempfile.TemporaryDirectory(prefix="covey-") as folder:
                content = value_of(order.checkpoint, self._service.node.host.limits.state_bytes)
                write(path := Path(folder) / "checkpoint", content)
                del content
                yield path
            return
        files = [file for file in self._list_restorable() if (file.generation, file.epoch) == order[:2]]
        if not files:
            raise CheckpointError(f"its folder no longer has a checkpoint of epoch {order.epoch}")
        yield folders.ranked(files, self._slot_in(files[0].path.parent).number)[-1].path

    def prepare_to_resume(self) -> bool:
        """Return whether to load the newest. A final state that came with joining is kept: its donors may be gone."""
        if not self._periodic:
            return False
        folder, run, version = self._periodic.folder, self._saver.run_id, self._saver.version
        files = folders.of_run(everything := folders.listing(folder), run)
        if everything and not files:
            logger.warning(
                "%s holds no checkpoint of run '%s', only of %s. To go on from one of those, call load_checkpoint",
                folder,
                printable(run),
                ", ".join(folders.runs_in(everything)),
            )
        if not (version.is_final and version.epoch):
            return bool(files)
        here = Numbered(folder, version.generation, version.epoch, 0, Label(run, version.samples))
        ours, *saved = (folders.training_of(file, [here, *files]) for file in [here, *files])
        if all(ours > other for other in saved):
            self.save_last()
        return any(ours < other for other in saved)

    def save_if_due(self) -> None:
        if periodic := self._periodic:
            version = self._saver.version
            if periodic.is_due(version):
                self._save(is_last=version.is_final)
            else:
                periodic.seen = version

    def save_last(self) -> None:
        """Where periodic checkpoints go, if anywhere. The peer must yet hand over, so an error is kept as `failure`."""
        self._save(is_last=True)

    def save_abandoned(self, content: Callable[[], dict[str, Any]]) -> Path | None:
        folder = self._periodic.folder if self._periodic else None
        return folders.save_abandoned(content, self._saver.run_id, self._saver.version, folder)

    def _save(self, *, is_last: bool) -> None:
        if periodic := self._periodic:
            self.failure = None
            periodic.seen = version = self._saver.version
            try:
                with self._content(periodic.scaler, None, False) as content:
                    now, slot = self._saver.version, self._slot_in(periodic.folder)
                    path = slot.write(content, now.generation, self._saver.epoch, now.samples, periodic.keep)
                periodic.failures = 0
                self._list_restorable()
                self._note(path)
            except CheckpointError as error:
                periodic.failures, periodic.failed_at = periodic.failures + 1, version.epoch
                if is_last:
                    self.failure = (
                        f"the last state, of epoch {version.epoch}, is not saved: {error}. "
                        "Catch this error, and call save_checkpoint with another path"
                    )
                else:
                    logger.error("Training goes on without a checkpoint of epoch %d: %s", version.epoch, error)

    def _note(self, path: Path) -> None:
        self._service.note_save(Save.at(path, self._saver.version.generation, self._saver.epoch))

    def _list_restorable(self) -> list[Numbered]:
        files = self._slot_in(self._periodic.folder).files_of_the_run() if self._periodic else []
        self._service.telemetry.restorable = [(file.generation, file.epoch) for file in files]
        return files

    def _slot_in(self, folder: Path) -> Slot:
        if (key := Path(os.path.realpath(folder))) not in self._slots:
            self._slots[key] = Slot(folder.absolute(), self._saver.run_id)
        return self._slots[key]

    def _read_newest(self, folder: Path) -> dict[str, Any]:
        """A run must count each peer's local steps and error feedback once, so they stay with their slot."""
        slot = self._slot_in(folder)
        file, content = folders.find_newest(folder, self._saver.run_id, slot.number)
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
