"""No command admits strangers from the network without `--public`."""

import contextlib
import subprocess

import pytest
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.cli.access import choose_access
from covey.errors import AdmissionError, CredentialError
from covey.net import Identity, Invitation, Multiaddr
from tests.support import Child

SECRET = "correct horse battery"
HERE, ELSEWHERE = "127.0.0.1:1", "192.0.2.7:1"  # Neither is dialled.

# A command listens as it would for a user, but it tells only of loopback, so all connections stay there.
PROGRAM = """
import runpy, sys, covey.net.tcp.transport
covey.net.tcp.transport.local_hosts = lambda family: ["127.0.0.1"]
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
EXPERT = "--num_experts 1 --hidden_dim 2 --optimizer none"
COMMANDS = [
    "covey dht",
    "covey monitor --run_id run --port 0",
    f"covey server {EXPERT}",
    "covey bench",
    "covey.compat hivemind-dht",
    f"covey.compat hivemind-server {EXPERT} --host_maddrs /ip4/0.0.0.0/tcp/0 /ip4/0.0.0.0/udp/0/quic",
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@contextlib.contextmanager
def started(command):
    """Yield the invitation or the address that it prints."""
    with Child("-c", PROGRAM, *command.split(), stderr=subprocess.STDOUT) as node:
        yield next(word for line in node.stdout for word in line.split() if word.startswith(("covey-inv", "/ip4/")))


def join(initial_peers):
    covey.DHT(initial_peers, start=True, client_mode=True).shutdown()


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[1])
def test_a_bare_command_admits_only_by_its_invitation(command):
    with started(command) as invitation:
        join(invitation)
        with pytest.raises(AdmissionError):
            join(Invitation.parse(invitation).addresses)


def test_a_second_node_leaves_the_first_ones_invitation_valid_even_over_a_kill(home):
    with started("covey dht") as invitation:
        error = CliRunner().invoke(app, ["dht"]).exception
        assert "another node is running" in str(error)
        with started(f"covey dht --initial_peers {invitation}") as address:
            with pytest.raises(AdmissionError):
                join(address)
            join([address, Invitation.parse(invitation)])
    with started("covey dht") as again:
        assert again == invitation
        join(invitation)


def test_a_public_node_admits_anyone_and_keeps_nothing(home):
    with started("covey dht --public") as address:
        join(Multiaddr(address))
    assert not list(home.iterdir())


def outcome(peers=(), public=False, private=False, **options):
    with choose_access(peers, options, public=public, private=private) as access:
        return access.options["host_maddrs"][0].host, bool(access.secret)


def test_only_a_node_that_strangers_could_reach_needs_a_secret(monkeypatch):
    assert outcome(host_maddrs=HERE) == ("127.0.0.1", False)
    assert outcome(host_maddrs=HERE, private=True) == ("127.0.0.1", True)
    assert outcome(host_maddrs=HERE, announce_maddrs=ELSEWHERE) == ("127.0.0.1", True)
    assert outcome(host_maddrs=[HERE, "[::]:0"]) == ("127.0.0.1", True)
    monkeypatch.setenv("COVEY_SECRET", SECRET)
    assert outcome() == outcome([ELSEWHERE]) == ("0.0.0.0", False)  # It has one.
    with pytest.raises(CredentialError, match="--public admits anyone"):
        outcome(public=True)


def test_joining_by_plain_addresses_opens_no_swarm_further():
    assert outcome([HERE]) == outcome([ELSEWHERE], host_maddrs=HERE) == ("127.0.0.1", False)
    assert outcome([HERE], public=True) == outcome([ELSEWHERE], client_mode=True) == ("0.0.0.0", False)
    for peers, options in [([ELSEWHERE], {}), ([HERE], {"host_maddrs": "0.0.0.0:0"})]:
        with pytest.raises(CredentialError, match="or pass --public"):
            outcome(peers, **options)


def test_each_listener_gets_its_own_port_back():
    options, peer = {"host_maddrs": ["0.0.0.0:0", "[::]:0"]}, Identity().peer_id
    with choose_access([], options, public=False) as access:
        access.ways_in([Multiaddr(text).with_peer(peer) for text in ("192.0.2.7:4004", "[2001:db8::7]:6006")])
    with choose_access([], options, public=False) as access:
        assert [address.port for address in access.options["host_maddrs"]] == [4004, 6006]


def test_a_folder_that_cannot_be_made_is_named(home):
    (home / ".covey").touch()
    with pytest.raises(CredentialError, match=r"cannot keep an invitation in .*private-node.*another --folder"):
        outcome()
