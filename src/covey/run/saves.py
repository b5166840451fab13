"""Where a run's state has been written, as told to those who look after the run."""

import socket
from pathlib import Path
from typing import Annotated, Self

import msgspec

from covey.net.frames import Count
from covey.run.vitals import MAX_LABEL_LENGTH, Seconds

MOST_RESTORABLE = 32

_LONGEST_PLACE = 400


class Save(msgspec.Struct, array_like=True, frozen=True):
    generation: Count
    epoch: Count
    place: Annotated[str, msgspec.Meta(max_length=_LONGEST_PLACE)]  # A machine's name, and a path on it.
    is_export: bool = False  # A run cannot resume from it.
    age: Seconds = 0.0

    @classmethod
    def at(cls, path: Path, generation: int, epoch: int, *, is_export: bool = False) -> Self:
        place = f"{machine_name()}:{path.absolute()}".encode(errors="replace").decode()
        return cls(generation, epoch, place[-_LONGEST_PLACE:], is_export)


def machine_name() -> str:
    return socket.gethostname().encode(errors="replace").decode()[:MAX_LABEL_LENGTH]
