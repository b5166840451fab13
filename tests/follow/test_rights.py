"""A peer that is admitted only to follow, in swarms with a secret and with tokens."""

import asyncio
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import covey
from covey.averaging.membership.roster import Here
from covey.dht.protocol import STORE, Store
from covey.errors import AdmissionError, MismatchError, ProtocolError, RemoteError
from covey.net import Authority, Identity, Invitation, Method
from covey.net.auth.attestation import Attestation
from covey.net.auth.tokens import Token
from covey.net.frames import encode
from covey.run.background import control
from covey.run.background.control import Milestone, Milestones, read_milestones
from tests.cli.test_runs import run
from tests.optim.helpers import Peer, assert_identical, mlp, weights_of

SECRET = "a secret of this test's own"


@pytest.fixture(params=["secret", "token"])
def join(request, swarm, tmp_path):
    """Each DHT has its `arguments` for the command line."""
    authority, first = Authority.create(tmp_path / "authority"), []

    def join(*, only_follows=False):
        path = tmp_path / f"{len(first)}"
        if request.param == "token":
            peer = Identity.load_or_create(identity := path.with_suffix(".id")).peer_id
            flags = ["--follower"] * only_follows
            path.write_text(run("auth", "issue", peer, "--authority", authority.folder, *flags))
            options = {"token_path": path, "identity_path": identity}
        else:
            path.write_text(first[0].get_invitation() if first else SECRET)
            path.write_text(run("auth", "follower", path) if only_follows else path.read_text())
            options = {"secret_path": path}
        first.append(dht := swarm(**options))
        dht.arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
        return dht

    return join


def on(dht, work):
    return dht.run_coroutine(lambda _, node: work(node))


def test_it_follows_feeds_others_and_sends_rollouts(join):
    trainer = Peer(join())
    trainer.train_until(1)
    queue, followers = (
        trainer.opt.rollouts(),
        [covey.Follower(join(only_follows=True), "run", mlp(1)) for _ in range(2)],
    )
    for follower in followers:
        assert follower.sync() == 1
        assert_identical(weights_of(trainer.model), weights_of(follower.model))
    assert followers[0].dht.node.host.link_to(followers[1].dht.peer_id).only_follows
    assert not trainer.opt.dht.node.protocol.table.contacts
    followers[0].put("hello")
    assert queue.get().data == "hello"


def test_it_exports_the_weights(join, tmp_path):
    trainer, dht = Peer(join()), join(only_follows=True)
    trainer.train_until(1)
    dht.shutdown()
    where = "--initial_peers", trainer.opt.dht.get_visible_maddrs()[0], *dht.arguments
    assert "Wrote 4 tensors of epoch 1" in run("export", tmp_path / "model.safetensors", *where)
    assert_identical(dict(weights_of(trainer.model)), safetensors.torch.load_file(tmp_path / "model.safetensors"))


def test_it_takes_none_of_the_members_room_for_followers_and_is_nobodys_relay(join):
    member, first, second = Peer(join()).opt.dht, join(only_follows=True), join(only_follows=True)
    for dht, dtype in [(first, torch.float16), (first, torch.bfloat16), (second, torch.float32)]:
        covey.Follower(dht, "run", dtype=dtype)
    for dht, cause in [(first, "this peer already holds the weights in 2"), (second, "already hold the weights in 3")]:
        with pytest.raises(MismatchError, match=cause):
            covey.Follower(dht, "run", dtype=torch.float64)
    for dht, dtype in [(member, None), (member, torch.float64), (first, torch.float64)]:
        assert len(list(covey.Follower(dht, "run", dtype=dtype).named_tensors())) == 4
    assert not member.node.host.known_peers.dialable()


