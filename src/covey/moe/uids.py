"""An expert's UID is a name and its coordinates in a grid, as in `ffn.3.17`. A prefix ends in a dot: `ffn.3.`."""

import math
import random
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

from covey.net import PeerID
from covey.utils.text import printable

MAX_UID_LENGTH = 150

_NAME, _COORDINATE = r"[^./\\\s\x00-\x1f]+", r"\.(?:0|[1-9][0-9]{0,8})"
_UID = re.compile(f"{_NAME}(?:{_COORDINATE})+")
_PREFIX = re.compile(rf"{_NAME}(?:{_COORDINATE})*\.")
_RANGE = re.compile(r"\[\s*(\d{1,9})\s*:\s*(\d{1,9})\s*\]", re.ASCII)


class ExpertInfo(NamedTuple):
    uid: str
    peer_id: PeerID


def is_valid_uid(maybe_uid: object) -> TypeGuard[str]:
    return isinstance(maybe_uid, str) and len(maybe_uid) <= MAX_UID_LENGTH and bool(_UID.fullmatch(maybe_uid))


def is_valid_prefix(maybe_prefix: object) -> bool:
    return isinstance(maybe_prefix, str) and bool(_PREFIX.fullmatch(maybe_prefix))


def check_uid(uid: object) -> str:
    if not is_valid_uid(uid):
        raise ValueError(
            f"{printable(repr(uid), 200)} is not an expert's UID, such as 'ffn.3.17': a name without dots, slashes or "
            f"spaces, then whole numbers without leading zeros, in at most {MAX_UID_LENGTH} characters"
        )
    return uid


def check_uid_prefix(prefix: object) -> str:
    """The last dot may be left out."""
    if not (isinstance(prefix, str) and is_valid_prefix(prefix.removesuffix(".") + ".")):
        raise ValueError(f"{printable(repr(prefix), 200)} is not the start of a UID, such as 'ffn.' or 'ffn.3.'")
    return prefix.removesuffix(".") + "."


def split_uid(uid: str) -> tuple[str, int]:
    """Into its prefix and its last coordinate. It also takes a prefix that has one."""
    head, _, last = uid.removesuffix(".").rpartition(".")
    return f"{head}.", int(last)


def uids_like(pattern: str) -> Iterator[str]:
    """Each UID of a pattern such as `ffn.[0:32].[0:8]` once, in random order. A range leaves out its end."""
    name, *parts = pattern.strip().split(".")
    ranges = []
    for part in parts:
        if match := _RANGE.fullmatch(part):
            ranges.append(range(int(match[1]), int(match[2])))
        elif part.isascii() and part.isdecimal():
            ranges.append(range(int(part), int(part) + 1))
    if not parts or len(ranges) < len(parts) or not all(ranges):
        raise ValueError(f"{printable(repr(pattern), 200)} is not a pattern of UIDs, such as 'ffn.[0:32].[0:8]'")
    seen, total = set[tuple[int, ...]](), math.prod(map(len, ranges))
    rng = random.Random()  # Servers that seed the global one alike must not all choose alike.
    while len(seen) < total:
        if (coordinates := tuple(map(rng.choice, ranges))) not in seen:
            seen.add(coordinates)
            yield check_uid(".".join([name, *map(str, coordinates)]))
