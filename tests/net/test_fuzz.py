"""Whatever a parser is given, it returns a sound value or raises covey's own error."""

import contextlib

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.errors import AddressError, IdentityError, ProtocolError
from covey.net import Identity, Multiaddr, PeerID, frames
from covey.net.tcp.secure import Credentials, Handshake
from tests.utils.strategies import damaged

IDENTITY = Identity(bytes(32))
CREDENTIALS = Credentials(IDENTITY)
FILE = f"covey-identity 1\npeer {IDENTITY.peer_id}\nsecret {'00' * 32}\n".encode()
ADDRESSES = ["192.0.2.1:80", "[fe80::1%eth0]:1", "a.example:*", f"/dns4/a.example/tcp/1/p2p/{IDENTITY.peer_id}"]
BODY = msgspec.Raw(frames.encode([1, "two"]))
FRAMES = [
    frames.Hello(b"process", ("a:1",), b"link", False),
    frames.Refusal("other", "why"),
    frames.Post("topic", BODY),
    frames.Ping(1.5),
    frames.Open(1, "method"),
    frames.Item(1, True, BODY, False),
    frames.Credit(1, True, 5),
    frames.Abort(1, False, "why"),
]
ANY_FRAME = frames.LinkFrame | frames.Hello | frames.Welcome | frames.Refusal


def texts_near(*samples):
    return st.text() | damaged(*(sample.encode() for sample in samples)).map(lambda data: data.decode(errors="ignore"))


@settings(max_examples=300)
@given(damaged(*map(frames.encode, FRAMES)))
def test_frames(data):
    with contextlib.suppress(ProtocolError):
        encoded = frames.encode(frames.decode(data, ANY_FRAME))
        assert frames.encode(frames.decode(encoded, ANY_FRAME)) == encoded


@settings(max_examples=300)
@given(texts_near(*ADDRESSES))
def test_addresses(text):
    try:
        address = Multiaddr(text)
    except AddressError:
        return
    assert Multiaddr(str(address.with_peer(IDENTITY.peer_id))).with_peer(address.peer_id) == address
    assert address.host.encode("idna").decode() == address.host  # Or the resolver would raise.


@given(texts_near(str(IDENTITY.peer_id), str(IDENTITY.peer_id.derive(1))))
def test_peer_ids(text):
    with contextlib.suppress(AddressError):
        assert PeerID.from_base58(text).to_base58() == text


@given(damaged(FILE))
def test_identity_files(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.id"
    path.write_bytes(content)
    with contextlib.suppress(IdentityError):
        assert Identity.load_or_create(path).peer_id == IDENTITY.peer_id


@settings(max_examples=60)
@given(st.integers(0, 2), st.integers(0, 200), st.binary(max_size=40) | st.just(bytes(32)), st.booleans())
def test_handshakes(turn, position, junk, cut):
    dialler, listener = (Handshake(CREDENTIALS, dialler=role, version=1) for role in (True, False))
    steps = [
        (dialler.write_opening, listener.read_opening),
        (listener.write_identity, dialler.read_identity),
        (dialler.write_identity, listener.read_identity),
    ]
    changed = False
    with contextlib.suppress(ProtocolError):
        for step, (write, read) in enumerate(steps):
            message = original = write()
            if step == turn:
                message = message[:position] + junk + (b"" if cut else message[position + len(junk) :])
            changed |= message != original
            read(message)
        assert not changed
