"""Peers in homes behind real NAT, and public ones, on a test internet."""

import contextlib
import subprocess
from types import SimpleNamespace

import pytest

from benchmarks.namespaces import PUBLIC_SUBNET, Namespaces, why_unavailable
from benchmarks.process import call_all
from benchmarks.roamer import start_roamer
from covey.net import Invitation, Multiaddr
from tests.support import Child, eventually

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))

SECRET = "a secret of this test's own"
PUBLIC, SPARE, ROUTERS = 0, 1, (2, 3, 4)


@pytest.fixture(scope="module")
def machines():
    with Namespaces(5, PUBLIC_SUBNET) as network, contextlib.ExitStack() as stack:
        hosts = [PUBLIC, SPARE, *map(network.add_home, ROUTERS)]
        public, spare, *homes = (stack.enter_context(start_roamer(network, host)) for host in hosts)
        yield SimpleNamespace(network=network, public=public, spare=spare, homes=homes)


@pytest.fixture
def world(machines):
    yield machines
    call_all([*machines.homes, machines.spare, machines.public], "leave")
    machines.network.set_firewall(SPARE, False)


def open_swarm(world, *, randomises, **options):
    """Return the invitation."""
    for router in ROUTERS:
        world.network.set_nat(router, randomises=randomises)
    world.public.call("join", host_maddrs="0.0.0.0:0", secret=SECRET, **options)
    return world.public.call("invitation")


def relays_of(addresses):
    return [str(address.relay) for address in map(Multiaddr, addresses) if address.relay]


def assert_averages(peers, key="averager", megabytes=1):
    call_all(peers, "start_averager", key=key, megabytes=megabytes, peers=len(peers))
    begin_round(peers, key)
    assert_exact(peers)


def begin_round(peers, key):
    for value, peer in enumerate(peers):
        peer.begin("average", key=key, value=value)


def assert_exact(peers):
    for peer in peers:
        _, members, extremes = peer.hear()
        assert (members, extremes) == (list(range(len(peers))), [(len(peers) - 1) / 2] * 2)


def ways_of(peers):
    return {way for ways in call_all(peers, "ways") for taken in ways.values() for way in taken}


@pytest.mark.parametrize(("randomises", "way"), [(False, "punched"), (True, "relayed")])
def test_three_homes_train_given_only_the_invitation(world, randomises, way):
    invitation, (*founders, joiner) = open_swarm(world, randomises=randomises), world.homes
    for addresses in call_all(world.homes, "join", initial_peers=invitation):
        assert relays_of(addresses) == [world.public.call("peer_id")]
    call_all(founders, "start_training", seed=0)
    first, second = call_all(founders, "train_with", peers=2)
    assert first == second

    joiner.call("start_training", seed=1)
    results = call_all(world.homes, "train_with", peers=3)
    assert results[0] == results[1] == results[2]
    assert min(map(int, results[2])) > max(map(int, first))
    assert ways_of(world.homes) == {way}
    assert (world.public.call("bytes_relayed") > 100_000) == randomises


def test_three_homes_hold_the_stages_of_a_pipeline(world):
    call_all(world.homes, "join", initial_peers=open_swarm(world, randomises=True))
    stages, losses = zip(*call_all(world.homes, "train_stage", stages=3, epochs=2), strict=True)
    assert sorted(stages) == [0, 1, 2]
    assert losses[0] == losses[1] == losses[2] > 0
    assert ways_of(world.homes) == {"relayed"}


def test_followers_in_homes_feed_each_other_and_send_rollouts_to_a_trainer_in_a_third(world):
    invitation, (trainer, first, second) = open_swarm(world, randomises=True), world.homes
    trainer.call("join", initial_peers=invitation)
    call_all([first, second], "join", initial_peers=str(Invitation.parse(invitation).for_followers()))
    trainer.call("publish", values=250_000)
    call_all([first, second], "follow", values=250_000)
    eventually(lambda: all(call_all([first, second], "neighbours")))
    total, before = trainer.call("step"), first.call("bytes_sent")
    assert [home.call("sync") for home in (first, second)] == [total, total]
    assert first.call("bytes_sent") - before > 300_000  # Of a megabyte.
    assert trainer.call("rollouts", count=2) == ["hello"] * 2


def test_a_public_peer_is_dialled_back_and_a_firewall_is_punched(world):
    invitation, home = open_swarm(world, randomises=True), world.homes[0]
    home.call("join", initial_peers=invitation)
    addresses = world.spare.call("join", initial_peers=invitation)
    assert (Multiaddr(addresses[0]).host, relays_of(addresses)) == (world.network.address(SPARE), [])
    assert_averages([home, world.spare])
    assert ways_of([home]) == {"reversed"}

    call_all([home, world.spare], "leave")
    world.network.set_firewall(SPARE, True)
    world.network.set_nat(ROUTERS[0], randomises=False)
    assert all(map(relays_of, call_all([home, world.spare], "join", initial_peers=invitation)))
    assert_averages([home, world.spare])
    assert ways_of([home]) == {"punched"}


def test_without_a_relay_a_home_is_a_client(world):
    invitation, home = open_swarm(world, randomises=True, use_relay=False), world.homes[0]
    assert home.call("join", initial_peers=invitation) == []
    world.spare.call("join", initial_peers=invitation)
    assert_averages([home, world.spare])


def test_one_of_two_relays_dies_in_a_round(world):
    network = world.network
    invitation = open_swarm(world, randomises=True)
    with start_roamer(network, SPARE) as doomed:
        doomed.call("join", initial_peers=invitation)
        for addresses in call_all(world.homes, "join", initial_peers=doomed.call("invitation")):
            assert relays_of(addresses) == [doomed.call("peer_id"), world.public.call("peer_id")]
        network.set_rate(SPARE, 20)
        call_all(world.homes, "start_averager", key="averager", megabytes=10, peers=3)
        begin_round(world.homes, "averager")
        eventually(lambda: doomed.call("bytes_relayed") > 1e6, timeout=60)
    assert_exact(world.homes)
    assert world.public.call("bytes_relayed") > 30e6
    network.set_rate(SPARE, 10_000)


def test_a_home_whose_address_changes_comes_back_as_itself(world):
    invitation, homes = open_swarm(world, randomises=False), world.homes[:2]
    call_all(homes, "join", initial_peers=invitation)
    assert_averages(homes)
    world.network.renumber(ROUTERS[0])
    begin_round(homes, "averager")
    assert_exact(homes)


def test_the_doctor_behind_nat(world):
    invitation, prefix = open_swarm(world, randomises=True), world.network.prefix(f"home{ROUTERS[0]}")
    with Child("-m", "covey", "doctor", invitation, prefix=prefix, stderr=subprocess.STDOUT) as doctor:
        report, _ = doctor.communicate()
    assert doctor.returncode == 0, report
    assert f"note    dial-back    /ip4/{world.network.address(ROUTERS[0])}/" in report
    assert "ok      relay" in report
