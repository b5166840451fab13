"""Uneven inputs: ranks that have run out go on taking part in the others' exchanges, with zeros.

Before each exchange, every rank says on the host what it is about to do.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from covey.cluster import replicas
from covey.cluster.comm.communicator import Communicator
from covey.errors import ClusterError, RankMismatchError


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Intent(enum.IntEnum):
    WAIT = 0  # The rank has run out of inputs.
    FORWARD = 1
    EXCHANGE = 2
    TUNE = 3
    RESET = 4


class Join:
    """One `with model.join()` block. `active` lists the ranks that had inputs when any last had."""

    def __init__(self, comm: Communicator, *, divides_by_all: bool, throws: bool) -> None:
        self._comm, self._divides_by_all, self.throws = comm, divides_by_all, throws
        self.active = list(range(comm.nranks()))
        self._is_announced = False

    @property
    def is_even(self) -> bool:
        return len(self.active) == self._comm.nranks()

    @property
    def factor(self) -> float:
        """For a mean over all ranks."""
        return 1.0 if self._divides_by_all else self._comm.nranks() / len(self.active)

    def announce(self, own: Intent) -> Intent:
        """Collective. Return what the ranks that have inputs are about to do."""
        intents = [Intent(number) for (number,) in self._comm.gather_numbers([own])]
        if not (active := [rank for rank, intent in enumerate(intents) if intent]):
            return Intent.WAIT
        self.active, intent = active, intents[active[0]]
        if any(intents[rank] != intent for rank in active):
            raise RankMismatchError(f"inside join(), the ranks are about to {[each.name.lower() for each in intents]}")
        if not self.is_even and (self.throws or intent is Intent.RESET):
            raise ClusterError(
                f"rank {self._comm.members[intents.index(Intent.WAIT)]} has run out of inputs"
                + ("" if self.throws else ", and the others have unfrozen a parameter; do that outside join()")
            )
        return intent

    def begin_exchange(self) -> None:
        if not (self._is_announced or self.throws):
            self._is_announced = True
            self.announce(Intent.EXCHANGE)

    def end_exchange(self) -> None:
        self._is_announced = False

    def wait_for_the_others(self, exchange_zeros: Callable[[], None]) -> None:
        while intent := self.announce(Intent.WAIT):
            if intent is Intent.EXCHANGE:
                self._is_announced = True
                exchange_zeros()

    def catch_up(
        self, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer], stateful: Sequence[Stateful]
    ) -> None:
        """Collective. Give all ranks the state of one that has taken every step."""
        comm, root, shared = self._comm, self.active[0], replicas.shared_parameters(module).values()
        replicas.broadcast_tensors(comm, shared, root)
        if comm.first_difference([type(optimizer).__name__ for optimizer in optimizers]):
            raise ClusterError(
                "a rank has never stepped an optimizer that the others have, so join() cannot bring that up to date; "
                "wrap the model with optimizers="
            )
        rates = [float(group.get("lr") or 0) for optimizer in optimizers for group in optimizer.param_groups]
        have_rates_moved = comm.first_difference(rates)
        for each, state in zip(stateful, comm.broadcast_object([s.state_dict() for s in stateful], root), strict=True):
            each.load_state_dict(state)
        for optimizer in optimizers:
            replicas.broadcast_optimizer(comm, optimizer, shared, root)
        if have_rates_moved and not stateful:
            raise ClusterError(
                "the learning rate has changed since a rank ran out of inputs, so that rank's scheduler is behind; "
                "call join(stateful=[scheduler])"
            )
