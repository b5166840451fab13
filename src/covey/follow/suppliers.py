"""A peer from which a follower draws blocks, and how many it may ask that one for at a time."""

from covey.follow.messages import Piece, Refusal, Want
from covey.net import Method
from covey.net.links.link import Link

_LEAST_WINDOW, _MOST_WINDOW, _MOST_BYTES = 2, 256, 16 << 20
_TOLERATED_QUEUE_SECONDS = 0.03


class Supplier:
    """The window grows while answers do not queue. So it fills a long link, and leaves little waiting on a slow one."""

    def __init__(self, link: Link, method: Method[Want, Piece | Refusal]) -> None:
        self.link, self.method = link, method
        self.asked_at: dict[int, float] = {}  # The blocks that it owes us.
        self.is_slow = False  # Its last answer was overdue.
        self._window = _LEAST_WINDOW

    @property
    def has_room(self) -> bool:
        return len(self.asked_at) < self._window

    def note_answer(self, seconds: float, nbytes: int, patience: float) -> None:
        liveness, most = self.link.liveness, min(_MOST_WINDOW, _MOST_BYTES // (nbytes + 1))
        round_trip = liveness.least_round_trip or liveness.round_trip
        self._window += 1 if seconds < 2 * round_trip + _TOLERATED_QUEUE_SECONDS else -1
        self._window, self.is_slow = max(min(self._window, most), _LEAST_WINDOW), seconds > patience
