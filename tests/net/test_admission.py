"""Secrets, tokens and authorizers, on real connections."""

import asyncio
import logging
import os
import time
import unicodedata

import msgspec
import pytest

from covey.dht import DHTNode
from covey.errors import AddressError, AdmissionError, CredentialError
from covey.net import AccessToken, Authority, Identity, Invitation, Multiaddr, TokenAuthorizerBase, frames
from covey.net.auth.authorizer import AuthorizerGate
from covey.net.auth.gates import choose_gate
from covey.net.auth.shared_secret import SecretGate
from covey.net.auth.token_gate import TokenFileGate, TokenGate
from covey.net.auth.tokens import Token
from covey.net.links import admission
from covey.utils.crypto import RSAPrivateKey
from tests.net.support import BULK_ECHO, ECHO, assert_serves, link, until

SECRET, OTHER_SECRET = "correct horse battery", "incorrect horse battery"
DAY = 86_400


@pytest.fixture(autouse=True)
def quick_reviews(monkeypatch):
    monkeypatch.setattr(admission, "REVIEW_SECONDS", 0.01)


@pytest.fixture
def authority(tmp_path):
    return Authority.create(tmp_path / "authority")


@pytest.fixture
def pass_days(monkeypatch):
    now = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: now() + days * DAY)


async def holder(bench, authority, days=9, name="", path=None):
    identity = Identity()
    token = authority.issue(identity.peer_id, days * DAY, name)
    if path:
        path.write_text(str(token))
    return await bench.host(identity=identity, gate=TokenFileGate(path) if path else TokenGate(token))


async def assert_refused(stranger, member, reason, caplog):
    """Whoever dials, both learn why, and no link is left."""
    for dialler, listener in [(stranger, member), (member, stranger)]:
        caplog.clear()
        with pytest.raises(AdmissionError, match=reason):
            await link(dialler, listener)
        await until(lambda: not stranger.links and not member.links)
        [warning] = await until(lambda: [record for record in caplog.records if record.levelno == logging.WARNING])
        assert reason in warning.getMessage()


async def test_a_secret_admits_and_never_crosses_the_wire_or_a_log(bench, caplog):
    caplog.set_level(logging.DEBUG, "covey")
    server, client = [await bench.host(gate=SecretGate(SECRET)) for _ in range(2)]
    tap = await bench.proxy(server)
    found = await client.dial(tap.address)
    assert await found.call(BULK_ECHO, b"data") == b"data"
    assert SECRET.encode() not in tap.sent + tap.received + found.credential.proof
    assert SECRET not in caplog.text


@pytest.mark.parametrize(("secret", "reason"), [(None, "admission takes"), (OTHER_SECRET, "secrets differ")])
async def test_no_secret_or_a_wrong_one(bench, caplog, secret, reason):
    member, stranger = await bench.host(gate=SecretGate(SECRET)), await bench.host(gate=secret and SecretGate(secret))
    await assert_refused(stranger, member, reason, caplog)


async def test_a_stranger_gets_no_proof_and_no_service_and_cannot_reuse_a_proof(bench):
    identity = Identity()
    server, member = (
        await bench.host(gate=SecretGate(SECRET)),
        await bench.host(gate=SecretGate(SECRET), identity=identity),
    )
    await link(member, server)
    overheard = server.link_to(member.peer_id).credential
    await member.shutdown()
    for credential, is_data in [(overheard, False), (None, False), (None, True)]:
        peer = await bench.raw_peer(server, hello=False, identity=identity)
        peer.send(frames.Hello(b"", (), b"", is_data, credential), frames.Open(0, ECHO.name))
        assert isinstance(await peer.frames.get(), frames.Refusal)
        await peer.closed
        assert peer.frames.empty()


async def test_an_impostor_cannot_reflect_our_proof(bench):
    class Mirror(SecretGate):
        def objection(self, peer_id, proof, binding):
            self.prove = lambda _: proof

    with pytest.raises(AdmissionError, match="we do not admit"):
        await link(await bench.host(gate=SecretGate(SECRET)), await bench.host(gate=Mirror(OTHER_SECRET)))


