"""The round's protocol alone, under random orders of its messages and faults. It is quick enough for a million of them.

There is no clock and no network. Whatever could happen next is equally likely to, so orders that real delays make rare
are common here. An input is its member's number and whether it is the final one, and a result is the list of inputs.
"""

import collections
import functools
import random

from covey.averaging.membership.member import Member
from covey.averaging.round.group import Group, Seat
from covey.averaging.round.messages import Leave, Present, Ready
from covey.averaging.round.protocol import Phase, Round
from covey.dht.routing import Contact
from covey.net import Identity
from covey.net.transport import NO_PAYLOAD, PlainPayload
from tests.simulation.loop import BrokenPromise, check

HANG_UP, BOUNCE = object(), object()


@functools.cache
def group_of(size, clients, auxiliaries, is_standing):
    def seat(number):
        addresses = () if number >= size - clients else ("/dns/member.invalid/tcp/1",)
        member = Member(Contact(Identity(bytes([number]) * 32).peer_id.to_bytes(), addresses), 0)
        return Seat(member, bytes([number]), number < auxiliaries, None, False, 1, 0, 64, b"")

    return Group(b"round", tuple(map(seat, range(size))), tuple(range(size)), 3, False, 0, is_standing)


class Party:
    """One member: its `Workload`, its `Wire`, and what its `RoundRunner` would do."""

    def __init__(self, schedule, number, chunks):
        self.schedule, self.number, self.costs = schedule, number, [2] * chunks
        self.is_auxiliary = schedule.group.seats[number].auxiliary
        self.weight = 0.0 if self.is_auxiliary else number + 1.0
        self.is_right = self.is_alive = self.stays = True
        self.round = Round(schedule.group, number, self, None, self, lambda: None, doubts_minorities=schedule.doubts)
        self.links = set(self.round.peers)

    def allocate(self, nbytes):
        return memoryview(bytearray(nbytes))

    def read(self, chunk, weight):
        return memoryview(bytes([self.number, self.is_right]))

    def outgoing(self, chunk, data):
        return data

    incoming = outgoing

    def reduce(self, chunk, inputs, weights):
        return memoryview(b"".join(inputs))

    def stage(self, chunk, data):
        pass

    def compute(self, work, then):
        self.schedule.enqueue(None, self, lambda: self.round.phase is Phase.RUNNING and then(work()))

    def send(self, member, message, data=None):
        """Data may overtake anything. All else keeps its order."""
        if member in self.links:
            other = self.schedule.parties[member]
            lane = (self.number, member) if data is None else None
            self.schedule.enqueue(lane, other, lambda: other.receive(self.number, message, data))

    def revoke(self, kind):
        """A message that is not taken back is the harder case."""

    def receive(self, sender, message, data):
        if sender not in self.links:
            return
        if message is HANG_UP or message is BOUNCE:
            self.links -= {sender} if message is HANG_UP else set()
            self.round.lose(sender, "it is gone", has_hung_up=self.schedule.rng.random() < 0.8)
        elif self.round.phase is Phase.CLOSED:
            if data is None:
                self.send(sender, BOUNCE)
        elif sender not in self.round.view:
            if isinstance(message, Present | Ready):
                self.send(sender, Leave("it has lost us", self.schedule.group.is_standing))
        elif not isinstance(message, Present):
            self.round.on_message(sender, message, PlainPayload(data) if data else NO_PAYLOAD)

    def program(self):
        """What its own thread does, in order."""
        rng, round_ = self.schedule.rng, self.round
        if self.schedule.group.is_standing and not self.is_auxiliary and rng.random() < 0.6:
            self.is_right = rng.random() < 0.9
            yield lambda: round_.draft(self.weight, rng.randint(0, len(self.costs)))
        yield lambda: round_.contribute(self.weight, b"") if self.is_right else round_.leave("it guessed wrong")
        if rng.random() < 0.1:
            yield round_.call_off

    def cancel(self):
        self.stays = False
        self.round.leave("it was cancelled")


