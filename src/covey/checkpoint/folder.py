"""Folders of checkpoints: which file is the newest, which may go, and how several writers share one folder."""

import contextlib
import itertools
import logging
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from covey.checkpoint.format import UNLABELLED, DamagedError, Label, NoRoomError, read, read_label, write
from covey.errors import CheckpointError
from covey.run.version import Version
from covey.utils.files import remove_abandoned_drafts, try_lock
from covey.utils.text import printable, reason_for

logger = logging.getLogger(__name__)

_NUMBERED = re.compile(r"([^.].*?-final-)?(?:generation-(\d+)-)?epoch-(\d+)(?:-(\d+))?\.safetensors")
_SUFFIX = ".safetensors"
_KEPT_ABANDONED, _LONGEST_NAME = 3, 120


class Numbered(NamedTuple):
    """A file that is named by its epoch. Each writer of a folder has a `slot`; those of `covey stop` are in slot 0."""

    path: Path
    generation: int
    epoch: int
    slot: int
    label: Label


class Slot:
    """A writer's own series of files in a folder, which it holds by a file lock.

    Making one takes the run's free slot that is furthest on, so that a restart has its files again; or an empty one.
    It leaves a slot alone if `may_follow` refuses its newest file.
    """

    def __init__(self, folder: Path, run: str, may_follow: Callable[[Path], bool] = lambda _: True) -> None:
        self.folder, self._run, self._held = folder, run, contextlib.ExitStack()
        remove_abandoned_drafts(folder)
        files = [file for file in ranked(self.files_of_the_run()) if file.slot]
        refused = {slot for slot, path in {file.slot: file.path for file in files}.items() if not may_follow(path)}
        numbers = itertools.chain((file.slot for file in reversed(files)), itertools.count(1))
        self.number = next(number for number in numbers if number not in refused and self._take(number))

    def close(self) -> None:
        self._held.close()

    def files_of_the_run(self) -> list[Numbered]:
        return of_run(listing(self.folder), self._run)

    def write(self, content: dict[str, Any], generation: int, epoch: int, samples: int | None, keep: int) -> Path:
        label = Label(self._run, samples)
        return write_numbered(self.folder, epoch, content, keep, generation, label, self.number)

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
        files = listing(self.folder)
        if any(file.slot == number and file.label.run not in (None, self._run) for file in files):
            self.close()
            return False
        return True


def _remove(lock_file: Path) -> None:
    with contextlib.suppress(OSError):  # On Windows, releasing the lock does this.
        lock_file.unlink()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot keep checkpoints in {folder}: {reason_for(error)}") from None


def read_any(path: Path) -> dict[str, Any]:
    return read_newest(path) if os.path.isdir(path) else read(path)


def read_newest(folder: Path) -> dict[str, Any]:
    return find_newest(folder, None)[1]


def find_newest(folder: Path, run: str | None, slot: int | None = None) -> tuple[Numbered, dict[str, Any]]:
    """Read the whole file with the most training: of `run`, or else of the only run there. Of equals, the `slot`'s."""
    while True:
        files = listing(folder)
        chosen = (of_run(files, run) if run else []) or files
        if len(runs := runs_in(chosen)) > 1:
            raise CheckpointError(f"{folder} holds checkpoints of the runs {', '.join(runs)}; name a file")
        for file in reversed(ranked(chosen, slot)):
            version = _version_of(file.path)
            try:
                return file, read(file.path)
            except CheckpointError as error:
                if version is None or version != _version_of(file.path):
                    break  # Its writer has put a newer one in its place.
                if not isinstance(error, DamagedError):
                    raise
                logger.warning("Skipped a checkpoint: %s", error)
        else:
            raise CheckpointError(f"{folder} holds no {'undamaged ' if files else ''}file named epoch-N.safetensors")


def write_numbered(
    folder: Path,
    epoch: int,
    content: dict[str, Any],
    keep: int,
    generation: int = 0,
    label: Label = UNLABELLED,
    slot: int = 1,
) -> Path:
    """The slot's older files go once the new one is safe, or all but one to make room. Those that are further stay."""
    new = Numbered(folder / name_of(generation, epoch, slot), generation, epoch, slot, label)
    while True:
        try:
            write(new.path, content, label)
            break
        except NoRoomError:
            if not _make_room(new):
                raise
    try:
        for old in _older_than(new)[::-1][keep - 1 :]:
            _remove_old(old)
    except CheckpointError as error:
        logger.warning("Could not remove old checkpoints from %s: %s", folder, error)
    return new.path


