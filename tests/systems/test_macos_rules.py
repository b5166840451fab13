"""covey on a Linux that has only macOS's calls and options, and that behaves as their manuals say."""

import contextlib
import errno
import itertools
import os
import select
import socket
import sys
import types

import pytest
import torch

from covey.utils import files, spool
from tests.net.support import BULK_ECHO, bench, link
from tests.optim.helpers import Peer, assert_equals_plain_torch, assert_identical, train, weights_of

__all__ = ["bench"]

if sys.platform != "linux":
    pytest.skip("they take away from Linux", allow_module_level=True)

import resource

ONLY_ON_LINUX = {
    socket: "TCP_KEEPIDLE TCP_CONGESTION TCP_INFO TCP_CORK TCP_QUICKACK TCP_USER_TIMEOUT MSG_MORE SOCK_NONBLOCK",
    os: "posix_fallocate posix_fadvise fdatasync sched_getaffinity O_DIRECT pipe2 eventfd memfd_create",
    select: "epoll",
    resource: "prlimit",
}
F_FULLFSYNC = 51
KEEPALIVE = socket.TCP_KEEPIDLE  # What macOS calls TCP_KEEPALIVE.
MOST_FILES = 10240


@pytest.fixture
def macos(monkeypatch):
    """It has the inodes whose data has left the drive's cache, and the limit on files."""
    system = types.SimpleNamespace(durable=set(), file_limit=(256, resource.RLIM_INFINITY))

    def control(descriptor, command):
        assert command == F_FULLFSYNC
        system.durable.add(os.fstat(descriptor).st_ino)

    def set_limit(_, limit):
        if limit[0] > MOST_FILES:
            raise ValueError("current limit exceeds maximum limit")
        system.file_limit = limit

    for module, names in ONLY_ON_LINUX.items():
        for name in names.split():
            monkeypatch.delattr(module, name, raising=False)
    for name, module in list(sys.modules.items()):  # torch must still know that it is on Linux.
        if name.startswith("covey.") and vars(module).get("sys") is sys:
            monkeypatch.setattr(module, "sys", _Darwin())
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", KEEPALIVE, raising=False)
    monkeypatch.setattr(files, "fcntl", types.SimpleNamespace(fcntl=control, F_FULLFSYNC=F_FULLFSYNC), raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: system.file_limit)
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    return system


class _Darwin:
    platform = "darwin"

    def __getattr__(self, name):
        return getattr(sys, name)


def test_rounds_a_download_and_a_checkpoint(macos, swarm, tmp_path, monkeypatch):
    def model(seed=0):  # Its chunks are large enough for their sockets to be tuned.
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 16384), torch.nn.Tanh(), torch.nn.Linear(16384, 1)).double()

    monkeypatch.setattr(spool, "LEAST_SPOOLED_BYTES", 0)
    peers = [Peer(swarm(), model()) for _ in range(2)]
    train(peers, 2)
    assert_equals_plain_torch(peers, model())
    joiner, restored = Peer(swarm(), model(1)), Peer(swarm(), model(2), run_id="other")
    joiner.opt.load_state_from_peers()
    joiner.opt.save_checkpoint(path := tmp_path / "checkpoint")
    restored.opt.load_checkpoint(path)
    assert_identical(weights_of(peers[0].model), weights_of(restored.model))
    assert macos.durable == {path.stat().st_ino, tmp_path.stat().st_ino}


@pytest.mark.parametrize("number", [errno.ENOTSUP, errno.EIO], ids=errno.errorcode.get)
def test_a_disk_that_offers_no_flush_is_used_and_one_that_fails_is_not(macos, tmp_path, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    files.fcntl.fcntl = refuse
    with pytest.raises(OSError, match="Input/output") if number == errno.EIO else contextlib.nullcontext():
        files.create_private_file(tmp_path / "key", b"key")
    assert os.listdir(tmp_path) == ["key"] * (number != errno.EIO)


async def test_an_idle_connection_is_probed_within_a_minute(macos, bench):
    peer = await bench.raw_peer(await bench.host())
    assert peer.channel._socket.getsockopt(socket.IPPROTO_TCP, KEEPALIVE) == 60


async def test_a_link_outlasts_a_shortage_of_buffers(macos, bench, monkeypatch):
    connection, calls = await link(await bench.host(), await bench.host()), itertools.count()

    def send(sock, data):
        if len(data) > 1000 and next(calls) % 2 == 0:
            raise OSError(errno.ENOBUFS, "No buffer space available")
        return socket.SocketType.send(sock, data)

    monkeypatch.setattr(socket.socket, "send", send)
    assert await connection.call(BULK_ECHO, message := os.urandom(1 << 20)) == message
    assert next(calls) >= 4


async def test_there_is_room_for_as_many_peers_as_the_limits_allow(macos, bench):
    host = await bench.host()
    assert macos.file_limit[0] >= 2 * host.limits.connections + host.limits.handshakes
    files.increase_file_limit(1 << 15)
    assert MOST_FILES // 2 < macos.file_limit[0] <= MOST_FILES
