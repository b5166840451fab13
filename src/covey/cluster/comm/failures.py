"""Turning a backend's failure into an error that names the rank at fault, on every rank that is left."""

import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

from torch.distributed.distributed_c10d import PrefixStore, Store

from covey.cluster.comm.rendezvous import absentees, name_ranks
from covey.errors import RankError

_DIAGNOSIS_SECONDS = 5.0


class Breakable(Protocol):
    def disconnect(self) -> None: ...


class FailureDetector:
    """Shared by a group's communicators, which fail together.

    A rank that sees a failure closes all their connections, so that whoever waits for it fails at once too. Each then
    reports to the store, and those who do not are the cause.
    """

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self.communicators: weakref.WeakSet[Breakable] = weakref.WeakSet()
        self._store, self._rank, self._ranks, self._timeout = PrefixStore("failures", store), rank, ranks, timeout
        self._verdict: str | None = None

    def check(self) -> None:
        if self._verdict:
            raise RankError(self._verdict)

    def refuse(self, reason: str) -> None:
        """Make later calls raise."""
        self._verdict = self._verdict or reason

    def abort(self, reason: str) -> None:
        self.refuse(reason)
        for communicator in list(self.communicators):
            communicator.disconnect()

    def explain(self, error: RuntimeError) -> RankError:
        if not self._verdict:
            self.abort("rank 0 has frozen, or the launcher on its node: its store does not answer")
            # A call to a frozen store may never return.
            diagnosis = threading.Thread(target=self._diagnose, args=[error], name="covey-diagnosis", daemon=True)
            diagnosis.start()
            diagnosis.join(_DIAGNOSIS_SECONDS + 2)
        return RankError(self._verdict)

    def _diagnose(self, error: RuntimeError) -> None:
        try:
            absent = absentees(self._store, self._rank, self._ranks, "failed", _DIAGNOSIS_SECONDS)
        except RankError as loss:
            self._verdict = str(loss)
            return
        if absent:
            self._verdict = (
                f"lost {name_ranks(absent)}: dead, frozen, or not at this exchange within {self._timeout:g} s. "
                "Read the logs there, and check that all ranks take the same number of steps"
            )
        else:
            self._verdict = f"an exchange failed although every rank lives; check the network: {error}"
