"""Validators by themselves."""

import dataclasses
import math

import pydantic
import pydantic.v1
import pytest

from covey.dht import (
    DHT,
    DHTID,
    BytesWithPublicKey,
    CompositeValidator,
    DHTRecord,
    Ed25519SignatureValidator,
    RecordValidatorBase,
    RSASignatureValidator,
    SchemaValidator,
    owner_of,
    subkey_of,
)
from covey.dht.replays import REMEMBERED_SECONDS, ReplayMemory
from covey.dht.storage import Record
from covey.dht.validators import signatures
from covey.net import Identity
from covey.utils.crypto import RSAPrivateKey
from covey.utils.serialization import pack

OWNED = subkey_of(Identity().peer_id)


def record(key="key", value=1, subkey=None):
    return DHTRecord(DHTID.generate(key).to_bytes(20), pack(subkey), pack(value), 100.0, 10.0)


def signed(validator, plain):
    return plain.with_value(validator.sign_value(plain))


@pytest.fixture(scope="module", params=["rsa", "ed25519"])
def signers(request):
    if request.param == "rsa":
        return RSASignatureValidator(), RSASignatureValidator(RSAPrivateKey())
    return Ed25519SignatureValidator(Identity()), Ed25519SignatureValidator(Identity())


def test_a_signature_covers_every_field(signers):
    owner, other = signers
    plain = record(value=b"[signature:x][id-signature:x]", subkey=(owner.local_public_key, 0))
    good = signed(owner, plain)
    signatures._verified.clear()
    assert other.validate(good)
    assert other.strip_value(good) == plain.value
    for change in [
        {"key": bytes(20)},
        {"subkey": pack((owner.local_public_key, False))},
        {"value": b"\0" + good.value[1:]},
        {"value": good.value[:-1] + b"\n]"},
        {"value": plain.value},
        {"value": other.sign_value(plain)},
        {"expiration_time": 101.0},
        {"lifetime": 11.0},
    ]:
        assert not other.validate(dataclasses.replace(good, **change)), change


def test_a_subkey_needs_one_real_owner_or_none(signers):
    owner, other = signers
    mine = owner.local_public_key
    for subkey in (mine + other.local_public_key, other.local_public_key + mine, mine[:-1], mine[:20] + b"\xff]"):
        assert not owner.validate(signed(owner, record(subkey=subkey)))
        assert not owner.validate(record(value=b"[signature:][id-signature:]", subkey=subkey))
    unowned = record(value=b"[signature:x][id-signature:x]", subkey="anyone")
    assert owner.validate(unowned)
    assert owner.sign_value(unowned) == owner.strip_value(unowned) == unowned.value


def test_verifications_are_cached_within_a_bound(monkeypatch):
    validator, verified = Ed25519SignatureValidator(Identity()), []
    records = [signed(validator, record(value=value, subkey=validator.local_public_key)) for value in range(10)]
    monkeypatch.setattr(validator, "_verify", lambda *arguments: not verified.append(arguments))
    monkeypatch.setattr(signatures, "_verified", set())
    monkeypatch.setattr(signatures, "_MOST_VERIFIED", 4)
    assert all(validator.validate(each) and validator.validate(each) for each in records)
    assert len(verified) == 10
    assert len(signatures._verified) <= 4


def test_owner_of():
    peer = Identity().peer_id
    assert owner_of(subkey_of(peer)) == owner_of(("loss", subkey_of(peer).decode())) == peer
    assert owner_of("alice") is owner_of(b"[owner-id:\xff]") is owner_of(subkey_of(peer) + OWNED) is None


class Suffix(RecordValidatorBase):
    priority = 0

    def __init__(self, suffix, priority):
        self.suffix, self.priority = suffix, priority

    def validate(self, record):
        return record.value.endswith(self.suffix)

    def sign_value(self, record):
        return record.value + self.suffix

    def strip_value(self, record):
        return record.value.removesuffix(self.suffix)


