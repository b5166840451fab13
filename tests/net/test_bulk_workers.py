"""Workers that move large frames change nothing but the thread."""

import asyncio
import threading

import pytest

from covey.net.tcp import channel
from tests.averaging.helpers import PATIENCE, assert_agree_on, begin, group_of, mean_of, randn, step_all

pytestmark = pytest.mark.usefixtures("bulk_workers")


def test_rounds_are_exact_and_leave_the_loop(swarm, monkeypatch):
    threads = {"seal": set(), "unseal": set()}
    for name, names in threads.items():
        real = getattr(channel, name)
        monkeypatch.setattr(channel, name, lambda *a, r=real, n=names: n.add(threading.current_thread().name) or r(*a))
    tensors = [randn(5 << 20, seed=seed) for seed in range(3)]
    peers = group_of(swarm, [[tensor] for tensor in tensors])
    for turn in range(3):
        for number, tensor in enumerate(tensors):
            tensor.add_(randn(5 << 20, seed=10 * turn + number))
        expected = mean_of(tensors)
        step_all(peers)
        assert_agree_on(expected, tensors)
    assert all("covey-worker" in names for names in threads.values())


def test_a_member_that_cancels_gets_its_tensor_back_only_once_no_worker_reads_it(swarm, monkeypatch):
    tensors = [randn(2 << 20, seed=seed) for seed in range(2)]
    quitter, stayer = peers = group_of(swarm, [[tensor] for tensor in tensors], min_group_size=1)
    sealing, may_go_on, real = threading.Event(), threading.Event(), channel.seal

    def held_up(*arguments):
        if threading.current_thread().name == "covey-worker":
            sealing.set()
            may_go_on.wait(PATIENCE)
        real(*arguments)

    monkeypatch.setattr(channel, "seal", held_up)
    monkeypatch.setattr(stayer.dht.node.host._transport._workers, "would_help", lambda _: False)
    controls = begin(peers)
    assert sealing.wait(PATIENCE)
    assert controls[0].cancel()
    with pytest.raises(TimeoutError):  # The loop, which would unlock the tensor, waits for the worker.
        quitter.dht.run_coroutine(lambda *_: asyncio.sleep(0.01), return_future=True).result(0.2)
    may_go_on.set()
    assert list(controls[1].result(PATIENCE)) == [stayer.peer_id]


def test_a_peer_that_goes_in_the_middle_of_a_frame_is_lost_at_once(swarm, monkeypatch):
    tensors = [randn(4 << 20, seed=seed) for seed in range(2)]
    peers, own = group_of(swarm, [[tensor] for tensor in tensors], min_group_size=1), tensors[0].clone()
    is_halfway = threading.Event()

    def send_half(sock, data):
        sock.send(data[:100_000])
        is_halfway.set()
        raise OSError("the cable is out")

    monkeypatch.setattr(channel, "send_for_a_turn", send_half)
    controls = begin(peers, allow_retries=False)
    assert list(controls[0].result(PATIENCE)) == [peers[0].peer_id]
    assert is_halfway.is_set()
    assert tensors[0].equal(own)
