"""Files that appear whole or not at all."""

import os
import tempfile
from pathlib import Path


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
