"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix travels as two thin factors."""

from collections.abc import Sequence

import torch

from covey.optim.strategies.base import Exchange, Replica, Result, Strategy
from covey.utils.checks import check_count, check_fraction


class Factors:
    """One matrix's step of power iteration, M ≈ P Qᵀ. M is the gradient plus what earlier epochs left out."""

    def __init__(self, gradient: torch.Tensor, rank: int, seed: int) -> None:
        self.gradient = gradient.view(len(gradient), -1)
        rows, columns = self.gradient.shape
        self.error = torch.zeros_like(self.gradient)
        self.p = self.gradient.new_zeros(rows, rank)
        self.q = torch.randn(columns, rank, generator=torch.Generator().manual_seed(seed), device="cpu").to(gradient)
        self.next_p, self.next_q = torch.zeros_like(self.p), torch.zeros_like(self.q)

    @staticmethod
    def are_worthwhile(gradient: torch.Tensor, rank: int, least_saving: float) -> bool:
        if gradient.dim() < 2 or not gradient.numel():
            return False
        rows, columns = len(gradient), gradient.numel() // len(gradient)
        return rank < min(rows, columns) and 1 - rank * (rows + columns) / (rows * columns) >= least_saving

    def propose_p(self) -> None:
        torch.matmul(self.gradient + self.error, self.q, out=self.next_p)

    def accept_p(self) -> None:
        self.p.copy_(torch.linalg.qr(self.next_p).Q)

    def propose_q(self) -> None:
        torch.matmul((self.gradient + self.error).T, self.p, out=self.next_q)

    def accept_q(self, is_ours: bool) -> None:
        """Replace the gradient with the swarm's approximation."""
        if is_ours:
            matrix = self.error.add_(self.gradient)
            matrix.sub_(self.p @ (self.p.T @ matrix))
        torch.matmul(self.p, self.next_q.T, out=self.gradient)
        # Power iteration cannot leave a column of zeros, as after a gradient of zeros.
        self.q.copy_(torch.where(self.next_q.any(0), self.next_q, self.q))


class PowerSGD(Strategy):
    """Sends each gradient matrix as two factors of this `rank`, and adds what they miss to the next epoch's.

    Vectors, and matrices on which the factors would save less than `min_compression_ratio`, travel whole.
    """

    rounds_per_epoch = 2

    def __init__(self, rank: int = 4, *, min_compression_ratio: float = 0.5) -> None:
        self.rank = check_count("rank", rank)
        self.min_compression_ratio = check_fraction("min_compression_ratio", min_compression_ratio)

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._replica = replica
        self._factors = {
            name: Factors(gradient, self.rank, seed)
            for seed, (name, gradient) in enumerate(replica.gradients.items())
            if Factors.are_worthwhile(gradient, self.rank, self.min_compression_ratio)
        }
        ps = {name: factors.next_p for name, factors in self._factors.items()}
        qs = {name: factors.next_q for name, factors in self._factors.items()}
        return [Exchange(ps, changes_weights=False), Exchange({**replica.gradients, **qs})]

    def contribute(self, turn: int) -> None:
        for factors in self._factors.values():
            if turn == 0:
                factors.propose_p()
            else:
                factors.propose_q()

    def update(self, turn: int, result: Result) -> None:
        for name, factors in self._factors.items():
            if turn == 0:
                factors.accept_p()
            elif self._replica.is_used(name):
                factors.accept_q(result.is_ours)
        if turn == 1:
            self._replica.step()

    def shared_state(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}/{letter}": factor
            for name, factors in self._factors.items()
            for letter, factor in (("p", factors.p), ("q", factors.q))
        }

    def private_state(self) -> dict[str, torch.Tensor]:
        return {f"{name}/error": factors.error for name, factors in self._factors.items()}