def _remove_old(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:  # As on Windows, while any program reads it.
        logger.warning("Could not remove old checkpoint %s, so the next save tries again: %s", path, reason_for(error))


def name_of(generation: int, epoch: int, slot: int = 1) -> str:
    return f"generation-{generation}-" * bool(generation) + f"epoch-{epoch:08d}" + f"-{slot}" * (slot > 1) + _SUFFIX


def numbered_files(folder: Path) -> list[Path]:
    return [file.path for file in ranked(listing(folder))]


def listing(folder: Path) -> list[Numbered]:
    while True:
        try:
            matches = [match for name in os.listdir(folder) if (match := _NUMBERED.fullmatch(name))]
        except OSError as error:
            raise CheckpointError(f"could not read {folder}: {reason_for(error)}") from None
        files = []
        for match in matches:
            path, (final, generation, epoch, slot) = folder / match[0], match.groups()
            files.append(
                Numbered(path, int(generation or 0), int(epoch), 0 if final else int(slot or 1), read_label(path))
            )
        if all(os.path.lexists(file.path) for file in files):  # Or we may have missed the one that replaced it.
            return files


def runs_in(files: Iterable[Numbered]) -> list[str]:
    """Their names, as they may be shown."""
    return sorted({f"'{printable(file.label.run)}'" for file in files if file.label.run})


def of_run(files: list[Numbered], run: str | None) -> list[Numbered]:
    """A file that names no run is of the one that has gone on in its slot, or else of any."""
    taken = {file.slot for file in files if file.label.run not in (None, run)}
    return [file for file in files if (file.label.run == run if file.label.run else file.slot not in taken)]


def ranked(files: list[Numbered], slot: int | None = None) -> list[Numbered]:
    """From the least training to the most. Of equals, the `slot`'s come last."""
    return sorted(files, key=lambda file: (*training_of(file, files), file.slot == slot, file.path))


def training_of(file: Numbered, others: list[Numbered]) -> tuple[int, int, int]:
    """Its generation, samples and epoch. One that records no samples stands among the others by its epoch."""
    if (samples := file.label.samples) is None:
        earlier = [other for other in others if other.generation == file.generation and other.epoch <= file.epoch]
        samples = max((other.label.samples or 0 for other in earlier), default=0)
    return file.generation, samples, file.epoch


def _older_than(new: Numbered) -> list[Path]:
    own = [file for file in of_run(listing(new.path.parent), new.label.run) if file.slot == new.slot]
    paths = [file.path for file in ranked([file for file in own if file.path != new.path] + [new])]
    return paths[: paths.index(new.path)]


def _make_room(new: Numbered) -> bool:
    """Remove the oldest file, provided that a later one is whole."""
    older = _older_than(new)
    for later in reversed(older[1:]):
        with contextlib.suppress(CheckpointError, OSError):
            read(later)
            older[0].unlink()
            logger.warning("The disk is full, so %s was removed to make room for a newer checkpoint", older[0])
            return True
    return False


def _version_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def save_abandoned(
    content: Callable[[], dict[str, Any]], run_id: str, version: Version, checkpoints: Path | None
) -> Path | None:
    """Keep a state that a peer gives up, in a fork or a rollback. Return the file, or None if it cannot be written.

    Peers of one side that share a folder share the file too.
    """
    folder = checkpoints / "abandoned" if checkpoints else Path(os.environ.get("COVEY_ABANDONED") or "covey-abandoned")
    run = urllib.parse.quote(run_id, safe="")[:_LONGEST_NAME]
    try:
        path = folder.expanduser().absolute() / f"{run}.epoch-{version.epoch}.{version.key[:4].hex()}.safetensors"
        if not path.exists():
            write(path, content(), Label(run_id, version.samples))
    except (CheckpointError, OSError) as error:
        logger.error("This peer's state of epoch %d is given up, and could not be saved: %s", version.epoch, error)
        return None
    with contextlib.suppress(OSError):  # Another peer may be pruning too.
        _prune_abandoned(path.parent, run)
    return path


def _prune_abandoned(folder: Path, run: str) -> None:
    """The newest few stay, and the one that had come furthest, which a string of short forks must not push out."""
    pattern = re.compile(rf"{re.escape(run)}\.epoch-(\d+)\.[0-9a-f]{{8}}\.safetensors")
    epochs = {path: int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}
    furthest = max(epochs, key=epochs.__getitem__, default=None)
    for path in sorted(epochs, key=lambda path: path.stat().st_mtime_ns)[:-_KEPT_ABANDONED]:
        if path != furthest:
            path.unlink(missing_ok=True)
