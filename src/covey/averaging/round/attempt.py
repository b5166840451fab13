"""One try at a round by a fixed set of members: inputs go to each chunk's owner, and results come back."""

import collections
import functools
import heapq
from collections.abc import Callable
from typing import NamedTuple, Protocol

from covey.averaging.round.group import MAX_CHUNK_BYTES, Group, Seat
from covey.averaging.round.load_balancing import split
from covey.averaging.round.messages import Input, Published, RoundMessage, View
from covey.averaging.round.speeds import levelled
from covey.averaging.round.workload import NO_BYTES, Outcome, Screen, Workload
from covey.errors import ProtocolError
from covey.net.transport import OwnedPayload, Payload

# The inputs that one member may have on their way, and so also the most that an owner must hold.
WINDOW_BYTES = 24 << 20
_WINDOW_SECONDS, _WINDOW_ROUND_TRIPS, _CHUNKS_PER_STREAM = 0.35, 2, 4
_CHUNK_OVERHEAD = 1024
_MAX_EXPANSION = 4  # An encoded chunk may be this many times the size of the values in it, and a little more.
_MAX_CODEC_HEADER = 1 << 14
_VALUE_BYTES = 4


class Offer(NamedTuple):
    """What a member may send so far."""

    weight: float
    claim: bytes
    chunks: int  # The first so many. The last one goes only once the input is final, so no result can lack that.


class Wire(Protocol):
    """What the protocol asks of its driver. No method calls back before it returns."""

    def send(self, member: int, message: RoundMessage, data: memoryview | None = None) -> None: ...

    def paths(self) -> tuple[float, int]:
        """The longest round trip to a member, without queues, and the most connections that we use to one."""

    def revoke(self, kind: type[Input | Published]) -> None:
        """Drop the queued messages of one kind."""

    def compute(self, work: Callable[[], memoryview], then: Callable[[memoryview], None]) -> None: ...

    def stage(self, chunk: int, data: memoryview) -> None: ...


class Staging:
    """The published chunks of one attempt, as they arrive."""

    def __init__(self, group: Group, view: View, workload: Workload) -> None:
        self.view = view
        self._group, self._workload = group, workload
        self._weights: tuple[float, ...] = ()
        self._claims: tuple[bytes, ...] = ()
        self._chunks: dict[int, memoryview] = {}

    @property
    def outcome(self) -> Outcome | None:
        if len(self._chunks) < len(self._workload.costs):
            return None
        chunks = [chunk for _, chunk in sorted(self._chunks.items())]
        return Outcome(self._group, self.view, self._weights, chunks, self._claims)

    def clear(self) -> None:
        self._chunks = {}

    def add(self, message: Published, data: memoryview) -> None:
        chunk, weights = message.chunk, message.weights
        if chunk in self._chunks or len(weights) != len(self.view) or self._weights not in ((), weights):
            raise ProtocolError("it published a chunk twice, or with other weights")
        self._weights, self._chunks[chunk] = weights, data
        if chunk == len(self._workload.costs) - 1:
            self._claims = message.claims


def receive(workload: Workload, chunk: int, payload: Payload, members: int) -> memoryview:
    """Decrypt a chunk into a buffer of its own."""
    if (
        chunk >= len(workload.costs)
        or payload.nbytes > (_MAX_EXPANSION * workload.costs[chunk] + _MAX_CODEC_HEADER) * members
    ):
        raise ProtocolError("it sent a chunk that does not fit this round")
    if not payload.nbytes:
        return NO_BYTES
    if isinstance(payload, OwnedPayload):
        buffer = payload.buffer
    else:
        payload.read_into(buffer := workload.allocate(payload.nbytes))
    return workload.incoming(chunk, buffer)


