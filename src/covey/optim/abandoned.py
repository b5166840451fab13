"""Keeps the states that a peer gives up, in a fork or a rollback."""

import contextlib
import logging
import os
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.errors import CheckpointError
from covey.optim import checkpoint_files
from covey.optim.progress import Stamp

logger = logging.getLogger(__name__)

_KEPT = 3
_LONGEST_NAME = 120


def save(content: Callable[[], dict[str, Any]], run_id: str, stamp: Stamp, checkpoints: Path | None) -> Path | None:
    """Return the file, or None if it cannot be written. Peers of one side that share a folder share the file too."""
    folder = checkpoints / "abandoned" if checkpoints else Path(os.environ.get("COVEY_ABANDONED") or "covey-abandoned")
    run = urllib.parse.quote(run_id, safe="")[:_LONGEST_NAME]
    try:
        path = folder.expanduser().absolute() / f"{run}.epoch-{stamp.epoch}.{stamp.key[:4].hex()}.safetensors"
        if not path.exists():
            checkpoint_files.write(path, content(), checkpoint_files.Label(run_id, stamp.samples))
    except (CheckpointError, OSError) as error:
        logger.error("This peer's state of epoch %d is given up, and could not be saved: %s", stamp.epoch, error)
        return None
    with contextlib.suppress(OSError):  # Another peer may be pruning too.
        _prune(path.parent, run)
    return path


def _prune(folder: Path, run: str) -> None:
    """The newest few stay, and the one that had come furthest, which a string of short forks must not push out."""
    pattern = re.compile(rf"{re.escape(run)}\.epoch-(\d+)\.[0-9a-f]{{8}}\.safetensors")
    epochs = {path: int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}
    furthest = max(epochs, key=epochs.__getitem__, default=None)
    for path in sorted(epochs, key=lambda path: path.stat().st_mtime_ns)[:-_KEPT]:
        if path != furthest:
            path.unlink(missing_ok=True)
