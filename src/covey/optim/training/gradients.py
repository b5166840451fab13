"""One peer's gradients, added up over its batches of an epoch."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

import torch

from covey.tensors.devices import accelerators_of, is_accelerator, join_side_streams
from covey.tensors.transfer import copy_all, fetch, in_buckets, places_in, to_device

logger = logging.getLogger(__name__)


class Gradients:
    """Batches add up on `device`, or with `reuse_buffers` in `.grad`. A round works on `means` and `used_flags`.

    `in_place` adds them up in `means` itself. That saves a copy, and is right if no batch comes during a round.
    For the parameters whose indices are `sparse`, it also works on `used_rows`.
    A device's side stream may still be using `means`, so whatever writes to them here joins it first.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        means: Sequence[torch.Tensor] = (),
        *,
        reuse_buffers: bool,
        device: torch.device | str | None,
        in_place: bool = False,
        sparse: Iterable[int] = (),
    ) -> None:
        self.parameters, self.reuses_buffers = tuple(parameters), reuse_buffers
        self._sums = RunningMeans([] if reuse_buffers else self.parameters, device)
        self.means = list(means) or (self._sums if in_place else RunningMeans(self.parameters, device)).tensors
        self._devices, self.is_in_place = accelerators_of(self.means), in_place
        self._dtypes: list[torch.dtype | None] = []  # Of the first batch's gradients.
        self.used_flags = torch.zeros(len(self.parameters), dtype=torch.uint8, device="cpu")
        self._rows = {i: self.parameters[i].new_zeros(len(self.parameters[i]), dtype=torch.uint8) for i in sparse}
        self.used_rows = {index: torch.zeros_like(rows, device="cpu") for index, rows in self._rows.items()}
        self.samples = self.batches = 0
        self._loss_scale, self._first_batch_size, self._has_warned = 1.0, 0, False

    @torch.no_grad()
    def accumulate(self, batch_size: int, loss_scale: float = 1.0) -> None:
        """Add `.grad`, which is the mean over `batch_size` samples, times `loss_scale`."""
        self._loss_scale = loss_scale
        if self.reuses_buffers:
            self._check_batch_size(batch_size)
        else:
            share = batch_size / (self.samples + batch_size)
            gradients = [parameter.grad for parameter in self.parameters]
            if not self.batches and not self.is_in_place:
                self._dtypes = [None if gradient is None else gradient.dtype for gradient in gradients]
            join_side_streams(self._devices if self.is_in_place else ())
            self._sums.add(gradients, share, loss_scale)
        for index, rows in self._rows.items():
            if (gradient := self.parameters[index].grad) is not None and gradient.is_sparse:
                rows.index_fill_(0, gradient.coalesce().indices()[0], 1)
            elif gradient is not None:
                rows.fill_(1)
        self.samples += batch_size
        self.batches += 1

    def so_far(self) -> list[torch.Tensor | None]:
        """The mean of each parameter's accumulated gradients, or None if it has had none."""
        return self._sums.means()

    def clear(self) -> None:
        for parameter in self.parameters if self.reuses_buffers else ():
            parameter.grad = None
        for rows in self._rows.values():
            rows.zero_()
        self._sums.clear()
        self.samples = self.batches = 0

    @torch.no_grad()
    def set_aside(self) -> None:
        """Put what has been accumulated into `means`."""
        join_side_streams(self._devices)
        sources = [p.grad for p in self.parameters] if self.reuses_buffers else self._sums.means()
        copies = {}
        for mean, source, dtype in zip(self.means, sources, self._exact_dtypes(), strict=True):
            if source is None:
                mean.zero_()
            elif source is not mean:
                copies[mean] = source, dtype if mean.is_cpu and not source.is_cpu else None
        if copies:
            values = (source.to_dense().to(dtype=dtype) for source, dtype in copies.values())
            for mean, source in zip(copies, values if self._devices else fetch(values), strict=True):
                mean.copy_(source)
                if self.reuses_buffers:
                    mean.div_(max(self.batches, 1) * self._loss_scale)
        self.used_flags.copy_(torch.tensor([source is not None for source in sources], device="cpu"))
        copy_all(self.used_rows.values(), self._rows.values())

    def _exact_dtypes(self) -> Sequence[torch.dtype | None]:
        """The mean of one batch of a 16-bit model has 16 bits, and can cross to the host in those."""
        is_one_batch = self.batches == 1 and self._loss_scale == 1 and self._dtypes
        return self._dtypes if is_one_batch else [None] * len(self.means)

    @contextlib.contextmanager
    def installed(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Make `means` the `.grad` of the parameters, or of their copies. One that nobody has used gets None."""
        own = [weight.grad for weight in weights]
        try:
            for weight, mean, is_used in zip(weights, self.means, self.used_flags.tolist(), strict=True):
                weight.grad = _laid_out_like(weight, mean) if is_used else None
            for index, rows in self.used_rows.items():
                if (gradient := weights[index].grad) is not None:
                    weights[index].grad = _sparse(gradient, rows)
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
    """Means rather than sums: a single batch then passes through bit for bit. A missing gradient counts as zeros.

    On an accelerator, small ones lie end to end in buckets, so that a batch takes two kernels for each bucket.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], device: torch.device | str | None) -> None:
        self.tensors: list[torch.Tensor] = []
        self._buckets: list[tuple[range, torch.Tensor]] = []
        for (place, dtype), alike in itertools.groupby(parameters, lambda parameter: _kind_of(parameter, device)):
            like = [torch.empty(parameter.shape, dtype=dtype, device="meta") for parameter in alike]
            for bucket in in_buckets(like, lambda mean: mean.nbytes) if is_accelerator(place) else zip(like):
                flat, start = torch.zeros(sum(map(torch.numel, bucket)), dtype=dtype, device=place), len(self.tensors)
                self.tensors += places_in(flat, bucket)
                self._buckets.append((range(start, len(self.tensors)), flat))
        self.clear()

    def clear(self) -> None:
        self._is_used = [False] * len(self.tensors)

    def means(self) -> list[torch.Tensor | None]:
        """None where no batch had a gradient."""
        return [mean if is_used else None for mean, is_used in zip(self.tensors, self._is_used, strict=True)]

    def add(self, gradients: Sequence[torch.Tensor | None], share: float, loss_scale: float) -> None:
        """`share` is this batch's part of all the samples so far."""
        pairs = zip(gradients, self.tensors, strict=True)
        arriving = fetch(g.to_dense() for g, mean in pairs if g is not None and mean.is_cpu and not g.is_cpu)
        for indices, flat in self._buckets:
            if len(indices) > 1 and (joined := self._joined(gradients, indices, flat.device)) is not None:
                _add(flat, self._is_used[indices[0]], joined, share, loss_scale)
                self._is_used[indices.start : indices.stop] = [True] * len(indices)
                continue
            for index in indices:
                gradient, mean = gradients[index], self.tensors[index]
                if gradient is not None:
                    values = next(arriving) if mean.is_cpu and not gradient.is_cpu else gradient.to_dense()
                    _add(mean, self._is_used[index], values, share, loss_scale)
                    self._is_used[index] = True
                elif self._is_used[index]:
                    mean.mul_(1 - share)

    def _joined(
        self, gradients: Sequence[torch.Tensor | None], indices: range, device: torch.device
    ) -> torch.Tensor | None:
        """A bucket's gradients as one tensor, if they can all be treated alike."""
        own = [g for index in indices if (g := gradients[index]) is not None and g.device == device and not g.is_sparse]
        if len(own) < len(indices) or len({self._is_used[index] for index in indices}) > 1:
            return None
        return torch.cat([gradient.reshape(-1) for gradient in own])


def _add(mean: torch.Tensor, is_used: bool, gradient: torch.Tensor, share: float, loss_scale: float) -> None:
    if loss_scale != 1:
        gradient = gradient.to(mean) / loss_scale
    if is_used:
        mean.lerp_(gradient.to(mean), share)
    else:
        mean.copy_(gradient)
        if share < 1:
            mean.mul_(share)


def _kind_of(parameter: torch.Tensor, device: torch.device | str | None) -> tuple[torch.device, torch.dtype]:
    place = parameter.device if device is None else torch.device(device)
    return place, torch.promote_types(parameter.dtype, torch.float32)


def _sparse(gradient: torch.Tensor, used_rows: torch.Tensor) -> torch.Tensor:
    """A row that was used takes a step even if its gradient is zero, so its values cannot tell."""
    rows = to_device(used_rows.nonzero().T, gradient.device)
    return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, check_invariants=False, is_coalesced=True)


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient with its parameter's dtype, device and strides."""
    if (gradient.dtype, gradient.device, gradient.stride()) == (parameter.dtype, parameter.device, parameter.stride()):
        return gradient
    copy_all([laid_out := torch.empty_like(parameter, requires_grad=False)], [gradient])
    return laid_out