def assign_owners(group: Group, view: View, workload: Workload) -> list[int]:
    """Deal the chunks out in proportion to the shares, so that any first few of them keep all links busy.

    Clients own none, unless alone.
    """
    seats = [group.seats[member] for member in view]
    bandwidths = tuple(
        0.0 if seat.member.is_client else speed for seat, speed in zip(seats, levelled(seats), strict=True)
    )
    if all(bandwidth == 0 for bandwidth in bandwidths):
        reachable = any(not seat.member.is_client for seat in seats)
        bandwidths = tuple(0.0 if seat.member.is_client and reachable else None for seat in seats)
    costs = [cost + _CHUNK_OVERHEAD for cost in workload.costs]
    min_slice = max(seat.min_slice for seat in seats) * _VALUE_BYTES
    shares = split(sum(costs), bandwidths, tuple(seat.auxiliary for seat in seats), min_slice)
    half = max(costs) / 2
    # The next chunk goes to the member that would be the least far through its share in the middle of it.
    turns = sorted((half / share, member, share, 0) for member, share in zip(view, shares, strict=True) if share)
    owners = []
    for cost in costs:
        _, member, share, taken = turns[0]
        heapq.heapreplace(turns, ((taken + cost + half) / share, member, share, taken + cost))
        owners.append(member)
    return owners