class Schedule:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        size = rng.choice([2, 3, 3, 3, 4, 4, 5])
        clients = rng.choice([0, 0, rng.randrange(size)])
        auxiliaries = int(size - clients > 1 and rng.random() < 0.15)
        self.group, self.doubts = group_of(size, clients, auxiliaries, rng.random() < 0.6), rng.random() < 0.7
        self._lanes, self._busy = {}, []
        chunks = rng.randint(1, 3)
        self.parties = [Party(self, number, chunks) for number in range(size)]
        # Clients reach each other only through the others, so one of those must last.
        victims = [party for party in self.parties if not (clients or auxiliaries) or party.number != auxiliaries]
        self.is_gentle = rng.random() < 0.7
        kinds = [self._crash, self._crash, Party.cancel, *([] if self.is_gentle else [self._reset] * 2)]
        span = size * size * (chunks + 2)
        self._faults = {rng.randrange(span): (rng.choice(kinds), rng.choice(victims)) for _ in range(rng.randint(0, 3))}
        for party in self.parties:
            for action in party.program():
                self.enqueue(party.number, party, action)
            for other in party.links:
                self.enqueue(None, party, functools.partial(self._call_the_roll, party, other))

    def enqueue(self, lane, party, action):
        queue = collections.deque() if lane is None else self._lanes.setdefault(lane, collections.deque())
        if not queue:
            self._busy.append(queue)
        queue.append((party, action))

    def run(self):
        busy, random_, turn = self._busy, self.rng.random, 0
        while busy:
            if turn in self._faults:
                fault, victim = self._faults[turn]
                if victim.is_alive:
                    fault(victim)
            turn += 1
            queue = busy[place := int(random_() * len(busy))]
            party, action = queue.popleft()
            if not queue:
                busy[place] = busy[-1]
                busy.pop()
            if party.is_alive:
                action()
        return self._check()

    def _call_the_roll(self, party, other):
        if party.round.phase is not Phase.CLOSED and other in party.round.view:
            party.send(other, Present())

    def _crash(self, victim):
        for other in sorted(victim.links):
            self._hang_up(victim, self.parties[other])
        victim.is_alive = False

    def _reset(self, victim):
        if victim.links:
            other = self.parties[self.rng.choice(sorted(victim.links))]
            self._hang_up(victim, other)
            self._hang_up(other, victim)

    def _hang_up(self, sender, receiver):
        """It takes the place of any of the messages that are on their way, and nothing arrives after it."""
        self.enqueue(None, receiver, lambda: receiver.receive(sender.number, HANG_UP, None))

    def _check(self):
        live = [party for party in self.parties if party.is_alive]
        check(all(party.round.phase is Phase.CLOSED for party in live), "hang: a member is still in the round")
        for party in self.parties:
            if (outcome := party.round.outcome) and not party.is_auxiliary:
                counted = [number for number in outcome.view if not self.parties[number].is_auxiliary]
                expected = b"".join(bytes([number, True]) for number in counted)
                check(party.number in counted, "a member is not in its own result")
                check(all(chunk == expected for chunk in outcome.chunks), "a member does not hold the mean")
                check(outcome.weights == tuple(self.parties[n].weight for n in outcome.view), "the weights are wrong")
        stayers = [party.round for party in live if party.stays and not party.is_auxiliary]
        ends = {r.outcome.view if r.outcome else "regroups" if r.regroups else "evicted" for r in stayers}
        if self.is_gentle:
            check(len(ends) <= 1 and "evicted" not in ends, f"the survivors hold different results: {ends}")
        return ends


def interleaving(seed):
    """Return how the round ended for those that stayed, or raise `BrokenPromise`."""
    try:
        return Schedule(seed).run()
    except Exception as error:
        replay = f"Replay: python -m tests.simulation interleaving --seed {seed}"
        raise BrokenPromise(f"{type(error).__name__}: {error}. {replay}") from error
