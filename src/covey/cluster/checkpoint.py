"""Checkpoints of a cluster job, on torch.distributed.checkpoint. All ranks must see the same folder."""

import contextlib
import importlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn

from covey.cluster.checkpoint_entries import Entries, Shapes
from covey.cluster.collectives import broadcast_object
from covey.cluster.comm.calls import communicator_of
from covey.cluster.data_parallel import DistributedDataParallel
from covey.cluster.engine.core import replacing_weights
from covey.errors import CheckpointError
from covey.utils.checks import check_count
from covey.utils.files import read_small_text, replacing
from covey.utils.text import describe

__all__ = ["load_checkpoint", "save_checkpoint"]

T = TypeVar("T")

MARKER = "latest_checkpointed_iteration.txt"
_DCP = "torch.distributed.checkpoint"  # Imported on first use, since that takes a second.
_FORMAT = "covey-format-1"  # The name of an entry, so that it can be read before any data is.


def save_checkpoint(
    iteration: int,
    checkpoints_path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    lr_scheduler: Any = None,
) -> None:
    """Save every rank's experts, and everything else as rank 0 has it. All ranks must call it.

    The model may be wrapped or not. A parameter with a true `expert` attribute outside a `MoE` layer is refused, since
    only rank 0's would be kept.

    Raises:
        CheckpointError: The save failed. All ranks raise it, and the previous checkpoint stays the latest.
    """
    dcp = importlib.import_module(_DCP)
    folder = _folder(Path(checkpoints_path), check_count("iteration", iteration, minimum=0))
    draft, replaced = folder.with_suffix(".draft"), folder.with_suffix(".old")
    if difference := communicator_of(None).first_difference(iteration):
        raise CheckpointError("rank 0 saves iteration {}, but rank {} saves {}".format(*difference))

    def prepare() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def publish() -> None:
        if folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            folder.rename(replaced)
        draft.rename(folder)
        with replacing(folder.parent / MARKER) as marker:
            marker.write_text(f"{iteration}\n")
        shutil.rmtree(replaced, ignore_errors=True)

    with failing_as(f"cannot save {folder}"):
        entries = everywhere(lambda: Entries(_unwrapped(model), optimizer, lr_scheduler).collect())
        on_rank_0(prepare)
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(entries | {_FORMAT: (iteration,)}, storage_writer=dcp.FileSystemWriter(draft), planner=planner)
        on_rank_0(publish)


def load_checkpoint(
    checkpoints_path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    lr_scheduler: Any = None,
    strict: bool = True,
) -> int:
    """Load the latest checkpoint, and return its iteration, or 0 if there is none. All ranks must call it.

    Any number of ranks can load it, if the number of experts in the world is the same. With `strict=False`, names that
    only the model or only the checkpoint has are skipped. The format uses pickle, so a checkpoint can run code: load
    only those that you trust.

    Raises:
        CheckpointError: The load failed. All ranks raise it, and nothing has been changed.
    """
    dcp = importlib.import_module(_DCP)
    with failing_as(f"cannot load a checkpoint from {checkpoints_path}"):
        if (latest := on_rank_0(lambda: find_latest(Path(checkpoints_path)))) is None:
            return 0
        iteration, folder = latest
        saved = everywhere(lambda: _shapes(dcp.FileSystemReader(folder).read_metadata()))
        entries = everywhere(lambda: Entries(_unwrapped(model), optimizer, lr_scheduler))
        if strict:
            _check_names(saved, entries)
        values = everywhere(lambda: entries.blanks(saved))
        dcp.load(values, storage_reader=dcp.FileSystemReader(folder))
        with replacing_weights(model):
            entries.apply(values)
    return iteration


def _folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def find_latest(root: Path) -> tuple[int, Path] | None:
    try:
        text = read_small_text(root / MARKER).strip()  # People edit it to go back to an earlier checkpoint.
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise CheckpointError(f"{MARKER} must hold the number of an iteration, but {error}") from None
    if not text.isdecimal():
        raise CheckpointError(f"{MARKER} must hold the number of an iteration, not {text[:40]!r}")
    folder = _folder(root, int(text))
    for candidate in (folder, folder.with_suffix(".old")):  # A kill may have come between two renames.
        if candidate.is_dir():
            return int(text), candidate
    raise CheckpointError(f"{MARKER} names {folder.name}, which is missing")


def _shapes(metadata: Any) -> Shapes:
    entries = metadata.state_dict_metadata
    if _FORMAT not in entries:
        raise CheckpointError("it was written by a newer covey, or by something else")
    return {key: (e.size, e.properties.dtype) if hasattr(e, "size") else None for key, e in entries.items()}


def _check_names(saved: Shapes, entries: Entries) -> None:
    wanted = {key for keys in _gather(list(entries.model_keys)) for key in keys}
    found = {key for key in saved if key.startswith("model/")}
    for keys, lack in [(wanted - found, "the checkpoint"), (found - wanted, "the model")]:
        if keys:
            raise CheckpointError(f"{lack} lacks {min(keys).removeprefix('model/')}; strict=False loads the rest")


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel | nn.parallel.DistributedDataParallel) else model


def _gather(value: T) -> list[T]:
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def everywhere(work: Callable[[], T]) -> T:
    """If it fails on any rank, raise on all."""
    fault = ""
    try:
        result = work()
    except Exception as error:
        fault = str(error) if isinstance(error, CheckpointError) else describe(error)
    if faults := list(filter(None, _gather(fault))):
        raise CheckpointError(faults[0])
    return result


def on_rank_0(work: Callable[[], T]) -> T:
    return cast(T, broadcast_object(everywhere(lambda: None if torch.distributed.get_rank() else work())))


@contextlib.contextmanager
def failing_as(title: str) -> Iterator[None]:
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"{title}: on rank {rank}, {describe(cause)}") from error
    except CheckpointError as error:
        raise CheckpointError(f"{title}: {error}") from None
