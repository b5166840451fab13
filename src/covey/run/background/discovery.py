"""How peers find their run in the DHT, and the list of a swarm's runs, by which a mistyped name is noticed."""

import asyncio
import contextlib
import difflib
import hashlib
import logging
import math
from collections.abc import Callable, Sequence

from covey.averaging.membership.member import MAX_PREFIX_LENGTH, discharge, enlist
from covey.averaging.membership.roster import Roster
from covey.averaging.membership.terms import Terms
from covey.dht import DHTNode
from covey.errors import UnknownRunError
from covey.run.background.relay_fallback import count_clients
from covey.run.progress import Progress
from covey.utils.concurrency.tasks import Tasks
from covey.utils.text import printable

logger = logging.getLogger(__name__)

MOST_RUNS = 128
RENEWAL_SECONDS = 10.0

_KEY = "covey.runs"
_LISTING_SECONDS = 3 * RENEWAL_SECONDS
_MOST_NAMED = 5
_LEAST_SIMILARITY = 0.75
_PATIENCE_SECONDS = 1.0  # Peers that start or stop together do so within this time, and need no word about it.


def roster_key(run_id: str) -> str:
    return f"{run_id}_progress"


async def join_roster(
    node: DHTNode,
    run_id: str,
    resources: contextlib.AsyncExitStack,
    client_mode: bool | None,
    terms: Terms = (),
    sample_above: float = math.inf,
) -> Roster[Progress]:
    """Return once we have greeted the run's peers. We stay among them until `resources` close."""
    key = roster_key(run_id)
    me = enlist(node.host, key, client_mode=client_mode)
    resources.callback(discharge, node.host, key, me)
    roster = Roster(node, key, me, terms, Progress(), sample_above)
    resources.callback(roster.close)
    await roster.changed.until(lambda: roster.is_synced)
    return roster


class RunListing:
    """Keeps a peer's run on the list, and warns when the peer is alone in it.

    It warns after a second, and again if a run with a similar name appears or the last other peer leaves.
    `knows_of_others` says whether the run has peers that this one does not hear.
    """

    def __init__(
        self, node: DHTNode, roster: Roster[Progress], run_id: str, knows_of_others: Callable[[], object]
    ) -> None:
        self._node, self._roster, self._run_id, self._knows_of_others = node, roster, run_id, knows_of_others
        self._others: list[str] = []
        self._named: set[str] | None = None  # The runs of which it has spoken, since it was last with others.
        self._had_others = False
        self._tasks = Tasks()

    async def start(self) -> None:
        """A run may be over in a moment, so the list is read and written before it begins."""
        await self._list_if_ours_to()
        if not self._has_others():
            self._others = await other_runs(self._node, self._run_id)
        self._tasks.spawn(self._keep_listed())
        self._tasks.spawn(self._keep_watching())

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if not self._had_others:
            self._speak_if_news()

    def _has_others(self) -> bool:
        has_others = any(not entry.status.is_auxiliary for entry in self._roster.members.values())
        self._had_others |= has_others
        return has_others

    async def _list_if_ours_to(self) -> None:
        """One writer for each run is enough."""
        roster = self._roster
        if not roster.status.version.is_final and all(roster.me.id < id_ for id_ in roster.members):
            await list_run(self._node, self._run_id)

    async def _keep_listed(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            await self._list_if_ours_to()

    async def _keep_watching(self) -> None:
        changed = self._roster.changed
        while True:
            await changed.until(lambda: not self._has_others())
            self._named, patience = None, _PATIENCE_SECONDS
            while not await changed.until(self._has_others, patience):
                self._others = await other_runs(self._node, self._run_id)
                if not self._roster.status.version.is_final:
                    self._speak_if_news()
                patience = RENEWAL_SECONDS

    def _speak_if_news(self) -> None:
        """Once, and again only if a run with a similar name turns up."""
        # A peer with other settings is reported as such.
        differs = any(stranger.status.version.history for stranger in self._roster.recent_strangers())
        if self._has_others() or self._knows_of_others() or differs or not self._expects_others():
            return
        if self._named is not None and self._named.issuperset(similar_to(self._run_id, self._others)):
            return
        self._named = {*(self._named or ()), *self._others}
        news = "is now alone" if self._had_others else "has found nobody else so far"
        logger.warning("This peer %s in run '%s'. %s", news, self._run_id, mention(self._others))

    def _expects_others(self) -> bool:
        """A program that joins no swarm, and that nobody joins, is alone on purpose."""
        node = self._node
        return self._had_others or bool(node.initial_peers or (node.host.links and self._others))


async def explain_absence(node: DHTNode, run_id: str, listed: int) -> str:
    """For someone outside, whom none of a run's `listed` peers has answered."""
    if clients := await count_clients(node, run_id):
        return f"no peer of run '{run_id}' can be called: {clients} are in client mode, and need a node that relays"
    gone = f"none of its {listed} listed peers answers" if listed else "check run_id and initial_peers"
    return f"this swarm has no live run named '{run_id}': {gone}. {mention(await other_runs(node, run_id))}"


async def list_run(node: DHTNode, run_id: str) -> None:
    """Put a run on the list for a while, unless that is full."""
    names = await _read(node)
    if run_id in names or len(names) < MOST_RUNS:
        subkey = hashlib.blake2b(run_id.encode(), digest_size=8).hexdigest()  # A name could pass for an owner's key.
        await node.store(_KEY, run_id, node.wall_clock() + _LISTING_SECONDS, subkey=subkey)


async def listed_runs(node: DHTNode) -> list[str]:
    """Those whose names could be a run's. One that has ended stays on the list for half a minute."""
    return sorted(name for name in await _read(node) if name and "." not in name)


async def live_runs(node: DHTNode) -> list[str]:
    """Raise `UnknownRunError` if there is none."""
    if not (names := await listed_runs(node)):
        raise UnknownRunError("this swarm has no live run; for one that has ended, pass --run_id")
    return names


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
