"""Who serves which experts. Under each prefix, every server signs one entry with the coordinates that it has next."""

import asyncio
import collections
import logging
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from covey.dht import DHT, DHTID, DHTNode, owner_of
from covey.dht.storage import Record
from covey.errors import ProtocolError
from covey.moe.uids import check_uid, split_uid
from covey.net import PeerID
from covey.net.frames import Amount, Count, decode, encode
from covey.utils.serialization import pack, unpack

logger = logging.getLogger(__name__)

_WITHDRAWAL_SECONDS = 60.0


class _Entry(msgspec.Struct, array_like=True):
    """Each coordinate comes with how many seconds before the entry it ends."""

    experts: dict[Count, Amount] = {}
    prefixes: dict[Count, Amount] = {}


class Offer(NamedTuple):
    experts: frozenset[int]
    prefixes: frozenset[int]


class Branch(NamedTuple):
    """What lies under one prefix, by server; and for how long all of that still holds."""

    offers: dict[PeerID, Offer]
    seconds: float


class _Declarations:
    """Those of one node, since each write replaces the node's earlier entry under its prefix."""

    def __init__(self) -> None:
        self.deadlines: dict[str, float] = {}
        self.version = -math.inf


_declarations: weakref.WeakKeyDictionary[DHTNode, _Declarations] = weakref.WeakKeyDictionary()


def declare_experts(dht: DHT, uids: Sequence[str], expiration_time: float, wait: bool = True) -> Any:
    """Say that this peer serves these experts until then. Return whether each was stored, or a future of that."""
    if isinstance(uids, str):
        raise TypeError("uids must be a list of UIDs, not one string")
    if not math.isfinite(expiration_time):
        raise ValueError(f"expiration_time must be a finite Unix time, not {expiration_time!r}")
    checked = list(map(check_uid, uids))
    return dht.run_coroutine(
        lambda _, node: declare(node, checked, expiration_time - node.wall_clock()), return_future=not wait
    )


async def declare(node: DHTNode, uids: Sequence[str], seconds: float) -> dict[str, bool]:
    """With no seconds, withdraw them."""
    own, now = _declarations.setdefault(node, _Declarations()), asyncio.get_running_loop().time()
    own.deadlines |= dict.fromkeys(uids, now + seconds)
    own.deadlines = {uid: deadline for uid, deadline in own.deadlines.items() if deadline > now}
    own.version = max(node.wall_clock(), math.nextafter(own.version, math.inf))

    lives = collections.defaultdict[str, tuple[dict[int, float], dict[int, float]]](lambda: ({}, {}))
    for uid, deadline in own.deadlines.items():
        for depth, (prefix, coordinate) in enumerate(_path(uid)):
            coordinates = lives[prefix][depth > 0]
            coordinates[coordinate] = max(coordinates.get(coordinate, 0), deadline - now)
    prefixes, records = list({prefix for uid in uids for prefix, _ in _path(uid)}), []
    for prefix in prefixes:
        life = max((life for kind in lives[prefix] for life in kind.values()), default=_WITHDRAWAL_SECONDS)
        entry = _Entry(*({coordinate: life - own for coordinate, own in kind.items()} for kind in lives[prefix]))
        records.append((_key(prefix), Record(pack(node.own_subkey), encode(entry), own.version, life, life)))
    stored = dict(zip(prefixes, await node.store_records(records), strict=True))
    return {uid: seconds > 0 and all(stored[prefix] for prefix, _ in _path(uid)) for uid in uids}


async def read_branches(node: DHTNode, prefixes: Iterable[str]) -> dict[str, Branch]:
    prefixes = list(dict.fromkeys(prefixes))
    found = await node.get_records(list(map(_key, prefixes)), latest=True)
    return dict(zip(prefixes, map(_branch_of, found), strict=True))


async def find_servers(node: DHTNode, uids: Sequence[str]) -> dict[str, list[PeerID]]:
    branches = await read_branches(node, (split_uid(uid)[0] for uid in uids))
    return {uid: servers_in(branches[split_uid(uid)[0]], uid) for uid in uids}


def servers_in(branch: Branch, uid: str) -> list[PeerID]:
    _, coordinate = split_uid(uid)
    return [server for server, offer in branch.offers.items() if coordinate in offer.experts]


def _branch_of(records: list[Record]) -> Branch:
    offers, seconds = {}, math.inf
    for record in records:
        try:
            server, entry = owner_of(unpack(record.subkey or b"")), decode(record.value, _Entry)
        except ProtocolError as error:
            logger.debug("Ignored an entry in the DHT: %s", error)
            continue
        lives = [
            {coordinate: record.remaining - lack for coordinate, lack in kind.items() if lack < record.remaining}
            for kind in (entry.experts, entry.prefixes)
        ]
        if server and any(lives):
            offers[server] = Offer(*map(frozenset, lives))
            seconds = min(seconds, *lives[0].values(), *lives[1].values())
    return Branch(offers, seconds)


def _path(uid: str) -> list[tuple[str, int]]:
    """Each of its prefixes with the coordinate that follows, the longest first."""
    path = [split_uid(uid)]
    while path[-1][0].count(".") > 1:
        path.append(split_uid(path[-1][0]))
    return path


def _key(prefix: str) -> int:
    return int(DHTID.generate(("covey.moe", prefix)))
