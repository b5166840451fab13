"""Scenarios for grouping and rounds."""

import asyncio
import collections
import itertools

import numpy as np

from covey.averaging.round.group import Ask, Begin, TooFew, TooSlow, Withdraw, Withdrawn
from covey.averaging.round.messages import Envelope, Published
from covey.net import frames
from tests.simulation.averagers import Averager, check_agreement, check_all_or_nothing
from tests.simulation.loop import check

SMALL_ROW, LARGE_ROW = 4, 4200  # A large row travels on a data connection, where control messages overtake it.
HANG_SECONDS = 150


def protocol_message(header):
    """Return the grouping or round message in a frame, or None."""
    frame = frames.decode(header, frames.LinkFrame | frames.Hello | frames.Welcome | frames.Refusal)
    if not isinstance(frame, frames.Post) or not (frame.topic.startswith("round/") or "/asks/" in frame.topic):
        return None
    message = frames.decode(frame.body, Ask | Withdraw | Begin | TooFew | TooSlow | Withdrawn | Envelope)
    return message.message if isinstance(message, Envelope) else message


class Tripwires:
    """Sets off faults just before a machine's n-th grouping or round message would leave."""

    def __init__(self, world):
        self.sent = collections.Counter()
        self.recovery_began = {}  # How many messages each machine had sent when the first fault came.
        self._faults = {}
        world.network.on_send = self._on_send

    def set(self, machine, message_number, fault):
        self._faults[machine, self.sent[machine] + message_number] = fault

    def clear(self):
        self._faults.clear()

    def _on_send(self, machine, header):
        if protocol_message(header) is not None and not machine.is_dead:
            if fault := self._faults.pop((machine, self.sent[machine]), None):
                self.recovery_began = self.recovery_began or dict(self.sent)
                fault()
            self.sent[machine] += 1


async def assemble(world, size, *, rows, row=SMALL_ROW, clients=0, auxiliaries=0, link=dict, **options):
    """Start a bootstrap node and `size` averagers, and let them meet."""
    root = await world.add_node()
    values = np.random.default_rng(world.rng.getrandbits(32))
    averagers = []
    for index in range(size):
        machine = await world.add_node([root], client_mode=index >= size - clients, **link())
        vector = values.normal(size=(rows, row))
        averagers.append(await Averager.start(world, machine, vector, auxiliary=index < auxiliaries, **options))
    await meet(world, averagers, 30)
    return averagers


async def meet(world, averagers, seconds):
    """Wait until every averager knows exactly the others that it can reach."""
    rosters = [averager.peer.matchmaker._pool.roster for averager in averagers]

    def is_complete(roster):
        others = [other.me for other in rosters if other is not roster]
        reachable = {other.id for other in others if not (other.is_client and roster.me.is_client)}
        return roster.is_synced and roster.members.keys() == reachable

    await world.until(lambda: all(map(is_complete, rosters)), seconds, "meeting")


def alive(calls):
    return [call for call in calls if not call.averager.machine.is_dead]


async def finish(world, calls):
    """Wait for the steps of the machines that live, and check promise 1 and that no result is kept for ever."""
    await world.until(lambda: all(call.task.done() for call in alive(calls)), HANG_SECONDS, "a step")
    await world.until(lambda: all(call.averager.holds_nothing for call in alive(calls)), HANG_SECONDS, "letting go")
    for call in calls:
        call.task.cancel()
    check_all_or_nothing(calls)


async def crashes(world, size=4, at=()):
    """Kill members at chosen messages: `at` holds (member, message number). Return the counts, to choose more."""
    world.network.jitter = 0.5
    averagers = await assemble(world, size, rows=size, row=LARGE_ROW, target_size=size, min_size=1)
    wires = Tripwires(world)
    for member, number in at:
        wires.set(averagers[member].machine, number, averagers[member].machine.crash)
    calls = [averager.step(weight=index + 1.0) for index, averager in enumerate(averagers)]
    await finish(world, calls)
    check_agreement(alive(calls))
    machines = [averager.machine for averager in averagers]
    return [(wires.recovery_began.get(machine, 0), wires.sent[machine]) for machine in machines]


