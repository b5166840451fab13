"""How a site notices that its replicas' gradients differ, without waiting for a device at every step."""

from collections.abc import Iterable, Mapping, Reversible

import torch

from covey.compression.raw import hash_tensors
from covey.errors import RankMismatchError
from covey.tensors.kinds import is_sharded

UNREAD = -1

_COMPARED_VALUES = 256


class GradientDigest:
    """Running sums of the bytes of a few values, which the ranks' own exchange should have made equal."""

    def __init__(self, sums: Mapping[tuple[torch.device, int], torch.Tensor] | None = None) -> None:
        self._sums = dict(sums or {})

    def plus(self, parameters: Reversible[torch.Tensor]) -> "GradientDigest":
        """With their present gradients too."""
        for parameter in reversed(parameters):
            if (gradient := parameter.grad) is not None and not (is_sharded(gradient) or gradient.is_sparse):
                values = gradient.detach().flatten()[:_COMPARED_VALUES].contiguous().view(torch.uint8)
                key = values.device, len(values)
                return GradientDigest(self._sums | {key: values + self._sums.get(key, 0)})
        return self

    def peek(self) -> int:
        """`UNREAD` if that would wait for a device."""
        return self.read() if all(sums.is_cpu for sums in self._sums.values()) else UNREAD

    def read(self) -> int:
        return int.from_bytes(hash_tensors(self._sums.values())[:7])


def are_unequal(digests: Iterable[int]) -> bool:
    return len(set(digests) - {UNREAD}) > 1


def mismatch() -> RankMismatchError:
    return RankMismatchError(
        "the ranks of this site have different gradients. Wrap the model in DistributedDataParallel, with an "
        "algorithm that averages gradients, or shard all of it; call step() only outside no_sync(); and once "
        "layers have been unfrozen, clip with max_grad_norm, since their gradients are averaged only within step()"
    )
