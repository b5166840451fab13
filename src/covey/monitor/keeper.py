"""Saves a run's checkpoints, and uploads the model in them to the Hugging Face Hub."""

import asyncio
import math
import tempfile
from pathlib import Path
from typing import Any

from covey.dht import DHTNode
from covey.errors import CheckpointError, CoveyError
from covey.monitor.chronicle import Chronicle
from covey.monitor.view import RunView
from covey.optim import checkpoint_files, fetching
from covey.optim.exporting import Export
from covey.utils.extras import import_extra
from covey.utils.runtime import in_worker
from covey.utils.tasks import Tasks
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


class Keeper:
    """It works in the background, on one checkpoint at a time. A failure is reported, and later tried again."""

    def __init__(self, folder: Path | None, every: int, keep: int, hub: Hub | None) -> None:
        self._folder, self._every, self._keep, self._hub = folder, every, keep, hub
        self._tasks = Tasks()
        self._saved, self._retry_at = (0, 0, False), -math.inf
        self.awaits_the_end = True
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def follow(self, node: DHTNode, run_id: str, run: RunView, chronicle: Chronicle) -> None:
        """At the end it waits for the first peer that has the final weights."""
        is_final = any(peer.activity == "finished" and peer.reachability != "client" for peer in run.peers)
        place = run.generation, run.epoch // self._every, is_final
        self.awaits_the_end = not (self._saved[2] and self._saved[0] == run.generation)
        is_due = place > self._saved and (is_final or (run.state == "training" and run.time >= self._retry_at))
        if is_due and not self._tasks:
            self._tasks.spawn(self._save(node, run_id, place, run.time, chronicle))

    async def _save(
        self, node: DHTNode, run_id: str, place: tuple[int, int, bool], now: float, chronicle: Chronicle
    ) -> None:
        try:
            content = await fetching.fetch(node, run_id, fetching.CHECKPOINT)
            export = Export.of_content(content, "the peer's state", frozen=False)
            if self._folder:
                path = await asyncio.shield(in_worker(self._write, self._folder, content, export.epoch, place[0]))
                chronicle.note("milestone", f"Saved {path}")
        except CoveyError as error:
            chronicle.note("warning", f"Could not save a checkpoint: {error}")
            self._retry_at = now + _RETRY_SECONDS
            self._saved = place if place[2] else self._saved  # The peers must not wait for us in vain.
            return
        self._saved, self.awaits_the_end = (place[0], export.epoch // self._every, place[2]), not place[2]
        if self._hub:
            await self._upload(self._hub, export, chronicle)

    def _write(self, folder: Path, content: dict[str, Any], epoch: int, generation: int) -> Path:
        return checkpoint_files.write_numbered(folder, epoch, content, self._keep, generation)

    async def _upload(self, hub: Hub, export: Export, chronicle: Chronicle) -> None:
        try:
            await in_worker(hub.upload, export)
            chronicle.note("milestone", f"Uploaded the model of epoch {export.epoch} to {hub.repository}")
        except CoveyError as error:
            chronicle.note("warning", f"Could not upload the model of epoch {export.epoch}: {error}")
