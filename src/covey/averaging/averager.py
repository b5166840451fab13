"""Averaging for ordinary programs: blocking calls or futures, from any thread."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, overload

import torch

from covey.averaging.arguments import (
    check_alpha,
    check_codec,
    check_infos,
    check_tensors,
)
from covey.averaging.control import StepControl
from covey.averaging.grouping.matchmaking import check_group_bits
from covey.averaging.membership.member import Member, check_prefix, discharge, enlist
from covey.averaging.peer import AveragingPeer, PeerOptions
from covey.averaging.report import RoundReport
from covey.averaging.round.group import MAX_CHUNK_BYTES, MAX_GATHER_BYTES, AveragingMode
from covey.averaging.round.workload import Outcome
from covey.averaging.state.donors import DonorList
from covey.averaging.state.snapshots import CopiedState, decode_state, encode_state, spooled_copies
from covey.averaging.state.transfer import Donor, Download, Snapshot
from covey.averaging.step import Step
from covey.averaging.tensors.layout import Segment
from covey.averaging.tensors.source import TensorSource
from covey.compression import CompressionBase, CompressionInfo
from covey.dht import DHT
from covey.errors import LimitError, NotRunningError, PeerError, ProtocolError, StateError
from covey.net import PeerID
from covey.tensors.devices import Events
from covey.utils.checks import check_amount, check_timeout
from covey.utils.clock import get_dht_time
from covey.utils.concurrency.futures import block_on, refuse_to_block_the_loop
from covey.utils.concurrency.runtime import background_loop, in_worker
from covey.utils.concurrency.service import Service
from covey.utils.concurrency.tasks import uninterrupted
from covey.utils.serialization import pack, unpack

logger = logging.getLogger(__name__)

State = tuple[Any, list[torch.Tensor]]

_STATE_STALL_SECONDS = 600.0
_LEAST_DECLARATION_GAP = 0.05


class DecentralizedAverager(Service):
    """Averages tensors, in place, with other peers that use the same prefix.

    When `step` succeeds, every value is the weighted mean of exactly the members in its result. When it raises, the
    tensors are untouched. In a round, each member of the group *reduces* one slice of the values: it receives that
    slice from everyone, computes its mean, and sends the mean back.

    Times are in seconds. Dead and frozen members are detected without the four transfer timeouts. Those are for members
    that answer pings but hold their data back, and `math.inf` turns one off.

    Args:
        averaged_tensors: Dense tensors of any floating dtype, float8 included, with any strides. All members need the
            same shapes and dtypes. Sums are taken in fp32, or in fp64 for fp64 tensors.
        dht: The peer's DHT. Several averagers may share it, and up to 256 may even share a prefix.
        start: Whether to start now. Otherwise, call `run_in_background`.
        prefix: The name under which peers meet. It has no dots, and at most 200 characters.
        target_group_size: A group of this size starts its round at once. None takes everyone, up to 1,024.
        min_group_size: The smallest group whose result is applied. The largest value among its members holds.
        initial_group_bits: A string of zeros and ones. If it is not empty, only peers with equal bits meet, and a group
            starts only when it is full or its window ends. Each round gives its members different bits. A peer that is
            alone for a whole window drops its leftmost bit for the rest of that step.
        min_matchmaking_time: The length of the *window*, after which a group starts even if it is not full. A peer that
            misses a window is not awaited again until it asks for a round. Before its first round, an averager also
            waits until no new peer has come for 2 s, or for a window if `target_group_size` is set.
        request_timeout: A window ends at most this long before the step's `timeout`. It also stays open this long after
            the peer that leads the group has died.
        averaging_alpha: How far to move towards the mean, as in `x += alpha * (mean - x)`. It is above 0 and at most 1.
            Below 1, the tensors must not overlap in memory.
        part_size_bytes: The size of the largest chunk that is sent. It is clamped to between 64 bytes and 2 MiB.
        allreduce_timeout: Raise if the transfer takes longer. Only this timeout ends a transfer that is still moving.
        next_chunk_timeout: The default of `sender_timeout`.
        sender_timeout: Leave out a member whose input is due, after this long without a byte from it.
        reducer_timeout: The same for a member whose reduced slice is due. The default is twice `sender_timeout`.
        compression: The codec for rounds, which all members must share. By default nothing is compressed.
        state_compression: The codec for the state that other peers download.
        tensor_infos: A `CompressionInfo` for each tensor, which is handed to the codec.
        bandwidth: This peer's speed in Mbit/s. With 0 it reduces nothing. By default the speed is measured in every
            round that moves at least 256 KiB for 0.3 s, and the median of the last three measurements counts. A change
            under 10%, or a difference between members under 30%, moves no slice. A member that has no measurement yet
            counts as the mean of the others.
        min_vector_size: A slice shorter than this many 4-byte values goes to other peers.
        auxiliary: Whether this peer only reduces for the others. It appears in results, but contributes nothing, and
            its tensors do not change.
        allow_state_sharing: Whether others may download this peer's state. The default is yes, except for clients and
            auxiliary peers.
        declare_state_period: How often the offer of state is renewed in the DHT.
        client_mode: Whether this peer contributes without accepting connections. It then reduces nothing and shares no
            state. A group needs at least one member that is not a client. The default is the DHT's setting.
        daemon: Has no effect.
        shutdown_timeout: How long `shutdown` goes on serving the result to members that still lack it.
        max_slowdown: Go on without a member whose link makes a round more than this many times as long, provided that
            `min_group_size` members are left. It takes effect if any member sets it. The slow member gets
            `TooSlowError`.
    """

    def __init__(
        self,
        averaged_tensors: torch.Tensor | Iterable[torch.Tensor],
        dht: DHT,
        *,
        start: bool,
        prefix: str,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        initial_group_bits: str = "",
        min_matchmaking_time: float = 5.0,
        request_timeout: float = 3.0,
        averaging_alpha: float = 1.0,
        part_size_bytes: int = MAX_CHUNK_BYTES,
        allreduce_timeout: float | None = None,
        next_chunk_timeout: float | None = None,
        sender_timeout: float | None = None,
        reducer_timeout: float | None = None,
        compression: CompressionBase | None = None,
        state_compression: CompressionBase | None = None,
        tensor_infos: Sequence[CompressionInfo] | None = None,
        bandwidth: float | None = None,
        min_vector_size: int = 0,
        auxiliary: bool = False,
        allow_state_sharing: bool | None = None,
        declare_state_period: float = 30.0,
        client_mode: bool | None = None,
        daemon: bool = True,
        shutdown_timeout: float = 5.0,
        max_slowdown: float | None = None,
    ) -> None:
        if not isinstance(dht, DHT):
            raise TypeError(f"dht must be a covey.DHT, not a {type(dht).__name__}")
        super().__init__(dht, shutdown_timeout=check_amount("shutdown_timeout", shutdown_timeout))
        self.dht, self.prefix = dht, check_prefix("prefix", prefix)
        self.client_mode = dht.client_mode if client_mode is None else client_mode
        if auxiliary and self.client_mode:
            raise ValueError("an auxiliary peer only reduces, and a peer in client mode cannot; choose one of the two")
        self.mode = AveragingMode.AUX if auxiliary else AveragingMode.CLIENT if self.client_mode else AveragingMode.NODE

        self._tensors = check_tensors(averaged_tensors)
        self.tensor_infos = check_infos(tensor_infos, self._tensors)
        self.compression = check_codec("compression", compression)
        self.state_compression = check_codec("state_compression", state_compression)
        self._source = TensorSource(self._segments(check_alpha(averaging_alpha, self._tensors)))
        self._terms = self._source.terms

        self._options = PeerOptions.checked(
            target_group_size=target_group_size,
            min_group_size=min_group_size,
            min_matchmaking_time=min_matchmaking_time,
            request_timeout=request_timeout,
            max_slowdown=max_slowdown,
            allreduce_timeout=allreduce_timeout,
            next_chunk_timeout=next_chunk_timeout,
            sender_timeout=sender_timeout,
            reducer_timeout=reducer_timeout,
            auxiliary=auxiliary,
            bandwidth=bandwidth,
            min_vector_size=min_vector_size,
            part_size_bytes=part_size_bytes,
        )
        self._initial_bits = check_group_bits(initial_group_bits)
        self._declare_state_period = check_amount("declare_state_period", declare_state_period, allow_zero=False)
        self._resources = contextlib.AsyncExitStack()
        self._peer: AveragingPeer | None = None
        self._donors: DonorList | None = None
        self._priority = 0.0
        self._last_gather: bytes | None = None
        self.allow_state_sharing = (
            self.mode is AveragingMode.NODE if allow_state_sharing is None else allow_state_sharing
        )
        if start:
            self.run_in_background()

    def _segments(self, alpha: float) -> list[Segment]:
        return [Segment("tensor", self._tensors, self.tensor_infos, self.compression, alpha=alpha, keeps_residual=True)]

    async def _start(self) -> None:
        node, resources = self.dht.node, self._resources
        resources.callback(self._source.release)
        me = enlist(node.host, self.prefix, client_mode=self.client_mode)
        resources.callback(discharge, node.host, self.prefix, me)
        self._peer = AveragingPeer(node, self.prefix, me, self._terms, self._options, self._initial_bits)
        resources.push_async_callback(self._peer.aclose, self.shutdown_timeout)
        resources.callback(Donor(node.host, self.prefix, me, self._snapshot).close)
        self._donors = DonorList(
            node, self.prefix, me, period=self._declare_state_period, least_gap=_LEAST_DECLARATION_GAP
        )
        resources.callback(self._donors.close)
        await self._peer.start()
        await self._donors.start(self._offer())

    async def _stop(self) -> None:
        await self._resources.aclose()

    @property
    def _running_peer(self) -> AveragingPeer:
        if self._peer is None:
            self.wait_until_ready()
        if self._peer is None:
            raise NotRunningError(f"{type(self).__name__} did not start")
        return self._peer

    @property
    def peer_id(self) -> PeerID:
        """This member's key in results: the DHT's own ID, or a derived one for later averagers of one prefix."""
        return self._running_peer.me.id

    @property
    def last_report(self) -> RoundReport | None:
        """Where the time and the bytes of the latest round went, even if it failed."""
        return self._peer.last_report if self._peer else None

    def get_group_bits(self) -> str:
        """Return the group bits with which the next step looks for a group."""
        return self._peer.matchmaker.bits if self._peer else self._initial_bits

    def set_group_bits(self, group_bits: str) -> None:
        """Choose the group bits with which the next step looks for a group."""
        self._initial_bits = check_group_bits(group_bits)
        if self._peer:
            self._peer.matchmaker.bits = group_bits

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        """Lock the tensors, to read or change them while no round does."""
        with self._source.lock.held():
            try:
                yield self._tensors
            finally:  # The next holder may be on any thread and stream.
                Events(self._source.accelerators).synchronize()

    @overload
    def step(
        self,
        gather: Any = ...,
        scheduled_time: float | None = ...,
        weight: float | None = ...,
        timeout: float | None = ...,
        allow_retries: bool = ...,
        require_trigger: bool = ...,
        wait: Literal[True] = ...,
    ) -> dict[PeerID, Any]: ...
    @overload
    def step(
        self,
        gather: Any = ...,
        scheduled_time: float | None = ...,
        weight: float | None = ...,
        timeout: float | None = ...,
        allow_retries: bool = ...,
        require_trigger: bool = ...,
        *,
        wait: Literal[False],
    ) -> StepControl: ...
    def step(
        self,
        gather: Any = None,
        scheduled_time: float | None = None,
        weight: float | None = None,
        timeout: float | None = None,
        allow_retries: bool = True,
        require_trigger: bool = False,
        wait: bool = True,
    ) -> dict[PeerID, Any] | StepControl:
        """Find a group, average the tensors with it, and return what each member passed as `gather`.

        An averager runs one step at a time. Further steps wait in a queue, within their `timeout`.

        Args:
            gather: Plain data for the other members, of at most 64 KiB when packed.
            scheduled_time: When the first window ends, on the clock of `get_dht_time`.
            weight: This member's weight in the mean. The default is 1, or 0 on an auxiliary peer. A member of weight 0
                sends no values, and still gets the mean.
            timeout: Bounds the search for a group and the wait for a trigger, but not the transfer. With None the
                search has no end, and logs a warning every 30 s.
            allow_retries: If False, raise after one window without partners, or after one failed round.
            require_trigger: Form the group, but hold the data back until `StepControl.allow_allreduce` is called. It
                needs `wait=False`.
            wait: If False, return a `StepControl` at once.

        Returns:
            A dict from each member's peer ID, this peer's included, to its `gather` value.

        Raises:
            GroupingError: No group formed in time, or too few members were left. The message says who was seen, and who
                was unreachable or spoke another version of the protocol.
            MismatchError: The only other peers have different shapes, dtypes or codecs.
            TooSlowError: The group went on without this peer, because of a member's `max_slowdown`.
            NonFiniteError: This peer's input holds NaN or infinity. The others finish without it.
            ZeroWeightError: Every member had a weight of 0.
            AveragingError: The base of those above. It also means that a codec failed, the result held NaN or infinity,
                `allreduce_timeout` passed, or this peer was left out and may not retry.
            LimitError: `gather` is too large.
            ValueError: The weight is negative, or a tensor has been resized since the start.
            NotRunningError: The averager has not started, or was shut down.
            RuntimeError: The call would wait inside `get_tensors`, and so would never end.
        """
        if require_trigger and wait:
            raise ValueError("require_trigger=True needs wait=False, or nobody could call allow_allreduce()")
        if wait:
            self._check_may_block()
        control = self._begin_step(gather, scheduled_time, weight, timeout, allow_retries, require_trigger, wait)
        return block_on(control) if wait else control

    def _check_may_block(self) -> None:
        refuse_to_block_the_loop()
        if self._source.lock.is_held_by_this_thread:
            raise RuntimeError(
                "waiting for a step would never end inside get_tensors(), which keeps the round from the tensors"
            )

    def _begin_step(
        self,
        gather: Any,
        scheduled_time: float | None,
        weight: float | None,
        timeout: float | None,
        allow_retries: bool,
        require_trigger: bool,
        is_blocking: bool = False,
    ) -> StepControl:
        packed, is_auxiliary = pack(gather), self.mode is AveragingMode.AUX
        if len(packed) > MAX_GATHER_BYTES:
            raise LimitError(f"gather takes {len(packed)} bytes, and at most {MAX_GATHER_BYTES} are allowed")
        if weight is None:
            weight = 0.0 if is_auxiliary else 1.0
        # A standing group locks the tensors while it waits, and passes on what its members gathered before.
        may_stand = is_blocking and scheduled_time is None and self._last_gather in (None, packed)
        self._last_gather = packed
        if scheduled_time is None:
            scheduled_time = get_dht_time() + self._options.grouping.window
        self._source.check_unchanged()
        step = Step(
            weight=weight,
            gather=packed,
            allow_retries=allow_retries,
            is_triggered=not require_trigger,
            may_stand=may_stand,
        )
        control = StepControl(
            step,
            auxiliary=is_auxiliary,
            scheduled_time=scheduled_time,
            timeout=timeout,
            before_trigger=self._source.follow_caller,
            before_waiting=self._check_may_block,
        )

        async def run() -> dict[PeerID, Any]:
            return {
                seat.member.id: _read_gathered(seat.member, seat.gather) for seat in (await self._average(step)).seats
            }

        self._submit(run, control)
        return control

    async def _average(self, step: Step) -> Outcome:
        return await self._running_peer.average(step, self._source)

    @property
    def allow_state_sharing(self) -> bool:
        """Whether others may download this peer's state."""
        return self._is_sharing

    @allow_state_sharing.setter
    def allow_state_sharing(self, allow: bool) -> None:
        if allow and self.client_mode:
            raise ValueError("a peer in client mode cannot be dialled, so it cannot share its state")
        self._is_sharing = bool(allow)
        self._declare()

    @property
    def state_sharing_priority(self) -> float:
        """Joiners try donors in descending order of this number."""
        return self._priority

    @state_sharing_priority.setter
    def state_sharing_priority(self, priority: float) -> None:
        if math.isnan(priority):
            raise ValueError("state_sharing_priority cannot be NaN")
        self._priority = min(max(float(priority), -1e299), 1e299)
        self._declare()

    def get_current_state(self) -> Sequence[Any]:
        """Return `(metadata, tensors)` or `(metadata, tensors, infos)` for a peer that downloads the state.

        Override it to serve something other than the averaged tensors. It runs on a worker thread, once for each
        request.
        """
        with self.get_tensors() as tensors:
            metadata = {"group_key": self.get_group_bits()}
            return CopiedState(metadata, spooled_copies(tensors), self.tensor_infos)

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Download another peer's `(metadata, tensors)`, and return it without applying it.

        The result is None if nobody offers a state. It is None, with a warning, if the peers that offer one fail or the
        timeout passes. With `wait=False`, the call returns a future.
        """
        return self._load_and_apply(lambda metadata, tensors: True, wait, timeout)

    def _load_and_apply(self, apply: Callable[..., bool], wait: bool, timeout: float | None) -> Any:
        """The result is the state, if there is one and `apply` takes it."""
        timeout = check_timeout("timeout", timeout)
        if wait:
            state = self._call(lambda: self._load_state(timeout))
            return state if state and apply(*state) else None

        async def load() -> State | None:
            state = await self._load_state(timeout)
            is_taken: bool = state is not None and await uninterrupted(in_worker(apply, *state))
            return state if is_taken else None

        return self._submit(load)

    async def _load_state(self, timeout: float | None) -> State | None:
        try:
            async with asyncio.timeout(timeout):
                return await self._download(await self._donors.others() if self._donors else [])
        except (PeerError, TimeoutError) as error:
            logger.warning("Could not load the state under '%s': %s", self.prefix, str(error) or "the timeout passed")
            return None

    async def _download(self, donors: list[list[Member]]) -> State | None:
        host = self.dht.node.host
        snapshot = await Download(host, self.prefix, donors, stall_timeout=_STATE_STALL_SECONDS).run()
        if snapshot is None:
            return None
        try:
            return await in_worker(decode_state, snapshot, self.state_compression, host.limits.state_bytes)
        except ProtocolError as error:
            raise StateError(f"the donor's state is unusable: {error}") from None

    async def _snapshot(self, subject: bytes) -> Snapshot | None:
        if not self._is_sharing:
            return None
        return await in_worker(lambda: encode_state(self.get_current_state(), self.state_compression))

    def _offer(self) -> float | None:
        return self._priority if self._is_sharing else None

    def _declare(self) -> None:
        if donors := self._donors:
            background_loop().call_soon_threadsafe(lambda: donors.offer(self._offer()))


def _read_gathered(member: Member, data: bytes) -> Any:
    try:
        return unpack(data)
    except ProtocolError as error:  # The tensors are averaged already, so this must not raise.
        logger.warning("Ignored what peer %s passed as gather: %s", member.id, error)
        return None