async def test_unfit_tokens(bench, caplog, authority, tmp_path, pass_days):
    member, late = await holder(bench, authority), await holder(bench, authority, days=1, name="Ada")
    borrower = await bench.host(gate=TokenGate(late.gate.token))
    await assert_refused(borrower, member, "issued to another key", caplog)
    await assert_refused(await holder(bench, Authority.create(tmp_path)), member, "different authorities", caplog)
    await assert_refused(await bench.host(), member, "admission takes", caplog)
    forger = await holder(bench, authority, days=1)
    forger.gate.token = msgspec.structs.replace(forger.gate.token, expires=forger.gate.token.expires + DAY)
    await assert_refused(forger, member, "signature is wrong", caplog)
    pass_days(2)
    await assert_refused(late, member, "the token of Ada expired", caplog)


async def test_expiry_ends_open_connections_unless_the_file_is_renewed(bench, caplog, authority, tmp_path, pass_days):
    member, lapsing = await holder(bench, authority), await holder(bench, authority, days=1)
    renewing = await holder(bench, authority, days=1, path=tmp_path / "token")
    lost, kept = await link(lapsing, member), await link(renewing, member)
    fresh = authority.issue(renewing.peer_id, 5 * DAY)
    (tmp_path / "token").write_text(str(fresh), encoding="utf-16")
    await until(lambda: member.link_to(renewing.peer_id).credential.proof == frames.encode(fresh))
    pass_days(2)
    assert "expired" in str(await until(lambda: lost.error))
    assert "Refused peer" in caplog.text
    assert "does not admit us" in caplog.text
    assert await kept.call(ECHO, b"on") == b"on"


async def test_a_revocation_spreads_and_outlives_a_restart(bench, caplog, authority, tmp_path):
    near, far = await holder(bench, authority), await holder(bench, authority, path=tmp_path / "token")
    outcast = await holder(bench, authority)
    await link(near, far)
    lost = await link(outcast, far)

    stale, news = authority.revoke([]), authority.revoke([outcast.gate.token])
    forged = msgspec.structs.replace(news, number=news.number + 9, serials=(near.gate.token.serial,))
    identity = Identity()
    await link(await bench.host(identity=identity, gate=TokenGate(authority.sign(identity.peer_id, DAY), news)), near)
    assert "revoked" in str(await until(lambda: lost.error))
    assert not any(far.gate.learn(frames.encode(gossip)) for gossip in (stale, forged))

    await far.shutdown()
    restarted = await bench.host(identity=far.identity, gate=TokenFileGate(tmp_path / "token"))
    await assert_refused(outcast, restarted, "revoked", caplog)
    await assert_serves(restarted, near)


class Registrar(TokenAuthorizerBase):
    """As one is written for Hivemind."""

    def __init__(self, key, signer, valid):
        super().__init__(key)
        self.signer, self.valid, self.edition = signer, valid, "first"

    async def get_token(self):
        token = AccessToken(username="ada", public_key=self.local_public_key.to_bytes(), expiration_time=self.edition)
        token.signature = self.signer.sign(self.statement(token))
        return token

    def is_token_valid(self, token):
        is_signed = self.signer.get_public_key().verify(self.statement(token), token.signature)
        return is_signed and token.expiration_time in self.valid

    def does_token_need_refreshing(self, token):
        return token.expiration_time != self.edition

    @staticmethod
    def statement(token):
        return f"{token.username} {token.public_key} {token.expiration_time}".encode()


async def test_an_authorizer(bench, caplog):
    signer, valid = RSAPrivateKey(), {"first", "second"}
    registrars = [Registrar(key, signer, valid) for key in (None, None, None, RSAPrivateKey())]
    *_, lender, thief = registrars
    thief.get_token = lender.get_token
    server, renewing, lapsing, borrower = [await bench.host(gate=AuthorizerGate(each)) for each in registrars]
    await assert_refused(borrower, server, "issued to another key", caplog)

    kept, lost = await link(renewing, server), await link(lapsing, server)
    registrars[0].edition = registrars[1].edition = "second"
    await until(
        lambda: all(b"second" in end.credential.proof for end in (kept, lost, server.link_to(renewing.peer_id)))
    )
    valid.remove("first")
    assert "invalid or expired" in str(await until(lambda: lost.error))
    assert await kept.call(ECHO, b"on") == b"on"


