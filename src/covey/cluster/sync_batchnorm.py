"""Batch normalisation over the batches of all ranks."""

from typing import Any

import torch
from torch import nn

from covey.cluster.comm.calls import communicator_of
from covey.cluster.comm.communicator import Communicator

_CONVERTIBLE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the joined batch of all ranks, even if their batches are unequal or empty.

    It takes inputs of two or more dimensions, on any device. In training, all ranks must run its forward and backward
    passes together. Evaluation is local. It has no second derivative.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace every BatchNorm, keeping its very parameters and buffers. Call it before wrapping."""
        if not isinstance(module, _CONVERTIBLE) or isinstance(module, cls):
            for name, child in [(name, child) for name, child in module.named_modules(remove_duplicate=False) if name]:
                if isinstance(child, _CONVERTIBLE) and not isinstance(child, cls):
                    module.set_submodule(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        if type(module).forward not in {kind.forward for kind in _CONVERTIBLE}:
            raise ValueError(f"{type(module).__name__} has a forward of its own, which converting it would lose")
        layer = cls(module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(layer, name, getattr(module, name))
        layer.process_group = process_group
        return layer.train(module.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(f"expected a shape of [batch, {self.num_features}, ...], not {list(input.shape)}")
        if not self.training:
            is_batchwise = self.running_mean is None
            return nn.functional.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, is_batchwise, 0.0, self.eps
            )
        comm = communicator_of(self.process_group)
        count, mean, variance = _statistics(input.detach(), comm)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        output: torch.Tensor = _Normalise.apply(
            input, self.weight, self.bias, mean, (variance + self.eps).rsqrt(), count, comm
        )  # type: ignore[no-untyped-call]
        return output

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            is_cumulative = self.momentum is None
            share: Any = self.num_batches_tracked.to(self.running_mean).reciprocal() if is_cumulative else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean), share)
            self.running_var.lerp_(variance.to(self.running_var), share)


def _statistics(values: torch.Tensor, comm: Communicator) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The count, mean and variance over all ranks. Pooling variances, not squares, keeps a large mean harmless."""
    channels, wide = values.shape[1], torch.promote_types(values.dtype, torch.float32)
    own = values.new_zeros(3, channels, dtype=torch.float64 if values.is_cpu else wide)  # Some devices lack float64.
    if count := values.numel() // channels:
        own[0].fill_(count)
        own[1], own[2] = torch.var_mean(values.to(wide), _others(values), correction=0)
    rows = own.new_empty(comm.nranks(), 3, channels)
    comm.start_allgather(own, rows).wait()
    counts, variances, means = rows.unbind(1)
    total = counts.sum(0)
    if count < 2 and total[0] < 2:  # In this order, a usual batch does not wait for its device.
        raise ValueError("training needs more than one value for each channel, over all ranks")
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean).square())).sum(0) / total
    return total.to(wide), mean.to(wide), variance.to(wide)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        inverse_deviation: torch.Tensor,
        count: torch.Tensor,
        comm: Communicator,
    ) -> torch.Tensor:
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        ctx.save_for_backward(values, mean, inverse_deviation, scale, count)
        ctx.comm = comm
        output = (values - _spread(mean, values)).mul_(_spread(scale, values))
        return (output if bias is None else output.add_(_spread(bias, values))).to(values.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, mean, inverse_deviation, scale, count = ctx.saved_tensors
        normal = (values - _spread(mean, values)).mul_(_spread(inverse_deviation, values))
        sums = [(gradient * normal).sum(_others(values)), gradient.sum(_others(values), dtype=normal.dtype)]
        result = None
        if ctx.needs_input_grad[0]:
            means = torch.stack(sums) / count
            ctx.comm.start_allreduce(means).wait()
            normal.mul_(-_spread(means[0], values)).add_(gradient).sub_(_spread(means[1], values))
            result = normal.mul_(_spread(scale, values))
        own = [total if is_needed else None for total, is_needed in zip(sums, ctx.needs_input_grad[1:3], strict=True)]
        return result, *own, None, None, None, None


def _others(values: torch.Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _spread(by_channel: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return by_channel.view(-1, *[1] * (values.dim() - 2))
