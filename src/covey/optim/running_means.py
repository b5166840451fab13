"""The mean of some gradients over the batches so far."""

from collections.abc import Iterable, Sequence

import torch


class RunningMeans:
    """Means rather than sums: a single batch then passes through bit for bit. A missing gradient counts as zeros."""

    def __init__(
        self, parameters: Iterable[torch.Tensor], device: torch.device | str | None, means: Sequence[torch.Tensor] = ()
    ) -> None:
        self._means = list(means) or [wide_like(parameter, device) for parameter in parameters]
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


def wide_like(parameter: torch.Tensor, device: torch.device | str | None) -> torch.Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty(parameter.shape, dtype=dtype, device=parameter.device if device is None else device)
