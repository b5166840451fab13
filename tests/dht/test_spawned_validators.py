"""Validators and keys that a program hands to a process that it starts."""

import pickle
import subprocess
import sys

import pydantic
import pytest

from covey.dht import DHTID, BytesWithPublicKey, CompositeValidator, DHTRecord, RSASignatureValidator, SchemaValidator
from covey.utils.crypto import RSAPrivateKey
from covey.utils.serialization import pack


class Scores(pydantic.BaseModel):
    scores: dict[BytesWithPublicKey, int]


def record(key, subkey, value):
    return DHTRecord(bytes(DHTID.generate(key)), pack(subkey), pack(value), 1.0)


def test_another_process_signs_with_all_of_a_validators_keys():
    first, second = RSASignatureValidator(), RSASignatureValidator(RSAPrivateKey())
    records = [record("scores", each.local_public_key, 1) for each in (first, second)]
    program = (
        "import pickle, sys; validator, records = pickle.load(sys.stdin.buffer);"
        "pickle.dump([each.with_value(validator.sign_value(each)) for each in records], sys.stdout.buffer)"
    )
    given = pickle.dumps((CompositeValidator([first, second]), records))
    signed = pickle.loads(subprocess.check_output([sys.executable, "-c", program], input=given))
    assert [RSASignatureValidator().validate(each) for each in [*signed, *records]] == [True, True, False, False]


def test_merged_schemas_survive_a_pickle():
    merged = CompositeValidator([SchemaValidator(Scores, False), SchemaValidator(Scores, False, prefix="run")])
    twin, owner = pickle.loads(pickle.dumps(merged)), RSASignatureValidator().local_public_key
    cases = [("scores", owner, 1), ("run_scores", owner, 1), ("scores", owner, "1"), ("other", owner, 1)]
    assert [twin.validate(record(*case)) for case in cases] == [True, True, False, False]


def test_keys_survive_a_pickle():
    key = RSAPrivateKey.process_wide()
    private, public = pickle.loads(pickle.dumps((key, key.get_public_key())))
    assert public.verify(b"data", private.sign(b"data"))
    assert public.to_bytes() == key.get_public_key().to_bytes()
    with pytest.raises(ValueError, match="deserialize"):
        RSAPrivateKey.from_bytes(key.to_bytes()[:-9])
