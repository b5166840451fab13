import os
import pickle
import stat

import pytest

from covey.errors import AddressError, IdentityError
from covey.net import Identity, PeerID
from tests.support import together

# RFC 8032, section 7.1, test 1.
SECRET = "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60"
PUBLIC = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a"
SIGNATURE = (
    "e5564300c360ac729086e2cc806e828a84877f1eb8e5d974d873e06522490155"
    "5fb8821590a33bacc61e39701cf9b46bd25bf5f0595bbe24655141438e7a100b"
)
KNOWN = Identity(bytes.fromhex(SECRET))
TEXT = f"covey-identity 1\npeer {KNOWN.peer_id}\nsecret {SECRET}\n"


def test_keys_and_signatures_match_the_rfc():
    assert KNOWN.peer_id.to_bytes().hex() == "002408011220" + PUBLIC
    assert KNOWN.sign(b"").hex() == SIGNATURE
    assert KNOWN.peer_id.has_signed(b"", bytes.fromhex(SIGNATURE))
    assert not KNOWN.peer_id.has_signed(b"x", bytes.fromhex(SIGNATURE))
    assert not KNOWN.peer_id.has_signed(b"", b"short")
    assert not Identity().peer_id.has_signed(b"", bytes.fromhex(SIGNATURE))


def test_peer_ids_look_like_libp2p_ones():
    assert str(KNOWN.peer_id).startswith("12D3KooW")
    assert len(str(KNOWN.peer_id)) == 52
    assert str(KNOWN.peer_id.derive(1)).startswith("Qm")


def test_peer_ids_are_ordered_and_hashed_by_their_bytes():
    ids = [Identity().peer_id for _ in range(20)]
    copies = [PeerID.from_base58(peer_id.to_base58()) for peer_id in ids]
    assert copies == ids == pickle.loads(pickle.dumps(ids))
    assert len({*ids, *copies}) == 20
    assert sorted(ids) == sorted(ids, key=PeerID.to_bytes)
    assert ids[0] != ids[0].to_bytes()


def test_derived_ids_are_distinct_and_cannot_sign():
    peer_id = KNOWN.peer_id
    assert peer_id.derive(0) == peer_id
    assert len({peer_id.derive(index) for index in range(5)}) == 5
    assert not peer_id.derive(1).has_signed(b"", KNOWN.sign(b""))


@pytest.mark.parametrize("text", ["", "0OIl", str(KNOWN.peer_id)[:-1], f"{KNOWN.peer_id}a", f"1{KNOWN.peer_id}"])
def test_malformed_peer_ids(text):
    with pytest.raises(AddressError, match="not a peer ID"):
        PeerID.from_base58(text)


def test_a_missing_file_is_created_private_and_then_kept(tmp_path):
    path = tmp_path / "new" / "peer.id"
    first = Identity.load_or_create(path)
    assert Identity.load_or_create(str(path)).peer_id == first.peer_id
    if os.name == "posix":
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert os.listdir(path.parent) == ["peer.id"]
    assert path.read_text().startswith(f"covey-identity 1\npeer {first.peer_id}\nsecret ")


def test_racing_creators_agree(tmp_path):
    assert len({identity.peer_id for identity in together(Identity.load_or_create, [tmp_path / "id"] * 8)}) == 1


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), TEXT.strip(), TEXT.replace("\n", " \n\n")])
def test_a_file_survives_editors(tmp_path, text, encoding):
    (tmp_path / "id").write_bytes(text.encode(encoding))
    assert Identity.load_or_create(tmp_path / "id").peer_id == KNOWN.peer_id


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("-----BEGIN PRIVATE KEY-----", "does not start with"),
        (TEXT[:-9], "not 64 hexadecimal digits"),
        (TEXT.replace("9d61", "9d62"), "does not belong"),
        (TEXT[:60], "should hold"),
        (TEXT * 2, "should hold"),
        (TEXT.replace("identity 1", "identity 2"), "version 2; upgrade"),
    ],
)
def test_a_damaged_file_is_explained_and_left_alone(tmp_path, text, cause):
    path = tmp_path / "id"
    path.write_text(text)
    with pytest.raises(IdentityError, match=cause) as caught:
        Identity.load_or_create(path)
    assert str(path) in str(caught.value)
    assert SECRET[4:40] not in str(caught.value)
    assert path.read_text() == text


def test_unusable_paths(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(IdentityError, match="Is a directory"):
        Identity.load_or_create(tmp_path)
    with pytest.raises(IdentityError, match="not a directory"):
        Identity.load_or_create(tmp_path / "file" / "id")


@pytest.mark.posix("symbolic links")
def test_a_broken_link_is_not_replaced_by_a_new_identity(tmp_path):
    (tmp_path / "id").symlink_to(tmp_path / "unmounted" / "id")
    with pytest.raises(IdentityError, match="No such file"):
        Identity.load_or_create(tmp_path / "id")
    assert (tmp_path / "id").is_symlink()


def test_an_unreadable_file(tmp_path, monkeypatch):
    def deny(*args):  # File modes would not stop root.
        raise PermissionError(13, "Permission denied")

    (tmp_path / "id").write_text(TEXT)
    monkeypatch.setattr(type(tmp_path), "open", deny)
    with pytest.raises(IdentityError, match="Permission denied"):
        Identity.load_or_create(tmp_path / "id")
