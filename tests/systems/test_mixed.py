"""Swarms with one member on Linux, which is this process, and others on Windows. `.ci/windows` runs these tests."""

import os
import signal
import subprocess
import types

import pytest
import torch

import covey
from covey.net import PeerID
from tests.optim.helpers import Peer, assert_equals_plain_torch, mlp, weights_of
from tests.support import Child, eventually

pytestmark = pytest.mark.wine


def on_windows(*arguments, **options):
    """Wine 8 cannot hand a program a file as a standard stream, so its errors pass through a pipe."""
    return Child(*arguments, prefix=["bash", "-c", 'exec "$WINDOWS_PYTHON" "$@" 2> >(cat >&2)'], **options)


def node_on_windows(folder):
    words = "-m", "covey", "dht", "--private", "--folder", folder, "--host_maddrs", "127.0.0.1:0"
    return on_windows(*words, "--refresh_period", 1000, stderr=subprocess.PIPE)


def invitation_of(node):
    assert "initial_peers" in node.stdout.readline(), node.stderr.read()
    return node.stdout.readline().strip()


def test_a_node_on_windows_keeps_values_and_its_invitation_and_stops_at_ctrl_c(tmp_path):
    with node_on_windows(tmp_path) as node:
        invitation, value = invitation_of(node), os.urandom(1 << 20)
        with covey.DHT(invitation, start=True, client_mode=True) as writer:
            assert writer.store("key", value, covey.get_dht_time() + 1000)
        with covey.DHT(invitation, start=True, client_mode=True) as reader:
            assert reader.get("key").value == value
            link = reader.node.host.link_to(covey.net.Invitation.parse(invitation).addresses[0].peer_id)
            node.send_signal(signal.SIGINT)
            assert node.wait() == 0
            assert "it shut down" in str(eventually(lambda: link.error))
    with node_on_windows(tmp_path) as node:
        assert invitation_of(node) == invitation


def test_peers_on_both_systems_train_like_one_machine_and_share_checkpoints(tmp_path, swarm):
    with (
        node_on_windows(tmp_path / "node") as node,
        on_windows("-m", "tests.systems.peer") as worker,
        covey.DHT(invitation := invitation_of(node), start=True) as dht,
    ):
        ours = Peer(dht)
        system, name = worker.call("join", invitation=invitation, folder=str(tmp_path / "checkpoints"))
        assert system == "win32"
        for epoch in range(1, 6):
            worker.call("step")  # Or ours, which is faster, might fill the epoch alone.
            eventually(lambda: ours.opt.tracker.global_progress.samples_accumulated)
            worker.begin("train_until", epoch=epoch)
            ours.train_until(epoch)
            batches = worker.hear()
        worker.begin("finish")
        ours.opt.finish()
        worker.hear()

    their_id = PeerID.from_base58(name)
    assert [set(counts) for counts in ours.rounds.values()] == 5 * [{ours.opt.peer_id, their_id}]
    theirs = types.SimpleNamespace(
        opt=types.SimpleNamespace(peer_id=their_id),
        counted_batches=lambda epoch, samples: [*map(torch.tensor, batches[str(epoch)][::-1][: samples // 5])],
        weights={},
    )
    assert_equals_plain_torch([ours, theirs], mlp())
    reader = Peer(swarm(), mlp(2))
    reader.opt.load_checkpoint(tmp_path / "checkpoints")
    torch.testing.assert_close(weights_of(reader.model), weights_of(ours.model), rtol=0, atol=0)
