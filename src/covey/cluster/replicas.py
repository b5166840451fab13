"""Making every rank's model and optimizers a copy of the first rank's."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import nn

from covey.cluster.buckets.flat import flats_of, strides_of
from covey.cluster.comm.communicator import Communicator
from covey.cluster.moe import Experts, is_moe_param
from covey.errors import RankMismatchError

_BROADCAST_BYTES = 16 << 20
_NORM_TOLERANCE = 1e-4
_IGNORE_LISTS = ("_ddp_params_and_buffers_to_ignore", "_bagua_params_and_buffers_to_ignore")


def shared_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Frozen ones too, and a tied one once. Experts, and what the module lists as ignored, are each rank's own."""
    ignored = _ignored(module)
    return {n: p for n, p in module.named_parameters() if n not in ignored and not is_moe_param(p)}


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in shared_parameters(module).items() if parameter.requires_grad}


def shared_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    ignored, buffers = _ignored(module), dict(module.named_buffers())
    for prefix, layer in module.named_modules() if buffers else ():
        if isinstance(layer, Experts):
            ignored.update(dict(layer.named_buffers(prefix)))
    return {name: buffer for name, buffer in buffers.items() if name not in ignored}


def check_supported(module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    trainable = trainable_parameters(module)
    if not trainable:
        raise ValueError("the module has no trainable parameter to share")
    if lazy := [name for name, parameter in trainable.items() if isinstance(parameter, nn.UninitializedParameter)]:
        raise ValueError(f"parameter {lazy[0]} has no shape yet; run one batch through the module before wrapping it")
    if len(devices := {str(parameter.device) for parameter in trainable.values()}) > 1:
        raise ValueError(f"a rank's parameters must be on one device, not on {' and '.join(sorted(devices))}")
    ids = set(map(id, trainable.values()))
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and id(layer.weight) in ids:
            raise NotImplementedError(f"embedding {name} has sparse gradients; make it with sparse=False")
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizers must be torch optimizers, not {type(optimizer).__name__}")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS is not supported: each rank's own loss would decide how often it exchanges")
        if isinstance(optimizer, torch.optim.SparseAdam):
            raise ValueError("SparseAdam is not supported: exchanged gradients are dense")
        if set(map(id, parameters_of(optimizer))).isdisjoint(map(id, module.parameters())):
            raise ValueError(f"the {type(optimizer).__name__} has none of this module's parameters")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe(module: nn.Module, optimizers: Sequence[torch.optim.Optimizer], *, with_buffers: bool) -> list[str]:
    parameters = shared_parameters(module)
    names = {id(parameter): name for name, parameter in parameters.items()}
    lines = [f"{'' if p.requires_grad else 'frozen '}parameter {name}, {_form(p)}" for name, p in parameters.items()]
    lines += [f"buffer {name}, {_form(buffer)}" for name, buffer in shared_buffers(module).items() if with_buffers]
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            title = f"group {number} of {type(optimizer).__name__}"
            lines += [title, *(f"{names[id(p)]} in {title}" for p in group["params"] if id(p) in names)]
    return lines


def check_alike(comm: Communicator, lines: Sequence[str]) -> None:
    """Raise, on all ranks, the first line in which two of them differ."""
    if difference := comm.first_difference(lines):
        first_lines, other, other_lines = difference
        pairs = itertools.zip_longest(first_lines, other_lines, fillvalue="nothing more")
        first, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise RankMismatchError(f"rank {comm.members[0]} has {first}; but rank {other} has {theirs}")


