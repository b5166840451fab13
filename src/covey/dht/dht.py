"""The DHT for ordinary programs: blocking calls or futures, from any thread."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar, overload

from covey.dht.node import DHTNode
from covey.dht.validators.base import RecordValidatorBase, check_validators
from covey.errors import CredentialError, NotRunningError
from covey.net import Multiaddr, PeerID
from covey.net.auth.invitation import InitialPeers, Invitation, read_initial_peers
from covey.net.auth.shared_secret import SecretGate
from covey.utils.checks import check_amount
from covey.utils.clock import ValueWithExpiration
from covey.utils.concurrency.futures import Future
from covey.utils.concurrency.service import Service

logger = logging.getLogger(__name__)

T = TypeVar("T")
Found = ValueWithExpiration[Any] | None


class DHT(Service):
    """This process's place in a swarm. Averagers and optimizers connect through it, and stop with it.

    `store`, `get`, their bulk forms and `run_coroutine` block, and may be called from any thread. Ctrl-C cancels such a
    call and leaves the DHT usable. With `return_future=True` they return a `Future` at once; leave their arguments
    unchanged until it is done.

    A `with` block starts the DHT and shuts it down, and one that still runs at exit is shut down then. A forked child
    cannot use its parent's DHT, but can make its own.

    Args:
        initial_peers: The addresses of any peers that are already in the swarm, or an invitation. One that answers is
            enough. Without any, a new swarm starts.
        start: Whether to start now. Otherwise, call `run_in_background`.
        daemon: Has no effect, since no DHT keeps a program from exiting.
        record_validators: The rules that records must pass, besides the check of signatures that is always on.
        shutdown_timeout: The seconds that cancelled calls, and then handlers, get to end.
        await_ready: Whether to wait for the start. Otherwise its errors come from `wait_until_ready` and each call.
        **options: The options for addresses, identity and admission, which `DHTNode.create` describes, and those for
            tuning the table, which `DHTNode` describes.
    """

    def __init__(
        self,
        initial_peers: InitialPeers | None = None,
        *,
        start: bool,
        daemon: bool = True,
        record_validators: Iterable[RecordValidatorBase] = (),
        shutdown_timeout: float = 3.0,
        await_ready: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(shutdown_timeout=check_amount("shutdown_timeout", shutdown_timeout))
        self._initial_peers = list(initial_peers) if isinstance(initial_peers, Iterator) else initial_peers
        self.initial_peers, _ = read_initial_peers(self._initial_peers)
        self._options = {**options, "record_validators": check_validators(record_validators)}
        self._node: DHTNode | None = None
        if start:
            self.run_in_background(await_ready)

    async def _start(self) -> None:
        self._node = await DHTNode.create(self._initial_peers, **self._options)

    async def _stop(self) -> None:
        if self._node:
            # The sockets close within half a second, so only a handler that ignores its cancellation outlasts this.
            closing = asyncio.ensure_future(self._node.shutdown())
            if (await asyncio.wait([closing], timeout=max(self.shutdown_timeout, 1.0)))[1]:
                logger.warning("A handler ignored its cancellation, and is left running after the DHT's shutdown")
            else:
                closing.result()

    @property
    def node(self) -> DHTNode:
        """The node behind this facade. Call its methods only on covey's loop, through `run_coroutine`."""
        if self._node is None:
            self.wait_until_ready()
        if self._node is None:
            raise NotRunningError("DHT did not start")
        return self._node

    @property
    def peer_id(self) -> PeerID:
        return self.node.peer_id

    @property
    def own_subkey(self) -> bytes:
        """A subkey under which only this peer can write. So is any subkey that contains it."""
        return self.node.own_subkey

    @property
    def client_mode(self) -> bool:
        """Whether this peer only dials out."""
        return self.node.host.client_mode

    def get_visible_maddrs(self, latest: bool = False) -> list[Multiaddr]:
        """The addresses that others can pass as `initial_peers`. They are always the latest."""
        return self.node.host.get_visible_maddrs()

    def get_invitation(self) -> str:
        """One line, with this peer's addresses and the swarm's secret, that others can pass as `initial_peers`."""
        if not isinstance(gate := self.node.host.gate, SecretGate):
            raise CredentialError("only a swarm with a secret has invitations; pass on get_visible_maddrs() instead")
        self.node.host.check_is_member("invite others")
        return str(Invitation.to(self.get_visible_maddrs(), gate.secret))

    @overload
    def store(
        self, key: Any, value: Any, expiration_time: float, subkey: Hashable = ..., return_future: Literal[False] = ...
    ) -> bool: ...
    @overload
    def store(
        self, key: Any, value: Any, expiration_time: float, subkey: Hashable = ..., *, return_future: Literal[True]
    ) -> Future[bool]: ...
    def store(
        self, key: Any, value: Any, expiration_time: float, subkey: Hashable = None, return_future: bool = False
    ) -> bool | Future[bool]:
        """Store a value until `expiration_time`, which is also its version: a strictly later one replaces it.

        Keys, subkeys and values are made of None, booleans, 64-bit integers, floats, strings, bytes, lists, tuples and
        dicts, and tuples stay tuples. A plain value and a dictionary under one key displace each other whole, by the
        later expiration. If a key goes from dictionary to plain value and back, unexpired entries of the first
        dictionary can reappear from caches.

        Args:
            key: Anything but None. Keys are compared by their packed bytes, so `1`, `1.0` and `True` are three keys.
            value: What to store.
            expiration_time: A time on the clock of `get_dht_time`.
            subkey: Makes the key a dictionary, whose entries compete and expire separately. It must be hashable. `0`,
                `""` and `False` are subkeys like any other, but subkeys that are equal in Python, such as `0` and
                `False`, are read as one entry: the later.
            return_future: Whether to return a `Future` at once.

        Returns:
            False if the time has passed, an equal or later version is there, or no node was reached. It is also False,
                with a warning, if a limit or a validator refused the record.
        """
        return self._run(lambda: self.node.store(key, value, expiration_time, subkey), return_future)

    @overload
    def get(self, key: Any, latest: bool = ..., return_future: Literal[False] = ...) -> Found: ...
    @overload
    def get(self, key: Any, latest: bool = ..., *, return_future: Literal[True]) -> Future[Found]: ...
    def get(self, key: Any, latest: bool = False, return_future: bool = False) -> Found | Future[Found]:
        """Return `(value, expiration_time)`, or None if the key has no live record.

        For a key with subkeys, the value is a dict from each subkey to its `ValueWithExpiration`, and the time is the
        latest of theirs. By default any live copy will do, so the result may be an older version or lack some subkeys.
        With `latest`, all the nodes nearest to the key are asked, and their answers are merged.
        """
        return self._run(lambda: self.node.get(key, latest), return_future)

    def store_many(
        self,
        keys: Sequence[Hashable],
        values: Sequence[Any],
        expiration_time: float | Sequence[float],
        subkeys: Sequence[Hashable] | None = None,
        return_future: bool = False,
    ) -> Any:
        """Store many values in few messages, with one expiration time or one for each.

        The result is a dict of what `store` would return, by key or by `(key, subkey)`.
        """
        return self._run(lambda: self.node.store_many(keys, values, expiration_time, subkeys), return_future)

    def get_many(self, keys: Iterable[Hashable], latest: bool = False, return_future: bool = False) -> Any:
        """Get many keys in few messages. Return what `get` would for each."""
        return self._run(lambda: self.node.get_many(keys, latest), return_future)

    def add_validators(self, record_validators: Iterable[RecordValidatorBase]) -> None:
        """Check records with these too, and drop those already here that fail. The DHT must have been started."""
        validators = check_validators(record_validators)

        async def add() -> None:
            self.node.add_validators(validators)

        self._call(add)

    def run_coroutine(self, coro: Callable[["DHT", DHTNode], Awaitable[Any]], return_future: bool = False) -> Any:
        """Await `coro(dht, node)` on covey's loop. It must not block, since that loop serves every peer here."""
        return self._run(lambda: coro(self, self.node), return_future)

    def _run(self, work: Callable[[], Awaitable[T]], return_future: bool) -> T | Future[T]:
        return self._submit(work) if return_future else self._call(work)
