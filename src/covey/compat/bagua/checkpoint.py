"""Resuming from a checkpoint that Bagua wrote. The next one is written in covey's format."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from covey import cluster
from covey.cluster.checkpoint import everywhere, failing_as, find_latest, on_rank_0
from covey.cluster.engine.core import replacing_weights
from covey.errors import CheckpointError

_SHARED = "mp_rank_00_model_states.pt"


def load_checkpoint(
    checkpoints_path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    lr_scheduler: Any = None,
    strict: bool = True,
) -> int:
    """Collective. Load the latest checkpoint, whoever wrote it. Return its iteration, or 0 if there is none."""
    with failing_as(f"cannot load a checkpoint from {checkpoints_path}"):
        if found := on_rank_0(lambda: _latest_if_baguas(Path(checkpoints_path))):
            iteration, folder = found
            with replacing_weights(model):
                everywhere(lambda: _load(folder, model, optimizer, lr_scheduler, strict))
            return iteration
    return cluster.load_checkpoint(checkpoints_path, model, optimizer, lr_scheduler, strict)


def _latest_if_baguas(root: Path) -> tuple[int, Path] | None:
    found = find_latest(root)
    return found if found and (found[1] / _SHARED).exists() else None


def _load(
    folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None, lr_scheduler: Any, strict: bool
) -> None:
    saved = _read(folder / _SHARED)
    weights = {key.replace("bagua_moe.gate.", "gate."): value for key, value in saved["model"].items()}
    if mixture := next((layer for layer in model.modules() if isinstance(layer, cluster.MoE)), None):
        weights |= _own_experts(folder, mixture)
        if optimizer:
            saved |= _read(folder / _optimizer_file(folder))
    parts = {name: part for name, part in [("optimizer", optimizer), ("lr_scheduler", lr_scheduler)] if part}
    if absent := [name for name in parts if saved.get(name) is None]:
        raise CheckpointError(f"Bagua saved no {absent[0]} in {folder}")
    model.load_state_dict(weights, strict)
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def _own_experts(folder: Path, mixture: cluster.MoE) -> dict[str, torch.Tensor]:
    weights = {}
    for local, number in enumerate(range(mixture.first_expert, mixture.first_expert + len(mixture.experts))):
        for key, value in _read(folder / f"expert_{number}_{_SHARED}").items():
            weights[key.replace(f"bagua_moe.experts.bagua_experts.{number}.", f"experts.{local}.")] = value
    return weights


def _optimizer_file(folder: Path) -> str:
    pattern, ranks = "expert_parallel_rank_{}_mp_rank_00_optim_states.pt", cluster.get_world_size()
    if (files := len(list(folder.glob(pattern.format("*"))))) != ranks:
        raise CheckpointError(f"Bagua saved the optimizers of {files} ranks in {folder}, which do not fit {ranks}")
    return pattern.format(cluster.get_rank())


def _read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
