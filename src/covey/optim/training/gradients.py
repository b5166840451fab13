"""One peer's gradients, added up over its batches of an epoch."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import torch

logger = logging.getLogger(__name__)


class Gradients:
    """Batches add up on `device`, or with `reuse_buffers` in `.grad`. A round works on `means` and `used_flags`.

    `in_place` adds them up in `means` itself. That saves a copy, and is right if no batch comes during a round.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        means: Sequence[torch.Tensor] = (),
        *,
        reuse_buffers: bool,
        device: torch.device | str | None,
        in_place: bool = False,
    ) -> None:
        self.parameters, self.reuses_buffers = tuple(parameters), reuse_buffers
        self.means = list(means) or [_wide_like(parameter, device).zero_() for parameter in self.parameters]
        self.used_flags = torch.zeros(len(self.parameters), dtype=torch.uint8, device="cpu")
        self.samples = self.batches = 0
        self._sums = RunningMeans([] if reuse_buffers else self.parameters, device, self.means if in_place else ())
        self._loss_scale, self._first_batch_size, self._has_warned = 1.0, 0, False

    @torch.no_grad()
    def accumulate(self, batch_size: int, loss_scale: float = 1.0) -> None:
        """Add `.grad`, which is the mean over `batch_size` samples, times `loss_scale`."""
        self._loss_scale = loss_scale
        if self.reuses_buffers:
            self._check_batch_size(batch_size)
        else:
            share = batch_size / (self.samples + batch_size)
            self._sums.add([parameter.grad for parameter in self.parameters], share, loss_scale)
        self.samples += batch_size
        self.batches += 1

    def clear(self) -> None:
        for parameter in self.parameters if self.reuses_buffers else ():
            parameter.grad = None
        self._sums.clear()
        self.samples = self.batches = 0

    @torch.no_grad()
    def set_aside(self) -> None:
        """Put what has been accumulated into `means`."""
        sources = [p.grad for p in self.parameters] if self.reuses_buffers else self._sums.means()
        for mean, source in zip(self.means, sources, strict=True):
            if source is None:
                mean.zero_()
                continue
            if source is not mean:
                mean.copy_(source.to_dense())
            if self.reuses_buffers:
                mean.div_(max(self.batches, 1) * self._loss_scale)
        self.used_flags.copy_(torch.tensor([source is not None for source in sources], device="cpu"))

    @contextlib.contextmanager
    def installed(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Make `means` the `.grad` of the parameters, or of their copies. One that nobody has used gets None."""
        own = [weight.grad for weight in weights]
        try:
            for weight, mean, is_used in zip(weights, self.means, self.used_flags.tolist(), strict=True):
                weight.grad = _laid_out_like(weight, mean) if is_used else None
            yield
        finally:
            for weight, gradient in zip(weights, own, strict=True):
                weight.grad = gradient

    def _check_batch_size(self, batch_size: int) -> None:
        if not self.batches:
            self._first_batch_size = batch_size
        elif batch_size != self._first_batch_size and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Batches of %d and %d samples count equally, because reuse_grad_buffers adds them up before their "
                "sizes are known",
                self._first_batch_size,
                batch_size,
            )


class RunningMeans:
    """Means rather than sums: a single batch then passes through bit for bit. A missing gradient counts as zeros."""

    def __init__(
        self, parameters: Iterable[torch.Tensor], device: torch.device | str | None, means: Sequence[torch.Tensor] = ()
    ) -> None:
        self._means = list(means) or [_wide_like(parameter, device) for parameter in parameters]
        self.clear()

    def clear(self) -> None:
        self._is_used = [False] * len(self._means)

    def means(self) -> list[torch.Tensor | None]:
        """None where no batch had a gradient."""
        return [mean if is_used else None for mean, is_used in zip(self._means, self._is_used, strict=True)]

    def add(self, gradients: Sequence[torch.Tensor | None], share: float, loss_scale: float) -> None:
        """`share` is this batch's part of all the samples so far."""
        for index, (gradient, mean) in enumerate(zip(gradients, self._means, strict=True)):
            if gradient is not None and loss_scale != 1:
                gradient = gradient.to(mean) / loss_scale
            if gradient is None:
                if self._is_used[index]:
                    mean.mul_(1 - share)
            elif self._is_used[index]:
                mean.lerp_(gradient.to_dense().to(mean), share)
            else:
                self._is_used[index] = True
                mean.copy_(gradient.to_dense())
                if share < 1:
                    mean.mul_(share)


def _wide_like(parameter: torch.Tensor, device: torch.device | str | None) -> torch.Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty(parameter.shape, dtype=dtype, device=parameter.device if device is None else device)


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient with its parameter's dtype, device and strides."""
    if (gradient.dtype, gradient.device, gradient.stride()) == (parameter.dtype, parameter.device, parameter.stride()):
        return gradient
    return torch.empty_like(parameter, requires_grad=False).copy_(gradient)
