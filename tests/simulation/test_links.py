"""Uneven, capped and distant links. Times are virtual, so they are properties of the protocol."""

import asyncio
import logging
from unittest import mock

import pytest

from covey.errors import TooSlowError
from covey.net import Method
from tests.simulation.averagers import check_agreement, check_all_or_nothing
from tests.simulation.rounds import assemble
from tests.simulation.training import Run
from tests.simulation.world import simulate

MBIT = 125_000  # Bytes a second.
ROWS, ROW = 64, 8192
MEGABITS = ROWS * ROW * 8 / MBIT


async def peers_at(world, speeds, delay=0.002, rows=ROWS, row=ROW, **options):
    links = iter({"bandwidth": speed * MBIT, "delay": delay} for speed in speeds)
    return await assemble(
        world, len(speeds), rows=rows, row=row, link=links.__next__, target_size=len(speeds), **options
    )


async def run_round(world, averagers):
    """Return the round's seconds."""
    started, calls = world.now(), [averager.step(timeout=600) for averager in averagers]
    await world.within(3600, [call.task for call in calls], "a round")
    check_all_or_nothing(calls)
    check_agreement([call for call in calls if not isinstance(call.error, TooSlowError)])
    for averager, call in zip(averagers, calls, strict=True):
        averager.error = call.error
    return world.now() - started


def shares(averagers):
    members = averagers[0].peer.last_report.members
    return [members[averager.peer.me.id].share for averager in averagers]


def test_a_slow_link_is_relieved_of_its_slice_named_and_then_left_in_peace():
    async def scenario(world):
        averagers = await peers_at(world, [80, 80, 80, 4])
        assert await run_round(world, averagers) > 1.45 * MEGABITS / 4
        history = set()
        for _ in range(5):
            assert await run_round(world, averagers) < 1.1 * MEGABITS / 4
            history.add(tuple(shares(averagers)))
        (settled,) = history
        assert settled == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.02)
        slow, report = averagers[3].peer.me.id, averagers[0].peer.last_report
        assert report.members[slow].bandwidth == pytest.approx(4, rel=0.15)
        assert report.waited_for == slow
        return slow

    with mock.patch.object(logging.getLogger("covey.averaging.round.pace"), "warning") as warning:
        slow = simulate(scenario, 0)
    lines = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert len(lines) == 4  # Once on each member.
    assert all(str(slow) in line and " s to a round of 8." in line for line in lines)


def test_slices_follow_a_link_that_changes_both_ways():
    async def scenario(world):
        averagers = await peers_at(world, [20] * 4)
        for speed, share in [(20, 0.25), (4, 0), (20, 0.25)]:
            averagers[3].machine.bandwidth = speed * MBIT
            for _ in range(4):
                await run_round(world, averagers)
            assert shares(averagers)[3] == pytest.approx(share, abs=0.02)

    simulate(scenario, 0)


def test_jitter_and_one_bad_round_move_no_slice():
    async def scenario(world):
        averagers = await peers_at(world, [20, 21, 19, 20])
        world.network.jitter = 3
        for turn in range(8):
            averagers[0].machine.bandwidth = (5 if turn == 4 else 20) * MBIT
            await run_round(world, averagers)
            assert shares(averagers) == [0.25] * 4

    simulate(scenario, 0)


def test_a_group_goes_on_without_a_slow_member_and_later_gives_it_another_chance():
    async def scenario(world):
        averagers = await peers_at(world, [80, 80, 80, 4], max_slowdown=3)
        slow = averagers[3]
        await run_round(world, averagers)
        assert await run_round(world, averagers) < 1.2 * MEGABITS * 4 / 3 / 80
        assert "times as long" in str(slow.error)
        assert len(averagers[0].peer.last_report.members) == 3

        slow.machine.bandwidth = 80 * MBIT
        await asyncio.sleep(slow.error.retry_after)
        for _ in range(3):
            await run_round(world, averagers)
            assert slow.error is None

    simulate(scenario, 0)


