"""Real faults on real processes."""

import math
import signal
import sys

import pytest

from benchmarks import faults
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.swarm import Swarm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and signals")


def test_survivors_of_a_kill_in_mid_round_hold_one_exact_mean():
    assert len(list(faults.measure(8_000_000, "SIGKILL", [0, 0.4, 0.9]))) == 3


def test_survivors_of_a_freeze_in_mid_round_finish_and_the_thawed_peer_rejoins():
    assert len(list(faults.measure(8_000_000, "SIGSTOP", [0.4]))) == 1


def test_training_survives_wrong_clocks_resets_poison_a_freeze_and_kills():
    with Swarm() as swarm:
        first, second, third, fourth = (swarm.add(clock_offset) for clock_offset in (0, 600, -600, 0))
        swarm.train(3)
        for peer, fault in [(second, "reset"), (third, "poison"), (first, ["jump", 3600]), (first, ["jump", -7200])]:
            peer.tell(fault)
            swarm.train(4)

        second.send_signal(signal.SIGSTOP)
        swarm.train(3, [first, third, fourth])
        second.send_signal(signal.SIGCONT)
        swarm.train(2)

        for peer in (first, second, third):
            swarm.kill(peer)
        swarm.train(2)
        swarm.add()
        swarm.train(2)
        swarm.dismiss(fourth)
        swarm.train(2)

        assert fourth.wait() == 0
        assert swarm.disagreements() == 0
        assert math.isfinite(swarm.peers[0].latest["loss"])
        assert swarm.peers[0].reports[0]["epoch"] > 20  # The last peer carries on the founders' training.


@pytest.mark.skipif(sys.platform != "linux" or bool(why_unavailable()), reason=str(why_unavailable()))
def test_a_swarm_that_was_split_for_ten_epochs_becomes_one_model():
    with Namespaces(4) as network, Swarm(network) as swarm:
        peers = [swarm.add() for _ in range(4)]
        swarm.train(3)
        network.partition({0, 1})
        swarm.train(10, peers[:2])
        swarm.train(1, peers[2:])
        assert peers[0].latest["fingerprint"] not in {report["fingerprint"] for report in peers[2].reports}
        furthest = max(peer.latest["epoch"] for peer in peers)

        network.heal()
        swarm.train(1)
        assert swarm.disagreements() == 0
        assert all(peer.latest["epoch"] > furthest for peer in peers)
