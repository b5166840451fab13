"""SparseLoCo (Sarfi et al., 2025): DiLoCo that sends only the largest values, at two bits, and remembers the rest."""

import logging
from collections.abc import Iterator, Sequence

import torch

from covey.compression import top_k
from covey.optim.strategies.base import Exchange, Replica, Result, Strategy
from covey.utils.checks import check_amount, check_count, check_fraction

logger = logging.getLogger(__name__)


class SparseLoCo(Strategy):
    """Sends `top_k` of each 4,096 values. Error feedback that fades by `error_decay` stands in for outer momentum.

    Beyond the paper, a peer may keep the share `head_start` of what it has not yet sent in its own weights, and so
    need not learn it again.
    """

    takes_local_steps = True

    def __init__(
        self,
        inner_steps: int = 30,
        *,
        top_k: int = 128,
        error_decay: float = 0.95,
        outer_lr: float = 1.0,
        head_start: float = 0.0,
    ) -> None:
        self.inner_steps = check_count("inner_steps", inner_steps)
        self.top_k = _check_top_k(top_k)
        self.error_decay = check_fraction("error_decay", error_decay)
        self.outer_lr = check_amount("outer_lr", outer_lr, allow_zero=False)
        self.head_start = check_fraction("head_start", head_start)

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._replica = replica
        blocks = -(-sum(weight.numel() for weight in replica.shared_weights.values()) // top_k.BLOCK)
        self._error = torch.zeros(blocks, top_k.BLOCK, dtype=torch.float32, device="cpu")
        self._message = top_k.encode(self._error, self.top_k)
        return [Exchange({"update": self._message}, gather=True)]

    def contribute(self, turn: int) -> None:
        self._wanted = (self.error_decay - self.head_start) * self._error  # The displacement holds the head start.
        parts = dict(self._parts(self._wanted))
        for part, displacement in zip(parts.values(), self._replica.displacements(parts), strict=True):
            part.add_(displacement)
        self._message.copy_(top_k.encode(self._wanted, self.top_k))

    def update(self, turn: int, result: Result) -> None:
        # A round sees only bytes, so it cannot refuse NaN. All peers have the same bytes, and leave out the same.
        if result.is_ours and top_k.is_finite(self._message, len(self._error)):
            self._error.copy_(top_k.add_to(self._wanted, self._message, self.top_k, -1.0))
        mean = torch.zeros_like(self._error)
        for message, share in zip(result.gathered, result.shares, strict=True):
            if top_k.is_finite(message, len(mean)):
                top_k.add_to(mean, message, self.top_k, share)
            else:
                logger.warning("A peer's sparse update holds NaN or infinity, so it counts as zeros")
        for name, part in self._parts(mean):
            self._replica.shared_weights[name].sub_(part, alpha=self.outer_lr)
        for name, error in self._parts(self._error):
            self._replica.restart(name, self.head_start * error)

    def private_state(self) -> dict[str, torch.Tensor]:
        return {"error": self._error}

    def _parts(self, blocks: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """The weights lie end to end in the blocks, so a small tensor does not cost a whole block."""
        start = 0
        for name, weight in self._replica.shared_weights.items():
            yield name, blocks.view(-1)[start : start + weight.numel()].view(weight.shape)
            start += weight.numel()


def _check_top_k(count: int) -> int:
    if check_count("top_k", count) > top_k.BLOCK:
        raise ValueError(f"top_k must be at most {top_k.BLOCK}, not {count}")
    return count
