"""Snapshots from donors that are slow, wrong, greedy or dying."""

import asyncio

import pytest

from covey import Limits
from covey.averaging.membership.member import enlist
from covey.averaging.state.transfer import Donor, Download, Snapshot
from covey.errors import StateError
from tests.simulation.world import simulate

MiB = 1 << 20


def state(mebibytes, version=b"v1"):
    return Snapshot.of(version, [memoryview(version + i.to_bytes(4) + bytes(MiB // 4)) for i in range(4 * mebibytes)])


def simulated(test):
    """Run an async test in a simulation."""

    return lambda: simulate(test, 0)


async def add_donor(world, provide, **options):
    machine = await world.add_node(**options)
    host = machine.node.host

    async def provider(subject):
        return await provide() if callable(provide) else provide

    async def start():
        machine.member = enlist(host, "run", client_mode=None)
        machine.donor = Donor(host, "run", machine.member, provider)

    async def stop():
        machine.donor.close()

    await machine.spawn(start())
    world.on_exit(machine, stop)
    return machine


def download(joiner, *tiers, **options):
    async def run():
        members = [[machine.member for machine in tier] for tier in tiers]
        return await Download(joiner.node.host, "run", members, **options).run()

    return joiner.spawn(run())


def assert_same(snapshot, expected):
    assert snapshot.header == expected.header
    assert list(map(bytes, snapshot.chunks)) == list(map(bytes, expected.chunks))


@simulated
async def test_several_donors_share_a_download_and_a_slow_one_does_not_hold_it_up(world):
    snapshot = state(24)
    donors = [await add_donor(world, snapshot, bandwidth=bandwidth) for bandwidth in (1e4, MiB, MiB, MiB)]
    joiner, start = await world.add_node(), world.now()
    assert_same(await download(joiner, donors, expected_bytes=24 * MiB), snapshot)
    assert world.now() - start < 24 / 3 + 2


@simulated
async def test_a_download_resumes_from_another_donor(world):
    snapshot = state(6)
    first, second = [await add_donor(world, snapshot, bandwidth=MiB) for _ in range(2)]
    joiner = await world.add_node()
    world.network.loop.call_later(4, first.crash)
    assert_same(await download(joiner, [first], [second]), snapshot)
    assert 0 < second.node.host.bytes_sent < 3 * MiB


@simulated
async def test_snapshots_that_differ_are_never_mixed(world):
    first, second = [await add_donor(world, state(6, version), bandwidth=MiB) for version in (b"v2", b"v1")]
    world.network.loop.call_later(4, first.crash)
    assert_same(await download(await world.add_node(), [first], [second]), state(6, b"v1"))


@simulated
async def test_a_chunk_that_fails_its_hash_is_refused(world):
    good = state(1)
    bad = Snapshot(good.header, [*good.chunks[:-1], memoryview(bytes(len(good.chunks[-1])))], good.digests)
    liar, honest, joiner = await add_donor(world, bad), await add_donor(world, good), await world.add_node()
    with pytest.raises(StateError, match="does not match its hash"):
        await download(joiner, [liar])
    assert_same(await download(joiner, [liar], [honest]), good)


@simulated
async def test_a_stalled_donor_is_given_up(world):
    stalled, good = await add_donor(world, asyncio.Event().wait), await add_donor(world, state(1))
    assert_same(await download(await world.add_node(), [stalled], [good], stall_timeout=5), state(1))


@simulated
async def test_a_state_past_the_limit_is_refused_before_any_of_it_moves(world):
    donor, joiner = await add_donor(world, state(4)), await world.add_node(limits=Limits(state_bytes=MiB))
    with pytest.raises(StateError, match=r"Limits\.state_bytes"):
        await download(joiner, [donor])
    assert joiner.node.host.bytes_received < 10_000


@simulated
async def test_a_greedy_joiner_gets_one_copy_at_a_time_and_others_are_still_served(world):
    copying, most = [], []

    async def copy():
        copying.append(None)
        most.append(len(copying))
        await asyncio.sleep(10)
        copying.pop()
        return state(1)

    donor = await add_donor(world, copy, limits=Limits(state_downloads=2))
    greedy, *others = [await world.add_node() for _ in range(3)]
    for _ in range(10):
        impatient = download(greedy, [donor])
        await asyncio.sleep(0.3)
        impatient.cancel()
    assert most == [1]
    start = world.now()
    for snapshot in await asyncio.gather(*(download(other, [donor]) for other in others)):
        assert_same(snapshot, state(1))
    assert max(most) == 2
    assert world.now() - start < 20
