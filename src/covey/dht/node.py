"""The DHT for asyncio programs."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from covey.dht.backoff import Backoff
from covey.dht.introductions import Introductions
from covey.dht.lookup import Lookup
from covey.dht.membership import Membership
from covey.dht.protocol import BATCH_KEYS, DHTProtocol
from covey.dht.replication import Replication
from covey.dht.routing import DHTID, ID_BITS, Contact, node_id_of
from covey.dht.storage import Record, Verdict, merge
from covey.dht.traversal import USUAL_EFFORT, Effort, Traversal
from covey.dht.validators.base import RecordValidatorBase
from covey.dht.validators.signatures import subkey_of
from covey.errors import LimitError, NotRunningError, ProtocolError
from covey.net import Host, Identity, Limits, Multiaddr, PeerID, TokenAuthorizerBase
from covey.net.address import Addresses
from covey.net.auth.gates import PathLike, choose_gate
from covey.net.auth.invitation import InitialPeers, read_initial_peers
from covey.utils import environment
from covey.utils.checks import check_amount, check_count
from covey.utils.clock import ValueWithExpiration, get_dht_time
from covey.utils.concurrency.tasks import Tasks
from covey.utils.serialization import pack, unpack

logger = logging.getLogger(__name__)

_DEFAULT_PARALLEL_RPC = 256


class DHTNode:
    """One node of the DHT, for asyncio programs. Make it with `await DHTNode.create()`, and use it on that loop.

    `create` and `covey.DHT` take these arguments too.

    Args:
        bucket_size: How many nodes are remembered for each bit of distance.
        num_replicas: How many nodes hold each record. When one of them goes, the others give the next a copy.
        num_workers: How many nodes a lookup asks at a time while it closes in on a key.
        wait_timeout: A node counts as failed after this many seconds of silence, plus two round trips.
        parallel_rpc: The most requests in flight, over all lookups. The default is 256.
        blacklist_time: Lookups skip a failed node. It is first probed again after this many seconds.
        backoff_rate: The factor by which the gaps between those probes grow, up to 30 s.
        cache_locally: Whether to keep a copy of what `get` finds.
        cache_nearest: How many of the nodes that lacked a record get a copy from `get`.
        cache_size: The most keys in the cache. `Limits.stored_bytes` bounds it in any case.
        record_validators: The rules that records must pass.
    """

    def __init__(
        self,
        host: Host,
        initial_peers: Sequence[Multiaddr] = (),
        *,
        bucket_size: int = 20,
        num_replicas: int = 5,
        num_workers: int = 4,
        wait_timeout: float = 3.0,
        parallel_rpc: int | None = None,
        blacklist_time: float = 5.0,
        backoff_rate: float = 2.0,
        cache_locally: bool = True,
        cache_nearest: int = 1,
        cache_size: int | None = None,
        record_validators: Iterable[RecordValidatorBase] = (),
        wall_clock: Callable[[], float] = get_dht_time,
    ) -> None:
        self.own_subkey = subkey_of(host.peer_id)
        self.host, self.peer_id, self.wall_clock = host, host.peer_id, wall_clock
        self.initial_peers = initial_peers
        self._num_replicas = check_count("num_replicas", num_replicas)
        self._parallelism = check_count("num_workers", num_workers)
        self._cache_locally, self._cache_nearest = cache_locally, check_count("cache_nearest", cache_nearest, 0)
        # Twice the replicas, so that newcomers cannot push them all out of a search.
        self._width = max(min(2 * num_replicas, check_count("bucket_size", bucket_size)), num_replicas)
        self._now = asyncio.get_running_loop().time
        self._tasks = Tasks()
        self._closed = False
        self.protocol = DHTProtocol(
            host,
            self._tasks,
            Backoff(check_amount("blacklist_time", blacklist_time), check_amount("backoff_rate", backoff_rate)),
            bucket_size=bucket_size,
            wait_timeout=check_amount("wait_timeout", wait_timeout, allow_zero=False),
            parallel_rpc=_DEFAULT_PARALLEL_RPC if parallel_rpc is None else check_count("parallel_rpc", parallel_rpc),
            cache_size=None if cache_size is None else check_count("cache_size", cache_size, 0),
        )
        self._local = self.protocol.local
        self.add_validators(record_validators)
        self.node_id = DHTID(self.protocol.node_id)
        self._membership = Membership(
            host, self.protocol, self._tasks, initial_peers, width=bucket_size, parallelism=num_workers
        )
        self._replication = Replication(host, self.protocol, self._tasks, num_replicas)
        self.protocol.on_arrival = Introductions(host, self.protocol, self._tasks).announce
        host.resolver = self.find_addresses

    @classmethod
    async def create(
        cls,
        initial_peers: InitialPeers | None = None,
        *,
        host_maddrs: Addresses | None = None,
        announce_maddrs: Addresses | None = None,
        identity_path: PathLike | None = None,
        identity: Identity | None = None,
        client_mode: bool = False,
        limits: Limits | None = None,
        parallel_streams: int | None = None,
        ensure_bootstrap_success: bool = True,
        wait_for_swarm: float = 0.0,
        peers_path: PathLike | None = None,
        secret: str | None = None,
        secret_path: PathLike | None = None,
        token_path: PathLike | None = None,
        authorizer: TokenAuthorizerBase | None = None,
        proxy: str | None = None,
        use_relay: bool = True,
        use_auto_relay: bool = True,
        host: Host | None = None,
        **options: Any,
    ) -> Self:
        """Start a node and join the swarm.

        A peer admits others in one way only: by a secret, by a token or by an authorizer. The variables for admission
        count only if no argument or invitation names a way.

        Args:
            initial_peers: The addresses of peers that are already in the swarm, or an invitation.
            host_maddrs: Where to listen. `0.0.0.0` stands for every IPv4 interface, `[::]` for every IPv6 one, and port
                `0` or `*` for a free port. The default is `127.0.0.1:0`, which other machines can reach only through a
                relay. For a peer that joins a private swarm on another machine, it is `0.0.0.0:0`.
            announce_maddrs: What to tell others in place of the bound addresses, as behind port forwarding. Port `0`
                stands for the first bound port. A peer announces at most 16 addresses.
            identity_path: A file that keeps the peer's key, and so its ID, over restarts. It is created if it is
                missing. By default, each start makes a new identity.
            identity: An `Identity` to use in place of a file.
            client_mode: Whether to listen nowhere, only dial out, and hold no records for others. Others can call such
                a peer only over a link that it opened, or through a relay.
            limits: Bounds on what other peers may send or ask for.
            parallel_streams: Fixes the number of data connections on which this peer sends to each other peer, from 1
                to 16. By default it is found by measuring, and is at most 8.
            ensure_bootstrap_success: Whether to raise `UnreachableError` if no initial peer answers and admits this
                one. Otherwise the node starts alone and keeps trying.
            wait_for_swarm: The seconds to keep trying while no initial peer is up, or `math.inf`. A refusal raises at
                once.
            peers_path: A file in which the addresses of up to 32 peers outlive a restart. They are tried beside
                `initial_peers`.
            secret: The swarm's secret, of at least 16 characters, or an invitation. Its variable is `COVEY_SECRET`.
            secret_path: A file that holds either. Its variable is `COVEY_SECRET_PATH`.
            token_path: A file that holds a token for `identity_path`. Its variable is `COVEY_TOKEN_PATH`.
            authorizer: Checks tokens of your own design.
            proxy: `socks5://`, `socks4://` or `http://`, and then `[USER:PASSWORD@]HOST:PORT`. URL-encode any `/?#` in
                the password. All outbound connections but those to loopback use the proxy, which also looks up names.
                It needs the `proxy` extra, and its variable is `COVEY_PROXY`.
            use_relay: If False, neither relay for others nor call through relays.
            use_auto_relay: If False, never ask for a relay. A peer that cannot be dialled then becomes a client.
            host: A `Host` for the node to take over, in place of making one.
            **options: The arguments of `DHTNode`.
        """
        if identity and identity_path is not None:
            raise ValueError("pass identity or identity_path, not both")
        peers, invited_with = read_initial_peers(initial_peers)
        patience = math.inf if wait_for_swarm == math.inf else check_amount("wait_for_swarm", wait_for_swarm)
        gate = None
        if host is None:
            gate = choose_gate(
                invited_with, secret=secret, secret_path=secret_path, token_path=token_path, authorizer=authorizer
            )
        if host_maddrs is None and gate and not all(peer.is_loopback for peer in peers):
            host_maddrs = "0.0.0.0:0"  # Strangers are kept out, so there is no reason to hide.
        host = host or await Host.create(
            identity=identity if identity_path is None else Identity.load_or_create(identity_path),
            host_maddrs=host_maddrs,
            announce_maddrs=announce_maddrs,
            client_mode=client_mode,
            limits=limits,
            parallel_streams=parallel_streams,
            gate=gate,
            proxy=environment.text("COVEY_PROXY") if proxy is None else proxy,
            use_relay=use_relay,
            use_auto_relay=use_auto_relay,
        )
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(host.shutdown)
            # A first peer has nobody whose refusal would tell it that its own token is unfit.
            if gate and not peers and (reason := gate.objection(host.peer_id, gate.prove(b""), b"")):
                logger.warning("Every other peer will refuse this one: %s", reason)
            node = cls(host, peers, **options)
            on_failure.push_async_callback(node.shutdown)
            path = None if peers_path is None else Path(peers_path).expanduser().absolute()
            await node._membership.join(must_succeed=ensure_bootstrap_success, patience=patience, peers_path=path)
            node._replication.start()
            on_failure.pop_all()
        return node

    async def shutdown(self) -> None:
        """Stop serving, pass records on for at most half a second, and close every connection. Safe to repeat."""
        self._closed = True
        self.protocol.stop_serving()
        try:
            await self._replication.leave()
        finally:
            await self._tasks.aclose()
            await self.host.shutdown()
            await self._tasks.aclose()  # A request that was being served may have started more.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.shutdown()

    async def get_visible_maddrs(self) -> list[Multiaddr]:
        return self.host.get_visible_maddrs()

    def add_validators(self, record_validators: Iterable[RecordValidatorBase]) -> None:
        """Check records with these too, and drop those already here that fail."""
        self._local.add_validators(record_validators, self._now())

    async def store(
        self, key: Any, value: Any, expiration_time: float, subkey: Hashable = None, *, everywhere: bool = False
    ) -> bool:
        """Store a value until `expiration_time`. Return False if it is expired, invalid or not the latest version.

        With `everywhere`, all nodes that this one knows get it, and not only the nearest.
        """
        record = self._record(value, expiration_time, subkey)
        return (await self.store_records([(self._key(key), record)], everywhere=everywhere))[0]

    async def store_many(
        self,
        keys: Sequence[Hashable],
        values: Sequence[Any],
        expiration_time: float | Sequence[float],
        subkeys: Sequence[Hashable] | None = None,
    ) -> dict[Hashable, bool]:
        """Store many values in few messages. The result is indexed by key, or by `(key, subkey)`."""
        return await self._store_many(keys, values, expiration_time, subkeys)

    async def _store_many(
        self,
        keys: Sequence[Hashable],
        values: Sequence[Any],
        expiration_time: float | Sequence[float],
        subkeys: Sequence[Hashable] | None,
        **how: Any,
    ) -> dict[Hashable, bool]:
        times = list(expiration_time) if isinstance(expiration_time, Iterable) else [expiration_time] * len(keys)
        subkeys = [None] * len(keys) if subkeys is None else subkeys
        if not len(keys) == len(values) == len(times) == len(subkeys):
            raise ValueError("keys, values, expiration times and subkeys must be equally many")
        names = [key if subkey is None else (key, subkey) for key, subkey in zip(keys, subkeys, strict=True)]
        results: dict[Hashable, bool] = dict.fromkeys(names, False)
        records = list(zip(map(self._key, keys), map(self._record, values, times, subkeys), strict=True))
        for name, stored in zip(names, await self.store_records(records, **how), strict=True):
            results[name] |= stored
        return results

    async def get(self, key: Any, latest: bool = False) -> ValueWithExpiration[Any] | None:
        """Return any live copy of a key, or with `latest` the newest that a full search finds."""
        return present((await self.get_records([self._key(key)], latest=latest))[0])

    async def get_many(
        self, keys: Iterable[Hashable], latest: bool = False
    ) -> dict[Hashable, ValueWithExpiration[Any] | None]:
        """Get many keys in few messages."""
        keys = list(keys)
        found = await self.get_records([self._key(key) for key in keys], latest=latest)
        return dict(zip(keys, map(present, found), strict=True))

    async def find_addresses(self, peer_id: PeerID) -> Sequence[str]:
        """Find where a peer listens. Empty if it is in client mode, or gone."""
        target = node_id_of(peer_id.to_bytes())
        if contact := self.protocol.table.contacts.get(target):
            return contact.addresses
        found = [contacts async for _, contacts in self._search([target])]
        return found[0][target].addresses if target in found[0] else ()

    async def store_records(self, records: Sequence[tuple[int, Record]], **how: Any) -> list[bool]:
        """Put each record on the nodes nearest to its key. It counts as stored if one took it and none had better."""
        return list(map(_is_stored, await self.offer_records(records, **how)))

    async def offer_records(
        self,
        unsigned: Sequence[tuple[int, Record]],
        *,
        everywhere: bool = False,
        exclude_self: bool = False,
        await_all_replicas: bool = True,
        effort: Effort = USUAL_EFFORT,
    ) -> list[set[Verdict]]:
        """Sign and store records, and return what the nodes said of each.

        Without `await_all_replicas`, it returns once each record has one holder, and the other copies follow.
        """
        self.host.check_is_member("write to the DHT")
        started, records = self._now(), list(unsigned)
        verdicts: list[set[Verdict]] = [set() for _ in records]
        indices_by_key: dict[int, list[int]] = {}
        for index, (key, record) in enumerate(unsigned):
            if (signed := self._local.guard.sign(key, record)) is None:
                verdicts[index].add(Verdict.INVALID)
            elif record.remaining > 0:
                records[index] = key, signed
                indices_by_key.setdefault(key, []).append(index)

        shares: dict[Contact, list[int]] = {}
        held_here: set[int] = set()
        async for lookup, contacts in self._search(list(indices_by_key), effort):
            known = {**self.protocol.table.contacts, **contacts} if everywhere else contacts
            own = [] if self.host.client_mode or exclude_self else [self.protocol.node_id]
            nearest = sorted([*lookup.nearest, *own], key=lookup.target.__xor__)[: self._num_replicas]
            for node in {*known, *own} if everywhere else nearest:
                if node != self.protocol.node_id:
                    shares.setdefault(known[node], []).extend(indices_by_key[lookup.target])
                    continue
                # A second copy in the cache would not be displaced by others' writes.
                held_here.add(lookup.target)
                self.protocol.cache.discard(lookup.target)
                for index in indices_by_key[lookup.target]:
                    verdicts[index].add(self._local.put(self.protocol.storage, *records[index], started))

        async def deliver(contact: Contact, indices: list[int]) -> None:
            share = [(records[index][0], records[index][1].aged(self._now() - started)) for index in indices]
            answers = await self.protocol.store_at(contact, share, to_cache=False)
            for index, verdict in zip(indices, answers, strict=False):
                verdicts[index].add(verdict)

        deliveries = map(deliver, shares, shares.values())
        if await_all_replicas:
            await asyncio.gather(*deliveries)
        else:
            pending, sent = set(map(self._tasks.spawn, deliveries)), set(itertools.chain(*shares.values()))
            while pending and not all(Verdict.STORED in verdicts[index] for index in sent):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for key, record in itertools.compress(records, map(_is_stored, verdicts)):
            if key not in held_here and self.protocol.local_records(key):
                # Or we would go on reading an old copy.
                self._local.put(self.protocol.cache, key, record, started)
            self._local.saw(key, [record], started)
        for cause in {max(found) for found in verdicts if found and min(found) > Verdict.STALE}:
            reason = "fails a validator" if cause is Verdict.INVALID else "is past its nodes' limits"
            logger.warning("The DHT refused a record, which %s: %s", reason, cause.name.lower())
        return verdicts

    async def get_records(
        self, keys: Sequence[int], *, latest: bool, sufficient: float = -math.inf, effort: Effort = USUAL_EFFORT
    ) -> list[list[Record]]:
        """Return the merged, live and valid records of each key, without their signatures.

        Without `latest`, the search for a key ends at the first record whose version is at least `sufficient`.
        """
        sufficient = math.inf if latest else sufficient
        guard, revision = self._local.guard, self._local.guard.revision
        found = {key: [] if latest else self.protocol.local_records(key) for key in keys}
        missing = [key for key, records in found.items() if all(record.version < sufficient for record in records)]
        lacking: dict[Contact, list[tuple[int, Record]]] = {}
        started = self._now()
        async for lookup, contacts in self._search(missing, effort, with_records=True, sufficient=sufficient):
            key = lookup.target
            if guard.revision != revision:  # Validators were added during the search.
                lookup.records = self.protocol.filter_reply(key, lookup.records, set())
            found[key] = records = merge(lookup.records + self.protocol.local_records(key), guard.protects)
            self._local.saw(key, records, self._now())
            # Copies must not outlive the original, so the whole search counts against them.
            copies = [(key, record.aged(self._now() - started)) for record in records]
            if self._cache_locally:
                for copy in copies:
                    self.protocol.cache.put(*copy, self._now())
            if records and not latest:
                for node in sorted(lookup.lacking, key=key.__xor__)[: self._cache_nearest]:
                    lacking.setdefault(contacts[node], []).extend(copies)
        for contact, copies in lacking.items():
            self._tasks.spawn(self.protocol.store_at(contact, copies, to_cache=True))
        return [[bare for record in found[key] if (bare := guard.strip(key, record))] for key in keys]

    async def _search(
        self, targets: list[int], effort: Effort = USUAL_EFFORT, **mode: Any
    ) -> AsyncIterator[tuple[Lookup, dict[int, Contact]]]:
        width = max(effort.width or self._width, self._num_replicas)
        parallelism = effort.parallelism or self._parallelism
        for start in range(0, len(targets), BATCH_KEYS):
            self._check_open()
            batch = targets[start : start + BATCH_KEYS]
            traversal = Traversal(self.protocol, batch, width=width, parallelism=parallelism, **mode)
            await traversal.run(self._tasks)
            self._check_open()
            for lookup in traversal.lookups.values():
                yield lookup, traversal.contacts

    def _key(self, key: Any) -> int:
        if key is None:
            raise ValueError("a key cannot be None")
        if isinstance(key, DHTID) and not 0 <= key < 1 << ID_BITS:
            raise ValueError(f"a DHTID must have at most {ID_BITS} bits")
        return int(key if isinstance(key, DHTID) else DHTID.generate(key))

    def _record(self, value: Any, expiration_time: float, subkey: Hashable) -> Record:
        if not math.isfinite(expiration_time) or abs(expiration_time) > 1e299:
            raise ValueError(f"expiration_time must be a finite Unix time, not {expiration_time!r}")
        try:
            hash(subkey)
        except TypeError as error:
            raise TypeError(f"a subkey must be hashable: {error}") from None
        packed, packed_subkey, limits = pack(value), None if subkey is None else pack(subkey), self.host.limits
        if len(packed) > limits.value_bytes:
            raise LimitError(f"the value takes {len(packed)} bytes, and Limits.value_bytes is {limits.value_bytes}")
        if packed_subkey and len(packed_subkey) > limits.key_bytes:
            raise LimitError(f"the subkey takes {len(packed_subkey)} bytes, and Limits.key_bytes is {limits.key_bytes}")
        lifetime = max(float(expiration_time) - self.wall_clock(), 0.0)
        return Record(packed_subkey, packed, float(expiration_time), lifetime, lifetime)

    def _check_open(self) -> None:
        if self._closed:
            raise NotRunningError("the DHT node was shut down")


def _is_stored(verdicts: set[Verdict]) -> bool:
    return Verdict.STORED in verdicts and Verdict.STALE not in verdicts


def present(records: list[Record]) -> ValueWithExpiration[Any] | None:
    """Turn records into what `get` returns, leaving out those that do not decode."""
    entries: dict[Any, ValueWithExpiration[Any]] = {}
    for record in sorted(records, key=lambda record: record.version):  # 0 and False share an entry: the later wins.
        try:
            entry = ValueWithExpiration(unpack(record.value), record.version)
            if record.subkey is None:
                return entry
            entries[unpack(record.subkey)] = entry
        except (ProtocolError, TypeError) as error:
            logger.warning("Ignored a DHT record: %s", error)
    return ValueWithExpiration(entries, max(entry.expiration_time for entry in entries.values())) if entries else None
