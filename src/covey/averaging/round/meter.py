"""Watches one round's transfer, for its report, for the estimate of our link, and for signs of a stall."""

import asyncio
import dataclasses
import math
from collections.abc import Callable

from covey.averaging.report import MemberReport, RoundReport
from covey.averaging.round.bandwidth import Gauge
from covey.averaging.round.group import Group
from covey.net.links.data_connections import DataConnections, Traffic

_READING_SECONDS = 0.05
_SHORTEST_ENTRY_SECONDS = 0.001  # Looking at every member after every message would slow a small round.
_MOST_TRAFFIC_IN_ROUNDS = 8


class Meter:
    def __init__(self, group: Group, round_bytes: int, late_senders: Callable[[], list[int]]) -> None:
        self.members = [MemberReport(bandwidth=seat.bandwidth) for seat in group.seats]
        self.report = RoundReport(
            members={seat.member.id: member for seat, member in zip(group.seats, self.members, strict=True)},
            is_standing=group.is_standing,
            last_to_ask=None if group.is_overdue else group.seats[group.last_to_ask].member.id,
        )
        self._loop = asyncio.get_running_loop()
        self._round_bytes, self._late_senders = round_bytes, late_senders
        self.gauge = Gauge(self._loop.time(), round_bytes)
        self._connections: dict[int, DataConnections] = {}
        self._before: dict[DataConnections, Traffic] = {}  # Members of one peer share their data connections.
        self._moved: dict[int, int] = {}
        self._active_at: dict[int, float] = {}
        self._last_heard: int | None = None
        self._entered_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def follow(self, member: int, connections: DataConnections) -> None:
        self._connections[member] = connections
        self._before.setdefault(connections, dataclasses.replace(connections.traffic))

    def start(self) -> None:
        self._entered_at = self._loop.time()
        self.gauge = Gauge(self._entered_at, self._round_bytes)
        self._before = {connections: dataclasses.replace(connections.traffic) for connections in self._before}
        self._timer = self._loop.call_later(_READING_SECONDS, self._tick)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._enter_time()
            self._read_counters()
            for member, connections in self._connections.items():
                self.members[member].streams = min(connections.count, len(connections.channels))

    def note_message(self, member: int, nbytes: int) -> None:
        """Call before the round sees the message."""
        self.members[member].bytes_received += nbytes
        self._last_heard = member
        self._active_at[member] = now = self._loop.time()
        if self._timer and now - self._entered_at >= _SHORTEST_ENTRY_SECONDS:
            self._enter_time()

    def active_at(self, member: int) -> float:
        """When the member last sent a message, or part of a long one, or took some of our bytes."""
        return self._active_at.get(member, -math.inf)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_READING_SECONDS, self._tick)
        if self._late_senders() or any(connections.queue for connections in self._before):
            self._enter_time()  # Otherwise the next message will show whom we are waiting for.
        self._read_counters()

    def _enter_time(self) -> None:
        now = self._loop.time()
        seconds, self._entered_at = now - self._entered_at, now
        if receivers := [member for member, connections in self._connections.items() if connections.queue]:
            self.report.sending_seconds += seconds
            for member in receivers:
                self.members[member].sending_seconds += seconds
        else:
            self.report.waiting_seconds += seconds
            for member in self._late_senders() or ([] if self._last_heard is None else [self._last_heard]):
                self.members[member].waiting_seconds += seconds

    def _read_counters(self) -> None:
        now = self._loop.time()
        delivered = {
            connections: connections.traffic.delivered - before.delivered
            for connections, before in self._before.items()
        }
        arrived = {
            connections: connections.traffic.arrived - before.arrived for connections, before in self._before.items()
        }
        self.gauge.update(now, sum(delivered.values()), sum(arrived.values()))
        for member, connections in self._connections.items():
            # With a bound, or other traffic on the link could excuse a member's silence for ever.
            moved = min(delivered[connections] + arrived[connections], _MOST_TRAFFIC_IN_ROUNDS * self._round_bytes)
            if moved > self._moved.get(member, 0):
                self._moved[member], self._active_at[member] = moved, now