def test_composition_goes_by_priority_and_is_unanimous():
    composite = CompositeValidator([Suffix(b"c", 5), CompositeValidator([Suffix(b"a", -1)]), Suffix(b"b", 0)])
    good = signed(composite, record())
    assert good.value == pack(1) + b"abc"
    assert composite.validate(good)
    assert composite.strip_value(good) == pack(1)
    assert not any(composite.validate(good.with_value(value)) for value in (b"bc", b"ac", b"ab", b"cba"))


def test_merged_signers_sign_once_for_each_of_their_keys():
    first, second = RSASignatureValidator(), RSASignatureValidator(RSAPrivateKey())
    composite = CompositeValidator([first, RSASignatureValidator(), second])
    for owner in (first, second):
        good = signed(composite, record(subkey=owner.local_public_key))
        assert good.value.count(b"[signature:") == 1
        assert composite.validate(good)


def test_what_is_not_a_validator_or_a_model_is_refused():
    with pytest.raises(TypeError, match="instance of RecordValidatorBase"):
        DHT(start=False, record_validators=[RSASignatureValidator])
    with pytest.raises(TypeError, match="model class"):
        SchemaValidator(dict)


@pytest.fixture(params=[pydantic, pydantic.v1], ids=["v2", "v1"])
def library(request):
    return request.param


def test_a_schema_governs_its_keys_without_coercion(library):
    class Progress(library.BaseModel):
        step: int
        note: str = ""

    class Schema(library.BaseModel):
        count: library.conint(ge=0) = library.Field(alias="Count")
        rate: float
        shape: list[int]
        names: dict[int, str]
        progress: dict[BytesWithPublicKey, Progress]

    validator = SchemaValidator(Schema, prefix="run")
    good = [("count", 3), ("rate", 1), ("rate", math.nan), ("shape", [1]), ("names", "a", 0), ("other", "x")]
    good += [("progress", {"step": 1}, OWNED), ("progress", {"step": 1}, RSASignatureValidator().local_public_key)]
    bad = [("count", value) for value in (-1, "3", 3.0, True, None)] + [("count", 3, "subkey"), ("rate", "1")]
    bad += [("shape", (1,)), ("shape", ["1"]), ("names", "a", "0"), ("names", "a", False), ("names", b"a", 0)]
    bad += [("progress", value, OWNED) for value in ({"step": "1"}, {"step": 1, "extra": 1}, {}, 1)]
    bad += [("progress", {"step": 1}, b"nobody"), ("progress", {OWNED: {"step": 1}})]
    assert [case for case in good + bad if validator.validate(record(f"run_{case[0]}", *case[1:]))] == good
    assert not validator.validate(record("run_count").with_value(b"\xc1"))


def test_merged_schemas_accept_what_either_does(library):
    def schema(allow_extra_keys=False, **fields):
        model = library.create_model("Schema", **{name: (kind, ...) for name, kind in fields.items()})
        return SchemaValidator(model, allow_extra_keys)

    merged = CompositeValidator([schema(a=int), schema(a=str, b=int)])
    cases = [record("a", 1), record("a", "x"), record("b", 1), record("b", "x"), record("c", 1)]
    assert list(map(merged.validate, cases)) == [True, True, True, False, False]
    merged.extend([schema(True, d=int)])
    assert list(map(merged.validate, cases)) == [True, True, True, False, True]


def test_replays_are_remembered_for_a_time_and_through_a_flood():
    memory, entry = ReplayMemory(capacity=16), Record(b"s", b"v", 5.0, 10.0, 10.0)
    memory.note(0, entry, 0, 10, "honest")
    assert memory.trim(0, entry, 9).remaining == 1
    memory.note(0, Record(b"s", b"v", 6.0, 10.0, 10.0), 0, 10, "flooder")
    for key in range(1, 100):
        memory.note(key, entry, 11, 1e9, "flooder")
    assert sum(memory.trim(key, entry, 1e9 + 12) is None for key in range(1, 100)) < 16
    assert memory.trim(0, entry, 9 + REMEMBERED_SECONDS) is None
    assert memory.trim(0, entry, 11 + REMEMBERED_SECONDS) == entry
