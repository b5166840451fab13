"""The names of a swarm's live runs, so that a mistyped one can be told from the others. No torch here."""

import difflib
import hashlib
from collections.abc import Sequence

from covey.averaging.membership.member import MAX_PREFIX_LENGTH
from covey.dht import DHTNode
from covey.utils.text import printable

MOST_RUNS = 128
RENEWAL_SECONDS = 10.0

_KEY = "covey.runs"
_LISTING_SECONDS = 3 * RENEWAL_SECONDS
_MOST_NAMED = 5
_LEAST_SIMILARITY = 0.75


async def list_run(node: DHTNode, run_id: str) -> None:
    """Put a run on the list for a while, unless that is full."""
    names = await _read(node)
    if run_id in names or len(names) < MOST_RUNS:
        subkey = hashlib.blake2b(run_id.encode(), digest_size=8).hexdigest()  # A name could pass for an owner's key.
        await node.store(_KEY, run_id, node.wall_clock() + _LISTING_SECONDS, subkey=subkey)


async def other_runs(node: DHTNode, run_id: str) -> list[str]:
    """The most similar name first. Peers have chosen these, so show them through `mention`."""
    names = sorted(await _read(node) - {run_id})
    return sorted(names, key=lambda name: -_similarity(run_id, name))


def similar_to(run_id: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if _similarity(run_id, name) >= _LEAST_SIMILARITY]


def mention(names: Sequence[str]) -> str:
    if not names:
        return "This swarm has no other run"
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return "Other runs in this swarm: " + ", ".join(f"'{printable(name)}'" for name in names[:_MOST_NAMED]) + more


def remark_on(run_id: str, peers: int, names: Sequence[str]) -> str:
    """What someone who looks at a live run should know of the `other_runs`, if anything."""
    if peers == 1:
        return f"Its one peer is alone. {mention(names)}"
    if similar := similar_to(run_id, names):
        return f"Some peers may have mistyped its name. {mention(similar)}"
    return ""


async def _read(node: DHTNode) -> set[str]:
    found = await node.get(_KEY, latest=True)
    entries = found.value.values() if found and isinstance(found.value, dict) else ()
    values = [getattr(entry, "value", None) for entry in entries]
    names = [value for value in values if isinstance(value, str) and len(value) <= MAX_PREFIX_LENGTH]
    return set(names[-MOST_RUNS:])


def _similarity(one: str, other: str) -> float:
    """From 0 to 1. Case and punctuation, which are the easiest to get wrong, do not count."""
    first, second = ("".join(filter(str.isalnum, name.casefold())) for name in (one, other))
    return difflib.SequenceMatcher(None, first, second).ratio()
