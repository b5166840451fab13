"""Gradients, accumulated over local batches and then averaged over the swarm."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from covey.averaging.averager import DecentralizedAverager
from covey.averaging.control import StepControl
from covey.averaging.tensors.layout import Rule, Segment, segment_of
from covey.compression import CompressionInfo, TensorRole
from covey.dht import DHT
from covey.optim.running_means import RunningMeans, wide_like
from covey.utils.checks import check_count, check_timeout
from covey.utils.clock import get_dht_time
from covey.utils.concurrency.futures import block_on

logger = logging.getLogger(__name__)


class GradientAverager(DecentralizedAverager):
    """Call `accumulate_grads_` after each backward pass, `step` to average, then step inside `use_averaged_gradients`.

    Every sample counts equally, whatever the batch sizes. Sums are kept in fp32, or in fp64 for fp64
    parameters, on `accumulate_grads_on` if given. With `reuse_grad_buffers` they stay in `.grad`, which the
    caller then must not zero, and every batch counts equally.

    Other keyword arguments are those of `DecentralizedAverager`.
    """

    _accumulates_in_place = False

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        *,
        dht: DHT,
        prefix: str,
        start: bool = True,
        parameter_names: Sequence[str] | None = None,
        reuse_grad_buffers: bool = False,
        accumulate_grads_on: torch.device | str | None = None,
        averaged_grads: Sequence[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        if reuse_grad_buffers and accumulate_grads_on is not None:
            raise ValueError(
                "reuse_grad_buffers=True conflicts with accumulate_grads_on: each says where gradients add up"
            )
        self.reuse_grad_buffers = reuse_grad_buffers
        self.loss_scale = 1.0  # The factor that is in `.grad`.
        self._first_batch_size, self._has_warned = 0, False
        self.parameters = tuple(parameters)
        for index, parameter in enumerate(self.parameters):
            if not parameter.is_floating_point():
                raise ValueError(f"parameter {index} is {parameter.dtype}, but gradients must be floating-point")
        self.local_samples_accumulated = self.local_times_accumulated = 0
        self._last_step: StepControl | None = None
        self.used_flags = torch.zeros(len(self.parameters), dtype=torch.uint8, device="cpu")
        gradients = list(averaged_grads) or [wide_like(p, accumulate_grads_on).zero_() for p in self.parameters]
        if [gradient.shape for gradient in gradients] != [parameter.shape for parameter in self.parameters]:
            raise ValueError("averaged_grads must have one tensor of each parameter's shape, in order")
        self.mean_gradients = gradients
        accumulated = [] if reuse_grad_buffers else self.parameters
        self._accumulators = RunningMeans(
            accumulated, accumulate_grads_on, gradients if self._accumulates_in_place else ()
        )
        keys: Sequence[int | str] = range(len(gradients)) if parameter_names is None else parameter_names
        infos = [
            CompressionInfo.from_tensor(g, key, TensorRole.GRADIENT) for g, key in zip(gradients, keys, strict=True)
        ]
        options = {"allow_state_sharing": False, "tensor_infos": infos, **options}
        super().__init__(gradients, dht, start=start, prefix=prefix, **options)

    def _segments(self, alpha: float) -> list[Segment]:
        # Lossy results are taken as published, with no local residual, so that all peers step alike.
        gradients = dataclasses.replace(super()._segments(alpha)[0], name="gradient", keeps_residual=False)
        return [gradients, segment_of("used flags", {"all": self.used_flags}, rule=Rule.MAXIMUM)]

    @torch.no_grad()
    def accumulate_grads_(self, batch_size: int) -> None:
        """Add the parameters' current `.grad`, which must be the mean over `batch_size` samples."""
        batch_size = check_count("batch_size", batch_size)
        if self.reuse_grad_buffers:
            self._check_batch_size(batch_size)
        else:
            share = batch_size / (self.local_samples_accumulated + batch_size)
            self._accumulators.add([parameter.grad for parameter in self.parameters], share, self.loss_scale)
        self.local_samples_accumulated += batch_size
        self.local_times_accumulated += 1

    def _check_batch_size(self, batch_size: int) -> None:
        if not self.local_times_accumulated:
            self._first_batch_size = batch_size
        elif batch_size != self._first_batch_size and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Batches of %d and %d samples count equally, because reuse_grad_buffers adds them up before their "
                "sizes are known",
                self._first_batch_size,
                batch_size,
            )

    def reset_accumulated_grads_(self) -> None:
        for parameter in self.parameters if self.reuse_grad_buffers else ():
            parameter.grad = None
        self._accumulators.clear()
        self.local_samples_accumulated = self.local_times_accumulated = 0

    @torch.no_grad()
    def load_accumulators_into_averager_(self) -> None:
        sources = [p.grad for p in self.parameters] if self.reuse_grad_buffers else self._accumulators.means()
        with self.get_tensors() as gradients:
            for gradient, source in zip(gradients, sources, strict=True):
                if source is None:
                    gradient.zero_()
                    continue
                if source is not gradient:
                    gradient.copy_(source.to_dense())
                if self.reuse_grad_buffers:
                    gradient.div_(max(self.local_times_accumulated, 1) * self.loss_scale)
            self.used_flags.copy_(torch.tensor([source is not None for source in sources], device="cpu"))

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
    def use_averaged_gradients(self, copies: Sequence[torch.Tensor] = ()) -> Iterator[Sequence[torch.Tensor]]:
        """Put the averaged gradients in `.grad` for this block. A parameter that nobody used gets None.

        `copies` of the parameters, such as an offloaded optimizer's, get the gradients in their place.
        """
        parameters = copies or self.parameters
        own = [parameter.grad for parameter in parameters]
        with self.get_tensors() as gradients:
            try:
                for parameter, gradient, used in zip(parameters, gradients, self.used_flags.tolist(), strict=True):
                    parameter.grad = _laid_out_like(parameter, gradient) if used else None
                yield gradients
            finally:
                for parameter, own_gradient in zip(parameters, own, strict=True):
                    parameter.grad = own_gradient


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient with its parameter's dtype, device and strides."""
    if (gradient.dtype, gradient.device, gradient.stride()) == (parameter.dtype, parameter.device, parameter.stride()):
        return gradient
    return torch.empty_like(parameter, requires_grad=False).copy_(gradient)
