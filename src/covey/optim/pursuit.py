"""How a peer that is behind chooses between kept results and a download, and whether it asks the swarm to wait."""

import math

from covey.optim.progress import Activity

_FRUITLESS_REPLAYS = 3


class Pursuit:
    """Nobody waits for us while we gain on the swarm. If it outruns us we ask it to wait, or we could never join."""

    def __init__(self, lag: int, *, is_awaited: bool = False) -> None:
        self._is_awaited = is_awaited
        self._lag = self._least_lag = lag
        self._fruitless_replays = 0
        self._replay_seconds, self._download_seconds = 0.0, math.inf
        self._is_outrun = False

    @property
    def should_replay(self) -> bool:
        return self._lag > 0 and not (self._is_outrun and self._lag * self._replay_seconds > self._download_seconds)

    @property
    def while_replaying(self) -> Activity:
        return Activity.CATCHING_UP if self._is_outrun or self._lag == 1 else Activity.DOWNLOADING

    @property
    def while_downloading(self) -> Activity:
        is_first = self._download_seconds == math.inf
        return Activity.DOWNLOADING if is_first and not self._is_awaited else Activity.CATCHING_UP

    def replayed(self, seconds: float, lag: int) -> None:
        self._fruitless_replays = 0 if lag < self._least_lag else self._fruitless_replays + 1
        self._is_outrun |= self._fruitless_replays >= _FRUITLESS_REPLAYS
        self._replay_seconds, self._lag, self._least_lag = seconds, lag, min(lag, self._least_lag)

    def downloaded(self, seconds: float, lag: int) -> None:
        self._download_seconds, self._lag, self._least_lag = seconds, lag, lag
