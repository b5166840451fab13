"""Chooses a new server's UIDs, and builds its experts."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from covey.compression import CompressionType
from covey.dht import DHT
from covey.moe.client.remote_expert import get_experts
from covey.moe.schema import BatchTensorDescriptor
from covey.moe.server.backend import ModuleBackend
from covey.moe.server.layers import find_expert_class
from covey.moe.uids import check_uid, uids_like
from covey.tensors.devices import default_device, is_accelerator
from covey.tensors.nested import map_leaves
from covey.utils.checks import check_count

_SAMPLE_ROWS = 3
_CANDIDATES_AT_ONCE = 256


def choose_uids(
    dht: DHT, count: int | None, given: Sequence[str] | None, pattern: str | None, saved: Sequence[str]
) -> list[str]:
    """Those that are given; or else those that have checkpoints, and then unclaimed ones."""
    if given is not None:
        if isinstance(given, str) or not given or len(set(given)) < len(given):
            raise ValueError("expert_uids must be a list of different UIDs")
        if pattern is not None or count not in (None, len(given)):
            raise ValueError("expert_uids conflicts with num_experts and expert_pattern")
        return list(map(check_uid, given))
    if count is None and not saved:
        raise ValueError("pass num_experts or expert_uids, or a checkpoint_dir that holds experts")
    count = len(saved) if count is None else check_count("num_experts", count)
    if len(saved) > count:
        raise ValueError(f"checkpoint_dir holds {len(saved)} experts, which is more than num_experts={count}")
    candidates = (f"expert.{n}" for n in itertools.count()) if pattern is None else uids_like(pattern)
    fresh = list(itertools.islice(_unclaimed(dht, (uid for uid in candidates if uid not in saved)), count - len(saved)))
    if len(saved) + len(fresh) < count:
        raise ValueError(
            f"only {len(fresh)} UIDs like {pattern!r} are unclaimed; widen it, or name replicas in expert_uids"
        )
    return [*saved, *fresh]


def _unclaimed(dht: DHT, candidates: Iterator[str]) -> Iterator[str]:
    while batch := list(itertools.islice(candidates, _CANDIDATES_AT_ONCE)):
        yield from (uid for uid, expert in zip(batch, get_experts(dht, batch), strict=True) if expert is None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    """Its fields are arguments of `Server.create`."""

    expert_cls: str = "ffn"
    hidden_dim: int = 1024
    optim_cls: Callable[..., torch.optim.Optimizer] | None = torch.optim.Adam
    scheduler: str = "none"
    num_warmup_steps: int | None = None
    num_training_steps: int | None = None
    clip_grad_norm: float | None = None
    min_batch_size: int = 1
    max_batch_size: int = 4096
    device: torch.device | str | None = None
    compression: int = CompressionType.NONE

    def __post_init__(self) -> None:
        find_expert_class(self.expert_cls)
        check_count("hidden_dim", self.hidden_dim)
        if self.optim_cls is not None and not callable(self.optim_cls):
            raise TypeError(f"optim_cls must make an optimizer, as torch.optim.Adam does, not be {self.optim_cls!r}")
        try:
            torch.empty(0, device=self.device)
        except (AssertionError, ImportError, RuntimeError) as error:  # Which one depends on how torch was built.
            raise ValueError(f"device {str(self.device)!r} cannot be used: {error}") from None
        if self.scheduler not in ("none", "linear"):
            raise ValueError(f"scheduler must be 'none' or 'linear', not {self.scheduler!r}")
        if self.scheduler == "linear":
            warm_up = check_count("with scheduler='linear', num_warmup_steps", self.num_warmup_steps, 0)
            check_count("with scheduler='linear', num_training_steps", self.num_training_steps, warm_up + 1)
        elif self.num_warmup_steps or self.num_training_steps:
            raise ValueError("num_warmup_steps and num_training_steps need scheduler='linear'")

    def build(self, uid: str, backend_class: type[ModuleBackend] = ModuleBackend) -> ModuleBackend:
        kind = find_expert_class(self.expert_cls)
        module = kind.make(self.hidden_dim).to(default_device() if self.device is None else self.device)
        sample = kind.sample_input(_SAMPLE_ROWS, self.hidden_dim)
        schema = map_leaves(lambda tensor: BatchTensorDescriptor.from_tensor(tensor, self.compression), sample)
        optimizer = self._optimizer([parameter for parameter in module.parameters() if parameter.requires_grad])
        scheduler = None
        if optimizer and self.scheduler == "linear":
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._rate_factor(step))
        return backend_class(
            uid,
            module,
            optimizer=optimizer,
            scheduler=scheduler,
            args_schema=schema if isinstance(schema, tuple | list) else () if isinstance(schema, dict) else (schema,),
            kwargs_schema=schema if isinstance(schema, dict) else None,
            min_batch_size=self.min_batch_size,
            max_batch_size=self.max_batch_size,
            clip_grad_norm=self.clip_grad_norm,
        )

    def _optimizer(self, parameters: list[Any]) -> torch.optim.Optimizer | None:
        if self.optim_cls is None or not parameters:
            return None
        # An expert steps after every batch, however small, and Adam's fused kernel is several times as fast.
        is_fused = self.optim_cls is torch.optim.Adam and all(
            p.is_floating_point() and (p.is_cpu or is_accelerator(p.device)) for p in parameters
        )
        return self.optim_cls(parameters, fused=True) if is_fused else self.optim_cls(parameters)

    def _rate_factor(self, step: int) -> float:
        warm_up, total = self.num_warmup_steps or 0, self.num_training_steps or 1
        return step / warm_up if step < warm_up else max((total - step) / (total - warm_up), 0.0)
