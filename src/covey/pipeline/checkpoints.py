"""A peer's folder of checkpoints. All stages save at the same epochs, so that the run has versions to return to."""

import collections
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.checkpoint import folder as folders
from covey.checkpoint.folder import Numbered, Slot
from covey.checkpoint.format import read
from covey.checkpoint.stages import files_in, stage_folder
from covey.errors import CheckpointError, StateError
from covey.pipeline.reports import MAX_SAVED, Saved
from covey.run.version import Version
from covey.utils.checks import check_count

logger = logging.getLogger(__name__)


class Checkpoints:
    """Without a folder it holds nothing, and saves nothing."""

    def __init__(self, run_id: str, origin: bytes) -> None:
        self.folder: Path | None = None
        self._run_id, self._origin, self._every, self._keep = run_id, origin, 1, 1
        self._slot: Slot | None = None
        self._files: list[Numbered] = []
        self._damaged: set[Path] = set()
        self._listing = threading.Lock()  # A worker's older list must not replace one with our newest file.

    def use(self, folder: Path, every: int, keep: int) -> None:
        """With fewer than two, a stage could drop the last version that another has."""
        self._every, self._keep = check_count("every", every), check_count("keep", keep, 2)
        folders.make_folder(folder := folder.expanduser().absolute())
        self.close()
        self.folder = folder
        self.refresh()

    def close(self) -> None:
        if self._slot:
            self._slot.close()
        self._slot = None

    def refresh(self) -> None:
        """Other peers may share the folder."""
        with self._listing:
            files = files_in(self.folder, self._run_id) if self.folder else []
            self._files = [file for file in files if file.path not in self._damaged]

    def saved(self) -> tuple[Saved, ...]:
        """The newest first."""
        stages = collections.defaultdict[Version, set[int]](set)
        for file in self._files:
            history, samples = file.label.history or b"", file.label.samples or 0
            version = Version(file.epoch, history, samples, generation=file.generation, origin=self._origin)
            stages[version].update(file.label.stages)
        versions = sorted(stages, key=lambda version: version.rank, reverse=True)[:MAX_SAVED]
        return tuple(Saved(version, tuple(sorted(stages[version]))) for version in versions)

    def has(self, stage: int, version: Version) -> bool:
        return any(file.generation == version.generation for file in self._files_with(stage, version.history))

    def is_due(self, before: Version, now: Version) -> bool:
        return now.generation != before.generation or now.epoch % self._every == 0

    def save(self, stage: int, version: Version, content: Callable[[], dict[str, Any]]) -> bool:
        """Unless it is there already. Return whether it has."""
        if self.folder is None or not version.epoch:
            return False
        self.refresh()
        if self.has(stage, version):
            return False
        if self._slot is None or self._slot.folder != stage_folder(self.folder, stage):
            self.close()
            folders.make_folder(stage_folder(self.folder, stage))
            self._slot = Slot(stage_folder(self.folder, stage), self._run_id)
        self._slot.write(content(), version.generation, version.epoch, version.samples, self._keep)
        self.refresh()
        return True

    def load(self, stage: int, history: bytes, restore: Callable[[dict[str, Any]], None]) -> bool:
        """Return whether any file would do. One that will not is offered no more.

        Any thread may call it. The tensors lie in the file, so `restore` copies those that it keeps.
        """
        for file in self._files_with(stage, history):
            try:
                content = read(file.path, lazily=True)  # It may hold all the stages.
                if content["pipeline"]["history"] != history:
                    raise StateError("it is not the version that its header names")
                own = content["stages"][stage]
                weights = {name: content["model"][name] for name in own["tensors"] if isinstance(name, str)}
                restore({"model": weights, "stages": {stage: own}})
                return True
            except (CheckpointError, StateError, LookupError, TypeError) as error:
                logger.warning("Skipped the checkpoint %s: %s", file.path, error)
                self._damaged.add(file.path)
        self.refresh()
        return False

    def _files_with(self, stage: int, history: bytes) -> list[Numbered]:
        return [file for file in self._files if file.label.history == history and stage in file.label.stages]
