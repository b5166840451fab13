"""Where Windows differs. These tests run everywhere, since each imposes Windows' rule itself."""

import _thread
import asyncio
import errno
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types

import pytest

import covey
from covey.checkpoint.folder import numbered_files, write_numbered
from covey.data import DiskStore
from covey.net.tcp.sockets import explain
from covey.utils import clock, files, signals
from covey.utils.concurrency import loops
from covey.utils.concurrency.futures import Future
from tests.net.support import BULK_ECHO, Bench, link, until
from tests.optim.helpers import Peer


class WithoutReaders(asyncio.SelectorEventLoop):
    """It lacks what the proactor lacks."""

    add_reader, remove_reader = asyncio.AbstractEventLoop.add_reader, asyncio.AbstractEventLoop.remove_reader
    add_writer, remove_writer = asyncio.AbstractEventLoop.add_writer, asyncio.AbstractEventLoop.remove_writer
    add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler

    def _sock_read_done(self, descriptor, *_, **__):  # Its own calls, such as `sock_recv`, need those methods.
        self._remove_reader(descriptor)

    def _sock_write_done(self, descriptor, *_, **__):
        self._remove_writer(descriptor)


@pytest.mark.parametrize("make_loop", [getattr(asyncio, "ProactorEventLoop", WithoutReaders), loops._WindowsLoop])
def test_more_bytes_than_a_socket_holds_cross_on_either_loop(make_loop):
    async def main():
        async with (bench := Bench()).stack:
            listener, message = await bench.host(), os.urandom(12 << 20)
            connection = await link(await bench.host(), listener)
            assert await connection.call(BULK_ECHO, message) == message
            await listener.shutdown()
            await until(lambda: connection.error)

    with asyncio.Runner(loop_factory=make_loop) as runner:
        runner.run(main())


@pytest.mark.windows
def test_a_node_serves_with_more_sockets_than_pythons_select_takes():
    async def main():
        async with (bench := Bench()).stack:
            host = await bench.host(limits=covey.net.Limits(handshakes=1000))
            for _ in range(300):  # Both ends are on this loop.
                await bench.connection(host)
            assert await (await link(await bench.host(), host)).call(BULK_ECHO, b"hello") == b"hello"

    loops.run(main())


def test_a_closed_socket_does_not_end_the_wait_for_all():
    with socket.create_server(("127.0.0.1", 0)) as idle:
        with socket.socket() as closed:
            descriptor = closed.fileno()
        assert loops.select_sockets([idle.fileno(), descriptor], [], 30) == ({descriptor}, set())


def sleep_on_a_loop():
    with asyncio.Runner(loop_factory=loops._WindowsLoop) as runner:
        runner.run(asyncio.sleep(1000))


@pytest.mark.parametrize(
    "wait",
    [Future().result, lambda: Future().exception(1000), lambda: signals.wait_for(threading.Event()), sleep_on_a_loop],
    ids=["result", "exception", "event", "loop"],
)
def test_ctrl_c_ends_a_wait_that_no_signal_wakes(wait, monkeypatch):
    """`interrupt_main` only leaves a note for the main thread, as Ctrl-C does on Windows."""
    monkeypatch.setattr(signals, "_SIGNALS_END_WAITS", False)
    monkeypatch.setattr(signals, "_SLICE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.05, _thread.interrupt_main).start()
        wait()


@pytest.mark.windows
def test_a_peer_saves_and_leaves_at_ctrl_break(swarm, tmp_path, request):
    for number in (signal.SIGTERM, signal.SIGBREAK):
        request.addfinalizer(functools.partial(signal.signal, number, signal.getsignal(number)))
    peer = Peer(swarm())
    peer.opt.resume(tmp_path)
    peer.opt.leave_on_signal()
    peer.train_until(1)
    signal.raise_signal(signal.SIGBREAK)
    with pytest.raises(covey.optim.Left):
        peer.step()
    assert os.listdir(tmp_path) == ["epoch-00000001.safetensors"]


def test_a_wait_that_is_cut_up_keeps_its_timeout_and_its_outcome(monkeypatch):
    monkeypatch.setattr(signals, "_SIGNALS_END_WAITS", False)
    monkeypatch.setattr(signals, "_SLICE_SECONDS", 0.001)
    future = Future()
    with pytest.raises(TimeoutError):
        future.result(0.01)
    threading.Timer(0.01, future.set_exception, [TimeoutError("the work's own")]).start()
    with pytest.raises(TimeoutError, match="the work's own"):
        future.result()


@pytest.fixture
def hold_open(monkeypatch):
    """Open a file, which then cannot be replaced or removed. After so many `refusals`, its reader closes it."""
    monkeypatch.setattr(files, "_OPEN_FILES_ARE_BUSY", True)
    readers = {}

    def refusing(call):
        def checked(*paths, **options):
            file, refusals = readers.get(os.fspath(paths[-1]), (None, 0))
            if not file or file.closed:
                return call(*paths, **options)
            readers[file.name] = file, refusals - 1
            try:
                if sys.platform == "win32":
                    call(*paths, **options)
                    pytest.fail("Windows has changed an open file")
                raise PermissionError(errno.EACCES, "Access is denied")
            finally:
                if refusals == 1:
                    file.close()

        return checked

    def hold(path, refusals=-1):
        readers[str(path)] = open(str(path), "rb"), refusals  # noqa: SIM115
        return readers[str(path)][0]

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    yield hold
    for file, _ in readers.values():
        file.close()


def test_a_file_is_replaced_once_its_reader_is_done(tmp_path, hold_open):
    (path := tmp_path / "file").write_text("old")
    hold_open(path, refusals=2)
    with files.replacing(path) as draft:
        draft.write_text("new")
    assert path.read_text() == "new"


def test_a_file_that_stays_open_stays_whole(tmp_path, hold_open):
    (path := tmp_path / "file").write_text("old")
    hold_open(path)
    with pytest.raises(PermissionError), files.replacing(path, patience=0.01) as draft:
        draft.write_text("new")
    assert [(entry, entry.read_text()) for entry in tmp_path.iterdir()] == [(path, "old")]


def test_a_cached_sample_is_replaced_once_its_reader_is_done(tmp_path, hold_open):
    store = DiskStore(tmp_path, keep_free=0)
    store.set("key", b"old")
    hold_open(*tmp_path.glob("*/*"), refusals=2)
    store.set("key", b"new")
    assert store.get("key") == b"new"


def test_an_open_checkpoint_stays_alone_and_goes_later(tmp_path, hold_open):
    def save(epoch, keep):
        return write_numbered(tmp_path, epoch, {"model": {}}, keep)

    _, second = save(1, 2), save(2, 2)
    with hold_open(second):
        third = save(3, 1)
        assert numbered_files(tmp_path) == [second, third]
    assert [save(4, 1)] == numbered_files(tmp_path)


def test_a_second_value_wins_within_one_tick_of_the_clock(swarm, monkeypatch):
    now = time.time()
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(time=lambda: now))
    dht = swarm()
    assert [dht.store("key", value, covey.get_dht_time() + 1000) for value in (2, 1)] == [True, True]
    assert dht.get("key").value == 1


def test_a_command_prints_letters_that_its_code_page_lacks(tmp_path):
    command = [sys.executable, "-m", "covey", "auth", "create", "--authority", tmp_path / "ключи"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "ключи".encode("unicode_escape") in output


def test_the_proactors_errors_are_explained_as_any_others():
    error = OSError(errno.EINVAL, "The remote computer refused the network connection")
    error.winerror = 1225
    assert explain(error) == "connection refused"
