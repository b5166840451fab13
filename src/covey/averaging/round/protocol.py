"""How the members of a round come to one result, whoever dies and whenever. Free of I/O and of clocks.

There is no vote. An attempt needs an input from every contributor in its view, and a finished member sends
none; so while one that has finished is still held, no later attempt can complete, and the others fetch its
result instead. If none has, they try again; or they *regroup*, which ends the round for all without a result.
`docs/design.md` walks through the rules.
"""

import enum
import itertools
from collections.abc import Callable

from covey.averaging.round.attempt import Attempt, Offer, Staging, Wire, receive
from covey.averaging.round.group import Group
from covey.averaging.round.messages import (
    CallOff,
    Done,
    Evict,
    Fetch,
    Input,
    Leave,
    NewView,
    Published,
    Ready,
    RoundMessage,
    View,
)
from covey.averaging.round.workload import Outcome, Screen, Workload
from covey.errors import ProtocolError
from covey.net.transport import Payload
from covey.utils.text import printable


class Phase(enum.Enum):
    RUNNING = enum.auto()  # -> KEEPING when a result is whole; -> CLOSED when we leave, regroup or are evicted.
    KEEPING = enum.auto()  # -> CLOSED when everyone in the view is done or lost, or we leave.
    CLOSED = enum.auto()


