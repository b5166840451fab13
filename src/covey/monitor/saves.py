"""The checkpoints and exports of which a monitor has heard."""

from covey.monitor.view import SaveView
from covey.run.saves import Save
from covey.utils.text import printable

_MOST_OF_A_KIND = 8


class SaveLog:
    """`known` has the newest first. A position is a generation and an epoch."""

    def __init__(self, known: list[SaveView]) -> None:
        self.known = known

    def add(self, save: Save, now: float | None) -> None:
        """Without `now`, its age is not known."""
        time = None if now is None else now - save.age
        new = SaveView(save.generation, save.epoch, printable(save.place), save.is_export, time)
        if all((_position(each), each.place) != (_position(new), new.place) for each in self.known):
            saves = sorted([*self.known, new], key=_position, reverse=True)
            exports, checkpoints = ([each for each in saves if each.is_export is kind] for kind in (True, False))
            self.known = exports[:_MOST_OF_A_KIND] + checkpoints[:_MOST_OF_A_KIND]

    def forget_beyond(self, position: tuple[int, int]) -> None:
        """What is ahead of a live run is an earlier run's, or was given up."""
        self.known = [save for save in self.known if _position(save) <= position]

    def newest(self, end: tuple[int, int] | None) -> list[SaveView]:
        """All files of the run's `end`, or else the newest checkpoint and export."""
        final = [save for save in self.known if end and _position(save) >= end]
        newest = (next((save for save in self.known if save.is_export is kind), None) for kind in (False, True))
        return final or [save for save in newest if save]


def _position(save: SaveView) -> tuple[int, int]:
    return save.generation, save.epoch
