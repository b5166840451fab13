import contextlib
import signal
import socket
import subprocess
import sys

import pytest

import covey
from covey.net import Identity
from tests.support import eventually

LOOPBACK = ["--host_maddrs", "127.0.0.1:0"]


@contextlib.contextmanager
def covey_dht(*arguments, python_options=(), stderr=subprocess.PIPE):
    command = [sys.executable, *python_options, "-m", "covey", "dht", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def addresses_of(process, count=1):
    assert "initial_peers" in process.stdout.readline()
    return [covey.Multiaddr(process.stdout.readline()) for _ in range(count)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix("signals between processes")
def test_it_prints_an_address_to_join_and_stops_cleanly(tmp_path, number):
    with covey_dht(*LOOPBACK, "--identity_path", tmp_path / "id", "--refresh_period", 0.05) as process:
        (address,) = addresses_of(process)
        assert address.peer_id == Identity.load_or_create(tmp_path / "id").peer_id
        with covey.DHT([address], start=True) as dht:
            assert dht.store("key", 1, covey.get_dht_time() + 1000)
            assert any("1 other nodes known, 1 keys stored" in line for line in process.stderr)
            link = dht.node.host.link_to(address.peer_id)
            process.send_signal(number)
            assert process.wait() == 0
            assert all(" INFO " in line for line in process.stderr)
            assert "it shut down" in str(eventually(lambda: link.error))


def test_it_never_imports_torch(tmp_path):
    with (
        open(tmp_path / "imports", "w") as log,
        covey_dht(*LOOPBACK, python_options=["-X", "importtime"], stderr=log) as process,
    ):
        covey.DHT(addresses_of(process), start=True).shutdown()
    imported = {line.split()[-1] for line in (tmp_path / "imports").read_text().splitlines()}
    assert "covey.dht.node" in imported
    assert not imported & {"torch", "numpy"}


@pytest.mark.parametrize(
    "spelling",
    [
        "--initial_peers {0} {1} --host_maddrs 127.0.0.1:0 127.0.0.1:*,localhost:0",
        "--host_maddrs=127.0.0.1:0 localhost:0 --refresh_period 9 --initial_peers={0} {1}",
        "--initial_peers {0},{1} --host_maddrs 127.0.0.1:0,localhost:0",
        "--initial_peers {0} --host_maddrs 127.0.0.1:0 --initial_peers {1} --host_maddrs localhost:0",
    ],
)
def test_spellings_of_several_addresses(spelling):
    with covey.DHT(start=True) as a, covey.DHT(start=True) as b:
        words = spelling.format(*a.get_visible_maddrs(), *b.get_visible_maddrs()).split()
        with covey_dht(*words) as process:
            addresses = addresses_of(process, 2)
            assert [address.host for address in addresses] == ["127.0.0.1", "localhost"]
            eventually(lambda: all(dht.node.host.link_to(addresses[0].peer_id) for dht in (a, b)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--initial_peers nonsense", "malformed address 'nonsense'"),
        ("--initial_peers 127.0.0.1:{dead}", "connection refused"),
        ("--host_maddrs 127.0.0.1:{taken}", "already in use"),
        ("--identity_path {damaged}", "is damaged"),
        ("--refresh_period 1 stray", "'stray' does not follow"),
    ],
)
def test_errors_name_their_cause(tmp_path, arguments, cause):
    (tmp_path / "id").write_text("nonsense")
    with socket.socket() as dead, socket.create_server(("127.0.0.1", 0)) as taken:
        dead.bind(("127.0.0.1", 0))
        values = {"dead": dead.getsockname()[1], "taken": taken.getsockname()[1], "damaged": tmp_path / "id"}
        with covey_dht(*LOOPBACK, *(word.format(**values) for word in arguments.split())) as process:
            output, errors = process.communicate()
    assert process.returncode != 0
    assert output == ""
    assert cause in errors
    assert "Traceback" not in errors
