"""How peers, monitors and runs share a folder of checkpoints: each live writer holds a slot, by a file lock."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

from covey.optim import checkpoint_files
from covey.optim.checkpoint_files import Label, Numbered
from covey.utils.files import remove_abandoned_drafts, try_lock


class Slot:
    """Making one takes the run's free slot that is furthest on, so a restart has its files again; or an empty one."""

    def __init__(self, folder: Path, run: str) -> None:
        self.folder, self._run, self._held = folder, run, contextlib.ExitStack()
        remove_abandoned_drafts(folder)
        used = [file.slot for file in reversed(checkpoint_files.ranked(self.files_of_the_run())) if file.slot]
        self.number = next(filter(self._take, itertools.chain(used, itertools.count(1))))

    def close(self) -> None:
        self._held.close()

    def files_of_the_run(self) -> list[Numbered]:
        return checkpoint_files.of_run(checkpoint_files.listing(self.folder), self._run)

    def write(self, content: dict[str, Any], generation: int, epoch: int, samples: int | None, keep: int) -> Path:
        label = Label(self._run, samples)
        return checkpoint_files.write_numbered(self.folder, epoch, content, keep, generation, label, self.number)

    def _take(self, number: int) -> bool:
        path = self.folder / f".covey-slot-{number}"
        try:
            if not (lock := try_lock(path)):
                return False
            self._held.callback(lock.release)
            self._held.callback(_remove, path)
        except OSError as error:  # Otherwise the folder is only for reading, or its file system has no locks.
            if isinstance(error, PermissionError) and path.exists():  # Another user's.
                return False
        files = checkpoint_files.listing(self.folder)
        if any(file.slot == number and file.label.run not in (None, self._run) for file in files):
            self.close()
            return False
        return True


def _remove(lock_file: Path) -> None:
    with contextlib.suppress(OSError):  # On Windows, releasing the lock does this.
        lock_file.unlink()
