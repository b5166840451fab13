"""Saves a run's checkpoints, and uploads the model in them to the Hugging Face Hub. It loads torch."""

import contextlib
import math
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from covey.checkpoint.export import CHECKPOINT, Export, fetch, origin_of, position_of
from covey.checkpoint.folder import Slot, make_folder
from covey.checkpoint.format import read
from covey.dht import DHTNode
from covey.errors import CheckpointError, CoveyError
from covey.monitor.history import RunHistory
from covey.monitor.view import RunView
from covey.run.background.control import record_save
from covey.run.saves import Save
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Tasks, shielded
from covey.utils.extras import import_extra
from covey.utils.text import describe

_RETRY_SECONDS = 60.0


class Hub:
    """Making one checks the token, and creates the repository as a private one if it is missing."""

    def __init__(self, repository: str) -> None:
        self._api = import_extra("huggingface_hub", "hub").HfApi()
        try:
            self.repository: str = self._api.create_repo(repository, private=True, exist_ok=True).repo_id
        except Exception as error:  # Its HTTP library's errors have no common base with its own.
            raise CoveyError(f"cannot use {repository} on the Hub; is HF_TOKEN set? {describe(error)}") from error

    def upload(self, export: Export) -> None:
        with tempfile.TemporaryDirectory(prefix="covey-") as folder:
            export.write(Path(folder))
            try:
                self._api.upload_folder(
                    repo_id=self.repository, folder_path=folder, commit_message=f"Epoch {export.epoch}"
                )
            except Exception as error:
                raise CoveyError(describe(error)) from error


class _Place(NamedTuple):
    generation: int
    period: int  # Of `every` epochs.
    is_final: bool


class CheckpointSaver:
    """It works in the background, on one checkpoint at a time. A failure is reported, and later tried again."""

    def __init__(self, folder: Path | None, every: int, keep: int, hub: Hub | None) -> None:
        self._folder, self._every, self._keep, self._hub = folder, every, keep, hub
        self._tasks, self._now = Tasks(), 0.0
        self._saved = _Place(0, 0, False)
        self._unsent: Export | None = None
        self._save_at = self._upload_at = -math.inf
        self._generation, self._released = 0, -1  # The run's, and the last at whose end the peers may go.
        self._tried_end = -1  # The last generation whose final state we have asked for.
        self._slot: Slot | None = None
        self._origin: bytes | None = None  # Of the slot's files.
        self._writing = threading.Lock()
        if folder:
            make_folder(folder)

    @property
    def awaits_the_end(self) -> bool:
        return self._released < self._generation

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if self._slot:
            self._slot.close()

    def follow(self, node: DHTNode, run_id: str, run: RunView, history: RunHistory) -> None:
        self._now, self._generation = run.time, run.generation
        if self._tasks:
            return
        if run.state == "training" and run.generation == self._saved.generation:  # A healed fork may lower the epoch.
            self._saved = min(self._saved, _Place(run.generation, run.epoch // self._every, False))
        place = self._offered(run)
        if place and self._is_due(place):
            self._tasks.spawn(self._save(node, run_id, place, history))
        elif self._unsent:
            self._tasks.spawn(self._upload(history))

    def _is_due(self, place: _Place) -> bool:
        if place.is_final and self._tried_end < place.generation:
            return True
        is_owed = place > self._saved or (place.is_final and self.awaits_the_end)
        return is_owed and self._now >= self._save_at

    def _offered(self, run: RunView) -> _Place | None:
        """What the peers that can be dialled have. One may still say "finished" after a rollback."""
        donors = [peer for peer in run.peers if peer.reachability != "client" and peer.activity != "auxiliary"]
        if run.state == "training":
            epoch = min(run.epoch, max((peer.epoch for peer in donors), default=run.epoch))
            return _Place(run.generation, epoch // self._every, False)
        if any(peer.activity == "finished" for peer in donors):
            return _Place(run.generation, run.epoch // self._every, True)
        return None

    async def _save(self, node: DHTNode, run_id: str, place: _Place, history: RunHistory) -> None:
        export = None
        if place.is_final:
            self._tried_end = place.generation
        try:
            content = await fetch(node, run_id, CHECKPOINT)
            export = Export.of_content(content, "the peer's state", frozen=False)
            if self._folder:
                await self.keep(self._folder, node, run_id, content, history, is_final=place.is_final)
        except CoveyError as error:
            history.note("warning", f"Could not save a checkpoint: {error}")
            self._save_at = self._now + _RETRY_SECONDS
            if export:  # Our disk is at fault, so the peers should stay for another try, here or elsewhere.
                await self._upload(history)
                return
        else:
            self._saved = place._replace(period=export.epoch // self._every)
            self._save_at = self._now + _RETRY_SECONDS if self._saved < place else -math.inf
            self._unsent, self._upload_at = export if self._hub else None, -math.inf
        if place.is_final:  # Also if they have nothing to give, since they must not wait for us in vain.
            self._released = place.generation
        await self._upload(history)

    async def keep(
        self, folder: Path, node: DHTNode, run_id: str, content: dict[str, Any], history: RunHistory, *, is_final: bool
    ) -> Path:
        """All calls must name one folder."""
        path = await shielded(in_worker(self._write, folder, run_id, content))
        history.note("milestone", f"Saved {path}")
        history.note_save(save := Save.at(path, *position_of(content)[:2]))
        if is_final:
            await record_save(node, run_id, save)
        return path

    def _write(self, folder: Path, run_id: str, content: dict[str, Any]) -> Path:
        """A run that has taken a finished one's name must not push that one's files out."""

        def is_of_this_run(path: Path) -> bool:
            with contextlib.suppress(CheckpointError):
                return origin_of(read(path, lazily=True)) in (None, self._origin)
            return True

        with self._writing:
            make_folder(folder)
            if self._slot and origin_of(content) != self._origin:
                self._slot.close()
                self._slot = None
            self._origin = origin_of(content)
            self._slot = self._slot or Slot(folder, run_id, is_of_this_run)
            return self._slot.write(content, *position_of(content), self._keep)

    async def _upload(self, history: RunHistory) -> None:
        """A model that fails stays with us, since its peers may be gone by the next try."""
        if not (self._hub and (export := self._unsent)) or self._now < self._upload_at:
            return
        try:
            await in_worker(self._hub.upload, export, only_waits=True)
        except (CoveyError, OSError) as error:
            history.note("warning", f"Could not upload the model of epoch {export.epoch}: {error}")
            self._upload_at = self._now + _RETRY_SECONDS
        else:
            history.note("milestone", f"Uploaded the model of epoch {export.epoch} to {self._hub.repository}")
            self._unsent = None
