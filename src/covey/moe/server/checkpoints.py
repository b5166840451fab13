"""Each expert's state in a folder of its own, in the Optimizer's file format."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.checkpoint.folder import numbered_files, read_newest, write_numbered
from covey.errors import CheckpointError
from covey.moe.server.backend import ModuleBackend
from covey.tensors.devices import is_out_of_memory
from covey.utils.text import describe, printable

_KEPT = 2


def store_experts(experts: Mapping[str, ModuleBackend], checkpoint_dir: str | os.PathLike[str]) -> None:
    """Save each expert as `UID/epoch-N.safetensors`, where N counts its updates, and keep the file before it.

    The files have the format of the Optimizer's checkpoints.
    """
    for uid, backend in experts.items():
        store_state(checkpoint_dir, uid, backend.state_dict())


def store_state(checkpoint_dir: str | os.PathLike[str], uid: str, state: dict[str, Any]) -> None:
    write_numbered(Path(checkpoint_dir).expanduser() / uid, state["updates"], state, _KEPT)


def load_experts(experts: Mapping[str, ModuleBackend], checkpoint_dir: str | os.PathLike[str]) -> None:
    """Restore each expert that has a checkpoint, from its newest whole one.

    A damaged file is skipped with a warning. An expert that has another kind of optimizer or schedule takes only the
    weights, with a warning.

    Raises:
        CheckpointError: None of an expert's files is whole, or the weights do not fit.
    """
    for uid, backend in experts.items():
        if _has_checkpoint(folder := Path(checkpoint_dir).expanduser() / uid):
            state = read_newest(folder)
            try:
                backend.load_state_dict(state)
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise CheckpointError(
                    f"{folder} does not fit expert {uid}: {printable(describe(error), 300)}"
                ) from None


def saved_uids(checkpoint_dir: str | os.PathLike[str]) -> list[str]:
    return sorted(folder.name for folder in Path(checkpoint_dir).expanduser().glob("*.*") if _has_checkpoint(folder))


def _has_checkpoint(folder: Path) -> bool:
    return folder.is_dir() and bool(numbered_files(folder))
