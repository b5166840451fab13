"""Forged, replayed and ill-typed records, offered to nodes on loopback by a peer that checks nothing."""

import asyncio
import subprocess
import sys
import time

import msgspec
import pydantic
import pytest
from msgspec.structs import replace

from covey.averaging.membership.directory import Directory, Listing
from covey.averaging.membership.member import enlist
from covey.dht import DHT, DHTID, RecordValidatorBase, RSASignatureValidator, SchemaValidator, protocol
from covey.dht.storage import Record, Verdict
from covey.net.frames import encode
from covey.utils.serialization import pack, unpack
from tests.net.support import link, until

LATER = time.time() + 10_000
KEY = int(DHTID.generate("key"))


class Counts(pydantic.BaseModel):
    key: int


class Careless:
    """Sends any record, and answers every search with `records`."""

    def __init__(self, host):
        self.host, self.records = host, []
        host.serve(protocol.FIND, self._find)

    async def _find(self, request, caller):
        return protocol.Found([], [(self.records if request.with_records else [], []) for _ in request.keys])

    async def push(self, node, *records, to_cache=False):
        request = protocol.Store([(KEY.to_bytes(20), record) for record in records], to_cache)
        return await (await link(self.host, node.host)).call(protocol.STORE, request)


@pytest.fixture
async def careless(bench):
    return Careless(await bench.host())


def signed(owner, value, version=LATER, lifetime=100.0):
    return owner.protocol.local.guard.sign(KEY, Record(pack(owner.own_subkey), pack(value), version, *[lifetime] * 2))


def skip(seconds, *nodes):
    loop = asyncio.get_running_loop()
    for node in nodes:
        node._now = node.protocol._now = lambda: loop.time() + seconds


async def test_only_the_owner_writes_and_a_bare_node_enforces_it(join, careless):
    holder, owner, other = await join(), await join(client_mode=True), await join(client_mode=True)
    assert await other.store("key", "squatter", LATER + 1e6)
    assert await owner.store("key", "true", LATER, owner.own_subkey)
    assert not await other.store("key", "false", LATER + 1, owner.own_subkey)
    assert not await other.store("key", "plain", LATER + 2e6)

    true = signed(owner, "true")
    forged = [
        replace(true, version=LATER + 1),
        replace(true, value=pack("false"), version=LATER + 1),
        replace(true, lifetime=1e9),
        replace(true, subkey=b"\xc5\0" + true.subkey[1:], version=LATER + 1),  # The same bytes, with a longer header.
    ]
    assert unpack(forged[-1].subkey) == owner.own_subkey
    for to_cache in (False, True):
        assert await careless.push(holder, *forged, to_cache=to_cache) == [Verdict.INVALID] * 4
    await careless.push(holder, plain := Record(None, pack("plain"), LATER + 1, 100, 100), to_cache=True)
    careless.records = [*forged, plain]
    for node in (holder, owner, other):
        assert await node.get("key", latest=True) == ({owner.own_subkey: ("true", LATER)}, LATER)


async def test_a_forged_reply_is_neither_returned_nor_cached(join, careless):
    reader = await join(record_validators=[SchemaValidator(Counts)])
    await careless.push(reader)
    careless.records = [Record(None, pack("one"), LATER + 1, 100, 100)]
    assert await reader.get("key") is None
    assert not reader.protocol.cache.nbytes
    careless.records.append(Record(None, pack(1), LATER, 100, 100))
    assert await reader.get("key") == (1, LATER)


@pytest.mark.parametrize("how", ["pushed", "fetched"])
async def test_an_expired_entry_and_its_elders_stay_dead(join, careless, how):
    node = await join(cache_locally=False)
    owner = await join(client_mode=True)
    old, new = signed(owner, "old", LATER, lifetime=1000), signed(owner, "new", LATER + 1)
    await careless.push(node, old, to_cache=True)
    if how == "pushed":
        await careless.push(node, new)
    else:
        careless.records = [replace(new, remaining=1e9)]
    assert (await node.get("key", latest=True)).expiration_time == LATER + 1

    skip(101, node)
    careless.records = [old, new]
    for to_cache in (False, True):
        assert await careless.push(node, old, new, to_cache=to_cache) == [Verdict.STALE] * 2
    assert await node.get("key") is await node.get("key", latest=True) is None
    assert await careless.push(node, signed(owner, "newer", LATER + 2)) == [Verdict.STORED]


