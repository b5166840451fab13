"""Gradients, accumulated over local batches and then averaged over the swarm."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from covey.averaging.averager import DecentralizedAverager
from covey.averaging.control import StepControl
from covey.averaging.layout import Rule, Segment, segment_of
from covey.compression import CompressionInfo, TensorRole
from covey.dht import DHT
from covey.optim.unbuilt import refuse_unbuilt
from covey.utils.checks import check_count, check_timeout
from covey.utils.clock import get_dht_time
from covey.utils.futures import block_on


class GradientAverager(DecentralizedAverager):
    """Call `accumulate_grads_` after each backward pass, `step` to average, then step inside `use_averaged_gradients`.

    Every sample counts equally, whatever the batch sizes. Sums are kept in fp32, or in fp64 for fp64
    parameters. Other keyword arguments are those of `DecentralizedAverager`.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        *,
        dht: DHT,
        prefix: str,
        start: bool = True,
        parameter_names: Sequence[str] | None = None,
        reuse_grad_buffers: bool = False,
        accumulate_grads_on: torch.device | None = None,
        averaged_grads: Sequence[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        refuse_unbuilt(
            reuse_grad_buffers=reuse_grad_buffers,
            accumulate_grads_on=accumulate_grads_on,
            averaged_grads=averaged_grads,
        )
        self.parameters = tuple(parameters)
        for index, parameter in enumerate(self.parameters):
            if not parameter.is_floating_point():
                raise ValueError(f"parameter {index} is {parameter.dtype}, but gradients must be floating-point")
        self.local_samples_accumulated = self.local_times_accumulated = 0
        self._last_step: StepControl | None = None
        # Running means rather than sums: a single batch then passes through bit for bit.
        self._accumulators = [_wide_like(parameter) for parameter in self.parameters]
        self._has_gradient = [False] * len(self.parameters)
        self._used = torch.zeros(len(self.parameters), dtype=torch.uint8, device="cpu")
        gradients = [_wide_like(parameter).zero_() for parameter in self.parameters]
        keys: Sequence[int | str] = range(len(gradients)) if parameter_names is None else parameter_names
        infos = [
            CompressionInfo.from_tensor(g, key, TensorRole.GRADIENT) for g, key in zip(gradients, keys, strict=True)
        ]
        options = {"allow_state_sharing": False, "tensor_infos": infos, **options}
        super().__init__(gradients, dht, start=start, prefix=prefix, **options)

    def _segments(self, alpha: float) -> list[Segment]:
        # Lossy results are taken as published, with no local residual, so that all peers step alike.
        gradients = dataclasses.replace(super()._segments(alpha)[0], name="gradient", keeps_residual=False)
        return [gradients, segment_of("used flags", {"all": self._used}, rule=Rule.MAXIMUM)]

    @torch.no_grad()
    def accumulate_grads_(self, batch_size: int) -> None:
        """Add the parameters' current `.grad`, which must be the mean over `batch_size` samples."""
        batch_size = check_count("batch_size", batch_size)
        share = batch_size / (self.local_samples_accumulated + batch_size)
        for index, (parameter, mean) in enumerate(zip(self.parameters, self._accumulators, strict=True)):
            gradient = parameter.grad
            if gradient is None:
                if self._has_gradient[index]:
                    mean.mul_(1 - share)
            elif self._has_gradient[index]:
                mean.lerp_(gradient.to_dense().to(mean), share)
            else:
                self._has_gradient[index] = True
                mean.copy_(gradient.to_dense())
                if share < 1:
                    mean.mul_(share)
        self.local_samples_accumulated += batch_size
        self.local_times_accumulated += 1

    def reset_accumulated_grads_(self) -> None:
        self._has_gradient = [False] * len(self.parameters)
        self.local_samples_accumulated = self.local_times_accumulated = 0

    @torch.no_grad()
    def load_accumulators_into_averager_(self) -> None:
        with self.get_tensors() as gradients:
            for gradient, mean, has_gradient in zip(gradients, self._accumulators, self._has_gradient, strict=True):
                if has_gradient:
                    gradient.copy_(mean)
                else:
                    gradient.zero_()
            self._used.copy_(torch.tensor(self._has_gradient, device="cpu"))

    def schedule_step(self, scheduled_time: float | None = None, **options: Any) -> StepControl:
        """Look for a group now, for a `step(control=...)` that comes later."""
        return super().step(scheduled_time=scheduled_time, require_trigger=True, wait=False, **options)

    def step(  # type: ignore[override]
        self,
        weight: float | None = None,
        reset_accumulators: bool = True,
        control: StepControl | None = None,
        timeout: float | None = None,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Average the accumulated gradients, weighted by their sample count unless `weight` is given.

        A blocking step that raises keeps the accumulators.
        """
        if control and (options or control.triggered):
            raise ValueError("control must come from schedule_step, which takes the other options, and be unused")
        if wait:
            self._check_may_block()
        if self._last_step and not self._last_step.done():
            raise RuntimeError("the previous step still needs the averager's gradients; wait for it, or cancel it")
        self.load_accumulators_into_averager_()
        weight = self.local_samples_accumulated if weight is None else weight
        if control and (limit := check_timeout("timeout", timeout)):
            control.deadline = min(control.deadline, get_dht_time() + limit)
        self._last_step = control = control or self.schedule_step(weight=weight, timeout=timeout, **options)
        control.weight = weight
        control.allow_allreduce()
        result = block_on(control) if wait else control
        if reset_accumulators:
            self.reset_accumulated_grads_()
        return result

    @contextlib.contextmanager
    def use_averaged_gradients(self) -> Iterator[Sequence[torch.Tensor]]:
        """Put the averaged gradients in `.grad` for this block. A parameter that nobody used gets None."""
        own = [parameter.grad for parameter in self.parameters]
        with self.get_tensors() as gradients:
            try:
                for parameter, gradient, used in zip(self.parameters, gradients, self._used.tolist(), strict=True):
                    parameter.grad = _laid_out_like(parameter, gradient) if used else None
                yield gradients
            finally:
                for parameter, own_gradient in zip(self.parameters, own, strict=True):
                    parameter.grad = own_gradient


def _wide_like(parameter: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty(parameter.shape, dtype=dtype, device=parameter.device)


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient with its parameter's dtype, device and strides."""
    if (gradient.dtype, gradient.device, gradient.stride()) == (parameter.dtype, parameter.device, parameter.stride()):
        return gradient
    return torch.empty_like(parameter, requires_grad=False).copy_(gradient)
