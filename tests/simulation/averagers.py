"""Simulated averagers, and the promises that are checked after each of their rounds."""

import asyncio
import contextlib
import dataclasses

import numpy as np

from covey.averaging.grouping.matchmaking import GroupingOptions
from covey.averaging.membership.member import enlist
from covey.averaging.peer import AveragingPeer, PeerOptions
from covey.averaging.round.runner import RoundTimeouts
from covey.averaging.round.workload import NO_BYTES
from covey.averaging.step import Step
from covey.errors import AveragingError, NonFiniteError
from tests.simulation.loop import check


class Vector:
    """A `Source` and its `Workload`: rows of float64, one to a chunk."""

    is_quick = True

    def __init__(self, values):
        self.values = values
        self.costs = [row.nbytes for row in values]

    def workload(self, group):
        return self

    def locked(self):
        return contextlib.nullcontext()

    def allocate(self, nbytes):
        return memoryview(bytearray(nbytes))

    def read(self, chunk, weight):
        if weight and not np.isfinite(self.values[chunk]).all():
            raise NonFiniteError("the input is not finite")
        return self.values[chunk].data.cast("B") if weight else NO_BYTES

    def outgoing(self, chunk, data):
        return data

    incoming = outgoing

    def reduce(self, chunk, inputs, weights):
        parts = [weight * np.frombuffer(data) for data, weight in zip(inputs, weights, strict=True) if weight]
        return (sum(parts) / sum(weights)).data.cast("B") if parts else NO_BYTES

    def stage(self, chunk, data):
        pass

    def release(self):
        pass

    async def apply(self, outcome, commit):
        commit()
        self.values[:] = [np.frombuffer(chunk) for chunk in outcome.chunks]


@dataclasses.dataclass(eq=False)
class Call:
    """One step of one averager, as its caller sees it."""

    averager: "Averager"
    step: Step
    before: np.ndarray
    task: asyncio.Task = None
    outcome: object = None
    error: Exception = None
    after: np.ndarray = None
    ended_at: float = None


class Averager:
    def __init__(self, world, machine, values):
        self.world, self.machine, self.vector = world, machine, Vector(values)
        self.peer = None

    def __repr__(self):
        return self.machine.name

    @classmethod
    async def start(cls, world, machine, values, *, bits="", auxiliary=False, sender_timeout=None, **grouping):
        self, node = cls(world, machine, values), machine.node
        self.auxiliary = auxiliary
        timeouts = RoundTimeouts(sender=sender_timeout, reducer=sender_timeout and 2 * sender_timeout)
        options = PeerOptions(grouping=GroupingOptions(**grouping), auxiliary=auxiliary, timeouts=timeouts)

        async def start():
            self.peer = AveragingPeer(node, "run", enlist(node.host, "run", client_mode=None), (), options, bits)
            await self.peer.start()

        await machine.spawn(start())
        world.on_exit(machine, lambda: self.peer.aclose(0))
        return self

    @property
    def holds_nothing(self):
        return all(runner.is_closed for runner in self.peer._runners)

    def step(self, weight=1.0, *, timeout=60.0, delay=0.0, **options):
        options.setdefault("may_stand", True)
        step = Step(weight=0.0 if self.auxiliary else weight, deadline=self.world.now() + delay + timeout, **options)
        call = Call(self, step, self.vector.values.copy())

        async def run():
            try:
                await asyncio.sleep(delay)
                call.outcome = await self.peer.average(step, self.vector)
            except (AveragingError, asyncio.CancelledError) as error:
                call.error = error
            call.after, call.ended_at = self.vector.values.copy(), self.world.now()

        call.task = self.machine.spawn(run())
        return call


def check_all_or_nothing(calls):
    """Promise 1, for calls that have ended: the exact mean of the members in the result, or no change."""
    by_id = {call.averager.peer.me.id: call for call in calls}
    for call in calls:
        if call.after is None or call.averager.machine.is_dead:
            continue
        if call.outcome is None or call.averager.auxiliary:
            check(np.array_equal(call.after, call.before, equal_nan=True), f"{call.averager} raised, yet changed")
            continue
        members = [by_id[seat.member.id] for seat in call.outcome.seats]
        check(any(member is call for member in members), f"{call.averager} is not in its own result")
        counted = [member for member in members if member.step.weight]
        mean = np.average([m.before for m in counted], axis=0, weights=[m.step.weight for m in counted])
        check(
            np.allclose(call.after, mean, rtol=0, atol=1e-12), f"{call.averager} does not hold the mean of its result"
        )


def check_agreement(calls):
    """Promise 2, for members that neither crashed nor cancelled: all succeed, with one result that counts them all."""
    for call in calls:
        check(call.outcome is not None, f"{call.averager} survived, but its step raised {call.error!r}")
    contributors = [call for call in calls if not call.averager.auxiliary]
    results = {(call.outcome.group.round_id, call.outcome.view, call.after.tobytes()) for call in contributors}
    views = {call.averager: call.outcome.view for call in calls}
    check(len(results) <= 1, f"the survivors hold different results, with the views {views}")
