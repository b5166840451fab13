"""QAdam, after 1-bit Adam (Tang et al., 2021): once the second moment is frozen, the first can travel in 8 bits."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, EngineView
from covey.cluster.buckets.bucket import Bucket
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.comm.reductions import reduction
from covey.compression import MinMax8BitQuantization
from covey.utils.checks import check_amount, check_count

_CACHED_VALUES = 1 << 18


class QAdamOptimizer(torch.optim.Optimizer):
    """Adam with L2 weight decay, whose second moment is frozen after `warmup_steps`.

    Decay goes on after that. No weight then moves further in one step than Adam allows, which is
    `lr * (1 - β₁) / √(1 - β₂)`, or `lr` if that is more.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        warmup_steps: int = 100,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas!r}")
        defaults = {
            "lr": check_amount("lr", lr),
            "warmup_steps": check_count("warmup_steps", warmup_steps),
            "betas": betas,
            "eps": check_amount("eps", eps),
            "weight_decay": check_amount("weight_decay", weight_decay),
        }
        super().__init__(params, defaults)

    @property
    def is_warm(self) -> bool:
        """Whether any group is past its warm-up."""
        return any(
            self.state.get(parameter, {}).get("step", 0) >= group["warmup_steps"]
            for group in self.param_groups
            for parameter in group["params"]
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        state["step"] += 1
        for part in _in_cache_sized_parts([parameter, gradient, state["exp_avg"], state["exp_avg_sq"]]):
            _take_step(group, state["step"], *part)


def _take_step(group: dict[str, Any], step: int, x: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
    (beta1, beta2), is_frozen = group["betas"], step > group["warmup_steps"]
    if group["weight_decay"]:
        g = g.add(x, alpha=group["weight_decay"])
    m.lerp_(g, 1 - beta1)
    if not is_frozen:
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)

    root_bias2 = math.sqrt(1 - beta2**step)
    correction = root_bias2 / (1 - beta1**step)
    ratio = v.sqrt().add_(group["eps"] * root_bias2)
    torch.div(m, ratio, out=ratio)
    if is_frozen:  # A second moment that froze near zero must not allow a longer step than Adam's (Kingma and Ba, 2.1).
        longest = max(1, (1 - beta1) / math.sqrt(1 - beta2)) / correction
        ratio.clamp_(-longest, longest)
    x.sub_(ratio, alpha=group["lr"] * correction)


def _in_cache_sized_parts(tensors: list[Tensor]) -> Iterable[Sequence[Tensor]]:
    if tensors[0].numel() > _CACHED_VALUES and all(t.is_cpu and t.is_contiguous() for t in tensors):
        return zip(*(torch.split(tensor.view(-1), _CACHED_VALUES) for tensor in tensors), strict=True)
    return [tensors]


@dataclasses.dataclass
class QAdamAlgorithm(Algorithm):
    """Averages gradients exactly during a `QAdamOptimizer`'s warm-up, and then its first moments in 8 bits.

    The moments travel as in `ByteGradAlgorithm`. After the backward pass, `grad` holds the gradient that leads to the
    averaged moment, so clipping and loss scaling work. The optimizer must also be among the wrapper's `optimizers`.
    """

    q_adam_optimizer: QAdamOptimizer = dataclasses.field(repr=False)
    hierarchical: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.q_adam_optimizer, QAdamOptimizer):
            raise ValueError(f"qadam needs a QAdamOptimizer, not {type(self.q_adam_optimizer).__name__}")

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return QAdam(process_group, self.q_adam_optimizer, self.hierarchical)


class QAdam(AlgorithmImpl):
    """The new moment βm + (1 - β)g is a multiple of g + βm / (1 - β). We average that, and take m's part out again.

    What is left is the gradient that leads to the averaged moment. So the optimizer's state changes only in its own
    step, and clipping, accumulation and skipped steps work as usual.
    """

    is_tunable = keeps_ranks_equal = True

    def __init__(self, group: ProcessGroup, optimizer: QAdamOptimizer, hierarchical: bool) -> None:
        super().__init__(group)
        self._optimizer, self.hierarchical = optimizer, hierarchical

    def check(self, engine: EngineView) -> None:
        if self._optimizer not in engine.optimizers:
            raise ValueError("qadam's optimizer must be among the optimizers, so that its state is the same everywhere")
        for name, parameter in engine.parameters.items():
            if parameter.is_complex():  # Now, and not after the warm-up.
                raise ValueError(f"qadam cannot compress {name}, a complex parameter")

    def init_forward_pre_hook(self, engine: EngineView) -> Callable[[Any], None]:
        def read_optimizer(inputs: Any) -> None:
            groups = self._optimizer.param_groups
            self._is_warm = self._optimizer.is_warm
            self._betas = {parameter: group["betas"][0] for group in groups for parameter in group["params"]}

        return read_optimizer

    def init_operations(self, engine: EngineView, bucket: Bucket) -> None:
        def add_moments(sign: int) -> None:
            for member, gradient in bucket.views.items():
                if state := self._optimizer.state.get(member.tensor):
                    beta = self._betas[member.tensor]
                    gradient.add_(state["exp_avg"], alpha=sign * beta / (1 - beta))

        def average_moments() -> Iterator[None]:
            codec = MinMax8BitQuantization() if self._is_warm else None
            if codec:
                add_moments(1)
            values = bucket.flattened_tensor()
            yield from reduction(self.process_group, values, hierarchical=self.hierarchical, codec=codec)
            if codec:
                add_moments(-1)

        bucket.append_overlapping_op("allreduce of moments", average_moments)
