"""How much of a round each member reduces. Exact arithmetic gives every member the same integers."""

import functools
from collections.abc import Sequence
from fractions import Fraction

from covey.utils.checks import check_amount, check_count


def load_balance_peers(vector_size: int, bandwidths: Sequence[float | None], min_size: int = 0) -> tuple[int, ...]:
    """Split `vector_size` values so that the slowest peer finishes as early as it can.

    A bandwidth of None stands for the mean of the others, and a peer with zero gets nothing. Slices
    shorter than `min_size` go to other peers.
    """
    checked = tuple(None if bandwidth is None else check_amount("bandwidth", bandwidth) for bandwidth in bandwidths)
    if all(bandwidth == 0 for bandwidth in checked):
        raise ValueError("at least one peer needs a bandwidth above zero")
    size, min_size = check_count("vector_size", vector_size, 0), check_count("min_size", min_size, 0)
    return split(size, checked, (False,) * len(checked), min_size)


@functools.lru_cache(maxsize=256)
def split(
    size: int, bandwidths: tuple[float | None, ...], auxiliary: tuple[bool, ...], min_size: int
) -> tuple[int, ...]:
    known = [Fraction(bandwidth) for bandwidth in bandwidths if bandwidth]
    usual = sum(known) / Fraction(len(known)) if known else Fraction(1)
    speeds = {peer: usual if speed is None else Fraction(speed) for peer, speed in enumerate(bandwidths) if speed != 0}
    while True:
        shares = _shares(speeds, auxiliary)
        smallest = min(shares, key=lambda peer: (shares[peer], -peer))
        if len(shares) == 1 or shares[smallest] * size >= min_size:
            break
        speeds = {peer: speeds[peer] for peer in shares if peer != smallest}

    exact = [shares.get(peer, Fraction(0)) * size for peer in range(len(bandwidths))]
    counts = [int(value) for value in exact]
    for peer in sorted(range(len(counts)), key=lambda peer: counts[peer] - exact[peer])[: size - sum(counts)]:
        counts[peer] += 1
    return tuple(counts)


def _shares(speeds: dict[int, Fraction], auxiliary: tuple[bool, ...]) -> dict[int, Fraction]:
    """Fill slices like water, until all who have one finish together.

    With c contributors, one that owns the fraction f sends 1 + (c - 2) f vectors, and an auxiliary sends c f.
    """
    contributors = auxiliary.count(False)
    if contributors <= 2:  # The split does not change what a contributor sends.
        total = sum(speeds.values())
        return {peer: speed / total for peer, speed in speeds.items()}
    base = {peer: Fraction(not auxiliary[peer]) for peer in speeds}
    slope = {peer: Fraction(contributors if auxiliary[peer] else contributors - 2) for peer in speeds}
    owners = list(speeds)
    while True:
        work = sum((base[peer] / slope[peer] for peer in owners), Fraction(1))
        time = work / sum(speeds[peer] / slope[peer] for peer in owners)
        shares = {peer: (time * speeds[peer] - base[peer]) / slope[peer] for peer in owners}
        if min(shares.values()) > 0:
            return shares
        owners = [peer for peer in owners if shares[peer] > 0]