class Round:
    """One member's part in one round. Members are named by their position in the group.

    One that `doubts_minorities` regroups if half of the group or more hang up on it, since they may have gone on.
    """

    def __init__(
        self,
        group: Group,
        me: int,
        workload: Workload,
        screen: Screen | None,
        wire: Wire,
        on_phase: Callable[[], None],
        *,
        doubts_minorities: bool = False,
    ) -> None:
        self.phase = Phase.RUNNING
        self.outcome: Outcome | None = None
        self.farewell = ""  # Why we left.
        self.losses: dict[int, str] = {}
        self.attempts = 1
        self.regroups = False  # We send no more inputs.
        self.view: View = tuple(range(len(group.seats)))
        self._group, self._me, self._workload, self._wire, self._on_phase = group, me, workload, wire, on_phase
        self._screen, self._doubts_minorities = screen, doubts_minorities
        self._offer: Offer | None = None
        self._ready: set[int] = set() if group.is_standing else set(self.view)
        self._hang_ups = 0
        self._announced = dict.fromkeys(self.view, self.view)
        self._done: dict[int, Done] = {}
        self._evicted: set[int] = set()
        self._served: set[int] = set()
        self._donor: int | None = None
        self._fetched: Staging | None = None
        self._attempt = self._new_attempt()

    @property
    def peers(self) -> list[int]:
        """The others in our view with whom we have a link: all of them, except that clients have none with clients."""
        seats = self._group.seats
        can_dial = not seats[self._me].member.is_client
        return [other for other in self.view if other != self._me and (can_dial or not seats[other].member.is_client)]

    @property
    def owners(self) -> list[int]:
        """Of each chunk, in the latest attempt."""
        return self._attempt.owners

    @property
    def unready(self) -> list[int]:
        """The others of a standing group that have yet to say that their input is final."""
        return [member for member in self.peers if member not in self._ready]

    @property
    def is_outnumbered(self) -> bool:
        return self._doubts_minorities and 2 * self._hang_ups >= len(self._group.seats)

    def draft(self, weight: float, chunks: int) -> None:
        """In a standing group: we expect to contribute this weight, and the first chunks as they read now."""
        if not self._has_contributed:
            self._offer = Offer(weight, b"", min(chunks, len(self._workload.costs) - 1))
            self._advance()

    def contribute(self, weight: float, claim: bytes) -> None:
        """Our input is ready, is what any draft said, and will stay as it is."""
        if self._offer and self._offer.weight != weight:
            self.leave("its weight is not that of its draft")
        elif self.phase is Phase.RUNNING:
            self._offer = Offer(weight, claim, len(self._workload.costs))
            if self._group.is_standing:
                self._broadcast(Ready())
            self._advance()

    def call_off(self) -> None:
        """Only a member whose input is not final can end the round without a race, so we ask those."""
        for member in self.unready:
            self._wire.send(member, CallOff())

    def leave(self, reason: str) -> None:
        if self.phase is not Phase.CLOSED:
            self.farewell = reason
            self.regroups |= self._group.is_standing and not self._has_contributed
            self._wire.revoke(Input)
            self._wire.revoke(Published)
            self._broadcast(Leave(reason, self.regroups))
            self._enter(Phase.CLOSED)

    def lose(self, member: int, reason: str, *, has_hung_up: bool) -> None:
        """Drop a member on first-hand evidence, for the rest of the round.

        One that has hung up, and not just kept us waiting, may be alive and looking for a group.
        """
        if self.phase is not Phase.CLOSED and member in self.view:
            self._hang_ups += has_hung_up and member not in self._done
            self.regroups |= has_hung_up and (self._group.is_standing or self.is_outnumbered)
            self._wire.send(member, Leave("it has lost us", self.regroups))  # Loss must be mutual.
            self._shrink({member: reason})
            self._advance()

    def late_senders(self) -> list[int]:
        unannounced = [member for member in self.peers if self._announced[member] != self.view]
        return unannounced or [member for member in self._attempt.late_senders() if member != self._me]

    def late_owners(self) -> list[int]:
        return [member for member in self._attempt.late_owners() if member != self._me]

    def on_message(self, sender: int, message: RoundMessage, payload: Payload) -> None:
        if self.phase is Phase.CLOSED or sender not in self.view:
            return
        is_running = self.phase is Phase.RUNNING
        match message:
            case Ready():
                self._ready.add(sender)
            case CallOff() if self._group.is_standing and not self._has_contributed:
                self.leave("the others could wait no longer")
            case Leave():
                self.regroups |= message.regroups
                self._shrink({sender: f"it left: {printable(message.reason, 300)}"})
            case Done():
                self._check_view(message.view, message.weights)
                self._done[sender] = message
            case Fetch() if self.outcome and sender not in self._served:
                self._serve(sender, self.outcome)
            case Input() if is_running and self._is_current(message.view):
                self._attempt.on_input(sender, message, payload)
                return
            case Published() if is_running and message.is_fetched and sender == self._donor:
                self._on_fetched(message, payload)
            case Published() if is_running and not message.is_fetched and self._is_current(message.view):
                self._attempt.on_published(sender, message, payload)
                return
            case NewView() if is_running:
                self._check_view(message.view)
                self.regroups |= message.regroups
                self._on_view(sender, message.view)
            case Evict() if is_running:
                accuser = self._group.seats[message.accuser % len(self._group.seats)].member.id
                self.leave(f"it was evicted, because peer {accuser} could not reach it")
        self._advance()

    @property
    def _has_contributed(self) -> bool:
        return self._offer is not None and self._offer.chunks == len(self._workload.costs)

    def _is_current(self, view: View) -> bool:
        return view == self.view

    def _on_view(self, sender: int, view: View) -> None:
        self._announced[sender] = view
        # Of two members that have lost each other, the first to say so stays.
        if sender not in self._evicted:
            for accused in self.peers:
                if accused not in view and accused not in self._evicted:
                    self._evicted.add(accused)
                    self._wire.send(accused, Evict(sender))
        self._shrink({})

    def _shrink(self, lost: dict[int, str]) -> None:
        before = self.view
        self.view = tuple(member for member in self.view if member not in lost)
        # A client cannot lose another client first-hand, so it follows the members that can.
        peers = self.peers
        for member in set(self.view).difference(peers, [self._me]):
            if all(member not in self._announced[peer] for peer in peers):
                lost[member] = "the members that could reach it have lost it"
        self.view = tuple(member for member in self.view if member not in lost)
        self.losses |= lost
        if self._donor in lost:
            self._donor = self._fetched = None
        if self.view != before and self.phase is Phase.RUNNING:
            self._restart()

    def _restart(self) -> None:
        self._attempt.abandon()
        self._wire.revoke(Input)
        self._wire.revoke(Published)
        self._attempt = self._new_attempt()
        self.attempts += 1
        self._broadcast(NewView(self.view, self.regroups))

    def _new_attempt(self) -> Attempt:
        return Attempt(
            self._group, self.view, self._me, self._workload, self._screen, self._wire, self._finish_if_whole
        )

    def _advance(self) -> None:
        if self.phase is Phase.RUNNING and self._must_regroup():
            self.leave("it looks for a new group")
        if self.phase is Phase.RUNNING and self._offer is not None:
            if self._group.seats[self._me].auxiliary:
                self._finish_after_the_contributors()
            else:
                self._send_or_fetch(self._offer)
        if self.phase is Phase.KEEPING and all(member in self._done for member in self.peers):
            self._enter(Phase.CLOSED)

    def _views_agree(self) -> bool:
        return all(self._announced[member] == self.view for member in self.peers)

    def _must_regroup(self) -> bool:
        """Once nobody in our view can have a result. Only a running member announces a view, so equal ones show that.

        A client does not hear the other clients, so it stays for as long as those who do.
        """
        if not self._has_contributed:  # A draft is not sent twice, since only one reading of it is checked.
            return self.regroups or (self._group.is_standing and bool(self.losses))
        is_informed = not (self._group.seats[self._me].member.is_client and self.peers)
        return self.regroups and is_informed and self._views_agree() and self._finished_elsewhere() is None

    def _send_or_fetch(self, offer: Offer) -> None:
        if self._views_agree() and not self.regroups:
            self._attempt.send_inputs(offer)
        if self._donor is None and (donor := self._finished_elsewhere()) is not None:
            self._donor = donor
            self._wire.send(donor, Fetch())

    def _finished_elsewhere(self) -> int | None:
        """Find a contributor with a result that our attempt may never reach.

        If it finished the very attempt that all still run, the last chunks are on their way, and it does not count.
        """
        for member, done in self._done.items():
            has_result = member in self.view and not self._group.seats[member].auxiliary
            if has_result and (done.view != self.view or not self._views_agree()):
                return member
        return None

    def _serve(self, member: int, outcome: Outcome) -> None:
        self._served.add(member)
        for chunk, data in enumerate(outcome.chunks):
            claims = outcome.claims if chunk == len(outcome.chunks) - 1 else ()
            self._wire.send(member, Published(outcome.view, chunk, outcome.weights, True, claims), data)

    def _on_fetched(self, message: Published, payload: Payload) -> None:
        self._check_view(message.view)
        self._fetched = self._fetched or Staging(self._group, message.view, self._workload)
        self._fetched.add(message, receive(self._workload, message.chunk, payload, len(message.view)))
        if outcome := self._fetched.outcome:
            self._finish(outcome)

    def _finish_if_whole(self) -> None:
        if outcome := self._attempt.staging.outcome:
            self._finish(outcome)
            self._advance()

    def _finish_after_the_contributors(self) -> None:
        """An auxiliary gets no result, so it goes on reducing until everyone who needs one has it."""
        contributors = [member for member in self.view if not self._group.seats[member].auxiliary]
        if all(member in self._done for member in contributors):
            done = self._done[contributors[0]] if contributors else Done(self.view, (0.0,) * len(self.view))
            self._finish(Outcome(self._group, done.view, done.weights, ()))
        elif (member := self._finished_elsewhere()) is not None:
            # We can neither reduce again nor pass the result on, and whoever still held us would wait for ever.
            self._finish(Outcome(self._group, self._done[member].view, self._done[member].weights, ()))
            self.leave("it is an auxiliary, and has no result to give")

    def _finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._wire.revoke(Input)  # They point into tensors that are about to change.
        self._broadcast(Done(outcome.view, outcome.weights))
        self._enter(Phase.KEEPING)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._attempt.abandon()
        self._fetched = None
        self._on_phase()

    def _broadcast(self, message: RoundMessage) -> None:
        for member in self.peers:
            self._wire.send(member, message)

    def _check_view(self, view: View, weights: tuple[float, ...] | None = None) -> None:
        is_ordered = all(a < b for a, b in itertools.pairwise((*view, len(self._group.seats))))
        if not view or not is_ordered or (weights is not None and len(weights) != len(view)):
            raise ProtocolError("it sent a view that is not part of the group")