def digests(module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> dict[str, int]:
    """For each shared parameter, of its values and its state in the optimizers."""
    found = {}
    for name, parameter in shared_parameters(module).items():
        states = [optimizer.state.get(parameter, {}) for optimizer in optimizers]
        digest = xxhash.xxh3_64()
        for value in (parameter, *(state[key] for state in states for key in sorted(state, key=str))):
            if isinstance(value, torch.Tensor) and value.numel():
                values = value.detach().flatten().to("cpu", memory_format=torch.contiguous_format, copy=True)
                digest.update(values.view(torch.uint8).numpy().data)
        found[name] = digest.intdigest()
    return found


def check_digests_alike(comm: Communicator, ours: Mapping[str, int]) -> None:
    if difference := comm.first_difference(ours):
        first, other, theirs = difference
        name = next(name for name in first | theirs if first.get(name) != theirs.get(name))
        raise RankMismatchError(
            f"since the model was wrapped, parameter {name} or its optimizer state has come to differ between ranks "
            f"{comm.members[0]} and {other}. Load or initialise before wrapping, or do it alike on all ranks"
        )


def check_gradients_alike(comm: Communicator, parameters: Sequence[torch.Tensor], device: torch.device) -> None:
    """By their norms, which unlike processors may round differently."""
    norms = [torch.linalg.vector_norm(p.grad, dtype=torch.promote_types(p.dtype, torch.float32)) for p in parameters]
    norm = torch.linalg.vector_norm(torch.stack([*norms, torch.zeros((), device=device)])).float()
    bounds = torch.stack([norm, -norm])
    comm.start_allreduce(bounds, torch.distributed.ReduceOp.MAX).wait()
    largest, smallest = bounds.abs().tolist()
    if largest > smallest * (1 + _NORM_TOLERANCE):
        raise RankMismatchError(
            f"since backward, the shared gradients have come to differ between ranks, with norms from {smallest:.6g} "
            f"to {largest:.6g}. If you clip, do it for the shared parameters and the experts apart; see is_moe_param"
        )


def broadcast_tensors(comm: Communicator, tensors: Iterable[torch.Tensor], root: int = 0) -> None:
    if comm.nranks() == 1:
        return
    for flat in flats_of((tensor for tensor in tensors if tensor.numel()), _BROADCAST_BYTES):
        comm.start_broadcast(flat.read() if comm.rank() == root else flat.buffer, root).wait()
        if comm.rank() != root:
            flat.write()


def broadcast_optimizer(
    comm: Communicator, optimizer: torch.optim.Optimizer, shared: Iterable[torch.Tensor], root: int = 0
) -> None:
    """Its settings and its state, which the other ranks may lack, as when only the first has loaded a checkpoint."""
    ids = set(map(id, shared))
    parameters = [parameter for parameter in parameters_of(optimizer) if id(parameter) in ids]
    tables = [*optimizer.param_groups, *(optimizer.state[parameter] for parameter in parameters)]
    outlines = comm.broadcast_object([_outline(table) for table in tables], root)
    tensors = []
    for table, outline in zip(tables, outlines, strict=True):
        for key in set(table) - set(outline) - {"params"}:
            del table[key]
        for key, value in outline.items():
            if comm.rank() != root:
                table[key] = value.fit(table.get(key), parameters) if isinstance(value, _Slot) else value
            if isinstance(value, _Slot):
                tensors.append(table[key])
    broadcast_tensors(comm, tensors, root)
    for parameter in parameters:
        if not optimizer.state[parameter]:
            del optimizer.state[parameter]


@dataclasses.dataclass(frozen=True)
class _Slot:
    """The form of a tensor whose values follow."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Slot":
        return cls(tuple(tensor.shape), strides_of(tensor), tensor.dtype, tensor.is_cpu)

    def fit(self, present: object, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        if isinstance(present, torch.Tensor) and self == _Slot.of(present):
            return present
        device = torch.device("cpu") if self.is_cpu else parameters[0].device
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def _outline(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _Slot.of(value) if isinstance(value, torch.Tensor) else value
        for key, value in table.items()
        if key != "params"
    }


def _ignored(module: nn.Module) -> set[str]:
    return {name for attribute in _IGNORE_LISTS for name in getattr(module, attribute, ())}


def _form(tensor: torch.Tensor) -> str:
    layout = "" if tensor.is_contiguous() else f" with strides {strides_of(tensor)}"
    return f"{tensor.dtype}{list(tensor.shape)}{layout} on {tensor.device.type}"