def test_a_slow_member_stays_if_the_rest_would_be_too_few():
    async def scenario(world):
        averagers = await peers_at(world, [80, 80, 4], max_slowdown=3, min_size=3)
        for _ in range(3):
            await run_round(world, averagers)
            assert averagers[2].error is None

    simulate(scenario, 0)


def test_a_run_trains_at_full_speed_while_a_slow_peer_sits_out_and_takes_it_back():
    async def scenario(world):
        run = Run(world, shape=(8, 8192), max_slowdown=3)
        await run.add(3, link={"bandwidth": 20 * MBIT})
        await run.unite(30)
        slow = await run.add(link={"bandwidth": MBIT / 2})
        await run.unite(200)
        await run.train(2, 60, run.live[:3])
        await run.train(20, 45, run.live[:3])  # With it, one round would take 8 s.
        slow.machine.bandwidth = 20 * MBIT
        await run.unite(400)
        assert run.forks() == 0

    simulate(scenario, 0)


def test_a_chunk_that_outlasts_the_timeouts_but_keeps_moving_is_no_stall():
    async def scenario(world):
        averagers = await peers_at(world, [0.1, 0.1], rows=2, row=32768, sender_timeout=2)
        assert await run_round(world, averagers) > 40
        assert averagers[0].peer.last_report.attempts == 1

    simulate(scenario, 0)


def test_a_small_round_takes_one_round_trip():
    async def scenario(world):
        averagers = await peers_at(world, [100] * 4, delay=0.025, rows=1, row=512)
        await run_round(world, averagers)
        await asyncio.sleep(1)
        assert await run_round(world, averagers) < 0.11

    simulate(scenario, 0)


def streams(averagers):
    reports = [averager.peer.last_report for averager in averagers]
    return {member.streams for report in reports for member in report.members.values()} - {0}


@pytest.mark.parametrize("peers", [2, 3])
def test_capped_flows_are_multiplied_until_they_fill_the_link_and_shed_when_the_cap_goes(peers):
    async def scenario(world):
        averagers = await peers_at(world, [8] * peers)
        for averager in averagers:
            averager.machine.flow_bandwidth = 2 * MBIT / (peers - 1)
        times = [await run_round(world, averagers) for _ in range(3)]
        assert times[-1] < 1.2 * MEGABITS * (2 - 2 / peers) / 8
        assert max(streams(averagers)) >= 4
        for averager in averagers:
            averager.machine.flow_bandwidth = 1e9
        for _ in range(50):
            await run_round(world, averagers)
        assert min(streams(averagers)) == 1

    simulate(scenario, 0)


def test_links_that_share_a_full_wire_do_not_race_each_other_to_more_streams():
    async def scenario(world):
        averagers = await peers_at(world, [8] * 4)
        counts = []
        for _ in range(20):
            await run_round(world, averagers)
            counts += [m.streams for a in averagers for m in a.peer.last_report.members.values() if m.streams]
        assert sum(counts) / len(counts) < 1.5  # More than one mostly while it is being tried.

    simulate(scenario, 0)


def test_a_bulk_stream_keeps_its_order_over_several_connections_while_control_calls_stay_prompt():
    items, echo = Method("items", int, bytes, bulk=True), Method("echo", int, int)

    async def send_items(stream):
        for number in range(await stream.receive()):
            await stream.send(bytes([number]) * (300_000 if number % 3 else 10))

    async def answer(number, caller):
        return number

    async def scenario(world):
        near, far = await world.add_node(), await world.add_node(bandwidth=8 * MBIT)
        far.flow_bandwidth, world.network.jitter = 2 * MBIT, 1
        far.node.host.serve_stream(items, send_items)
        far.node.host.serve(echo, answer)

        async def download():
            link, numbers, started = await near.node.host.dial(far.address), [], world.now()
            async with link.stream(items) as stream:
                await stream.send(120)
                async for item in stream:
                    numbers.append(item[0])
                    asked_at = world.now()
                    await link.call(echo, 0)
                    assert world.now() - asked_at < 0.2
            assert numbers == list(range(120))
            assert world.now() - started < 96 / 2.5  # One data connection would take 96 s.

        await near.spawn(download())

    simulate(scenario, 0)
