"""Files that appear whole or not at all, and small ones that people edit."""

import contextlib
import errno
import logging
import os
import secrets
import shlex
import shutil
import socket
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock

from covey.utils.text import decode_text

if sys.platform == "darwin":
    import fcntl

T = TypeVar("T")

logger = logging.getLogger(__name__)

_MOST_TEXT_BYTES = 1 << 20
_DRAFT_PREFIX, _DRAFT_LOCK = ".covey-draft-", ".covey-lock"
_IDLE_SECONDS = 60.0
_OPEN_FILES_ARE_BUSY = sys.platform == "win32"
_PATIENCE_SECONDS, _RETRY_SECONDS = 30.0, 0.02


def read_small_text(path: Path) -> str:
    """Raise `ValueError` for a file that is large, or no text."""
    if path.is_dir():  # Windows would say that permission is denied.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    with path.open("rb") as file:
        data = file.read(_MOST_TEXT_BYTES + 1)
    if len(data) > _MOST_TEXT_BYTES:
        raise ValueError(f"it is longer than {_MOST_TEXT_BYTES} bytes")
    return decode_text(data)


def increase_file_limit(wanted: int = 1 << 15) -> None:
    """Let this process hold so many files and connections, or as many as the system allows."""
    if sys.platform == "win32":  # It has no such limit.
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    while soft != resource.RLIM_INFINITY and most > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            return
        except (ValueError, OSError):  # macOS calls its hard limit infinite, and has another.
            most //= 2


def patiently(action: Callable[[], T], seconds: float = _PATIENCE_SECONDS) -> T:
    """Windows refuses to replace or remove a file that any program has open, such as a reader or a virus scanner."""
    deadline = time.monotonic() + seconds
    while _OPEN_FILES_ARE_BUSY and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(_RETRY_SECONDS)
    return action()


def warn_unless_private(path: Path) -> None:
    if os.name == "posix" and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        logger.warning("Other users can read the key in %s; run: chmod 600 %s", path, shlex.quote(str(path)))


def create_private_file(path: Path, content: bytes) -> None:
    """Create a file that only its owner can read. Raise `FileExistsError` rather than replace one."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists")
    with _publishing(path, _place_new, private=True) as draft:
        draft.write_bytes(content)


def try_lock(path: Path) -> filelock.BaseFileLock | None:
    """Return a held lock, which ends with the process; or None if another has it. Raise `OSError` if there are none."""
    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        return None
    except NotImplementedError as error:
        raise OSError(str(error)) from None
    return lock


def replacing(
    path: Path, *, private: bool = False, patience: float = _PATIENCE_SECONDS
) -> contextlib.AbstractContextManager[Path]:
    """Yield a path to write. If the block succeeds, that file takes the place of `path`, also after a power cut.

    It gets the permissions of the file that it replaces, or else those of any new file; on Windows, always the latter.
    A `private` one only its owner can read. Windows waits up to `patience` seconds for others to close the old file.
    """

    def replace(draft: Path, path: Path) -> None:
        patiently(lambda: os.replace(draft, path), patience)

    return _publishing(path.resolve(), replace, private=private)  # A link stays a link.


def creating(path: Path) -> contextlib.AbstractContextManager[Path]:
    """As `replacing`, but raise `FileExistsError` rather than replace a file."""
    return _publishing(path, _place_new)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a new, empty file near `path`, which is gone after the block. Only a kill leaves it behind."""
    with _place_for_draft(path, private=False) as draft:
        draft.touch()
        yield draft


@contextlib.contextmanager
def _place_for_draft(path: Path, *, private: bool) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path.parent)
    folder = path.parent / f"{_own_prefix()}{secrets.token_hex(4)}"
    # On Windows a file takes its permissions from the folder in which it is made, and keeps them when it moves.
    folder.mkdir(0o700 if private or sys.platform != "win32" else 0o777)
    with contextlib.ExitStack() as held:
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # Not every file system has locks.
            if lock := try_lock(folder / _DRAFT_LOCK):
                held.callback(lock.release)
        yield folder / path.name


def remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):
            if _is_abandoned(draft):
                shutil.rmtree(draft)


@contextlib.contextmanager
def _publishing(path: Path, place: Callable[[Path, Path], None], *, private: bool = False) -> Iterator[Path]:
    if path.exists() and not path.is_file():
        raise OSError(f"it is a {'directory' if path.is_dir() else 'device or a pipe'}, not a file")
    with _place_for_draft(path, private=private) as draft:
        if sys.platform != "win32":  # There, whoever looked at an empty draft would keep the writer from replacing it.
            draft.touch()
            mode = stat.S_IMODE(draft.stat().st_mode)
            with contextlib.suppress(FileNotFoundError):
                mode = stat.S_IMODE(path.stat().st_mode)
        yield draft
        with patiently(lambda: draft.open("r+b")) as file:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # Not every file system has permissions.
                    draft.chmod(0o600 if private else mode)  # The writer may have put a private file of its own here.
            _sync(file.fileno())
        place(draft, path)
    with contextlib.suppress(OSError):  # Not every system can sync a directory.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, that leaves the data in the drive's cache, to be written in any order.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENOSPC):  # Otherwise the file system does not offer it.
                raise


def _place_new(draft: Path, path: Path) -> None:
    if sys.platform == "win32":  # There, renaming replaces nothing.
        patiently(lambda: os.rename(draft, path))
        return
    try:
        os.link(draft, path)
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists") from None
        os.replace(draft, path)  # This file system has no hard links.


def _own_prefix() -> str:
    return f"{_DRAFT_PREFIX}{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _is_abandoned(draft: Path) -> bool:
    """Its writer locks it before the first byte. Some file systems do not show one machine's locks to another."""
    written = [entry for entry in draft.iterdir() if entry.name != _DRAFT_LOCK]
    is_idle = time.time() - max(entry.stat().st_mtime for entry in written or [draft]) > _IDLE_SECONDS
    if not (is_idle or (written and draft.name.startswith(_own_prefix()))):
        return False
    try:
        lock = try_lock(draft / _DRAFT_LOCK)
    except OSError:
        return is_idle
    if lock:
        lock.release()  # Windows removes no open file.
    return lock is not None
