"""The windows of one search for a group."""

import asyncio

from covey.averaging.step import Step
from covey.utils.concurrency.tasks import Signal

_SHORTEST_WINDOW = 0.02
_EXTENSION_SECONDS = 0.1


class Search:
    def __init__(self, step: Step, window: float, request_timeout: float) -> None:
        self.step, self.changed = step, Signal()
        self._window, self._request_timeout, self._now = window, request_timeout, asyncio.get_running_loop().time
        self.started_at = self.warned_at = self._now()
        self._window_start = self.started_at
        if step.window_end is None:
            step.window_end = self.started_at + window

    @property
    def window_end(self) -> float:
        """Early enough for the leader's answer to beat the deadline."""
        margin = min(self._request_timeout, (self.step.deadline - self._window_start) / 4)
        last_chance = max(self.step.deadline - margin, self._window_start + _SHORTEST_WINDOW)
        return min(self.step.window_end or 0.0, last_chance)

    @property
    def halfway(self) -> float:
        return (self._window_start + self.window_end) / 2

    @property
    def is_whole_window(self) -> bool:
        return self.window_end == self.step.window_end

    def extend_window(self) -> None:
        self._window_start = self._now()
        self.step.window_end = self._window_start + _EXTENSION_SECONDS
        self.step.deadline = max(self.step.deadline, self.step.window_end + 4 * self._request_timeout)

    def start_whole_window(self) -> None:
        """Even past the deadline, since those whom we have just found again have had no time to ask."""
        self.start_window()
        self.step.deadline = max(self.step.deadline, self._now() + self._window + self._request_timeout)

    def start_window(self) -> None:
        self._window_start = self._now()
        self.step.window_end = self._window_start + max(self._window, _SHORTEST_WINDOW)
