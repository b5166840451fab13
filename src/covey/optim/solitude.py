"""Lists a peer's run among the swarm's, and says when the peer is alone in it. No torch here."""

import asyncio
import logging
from collections.abc import Callable

from covey.averaging.membership.roster import Roster
from covey.dht import DHTNode
from covey.optim.progress import Progress
from covey.optim.relay_fallback import count_clients
from covey.optim.run_list import RENEWAL_SECONDS, list_run, mention, other_runs, similar_to
from covey.utils.concurrency.tasks import Tasks

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 1.0  # Peers that start or stop together do so within this time, and need no word about it.


async def explain_absence(node: DHTNode, run_id: str, listed: int) -> str:
    """For someone outside, whom none of a run's `listed` peers has answered."""
    if clients := await count_clients(node, run_id):
        return f"no peer of run '{run_id}' can be called: {clients} are in client mode, and need a node that relays"
    gone = f"none of its {listed} listed peers answers" if listed else "check run_id and initial_peers"
    return f"this swarm has no live run named '{run_id}': {gone}. {mention(await other_runs(node, run_id))}"


class Solitude:
    """Make it on the loop. `knows_of_others` says whether the run has peers that this one does not hear."""

    def __init__(
        self, node: DHTNode, roster: Roster[Progress], run_id: str, knows_of_others: Callable[[], object]
    ) -> None:
        self._node, self._roster, self._run_id, self._knows_of_others = node, roster, run_id, knows_of_others
        self._others: list[str] = []
        self._named: set[str] | None = None  # The runs of which it has spoken, since it was last in company.
        self._had_company = False
        self._tasks = Tasks()

    async def start(self) -> None:
        """A run may be over in a moment, so the list is read and written before it begins."""
        await self._list_if_ours_to()
        if not self._has_company():
            self._others = await other_runs(self._node, self._run_id)
        self._tasks.spawn(self._keep_listed())
        self._tasks.spawn(self._keep_watching())

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if not self._had_company:
            self._speak_if_news()

    def _has_company(self) -> bool:
        has_company = any(not entry.status.is_auxiliary for entry in self._roster.members.values())
        self._had_company |= has_company
        return has_company

    async def _list_if_ours_to(self) -> None:
        """One writer for each run is enough."""
        roster = self._roster
        if not roster.status.stamp.is_final and all(roster.me.id < id_ for id_ in roster.members):
            await list_run(self._node, self._run_id)

    async def _keep_listed(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            await self._list_if_ours_to()

    async def _keep_watching(self) -> None:
        changed = self._roster.changed
        while True:
            await changed.until(lambda: not self._has_company())
            self._named, patience = None, _PATIENCE_SECONDS
            while not await changed.until(self._has_company, patience):
                self._others = await other_runs(self._node, self._run_id)
                if not self._roster.status.stamp.is_final:
                    self._speak_if_news()
                patience = RENEWAL_SECONDS

    def _speak_if_news(self) -> None:
        """Once, and again only if a run with a similar name turns up."""
        # A peer with other settings is reported as such.
        differs = any(stranger.status.stamp.history for stranger in self._roster.recent_strangers())
        if self._has_company() or self._knows_of_others() or differs or not self._expects_company():
            return
        if self._named is not None and self._named.issuperset(similar_to(self._run_id, self._others)):
            return
        self._named = {*(self._named or ()), *self._others}
        news = "is now alone" if self._had_company else "has found nobody else so far"
        logger.warning("This peer %s in run '%s'. %s", news, self._run_id, mention(self._others))

    def _expects_company(self) -> bool:
        """A program that joins no swarm, and that nobody joins, is alone on purpose."""
        node = self._node
        return self._had_company or bool(node.initial_peers or (node.host.links and self._others))
