"""One peer's copy of the model, as a strategy sees it."""

from collections.abc import Callable, Mapping

import torch

from covey.averaging.tensors.reduction import is_finite
from covey.errors import NonFiniteError


class Replica:
    """Tensors go by their parameters' names. Strategies are called without autograd.

    `weights` are what the optimizer steps. Without local steps they are also the `shared_weights`, and `gradients`
    hold this peer's mean gradient of the epoch. With local steps there are no `gradients`, and `shared_weights`
    are a copy on the CPU, in fp32 (fp64 for fp64).
    """

    def __init__(
        self,
        weights: Mapping[str, torch.Tensor],
        shared_weights: Mapping[str, torch.Tensor],
        gradients: Mapping[str, torch.Tensor],
        is_used: Callable[[str], bool],
        step: Callable[[], None],
    ) -> None:
        self.weights, self.shared_weights, self.gradients = weights, shared_weights, gradients
        self._is_used, self._step = is_used, step

    def step(self) -> None:
        """Step the optimizer on `gradients`, clipped if the user has asked for that."""
        self._step()

    def is_used(self, name: str) -> bool:
        """In an epoch's last `update`: whether any member had a gradient for this parameter."""
        return self._is_used(name)

    def zeros(self) -> dict[str, torch.Tensor]:
        """New tensors like the shared weights."""
        return {name: weight.new_zeros(weight.shape) for name, weight in self.shared_weights.items()}

    def displacement(self, name: str) -> torch.Tensor:
        """The shared weight less the local one, which points uphill like a gradient."""
        shared, local = self.shared_weights[name], self.weights[name]
        # Local steps began at the rounded value. Counting the rounding as progress would undo small outer steps.
        displacement = shared.to(local.dtype).to(shared.dtype) - local.detach().to(shared)
        if not is_finite(displacement):
            raise NonFiniteError(f"parameter {name} holds NaN or infinity after this peer's local steps")
        return displacement

    def restart(self, name: str, displacement: torch.Tensor | None = None) -> None:
        """Set the local weight to the shared one, or so that it has this `displacement`."""
        shared = self.shared_weights[name]
        self.weights[name].detach().copy_(shared if displacement is None else shared - displacement)
