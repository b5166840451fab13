"""Gensyn's genrl, whose communication backend runs unchanged on the adapters."""

import contextlib
import importlib
import random
import subprocess
import sys

import pytest

from covey.compat.hivemind import node
from tests.support import together

REQUIREMENTS = "gensyn-genrl==0.3.0", "msgpack==1.1.2"  # The backend needs no more, and genrl's own list has Hivemind.
MiB = 1 << 20


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genrl")
    flags = ["--no-deps", "--no-compile", "--only-binary", ":all:", "--retries", "1", "--timeout", "15", "--target"]
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "install", *flags, folder, *REQUIREMENTS], capture_output=True, text=True
    )
    if pip.returncode and ("(from versions: none)" in pip.stderr or "No module named pip" in pip.stderr):
        pytest.skip(f"cannot install genrl from a package index: {pip.stderr.strip().splitlines()[-1]}")
    assert not pip.returncode, pip.stderr
    return folder


@pytest.fixture
def backends(hivemind, installed, monkeypatch):
    """Three peers, of which the first is the bootstrap."""
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setenv("HIVEMIND_WORLD_SIZE", "3")
    monkeypatch.delenv("LAMBDA", raising=False)
    tcp_only = node.tcp_only

    def on_loopback(name, addresses):  # genrl always asks for every interface.
        return tcp_only(name, addresses and [str(address).replace("0.0.0.0", "127.0.0.1") for address in addresses])

    monkeypatch.setattr(node, "tcp_only", on_loopback)
    earlier, made = set(sys.modules), []
    module = importlib.import_module("genrl.communication.hivemind.hivemind_backend")
    with contextlib.ExitStack() as dhts:
        for rank in range(3):
            module.HivemindRendezvouz.init(is_master=not rank)
            peers = made[0].dht.get_visible_maddrs() if made else None
            made.append(module.HivemindBackend(peers, timeout=60, disable_caching=rank == 2, get_retries=1))
            dhts.enter_context(made[-1].dht)
        yield made
    for name in set(sys.modules) - earlier:
        if name.partition(".")[0] in ("genrl", "msgpack"):
            del sys.modules[name]


def test_peers_gather_12_mib_of_rollouts_under_one_key(backends):
    from genrl.communication import Payload
    from genrl.state import WorldState

    rollouts = {
        backend.get_id(): Payload(WorldState({"question": rank}, None, None), [random.Random(rank).randbytes(4 * MiB)])
        for rank, backend in enumerate(backends)
    }
    gathered = together(lambda backend: backend.all_gather_object(rollouts[backend.get_id()]), backends)
    assert [each == rollouts for each in gathered] == [True, True, True]  # A failure must not print them.


def test_one_peer_puts_12_mib_which_outlive_it(backends):
    *readers, writer = backends
    assert readers[0].get(b"problems") == {}
    problems = {"text": "?" * 12 * MiB}
    writer.put(problems, b"problems")
    expected = {writer.get_id(): problems}
    writer.dht.shutdown()
    assert [reader.get(b"problems") == expected for reader in readers] == [True, True]
