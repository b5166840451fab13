"""Files that appear whole or not at all, and small ones that people edit."""

import codecs
import contextlib
import logging
import os
import shlex
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

_MOST_TEXT_BYTES = 1 << 20
_DRAFT_PREFIX = ".covey-draft-"
_ABANDONED_SECONDS = 3600.0


def read_small_text(path: Path) -> str:
    """As editors and shells save it: UTF-8 or UTF-16, with or without a mark, or else Windows' Western code page."""
    with path.open("rb") as file:
        data = file.read(_MOST_TEXT_BYTES + 1)
    if len(data) > _MOST_TEXT_BYTES:
        raise ValueError(f"it is longer than {_MOST_TEXT_BYTES} bytes")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def increase_file_limit(wanted: int = 1 << 15) -> None:
    """Let this process hold so many files and connections, or as many as the system allows."""
    with contextlib.suppress(ImportError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def warn_unless_private(path: Path) -> None:
    if os.name == "posix" and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        logger.warning("Other users can read the key in %s; run: chmod 600 %s", path, shlex.quote(str(path)))


def create_private_file(path: Path, content: bytes) -> None:
    """Create a file that only its owner can read. Raise `FileExistsError` rather than replace one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        try:
            os.link(draft, path)
        except OSError:
            if os.path.lexists(path):
                raise FileExistsError(f"{path} exists") from None
            os.replace(draft, path)  # This file system has no hard links.
    finally:
        Path(draft).unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. If the block succeeds, that file takes the place of `path`, also after a power cut.

    It gets the permissions of the file that it replaces, or else those of any new file.
    """
    path = path.resolve()  # A link stays a link.
    if path.exists() and not path.is_file():
        raise OSError(f"it is a {'directory' if path.is_dir() else 'device or a pipe'}, not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_DRAFT_PREFIX) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        yield draft
        with open(draft, "r+b") as file:
            with contextlib.suppress(OSError):  # Not every file system has permissions.
                draft.chmod(mode)  # The writer may have put a private file of its own here.
            os.fsync(file.fileno())
        os.replace(draft, path)
    with contextlib.suppress(OSError):  # Not every system can sync a directory.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A kill leaves its draft behind. A recent one may be another process's, at work."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - max(entry.stat().st_mtime for entry in [draft, *draft.iterdir()]) > _ABANDONED_SECONDS:
                shutil.rmtree(draft)
