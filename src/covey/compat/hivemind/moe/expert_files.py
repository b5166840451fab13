"""Experts' checkpoints that Hivemind wrote. They are only read, and nothing in them is run."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from covey import moe
from covey.compression.raw import to_bytes
from covey.errors import CheckpointError
from covey.moe.server.checkpoints import saved_uids, store_state
from covey.utils.text import describe, printable

Folder = str | os.PathLike[str]

_LAST = "checkpoint_last.pt"


def as_own_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Servers that load the same weights are replicas of one lineage."""
    weights, optimizer = dict(state["module"]), state.get("optimizer")
    if list(weights) == ["w"] and not weights["w"].numel():  # Hivemind's `nop` has it only to please its optimizer.
        weights, optimizer = {}, None
    steps = [int(own["step"]) for own in (optimizer["state"] if optimizer else {}).values() if "step" in own]
    digest = xxhash.xxh3_64()
    for tensor in filter(torch.is_tensor, weights.values()):
        digest.update(to_bytes(tensor))
    return {
        "model": weights,
        "optimizer": optimizer,
        "scheduler": state.get("scheduler") and {k: v for k, v in state["scheduler"].items() if k != "lr_lambdas"},
        "lineage": digest.digest(),
        "updates": max(steps, default=1),
    }


def convert_checkpoints(folder: Folder) -> None:
    """Give each expert that has only Hivemind's checkpoint one of covey's, beside it."""
    for path in _unconverted(folder):
        store_state(folder, path.parent.name, _read(path))


def load_experts(experts: Mapping[str, moe.ModuleBackend], checkpoint_dir: Folder) -> None:
    for path in _unconverted(checkpoint_dir):
        if backend := experts.get(path.parent.name):
            try:
                backend.load_state_dict(_read(path))
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                raise CheckpointError(f"{path} does not fit: {printable(describe(error), 300)}") from None
    moe.load_experts(experts, checkpoint_dir)


def _unconverted(folder: Folder) -> list[Path]:
    converted = saved_uids(folder)
    return [
        path for path in sorted(Path(folder).expanduser().glob(f"*.*/{_LAST}")) if path.parent.name not in converted
    ]


def _read(path: Path) -> dict[str, Any]:
    try:
        return as_own_state(torch.load(path, "cpu", weights_only=True))
    except (OSError, EOFError, pickle.UnpicklingError, RuntimeError, ValueError, TypeError, LookupError) as error:
        reason = (
            "it is damaged, or holds more than tensors"
            if isinstance(error, pickle.UnpicklingError)
            else describe(error)
        )
        raise CheckpointError(f"cannot read Hivemind's checkpoint {path}: {printable(reason, 300)}") from None
