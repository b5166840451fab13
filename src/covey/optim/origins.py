"""Where a state came from, and what happens when two states that share no start meet in one run. No torch here.

Forks of one start heal into the side with more samples. States from different starts cannot be compared that way: more
samples of another task are no better model. So one replaces only peers that have next to no training. Otherwise the two
are rivals. They ignore each other, and the peers that brought the second one get an error.
"""

import collections
import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import msgspec

from covey.net.frames import Count, Token, encode
from covey.optim.progress import Fault, Progress, Stamp
from covey.optim.screening import Usual

T = TypeVar("T")


class Provenance(msgspec.Struct, frozen=True):
    """What a checkpoint says about the training behind it."""

    run_id: str
    origin: Token
    first_epoch: Count
    samples: Count
    usual: Usual


class Side(NamedTuple):
    """The peers of one origin."""

    best: Stamp
    size: int

    @property
    def standing(self) -> tuple[object, ...]:
        """The side that was training here before the other came, as far as that can be told."""
        return self.size > 0, not self.best.is_untrained, self.size, not self.best.revision, self.best.rank

    def __str__(self) -> str:
        best = self.best
        return (
            f"{self.size} peer{'s' * (self.size != 1)} at epoch {best.epoch} with {best.samples:,} samples, "
            f"from start {best.origin.hex()}"
        )


def new_origin(run_id: str, digest: bytes) -> bytes:
    """`digest` is of the state with which the run begins."""
    return hashlib.blake2b(encode([run_id, digest]), digest_size=6).digest()


def sides_of(peers: Iterable[Progress]) -> dict[bytes, Side]:
    """By origin. Those that have given way count for nothing."""
    groups = collections.defaultdict[bytes, list[Progress]](list)
    for peer in peers:
        if peer.stamp.origin:
            groups[peer.stamp.origin].append(peer)
    return {
        origin: Side(
            max((peer.stamp for peer in group), key=lambda stamp: stamp.rank),
            sum(peer.fault is not Fault.ORIGIN for peer in group),
        )
        for origin, group in groups.items()
    }


def prevailing(sides: dict[bytes, Side]) -> Side:
    return max(sides.values(), key=lambda side: side.standing)


def furthest_first(items: Iterable[T], progress_of: Callable[[T], Progress]) -> list[T]:
    """As an outsider sees a run. Those that have brought a rival state come last."""
    items = list(items)
    ignored = origins_to_ignore(Progress(), map(progress_of, items))

    def order(item: T) -> tuple[object, ...]:
        own = progress_of(item)
        return own.stamp.origin not in ignored, own.stamp.rank, own.has_offered

    return sorted(items, key=order, reverse=True)


def origins_to_ignore(ours: Progress, others: Iterable[Progress]) -> set[bytes]:
    """Our rivals', and those of the run's, which a fresh peer must not take."""
    sides = sides_of([ours, *others])
    if len(sides) < 2:
        return set()
    judges = [prevailing(sides).best, sides[ours.stamp.origin].best if ours.stamp.origin else ours.stamp]
    return {
        origin
        for origin, side in sides.items()
        if origin != ours.stamp.origin and any(map(side.best.is_rival_of, judges))
    }