class Attempt:
    """A chunk includes every contributor of the view that the screen lets in, or is never published.

    In a standing group, chunks may travel before their claims exist. There the screen judges only the whole result.
    """

    def __init__(
        self,
        group: Group,
        view: View,
        me: int,
        workload: Workload,
        screen: Screen | None,
        wire: Wire,
        on_progress: Callable[[], None],
    ) -> None:
        self.view = view
        self.staging = Staging(group, view, workload)
        self._me, self._workload, self._wire, self._on_progress = me, workload, wire, on_progress
        self._contributors = [member for member in view if not group.seats[member].auxiliary]
        self.owners = assign_owners(group, view, workload)
        self._window = WINDOW_BYTES // max(len(view) - 1, 1)
        self._is_live = True

        self._screen, self._is_standing, self._last_chunk = screen, group.is_standing, len(self.owners) - 1
        self._offer = Offer(0.0, b"", 0)
        self._unsent: dict[int, collections.deque[int]] = {}
        for chunk, owner in enumerate(self.owners):
            self._unsent.setdefault(owner, collections.deque()).append(chunk)
        self._in_flight = dict.fromkeys(self._unsent, 0)
        self._most_in_flight = self._sending_window([group.seats[member] for member in view])

        self._inputs: dict[int, dict[int, memoryview]] = {chunk: {} for chunk in self._unsent.get(me, ())}
        self._offered_weights: dict[int, float] = {}
        self._offered_claims: dict[int, bytes] = {}
        self._held = dict.fromkeys(self._contributors, 0)

    def abandon(self) -> None:
        """Ignore the work that is still being computed, and free the buffers now, not at a garbage collection."""
        self._is_live = False
        self._inputs.clear()
        self.staging.clear()

    def send_inputs(self, offer: Offer) -> None:
        if offer != self._offer and self._me in self._contributors:
            self._offer = offer
            # Chunk by chunk across the owners, so that all of them can start at once.
            while [owner for owner in self._unsent if self._send_next(owner)]:
                pass

    def late_senders(self) -> list[int]:
        """Those whose input holds up the first chunk that we have yet to reduce."""
        inputs = next(iter(self._inputs.values()), None)
        return [] if inputs is None else [member for member in self._contributors if member not in inputs]

    def late_owners(self) -> list[int]:
        return [owner for owner, nbytes in self._in_flight.items() if nbytes]

    def on_input(self, sender: int, message: Input, payload: Payload) -> None:
        inputs = self._inputs.get(message.chunk)
        if inputs is None or sender in inputs or self._held.get(sender, self._window) >= self._window + MAX_CHUNK_BYTES:
            raise ProtocolError("it sent an input that we cannot be expecting")
        self._take_input(sender, message, receive(self._workload, message.chunk, payload, 1))

    def on_published(self, sender: int, message: Published, payload: Payload) -> None:
        data = receive(self._workload, message.chunk, payload, len(self.view))
        if self.owners[message.chunk] != sender:
            raise ProtocolError("it published a chunk that it does not own")
        self._stage(message, data)

    def _sending_window(self, seats: list[Seat]) -> float:
        """For each owner. More than fills our link only overflows its queue, and lets one flow crowd out another.

        Among unequal links there is no such limit, since a fast one shows its speed only by running ahead.
        """
        speed, *others = set(levelled(seats))
        if others or not speed or len(seats) == 1:
            return self._window
        round_trip, streams = self._wire.paths()
        nbytes = speed * 1e6 / 8 * (_WINDOW_SECONDS + _WINDOW_ROUND_TRIPS * round_trip) / (len(seats) - 1)
        return min(max(nbytes, _CHUNKS_PER_STREAM * streams * max(self._workload.costs)), self._window)

    def _cost(self, chunk: int) -> int:
        return self._workload.costs[chunk] + _CHUNK_OVERHEAD

    def _send_next(self, owner: int) -> bool:
        (weight, claim, offered), unsent = self._offer, self._unsent[owner]
        if not unsent or unsent[0] >= offered or self._in_flight[owner] >= self._most_in_flight:
            return False
        chunk = unsent.popleft()
        self._in_flight[owner] += self._cost(chunk)
        message = Input(self.view, chunk, weight, claim if self._has_claims(chunk) else b"")

        def send(data: memoryview) -> None:
            if self._is_live and owner == self._me:
                self._take_input(owner, message, data)
            elif self._is_live:
                self._wire.send(owner, message, self._workload.outgoing(chunk, data))

        self._wire.compute(functools.partial(self._workload.read, chunk, weight), send)
        return True

    def _take_input(self, sender: int, message: Input, data: memoryview) -> None:
        chunk, weight, claim = message.chunk, message.weight, message.claim
        if self._offered_weights.setdefault(sender, weight) != weight or (
            self._has_claims(chunk) and self._offered_claims.setdefault(sender, claim) != claim
        ):
            raise ProtocolError("it changed its weight or its claim within a round")
        self._inputs[chunk][sender] = data
        self._held[sender] += self._cost(chunk)
        if len(self._inputs[chunk]) < len(self._contributors):
            return
        inputs = self._inputs.pop(chunk)
        for member in self._contributors:
            self._held[member] -= self._cost(chunk)
        ordered = [inputs[member] for member in self._contributors]
        weights = [self._weights[member] for member in self._contributors]
        work = functools.partial(self._workload.reduce, chunk, ordered, weights)
        self._wire.compute(work, functools.partial(self._publish, chunk))

    def _has_claims(self, chunk: int) -> bool:
        return chunk == self._last_chunk or not self._is_standing

    @functools.cached_property
    def _claims(self) -> tuple[bytes, ...]:
        return tuple(self._offered_claims[member] for member in self._contributors) if self._screen else ()

    @functools.cached_property
    def _weights(self) -> dict[int, float]:
        """Once every contributor has sent an input."""
        if self._screen is None or self._is_standing:
            return self._offered_weights
        verdicts = zip(self._contributors, self._screen(self._claims), strict=True)
        return {member: self._offered_weights[member] if is_in else 0.0 for member, is_in in verdicts}

    def _publish(self, chunk: int, data: memoryview) -> None:
        if not self._is_live:
            return
        weights = tuple(self._weights.get(member, 0.0) for member in self.view)
        message = Published(self.view, chunk, weights, False, self._claims if chunk == self._last_chunk else ())
        others = [member for member in self._contributors if member != self._me]
        outgoing = self._workload.outgoing(chunk, data) if others else data
        for member in others:
            self._wire.send(member, message, outgoing)
        if self._me in self._contributors:
            self._stage(message, data)

    def _stage(self, message: Published, data: memoryview) -> None:
        chunk = message.chunk
        self.staging.add(message, data)
        self._wire.stage(chunk, data)
        # A published chunk is the owner's receipt for an input, and makes room for the next.
        self._in_flight[self.owners[chunk]] -= self._cost(chunk)
        while self._send_next(self.owners[chunk]):
            pass
        self._on_progress()