def every_crash(simulate, seed, size=4, twice=True):
    """Crash each member at each message of a round, and then each other member at each message of the recovery."""
    runs = 0
    for first, (_, total) in enumerate(simulate(crashes, seed, size=size)):
        for number in range(total):
            counts = simulate(crashes, seed, size=size, at=[(first, number)])
            runs += 1
            for second, (began, ended) in enumerate(counts if twice else ()):
                for later in range(began, ended) if second != first else ():
                    simulate(crashes, seed, size=size, at=[(first, number), (second, later)])
                    runs += 1
    return runs


async def donor_gives_up(world):
    """Only one member gets a dying owner's chunk. It finishes, but shuts down while its result is on the way.

    That result then arrives after all, when one of the two others has just finished a new attempt without it.
    """
    averagers = await assemble(world, 4, rows=4, row=LARGE_ROW, target_size=4, min_size=1)
    dying, donor, late, prompt = (averager.machine for averager in averagers)

    def hold(*routes):
        """Delay published chunks by their source, their target, and whether they are fetched."""

        def holds(source, target, header):
            message = protocol_message(header)
            return isinstance(message, Published) and (source, target, message.is_fetched) in routes

        world.network.hold(holds)

    hold((dying, late, False), (dying, prompt, False))
    calls = [averager.step() for averager in averagers]
    await world.within(5, [calls[1].task], "the donor's round")
    hold((donor, late, True), (donor, prompt, True), (dying, late, False), (dying, prompt, False))
    dying.crash()
    await asyncio.sleep(1)
    hold((donor, late, True), (donor, prompt, True), (prompt, late, False))
    await donor.spawn(averagers[1].peer.aclose(0))
    await world.within(30, [calls[3].task], "the new attempt")
    hold((prompt, late, False))
    await asyncio.sleep(1)
    world.network.hold(None)
    await finish(world, calls)
    check_agreement(calls[2:])


async def given_up_on(world):
    """One member's `sender_timeout` passes while the other holds its data back. The other must not wait for ever."""
    root = await world.add_node()
    averagers = [
        await Averager.start(
            world, await world.add_node([root]), np.full((2, 4), value), min_size=1, sender_timeout=limit
        )
        for value, limit in ((1.0, 1.0), (2.0, None))
    ]
    await meet(world, averagers, 30)
    calls = [averager.step() for averager in averagers]
    hesitate(world, calls[1], calls, [], seconds=15)
    await finish(world, calls)
    check([len(call.outcome.view) for call in calls] == [1, 1], "each should have gone on alone")


async def stranded_behind_an_auxiliary(world):
    """One client has finished, the other has not, and the only contributor that linked them dies."""
    averagers = await assemble(world, 4, rows=4, row=LARGE_ROW, clients=2, auxiliaries=1, target_size=4, min_size=1)
    _, dying, _, stranded = (averager.machine for averager in averagers)
    world.network.hold(lambda *frame: frame[:2] == (dying, stranded) and type(protocol_message(frame[2])) is Published)
    calls = [averager.step() for averager in averagers]
    await world.within(5, [calls[2].task], "the first client's round")
    dying.crash()
    await finish(world, calls)


