"""When silence means death."""

from collections.abc import Iterable

TICK_SECONDS = 1.0

_BASE_PATIENCE = 7.0
_MAX_PATIENCE = 120.0
_ROUND_TRIPS_OF_PATIENCE = 4
_ROUND_TRIP_DECAY = 0.9
_BASE_SHORT_PATIENCE = 0.7  # TCP has sent a lost packet twice more by then.
_SLOWEST_ANSWERS_OF_PATIENCE = 3
_SLOWEST_ANSWER_DECAY = 0.99  # In each tick.
# A data connection gets longer: as long as the peer answers at all, it is probably just congested.
_DATA_PATIENCE_FACTOR = 5


class Liveness:
    """Judges one link by the bytes that arrive on it, with a patience that follows its round trip.

    Silence is counted in ticks, not read off a clock, so that our own stalls are not blamed on the peer.
    """

    def __init__(self, round_trip: float) -> None:
        self.round_trip = round_trip  # The recent worst, since queues make it swing.
        self.least_round_trip: float | None = None
        self.arrivals = 0
        self._slowest_answer = 0.0  # Of the last few minutes.
        self._silent_ticks = 0
        self._silent_data_ticks: dict[object, int] = {}

    @property
    def patience(self) -> float:
        return min(_BASE_PATIENCE + _ROUND_TRIPS_OF_PATIENCE * self.round_trip, _MAX_PATIENCE)

    @property
    def short_patience(self) -> float:
        """For a ping's answer, if most other peers miss this one too. Any delay that it has shown lengthens this."""
        slowest = self.round_trip if self.least_round_trip is None else self._slowest_answer
        return min(_BASE_SHORT_PATIENCE + _SLOWEST_ANSWERS_OF_PATIENCE * slowest, self.patience)

    @property
    def silence(self) -> float:
        """Whole seconds for which nothing has arrived."""
        return max(self._silent_ticks - 1, 0) * TICK_SECONDS

    def allow_for(self, seconds: float) -> None:
        """The peer is given to silences of this length."""
        self._slowest_answer = max(self._slowest_answer, min(seconds, _BASE_PATIENCE))

    def heard(self, channel: object) -> None:
        self.arrivals += 1
        self._silent_ticks = 0
        self._silent_data_ticks.pop(channel, None)

    def measured(self, round_trip: float) -> None:
        if 0 <= round_trip < _MAX_PATIENCE:
            self.round_trip = max(round_trip, self.round_trip * _ROUND_TRIP_DECAY)
            self._slowest_answer = max(self._slowest_answer, round_trip)
            self.least_round_trip = min(round_trip, self.least_round_trip or round_trip)

    def tick(self, connections: Iterable[object]) -> str | None:
        """Count one more tick, and return the reason if the link is dead."""
        self._silent_ticks += 1
        self._slowest_answer *= _SLOWEST_ANSWER_DECAY
        self._silent_data_ticks = {
            connection: self._silent_data_ticks.get(connection, 0) + 1 for connection in connections
        }
        if self.silence >= self.patience:
            return f"it has not answered for {self.silence:.0f} s"
        if max(self._silent_data_ticks.values(), default=0) * TICK_SECONDS > _DATA_PATIENCE_FACTOR * self.patience:
            return "its data connection has stalled"
        return None