async def test_a_token_renewed_during_a_dial_reaches_that_peer(bench, authority, tmp_path):
    member, renewing = await holder(bench, authority), await holder(bench, authority, path=tmp_path / "token")
    fresh = authority.issue(renewing.peer_id, DAY)

    async def renew_before_the_welcome(*_):
        (tmp_path / "token").write_text(str(fresh))
        await until(lambda: renewing.gate.token == fresh)

    member._table._judge = renew_before_the_welcome
    await link(renewing, member)
    await until(lambda: member.link_to(renewing.peer_id).credential.proof == frames.encode(fresh))


async def test_a_renewal_that_hangs_keeps_nobody_in(bench, authority, pass_days):
    member, is_hanging = await holder(bench, authority), asyncio.Event()

    async def hang():
        is_hanging.set()
        await asyncio.Event().wait()

    member.gate.renew = hang
    lost = await link(await holder(bench, authority, days=1), member)
    await is_hanging.wait()
    pass_days(2)
    assert "expired" in str(await until(lambda: lost.error))


async def test_files_are_still_found_from_another_working_folder(authority, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peer_id = Identity.load_or_create("key").peer_id
    (tmp_path / "token").write_text(str(authority.issue(peer_id, DAY)))
    async with await DHTNode.create(identity_path="key", token_path="token", peers_path="peers") as node:
        monkeypatch.chdir(authority.folder)
        (tmp_path / "token").write_text(str(fresh := authority.issue(peer_id, DAY)))
        await until(lambda: node.host.gate.token == fresh)
    assert (tmp_path / "peers").exists()


async def test_a_first_peer_is_warned_that_its_token_is_unfit(authority, tmp_path, caplog):
    (tmp_path / "token").write_text(str(authority.issue(Identity().peer_id, DAY)))
    async with await DHTNode.create(token_path=tmp_path / "token"):
        assert "will refuse this one: the token was issued to another key" in caplog.text


def test_a_token_that_cannot_be_recorded(authority):
    (authority.folder / "issued").touch()
    with pytest.raises(CredentialError, match="cannot record the token"):
        authority.issue(Identity().peer_id, DAY)


@pytest.mark.parametrize("name", ["/", "x" * 300])
def test_a_token_path_that_cannot_name_a_file(name, tmp_path):
    with pytest.raises(CredentialError, match="cannot use"):
        choose_gate(token_path=tmp_path / name)


@pytest.mark.posix("symbolic links")
def test_an_authoritys_folder_with_stray_files(authority):
    token = authority.issue(Identity().peer_id, DAY)
    (authority.folder / "issued" / f"._{token.serial.hex()}.token").write_bytes(b"\0\5\26\7")
    assert authority.issued() == [token]
    (authority.folder / "revoked").symlink_to(authority.folder / "authority.key" / "revoked")
    with pytest.raises(CredentialError, match="cannot record the revocation"):
        authority.revoke([token])


async def test_one_warning_on_a_public_address_without_admission(bench, caplog):
    await bench.host(announce_maddrs="192.168.0.2:1")
    await bench.host(announce_maddrs="peer.invalid:1", gate=SecretGate(SECRET))
    assert not caplog.records
    (await bench.host(announce_maddrs="peer.invalid:1")).announce([Multiaddr("other.invalid:1")])
    assert ["Anyone who can reach peer.invalid" in record.getMessage() for record in caplog.records] == [True]


def test_an_invitation_survives_a_chat_and_no_error_repeats_it():
    peer_id = Identity().peer_id
    addresses = [Multiaddr(host).with_peer(peer_id) for host in ("127.0.0.1:7", "10.0.0.1:7", "node.invalid:7")]
    invitation = Invitation.to(addresses, SECRET)
    text = str(invitation)
    assert invitation.addresses == (addresses[2], addresses[1])
    assert SECRET not in repr(invitation)
    for pasted in (f" '{text}'\r\n", f"{text[:50]}\n{text[50:]}", f"\ufeff`{text.upper()}`"):
        assert Invitation.parse(pasted) == invitation
    assert choose_gate(secret=f"To join this swarm, pass this line:\n  {text}\n").secret == SECRET
    for damaged, cause in [
        (text[:-3], "damaged"),
        (text[:40] + text[41:], "damaged"),
        (text.replace("-1-", "-2-"), "2"),
    ]:
        with pytest.raises(CredentialError, match=cause) as error:
            Invitation.parse(damaged)
        assert text[50:70] not in str(error.value)
    for misuse, cause in [
        (lambda: Multiaddr(text), "an invitation works only"),
        (lambda: Multiaddr(text.rpartition("-")[2]), "may be part of an invitation"),
        (lambda: Multiaddr(text.replace("-", "\N{NON-BREAKING HYPHEN}")), "may be part of an invitation"),
        (lambda: choose_gate(secret_path=text), "secret_path takes the name of a file"),
        (lambda: choose_gate(token_path=text), "token_path takes the name of a file"),
    ]:
        with pytest.raises((AddressError, CredentialError), match=cause) as error:
            misuse()
        assert text[50:70] not in str(error.value)


def test_format_version_1():
    invitation = Invitation.parse(
        "covey-invitation-1-spccmabebaareib3nit3ztvwuqwwfi5i2avg6dltmuzbk5y54jb2mowajcqywwo2fgi3ol3enzzs63tpm"
        "rss42loozqwy2lef52gg4bpg62wg33sojswg5banbxxe43febrgc5dumvzhtgp3tubq"
    )
    assert (invitation.secret, invitation.addresses[0].host) == (SECRET, "node.invalid")
    token = Token.parse(
        "covey-token-1-s3ccmabebaareib3nit3ztvwuqwwfi5i2avg6dltmuzbk5y54jb2mowajcqywwo2fhcebbicewqon74s3oeqyk"
        "emy7fj3cod73xcmecelk65jkyg72wxg7jijzqciiossvg5hwjhdjxaumckd5fmnc6zd6fw4jf767pe46oaxma4icaaaaaaaaaaaa"
        "amijqaeqeacerahnvcppgow2sc2yvdvdicu3ynonsteflxdxrehjr2ybekdc2z3iu2gqlemhhhonmuabf5byap"
    )
    assert (token.name, token.expires) == ("Ada", 2_000_000_000)


def test_where_a_secret_comes_from(tmp_path, monkeypatch, caplog):
    path, secret = tmp_path / "secret", "naïve but long enough"
    assert choose_gate() is None
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"):
        path.write_bytes(f" {secret}\r\n".encode(encoding))
        path.chmod(0o600)
        assert choose_gate(secret_path=path).secret == secret
    assert choose_gate(secret=unicodedata.normalize("NFD", secret)).secret == secret
    assert not caplog.records
    path.chmod(0o644)
    monkeypatch.setenv("COVEY_SECRET_PATH", str(path))
    assert choose_gate().secret == secret
    assert ("chmod 600" in caplog.text) == (os.name == "posix")
    assert choose_gate(SECRET).secret == choose_gate(secret=SECRET).secret == SECRET

    (tmp_path / "empty").touch()
    for options, cause in [
        ({"secret_path": tmp_path / "empty"}, "empty: it is empty"),
        ({"token_path": tmp_path / "empty"}, "this is no token: it is empty"),
        ({"secret": ""}, "at least 16"),
        ({"secret": SECRET, "secret_path": path}, "two different secrets"),
        ({"secret": SECRET, "token_path": path}, "only one"),
        ({"secret_path": tmp_path / "absent"}, "No such file"),
        ({"token_path": path}, "this is no token"),
    ]:
        with pytest.raises(CredentialError, match=cause):
            choose_gate(**options)