async def random_faults(world):
    """Rounds under a random mix of members, links and faults; then a calm round, which must include everyone."""
    rng, network = world.rng, world.network
    size = rng.randint(2, 6)
    clients = rng.choice([0, 0, rng.randrange(size)])
    auxiliaries = int(size - clients > 1 and rng.random() < 0.2)
    network.jitter = rng.choice([0.1, 1, 3])
    # Crashes and cancellations alone can never split the survivors. The rest may, though never inexactly.
    is_gentle = rng.random() < 0.5
    averagers = await assemble(
        world,
        size,
        rows=rng.randint(1, 8),
        row=rng.choice([SMALL_ROW, LARGE_ROW, LARGE_ROW]),
        clients=clients,
        auxiliaries=auxiliaries,
        link=lambda: {"delay": rng.choice([0.0005, 0.005, 0.03]), "bandwidth": rng.choice([3e5, 1e7, 1e8])},
        target_size=rng.choice([size, None]),
        min_size=1,
        window=20.0,
        sender_timeout=None if is_gentle else rng.choice([None, 5.0]),
    )
    wires = Tripwires(world)
    # Clients reach each other only through the others, so one of those must last.
    anchor = averagers[auxiliaries] if clients or auxiliaries else None

    has_had_faults = False
    for _ in range(rng.randint(1, 2)):
        averagers = [averager for averager in averagers if not averager.machine.is_dead]
        calls = [averager.step(rng.choice([1.0, 2.5, 40.0]), delay=rng.random() / 20) for averager in averagers]
        quitters = []
        victims = [call for call in calls if call.averager is not anchor] if len(calls) > 1 else []
        for call in rng.choices(victims, k=rng.randint(1, 3)) if victims else ():
            fault = rng.choice(GENTLE_FAULTS if is_gentle else GENTLE_FAULTS + HARSH_FAULTS * 2)
            moment = rng.randrange(3 * len(calls) + 2 * len(call.before))
            wires.set(call.averager.machine, moment, fault(world, call, calls, quitters))
        await finish(world, calls)
        wires.clear()
        if is_gentle and not has_had_faults:
            check_agreement([call for call in alive(calls) if call not in quitters])
        has_had_faults = bool(quitters)  # One that quit early has missed a window, and is not awaited at once.
        for averager in averagers:
            averager.vector.values[:] = np.nan_to_num(averager.vector.values, posinf=0) + rng.random()

    # Whoever was cut off or frozen must find its way back unaided.
    network.heal()
    averagers = [averager for averager in averagers if not averager.machine.is_dead]
    for averager in averagers:
        averager.machine.thaw()
    for _ in range(3):
        await meet(world, averagers, 60)
        calls = [averager.step() for averager in averagers]
        await finish(world, calls)
        if all(call.outcome and len(call.outcome.view) == len(calls) for call in calls):
            break
    check_agreement(calls)


def kill(world, call, calls, quitters):
    return call.averager.machine.crash


def vanish(world, call, calls, quitters):
    return lambda: call.averager.machine.crash(silently=True)


def cancel(world, call, calls, quitters):
    return lambda: (quitters.append(call), call.task.cancel())


def drop_result(world, call, calls, quitters):
    """Stop serving a finished result, as a shutdown does when its time runs out."""

    def fault():
        quitters.append(call)
        for runner in call.averager.peer._runners:
            world.network.loop.call_soon(runner.leave, "it shut down", context=call.averager.machine.context)

    call.step.allow_retries = False
    return fault


def poison(world, call, calls, quitters):
    if not call.averager.auxiliary:
        call.before[-1, -1] = call.averager.vector.values[-1, -1] = world.rng.choice([np.nan, np.inf])
        quitters.append(call)
    return lambda: None


def freeze(world, call, calls, quitters):
    machine, seconds = call.averager.machine, world.rng.choice([1, 6, 12, 30])
    return lambda: (machine.freeze(), world.network.loop.call_later(seconds, machine.thaw))


def cut(world, call, calls, quitters):
    network, machine, rng = world.network, call.averager.machine, world.rng
    others = [other.averager.machine for other in calls if other is not call]
    targets, seconds = rng.sample(others, rng.choice([1, 1, rng.randint(1, len(others))])), rng.choice([3, 12, 40])
    directions = rng.choice([[1], [-1], [1, -1]])

    def fault():
        for target, direction in itertools.product(targets, directions):
            network.cut(*(machine, target)[::direction])
        network.loop.call_later(seconds, network.heal)

    return fault


def reset(world, call, calls, quitters):
    other = world.rng.choice([other for other in calls if other is not call])
    return lambda: world.network.reset(call.averager.machine, other.averager.machine)


def hesitate(world, call, calls, quitters, seconds=None):
    """Stay alive, but hold the data back for a while."""
    call.step.is_triggered = False

    def trigger():
        call.step.is_triggered = True
        call.step.changed.notify()

    world.network.loop.call_later(seconds or world.rng.choice([2, 15]), trigger, context=call.averager.machine.context)
    return lambda: None


GENTLE_FAULTS = [kill, kill, vanish, cancel, drop_result, poison]
HARSH_FAULTS = [freeze, cut, cut, reset, hesitate]
