"""`covey dht --private`, `covey auth` and `covey doctor`, as a user runs them."""

import contextlib
import os
import socket
import stat
import subprocess

import pytest
import torch
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.errors import AddressError, AdmissionError, CredentialError, UnreachableError
from covey.net import Host, Identity, Invitation, Limits, speed_test
from covey.net.tcp.transport import TcpTransport
from tests.support import Child, eventually, together

SECRET = "correct horse battery"
STEPS = ["name", "TCP", "handshake", "version", "admission", "dial-back", "relay", "delay", "bandwidth"]


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@contextlib.contextmanager
def private_node(folder):
    words = "-m", "covey", "dht", "--private", "--folder", folder, "--host_maddrs", "127.0.0.1:0"
    with Child(*words, stderr=subprocess.PIPE) as node:
        assert "initial_peers" in node.stdout.readline()
        invitation = node.stdout.readline().strip()
        yield invitation
        node.terminate()
        _, log = node.communicate()
    assert Invitation.parse(invitation).secret not in log


@pytest.mark.posix("signals between processes")
def test_a_private_node_admits_by_invitation_and_keeps_it_over_a_restart(tmp_path):
    with contextlib.ExitStack() as stack:
        with private_node(tmp_path) as invitation:
            dhts = [stack.enter_context(covey.DHT(invitation, start=True)) for _ in range(2)]
            options = {"start": True, "prefix": "private", "target_group_size": 2}
            averagers = [covey.DecentralizedAverager([torch.ones(1)], dht, **options) for dht in dhts]
            assert [len(members) for members in together(lambda averager: averager.step(), averagers)] == [2, 2]
            with pytest.raises(AdmissionError, match="pass the swarm's invitation"):
                covey.DHT(Invitation.parse(invitation).addresses, start=True, wait_for_swarm=600)
        assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("identity", "invitation")} == {0o600}
        assert str(dhts[0].peer_id) in (tmp_path / "peers").read_text()

        early = covey.DHT(invitation, start=True, await_ready=False, wait_for_swarm=600)
        stack.callback(early.shutdown)
        with private_node(tmp_path) as second:
            assert second == invitation
            assert dhts[0].store("key", "value", covey.get_dht_time() + 600)
            assert eventually(lambda: early.get("key", latest=True)).value == "value"


def test_remembered_peers_stand_in_for_a_bootstrap_node_that_has_gone(swarm, tmp_path):
    bootstrap, other = swarm(), swarm()
    addresses, path = bootstrap.get_visible_maddrs(), tmp_path / "peers"
    covey.DHT(addresses, start=True, peers_path=path).shutdown()
    bootstrap.shutdown()
    other.store("key", "value", covey.get_dht_time() + 600)
    with covey.DHT(addresses, start=True, peers_path=path) as returned:
        assert returned.get("key").value == "value"
    path.write_text(path.read_text()[:-9])
    with pytest.raises(AddressError, match=r"cannot read the peers in .*peers: malformed address"):
        covey.DHT(start=True, peers_path=path)
    path.write_text("my notes")
    with pytest.raises(AddressError, match="no file of peers"):
        covey.DHT(start=True, peers_path=path)
    assert path.read_text() == "my notes"


def test_an_authority_from_start_to_revocation(tmp_path):
    at = "--authority", tmp_path / "authority"

    def enrol(name):
        key, token = tmp_path / f"{name}.key", tmp_path / f"{name}.token"
        peer_id = run("auth", "id", key).stdout
        token.write_text(run("auth", "issue", peer_id, "--name", name, "--valid_for", "1.5h", *at).stdout)
        return {"identity_path": key, "token_path": token}

    with pytest.raises(CredentialError, match="covey auth create"):
        run("auth", "show", *at)
    run("auth", "create", *at)
    with pytest.raises(CredentialError, match="already"):
        run("auth", "create", *at)
    if os.name == "posix":
        assert stat.S_IMODE((tmp_path / "authority/authority.key").stat().st_mode) == 0o600
    assert run("auth", "issue", Identity().peer_id, "--valid_for", "soon", *at).exit_code == 2

    ada = enrol("ada")
    with covey.DHT(start=True, **enrol("node")) as node, covey.DHT(node.get_visible_maddrs(), start=True, **ada) as dht:
        assert f"{dht.peer_id}  valid" in run("auth", "show", ada["token_path"], *at).stdout
        with pytest.raises(CredentialError, match="no token is known as 'bob'"):
            run("auth", "revoke", "bob", *at)
        assert "No peer knows" in run("auth", "revoke", "ada", *at).stderr
        assert f"{dht.peer_id}  revoked" in run("auth", "show", ada["token_path"], *at).stdout
        assert node.node.host.link_to(dht.peer_id)
        assert "Told peer" in run("auth", "revoke", "--tell", node.get_visible_maddrs()[0], *at).stdout
        assert not node.node.host.link_to(dht.peer_id)
        with pytest.raises(AdmissionError, match="the token of ada has been revoked"):
            covey.DHT(node.get_visible_maddrs(), start=True, **ada)
    states = {line.split()[-1]: line.split()[2] for line in run("auth", "show", *at).stdout.splitlines()}
    assert states == {"ada": "revoked", "node": "valid"}


def examine(address):
    """Return each step's outcome, and the last step's words."""
    result = run("doctor", address, "--host_maddrs", "127.0.0.1:0")
    _, *lines, _ = result.stdout.partition("Checking the device")[0].splitlines()
    assert result.exit_code == ("FAILED" in lines[-1])
    return {line.split()[1]: line.split()[0] for line in lines}, lines[-1][23:]


def test_the_doctor_finds_nothing_wrong(monkeypatch):
    monkeypatch.setattr(speed_test, "_LONGEST_SECONDS", 0.01)
    with covey.DHT(start=True, secret=SECRET) as dht:
        outcomes, last_words = examine(dht.get_invitation())
    assert list(outcomes.items()) == [(step, "ok") for step in STEPS]
    assert float(last_words.split()[0].replace(",", "")) > 0


@pytest.mark.parametrize("step", STEPS[:5])
def test_the_doctor_stops_where_the_library_does_and_says_the_same(step, monkeypatch):
    def no_such_name(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    async def other_version(dht, node):
        identity = Identity()
        return await Host.create(identity=identity, transport=TcpTransport(identity, Limits(), version=1))

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    with covey.DHT(start=True, secret=SECRET) as dht, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        own, old = dht.get_visible_maddrs()[0], dht.run_coroutine(other_version)
        addresses = ["swarm.invalid:1", own.with_port(closed.getsockname()[1]), own.with_peer(old.peer_id)]
        address = [*addresses, old.addresses[0], own][STEPS.index(step)]
        outcomes, last_words = examine(address)
        with pytest.raises(UnreachableError) as error:
            covey.DHT(address, start=True)
        dht.run_coroutine(lambda *_: old.shutdown())
    assert outcomes == dict.fromkeys(STEPS[: STEPS.index(step)], "ok") | {step: "FAILED"}
    assert last_words in str(error.value)
