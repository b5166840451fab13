"""Checkpoints on disk: safetensors files that appear whole or not at all, and load without running code."""

import base64
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash

from covey.averaging.snapshots import copy_to_cpu
from covey.compression.raw import to_bytes
from covey.errors import CheckpointError, ProtocolError
from covey.optim.nesting import flatten, unflatten
from covey.utils.files import replacing
from covey.utils.serialization import pack, unpack
from covey.utils.text import printable

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "covey-checkpoint", 1
_NUMBERED = re.compile(r"epoch-(\d+)\.safetensors")


class _DamagedError(CheckpointError):
    """As opposed to missing, or of a newer version."""


def write(path: Path, content: dict[str, Any]) -> None:
    found: list[torch.Tensor] = []
    tree = pack(flatten(content, found))
    tensors = [copy_to_cpu(tensor) for tensor in found]
    metadata = {
        "format": _FORMAT,
        "version": str(_VERSION),
        "tree": base64.b64encode(tree).decode(),
        "xxh3": _digest(tree, tensors),
    }
    try:
        with replacing(path) as draft:
            safetensors.torch.save_file({str(index): tensor for index, tensor in enumerate(tensors)}, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"could not write {path}: {error}; earlier checkpoints are as they were") from error


def read(path: Path) -> dict[str, Any]:
    try:
        path.open("rb").close()  # Its errors say more than those of safetensors.
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = [file.get_tensor(str(index)).clone() for index in range(len(file.keys()))]
        tree = base64.b64decode(metadata["tree"])
        if _digest(tree, tensors) != metadata["xxh3"]:
            raise ValueError("its content does not match its checksum")
        content: dict[str, Any] = unflatten(unpack(tree), tensors)
    except OSError as error:
        raise CheckpointError(f"could not read {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, ProtocolError, ValueError, LookupError, TypeError) as error:
        raise _DamagedError(f"{path} is damaged, or not a covey checkpoint: {printable(str(error), 200)}") from None
    return content


def read_newest(folder: Path) -> dict[str, Any]:
    """Read the latest epoch's file that is whole."""
    paths = numbered_files(folder)
    for path in reversed(paths):
        try:
            return read(path)
        except _DamagedError as error:
            logger.warning("Skipped a checkpoint: %s", error)
    raise CheckpointError(f"{folder} holds no {'undamaged ' if paths else ''}file named epoch-N.safetensors")


def write_numbered(folder: Path, epoch: int, content: dict[str, Any], keep: int) -> None:
    """Older files go only once the new one is safe. Those of later epochs, from before a rollback, stay."""
    path = folder / f"epoch-{epoch:08d}.safetensors"
    write(path, content)
    try:
        paths = numbered_files(folder)
        for old in paths[: paths.index(path) + 1][:-keep]:
            old.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        logger.warning("Could not remove old checkpoints from %s: %s", folder, error)


def numbered_files(folder: Path) -> list[Path]:
    try:
        matches = filter(None, map(_NUMBERED.fullmatch, os.listdir(folder)))
    except OSError as error:
        raise CheckpointError(f"could not read {folder}: {error.strerror}") from None
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise ValueError("it was not written by save_checkpoint")
    if (version := int(metadata["version"])) > _VERSION:
        raise CheckpointError(f"{path} has format version {version}, and this covey reads {_VERSION}; upgrade covey")


def _digest(tree: bytes, tensors: Sequence[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128(tree)
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(to_bytes(tensor))
    return digest.hexdigest()
