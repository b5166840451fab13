"""Peers that send nonsense, or that are too many."""

import asyncio

import msgspec
import numpy as np

from covey import Limits
from covey.net import frames
from tests.simulation import rounds
from tests.simulation.averagers import Averager, check_agreement
from tests.simulation.world import simulate

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    2**63,
    0.5,
    float("nan"),
    "",
    "Done",
    "Input",
    b"",
    b"x" * 12,
    [],
    [0],
    [9, 9],
]


def mutate(value, rng):
    """Change one part of a decoded message. Changing bytes would rarely get past the parser."""
    if isinstance(value, list) and value and rng.random() < 0.9:
        index = rng.randrange(len(value))
        return [*value[:index], mutate(value[index], rng), *value[index + 1 :]]
    return rng.choice(ODD_VALUES)


def garble(world, machine, probability):
    """Make a machine's posts and stream items malformed now and then."""

    def on_send(sender, header):
        if sender is not machine or world.rng.random() > probability:
            return None
        frame = frames.decode(header, frames.LinkFrame | frames.Hello | frames.Welcome | frames.Refusal)
        if isinstance(frame, frames.Post | frames.Item):
            frame.body = msgspec.Raw(frames.encode(mutate(msgspec.msgpack.decode(frame.body), world.rng)))
        return frames.encode(frame)

    world.network.on_send = on_send


async def garbled_round(world):
    """A liar may spoil the round, but no handler may crash, and the others must do without it afterwards."""
    liar, *honest = averagers = await rounds.assemble(world, 4, rows=3, min_size=1, sender_timeout=3.0)
    garble(world, liar.machine, 0.2)
    calls = [averager.step(timeout=10) for averager in averagers]
    await asyncio.sleep(5)
    liar.machine.crash()
    await world.within(60, [call.task for call in calls[1:]], "a step")
    calls[0].task.cancel()
    for call in calls[1:]:
        call.task.result()
    for _ in range(3):
        await rounds.finish(world, calls := [averager.step() for averager in honest])
    check_agreement(calls)


def test_malformed_grouping_and_round_messages_crash_nothing():
    for seed in range(60):
        simulate(garbled_round, seed)


def test_a_full_roster_turns_newcomers_away_and_goes_on():
    async def scenario(world):
        root = await world.add_node()

        async def add(value):
            machine = await world.add_node([root], limits=Limits(members=2))
            return await Averager.start(world, machine, np.full((1, 4), value))

        founders = [await add(value) for value in (1.0, 2.0, 3.0)]
        await rounds.meet(world, founders, 10)
        extra = await add(100.0)
        await rounds.finish(world, calls := [averager.step(timeout=10) for averager in (*founders, extra)])
        check_agreement(calls[:3])
        assert (calls[0].after == 2.0).all()
        assert "no group" in str(calls[3].error)

    simulate(scenario, 0)
