"""The averagers behind an Optimizer, which its epoch logic drives."""

from collections.abc import Callable, Sequence
from typing import Any

from covey.averaging.averager import DecentralizedAverager
from covey.averaging.grouping.matchmaking import Fallback
from covey.averaging.membership.terms import Terms
from covey.averaging.round.workload import Outcome, Source
from covey.averaging.state.transfer import Snapshot
from covey.averaging.step import Step
from covey.compression import CompressionBase, NoCompression
from covey.net.frames import encode
from covey.optim.agreed import Agreed
from covey.optim.grad_averager import GradientAverager
from covey.optim.progress import Stamp
from covey.optim.state_averager import TrainingStateAverager
from covey.utils.concurrency.futures import Future
from covey.utils.concurrency.runtime import in_worker


class RunAverager(DecentralizedAverager):
    """It has the same member ID as the run's roster, and is told which buckets to be in and what to send."""

    _seeks_company_at_start = False

    def start_as(self, index: int, settings: Terms, on_stop: Callable[[], object] = lambda: None) -> None:
        self._member_index, self._terms = index, settings
        self._resources.callback(on_stop)
        self.run_in_background()

    def follow(self, fallback: Fallback | None) -> None:
        async def follow() -> None:
            if fallback:
                self._running_peer.matchmaker.follow(fallback)

        self._call(follow)

    async def visit(self, buckets: Sequence[str]) -> None:
        self._running_peer.matchmaker.visit(buckets)

    async def average(self, step: Step, source: Source) -> Outcome:
        return await self._running_peer.average(step, source)

    def in_background(self, work: Callable[[], None]) -> Future[None]:
        return self._submit(lambda: in_worker(work))


class RunGradients(GradientAverager, RunAverager):
    """`in_place` adds batches up in the round's own tensors. That saves a copy, if no batch comes during a round."""

    def __init__(self, *args: Any, in_place: bool, **options: Any) -> None:
        self._accumulates_in_place = in_place
        super().__init__(*args, **options)


class RunState(TrainingStateAverager, RunAverager):
    """A training state whose snapshots hold what was agreed, and say which history that belongs to."""

    _least_declaration_gap = 5.0  # The run's own peers hear of each epoch first-hand; the DHT is for observers.

    agreed: Agreed

    def __init__(self, **options: Any) -> None:
        super().__init__(start=False, **options)
        self.state, self.stamp = self._state, Stamp()

    async def snapshot(self) -> Snapshot:
        return await self._take_snapshot()

    def _snapshot_codec(self) -> CompressionBase:
        """No later round would even out what a codec does to the final weights."""
        return NoCompression() if self.stamp.is_final else self.state_compression

    def get_current_state(self) -> Sequence[Any]:
        with self.get_tensors():
            state, agreed = self.state, self.agreed
            if agreed.is_tentative:
                weights = {name: state.parameters[name].detach().to(w.dtype) for name, w in agreed.weights.items()}
                copied = state.export(weights, agreed.buffers)
                digest = agreed.digest_of(copied.tensors[: len(weights)], agreed.buffers)
            else:
                copied, digest = state.export(agreed.weights, agreed.buffers), agreed.fingerprint + agreed.buffer_digest
            is_exact = type(self._snapshot_codec()) is NoCompression
            copied.metadata.update(stamp=encode(self.stamp), digest=digest, is_exact=is_exact)
            return copied