def test_followers_go_on_once_their_trainers_token_is_renewed(swarm, tmp_path, monkeypatch):
    authority = Authority.create(tmp_path / "authority")

    def issue(name, seconds):
        peer = Identity.load_or_create(identity := tmp_path / f"{name}.id").peer_id
        (tmp_path / name).write_text(str(authority.issue(peer, seconds)))
        return {"token_path": tmp_path / name, "identity_path": identity}

    trainer = Peer(dht := swarm(**issue("trainer", 1000)))
    covey.Follower(swarm(**issue("early", 9000)), "run", mlp(1))
    issue("trainer", 9000)
    on(dht, lambda node: node.host.gate.renew())
    monkeypatch.setattr("covey.net.auth.token_gate.time", SimpleNamespace(time=lambda: time.time() + 2000))
    late = covey.Follower(swarm(**issue("late", 9000)), "run", mlp(1))
    late.sync()
    assert_identical(weights_of(trainer.model), weights_of(late.model))


def test_it_is_told_what_it_may_not_do(join, tmp_path):
    trainer, dht = Peer(join()), join(only_follows=True)
    with pytest.raises(AdmissionError, match="only to follow runs and to send rollouts, not to train"):
        Peer(dht)
    with pytest.raises(AdmissionError, match="not to write to the DHT"):
        dht.store("key", 1, covey.get_dht_time() + 60)
    dht.shutdown()
    where = "--initial_peers", trainer.opt.dht.get_visible_maddrs()[0], "--run_id", "run", *dht.arguments
    for command in (("stop", "--output", tmp_path), ("change", "lr=1")):
        with pytest.raises(AdmissionError, match=f"not to {command[0]} one"):
            run(*command, *where)
    with pytest.raises(AdmissionError, match="not to ask a run's peers"):
        run("status", *where)


def test_members_enforce_that_whatever_its_program_does(join):
    trainer, dht = Peer(member := join()), join(only_follows=True)
    roster, host = trainer.opt._peer.service.membership.roster, dht.node.host
    for method, request in [(STORE, Store([], False)), (control._end("run", roster.me), 0)]:
        with pytest.raises(RemoteError, match="admitted only to follow"):
            on(dht, lambda _, method=method, request=request: host.call(member.peer_id, method, request))

    async def ask_for_a_seat(node):
        link, bounced = host.link_to(member.peer_id), asyncio.get_running_loop().create_future()
        link.watch(topic := roster._topic(roster.me), bounced.set_result)
        link.post(topic, Here(roster.me, b"", encode(None), True))
        await bounced

    on(dht, ask_for_a_seat)
    with pytest.raises(AdmissionError, match="may not answer that"):
        on(member, lambda node: node.host.call(dht.peer_id, Method("run/export/state/0", int, int), 0))
    trainer.train_until(1)
    assert not trainer.opt.finished


def test_only_a_members_signature_counts(join):
    member, follower = join(), join(only_follows=True)
    for signer, epoch in [(follower, 9), (member, 5)]:
        host, key = signer.node.host, "run.milestones"
        signed = Attestation.of(encode(Milestones(Milestone(0, epoch))), key, host.identity, host.gate)
        member.store(key, encode(signed), covey.get_dht_time() + 60, subkey=epoch)
    member.store(key, encode(Milestones(Milestone(0, 7))), covey.get_dht_time() + 60, subkey=7)
    for reader in (member, follower):
        assert on(reader, lambda node: read_milestones(node, "run")).declared == (0, 5)
    with pytest.raises(ProtocolError, match="signature is wrong"):
        signed.checked("another purpose", host.gate)
    borrowed = Attestation.of(b"weights", key, follower.node.host.identity, None)
    with pytest.raises(ProtocolError, match="has no right to"):
        Attestation(borrowed.body, borrowed.signer, signed.certificate, borrowed.signature).checked(key, host.gate)


def test_a_followers_credentials_cannot_be_made_a_members(tmp_path):
    token = Authority.create(tmp_path).sign(Identity().peer_id, 60, only_follows=True)
    assert Token.parse(str(token)).only_follows
    assert not Token(**{name: getattr(token, name) for name in Token.__struct_fields__[:-1]}).is_genuine()
    invitation = Invitation((covey.Multiaddr("127.0.0.1:1").with_peer(Identity().peer_id),), SECRET).for_followers()
    assert SECRET not in invitation.secret
    assert Invitation.parse(str(invitation)).for_followers() == invitation