async def test_a_copy_with_its_life_understated_does_not_end_the_entry(join, careless):
    reader = await join()
    true = signed(await join(client_mode=True), "true")
    await careless.push(reader, replace(true, remaining=1.0), to_cache=True)
    skip(2, reader)
    careless.records = [true]
    assert (await reader.get("key")).expiration_time == LATER


async def test_ill_typed_records_are_refused_locally_and_when_handed_over(join, caplog):
    bare = await join()
    await bare.store_many(["key", "other"], ["one", 1], LATER)
    strict = await join(record_validators=[SchemaValidator(Counts)])
    await until(lambda: strict.protocol.storage.nbytes)
    assert strict.protocol.storage.keys(strict._now()) == [DHTID.generate("other")]
    assert not await strict.store("key", "two", LATER + 1)
    assert "fails a validator" in caplog.text
    assert await bare.get("key", latest=True) == ("one", LATER)


async def test_validators_added_later_apply_to_what_is_held(join):
    holder, reader, subkey = await join(), await join(client_mode=True), RSASignatureValidator().local_public_key
    await holder.store_many(["key", "key"], ["forged", "free"], LATER, [subkey, "anyone"])
    assert len((await reader.get("key")).value) == 2
    for node in (holder, reader):
        node.add_validators([RSASignatureValidator()])
        assert list((await node.get("key")).value) == ["anyone"]
    assert await reader.store("key", "true", LATER, subkey)
    assert (await holder.get("key")).value[subkey].value == "true"


@pytest.mark.parametrize("method", ["validate", "sign_value", "strip_value"])
async def test_a_validator_that_raises_refuses_only_that_record(join, caplog, method):
    class Fragile(RecordValidatorBase):
        def validate(self, record):
            return True

    fragile = Fragile()
    sound = getattr(fragile, method)
    setattr(fragile, method, lambda record: 1 / unpack(record.value) and sound(record))
    node, writer = await join(record_validators=[fragile]), await join(client_mode=True)
    assert await node.store_many("ab", [0, 1], LATER) == {"a": False, "b": True}
    assert await writer.store_many("cd", [0, 1], LATER) == {"c": method == "sign_value", "d": True}
    assert caplog.text.count("validator raised") == 1


async def test_a_directory_lists_only_members_that_signed_for_themselves(join):
    honest, other = await join(), await join()
    member = enlist(honest.host, "run", client_mode=None)
    directory = Directory(honest, "key", member)
    await directory.write(100, priority=1.0)
    false = encode(Listing(member, 2.0, msgspec.Raw(encode(None))))
    for subkey in (other.own_subkey + b"0", "anyone"):
        assert await other.store_records([(KEY, Record(pack(subkey), false, LATER, 100, 100))]) == [True]
    assert [(listing.member, listing.priority) for listing, _ in await directory.read()] == [(member, 1.0)]


@pytest.mark.parametrize("pause", [0, 200])
async def test_a_member_is_listed_again_after_its_clock_was_set_back(join, pause):
    holder, node = await join(), await join(client_mode=True)
    member = enlist(node.host, "run", client_mode=None)
    await Directory(node, "key", member).write(100, priority=1.0)
    skip(pause, holder, node)
    node.wall_clock = lambda: 0.0
    await (directory := Directory(node, "key", member)).write(100, priority=2.0)
    assert [listing.priority for listing, _ in await directory.read()] == [2.0]


def test_the_blocking_interface():
    dht = DHT(start=False, record_validators=iter([SchemaValidator(Counts)]))
    with pytest.raises(RuntimeError):
        dht.add_validators([])
    with dht:
        assert not dht.store("key", "one", LATER)
        dht.add_validators([rsa := RSASignatureValidator()])
        assert dht.store("both", 1, LATER, subkey := (rsa.local_public_key, dht.own_subkey))
        assert dht.get("both").value == {subkey: (1, LATER)}


def test_the_command_loads_without_pydantic():
    code = "import sys, covey.cli.dht; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
