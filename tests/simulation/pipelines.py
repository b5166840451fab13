"""Simulated pipelines. A ledger checks every version that any replica reaches against one process in plain torch."""

import asyncio
import collections
import copy
import itertools
from unittest import mock

import torch
from torch import nn

from covey.errors import CoveyError, StageError
from covey.optim.config import configure
from covey.pipeline import worker
from covey.pipeline.attempt import Attempt, Rules
from covey.pipeline.feeder import Batch
from covey.pipeline.peer import Peer
from covey.pipeline.split import Split
from covey.pipeline.stage import Recipe
from tests.simulation.loop import check
from tests.simulation.threads import VirtualLoopThread, in_thread, sleep

WIDTH, MOST_NORM = 2, 0.5


class Layer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.seconds, self.scale = nn.Parameter(weight.clone()), 0.0, 1.0

    def forward(self, values):
        if self.seconds:
            sleep(self.seconds)
        values = (values @ self.weight).tanh()
        if self.scale != 1:
            values.register_hook(lambda gradient: self.scale * gradient)
        return values


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, 0.1, 0.9, foreach=False)


class Ledger:
    def __init__(self, weights, is_tied):
        model = nn.Sequential(*map(Layer, weights))
        if is_tied:
            model[-1].weight = model[0].weight
        self._start = model, make_optimizer(list(model.parameters())), frozenset()
        self.states = {}  # By history: the model, its optimizer, and the names of all batches behind them.
        self.done = collections.defaultdict(list)  # By attempt and source: the batches that came back to it.

    def check(self, member):
        replica = member.peer.replica
        version, commit = replica.version, replica.commit
        if not version.epoch:
            return
        if version.history not in self.states:
            check(commit and commit.after.history == version.history, f"{member} has a version that no commit made")
            self.states[version.history] = self._step(commit)
        expected = self.states[version.history][0][replica.stage.index].weight
        error = (replica.stage.module.weight - expected).abs().max().item()
        check(error < 1e-9, f"{member} is {error} from one process at epoch {version.epoch}")
        check(member.dropped <= self.states[version.history][2], f"{member} has dropped a batch that did not count")

    def _step(self, commit):
        model, optimizer, counted = self.states[commit.before.history] if commit.before.epoch else self._start
        model, optimizer = copy.deepcopy((model, optimizer))
        batches = [batch for source, _ in commit.shares for batch in self.done[commit.attempt, source]]
        names = {batch.targets[0, 0].item() for batch in batches}
        check(len(names) == len(batches) and not names & counted, "a batch has counted twice")
        check(sum(batch.size for batch in batches) == commit.tally.samples, "a commit has the wrong samples")
        optimizer.zero_grad()
        with torch.enable_grad():
            inputs, targets = (torch.cat([getattr(batch, part) for batch in batches]) for part in ("inputs", "targets"))
            nn.functional.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MOST_NORM, foreach=False)
        optimizer.step()
        return model, optimizer, counted | names


class Member:
    """A program that calls `fit`. It takes `slowness` times its stage's seconds for a batch."""

    def __init__(self, run, machine, stage, folder, slowness=1.0, scale=1.0):
        self.scale = scale  # A mistake: its stage passes gradients on at this many times their size.
        self.run, self.machine, self.folder, self._stage, self.slowness = run, machine, folder, stage, slowness
        self.orders, self.drawn, self.dropped = [], [], set()
        self.stalls_for, self.spoils_a_batch, self.batch_size = 0.0, False, machine.rng.randint(1, 3)

    def __repr__(self):
        return self.machine.name

    @property
    def stage(self):
        return self.peer.replica.index

    @property
    def version(self):
        return self.peer.replica.version

    async def start(self):
        await self.machine.spawn(in_thread(self._join))
        self.task = self.machine.spawn(in_thread(self.peer.fit))
        self.run.world.on_exit(self.machine, self.leave)
        return self

    async def leave(self):
        if self._thread.is_alive():
            self.task.cancel()
            await asyncio.wait([self.task])
            await in_thread(self._thread.shutdown)
            self.peer.replica.checkpoints.close()
            error = None if self.task.cancelled() else self.task.exception()
            if error and not (self.machine.is_dead and isinstance(error, CoveyError)):
                raise error

    def kill(self, *, silently=False):
        """Its code runs on, and must touch its folder no more."""
        self.machine.crash(silently=silently)
        self.peer.replica.checkpoints.close()
        self.peer.replica.checkpoints.folder = None
        self.task.cancel()

    def _join(self):
        run = self.run
        split = Split([lambda index=index: self._build(index) for index in range(len(run.weights))], run.tied)
        settings = {"run_id": "run", "max_grad_norm": MOST_NORM} | run.settings
        recipe = Recipe(split, make_optimizer, None, configure(settings, can_offload=True, has_narrow_weights=False))
        self._thread = VirtualLoopThread(self.machine.node)
        self.peer = Peer(self._thread, recipe, Rules(nn.functional.mse_loss, None, None), self._stage, None)
        self.peer.on_version = self._on_version
        self.peer.feeder.feed_from(self._batches())
        self._watch(self.peer.feeder)
        if self.folder:
            self.peer.replica.checkpoints.use(self.folder, 2, 3)
            self.peer.follow_checkpoints()

    def _watch(self, feeder):
        def drop_counted(is_counted, drop=feeder.drop_counted):
            before = set(feeder._batches)
            drop(is_counted)
            self.dropped = {batch.targets[0, 0].item() for batch in before - set(feeder._batches)}

        feeder.drop_counted = drop_counted

    def _build(self, index):
        """Only the first to build a stage has the weights with which the run is to start."""
        is_late = any(member.version.epoch for member in self.run.members) or bool(
            self.run.tied and index == self.run.last
        )
        layer = Layer(self.run.weights[index] + is_late * self.machine.rng.random())
        layer.seconds, layer.scale = self.run.seconds[index] * self.slowness, self.scale
        return layer

    def _batches(self):
        generator = torch.Generator().manual_seed(self.machine.rng.getrandbits(32))
        while True:
            seconds, self.stalls_for = self.stalls_for, 0.0
            if seconds:
                sleep(seconds)
            inputs, targets = torch.randn(2, self.batch_size, WIDTH, generator=generator, dtype=torch.float64)
            if self.spoils_a_batch:
                inputs, self.spoils_a_batch = self.machine.rng.choice([inputs * torch.nan, inputs[:, :1]]), False
            else:
                self.drawn.append(targets[0, 0].item())
            yield inputs, targets

    def _on_version(self, before):
        self.run.ledger.check(self)
        while self.orders:
            self.orders.pop(0)()


class Run:
    def __init__(self, world, seconds, *, is_tied=False, **settings):
        self.world, self.seconds, self.members = world, seconds, []
        self.settings, self.last = {"target_batch_size": 8} | settings, len(seconds) - 1
        self.tied = [{0: "weight", -1: "weight"}] * is_tied
        generator = torch.Generator().manual_seed(world.rng.getrandbits(32))
        self.weights = torch.randn(len(seconds), WIDTH, WIDTH, generator=generator, dtype=torch.float64)
        self.ledger = Ledger(self.weights, is_tied)

    async def __aenter__(self):
        self.door, close = await self.world.add_node(), Attempt._close

        def record(attempt, packet):
            if (batch := attempt._batches.get(packet.header.index)) and packet.header.tree is not None:
                self.ledger.done[attempt._name, attempt._me.to_bytes()].append(batch)
            close(attempt, packet)

        self._patch = mock.patch.object(Attempt, "_close", record)
        self._patch.start()
        return self

    async def __aexit__(self, *_):
        for member in self.members:
            member.machine.thaw()
            await member.machine.spawn(member.leave())
        self._patch.stop()

    @property
    def live(self):
        return [member for member in self.members if not member.machine.is_dead and not member.task.done()]

    @property
    def epoch(self):
        return max(member.version.epoch for member in self.live)

    def in_stage(self, stage):
        return [member for member in self.live if member.stage == stage]

    async def add(self, stage, folder=None, *, slowness=1.0, scale=1.0, **link):
        machine = await self.world.add_node([self.door], **link)
        self.members.append(member := await Member(self, machine, stage, folder, slowness, scale).start())
        return member

    async def train(self, epochs, seconds):
        """Until all who live have one version, that many epochs on."""
        known = set(self.ledger.states)

        def is_done():
            for member in self.members:
                if member.task.done() and not (member.machine.is_dead or member.task.cancelled()):
                    member.task.result()
            histories = {member.version.history for member in self.live}
            return len(self.ledger.states) >= len(known) + epochs and len(histories) == 1 and not histories & known

        await self.world.until(is_done, seconds, f"{epochs} epochs")

    def check_that_no_batch_was_skipped(self):
        counted = self.ledger.states[self.live[0].version.history][2]
        for source in self.in_stage(0):
            flags = [name in counted for name in source.drawn]
            check(flags == sorted(flags, reverse=True), f"a batch of {source} was skipped")

    def can_go_on(self):
        """Whether each stage has some one trained version, in memory or in a folder."""

        def histories(stage):
            saved = [each for member in self.live for each in member.peer.replica.checkpoints.saved()]
            versions = [each.version for each in saved if stage in each.stages]
            versions += [member.version for member in self.in_stage(stage)]
            return {version.history for version in versions if version.epoch and self.in_stage(stage)}

        return set.intersection(*map(histories, range(self.last + 1)))


async def random_pipeline_faults(world):
    """Whatever happens, each version is one process's. The run goes on if it can, and ends with identical replicas."""
    rng, network = world.rng, world.network
    network.jitter, has_folders = rng.choice([0.1, 1]), rng.random() < 0.25
    seconds = [rng.choice([0.05, 0.3]) for _ in range(rng.randint(2, 4))]
    async with Run(world, seconds, is_tied=rng.random() < 0.3) as run:

        def add(stage, folder=None):
            return run.add(
                stage, folder or (world.new_path() if has_folders else None), delay=rng.choice([0.001, 0.03])
            )

        for stage in [*range(len(seconds)), *rng.choices(range(len(seconds)), k=rng.randint(1, len(seconds)))]:
            await add(stage)
        await run.train(2, 60)
        for _ in range(rng.randint(1, 3)):
            await asyncio.sleep(rng.uniform(0, 2))
            await _strike(world, run, rng.choice(run.live), add)
        await world.until(lambda: not network.cuts and all(m.machine.backlog is None for m in run.live), 40, "faults")
        if not run.can_go_on():
            await asyncio.sleep(20)
        if not run.can_go_on():
            return "lost"
        await run.train(2, 200)
        survivors, finisher = run.live, rng.choice(run.live)
        finisher.orders.append(finisher.peer.finish)
        await world.until(lambda: not run.live, 120, "the end")
        check(len({member.version.history for member in survivors}) == 1, "the run ended at different versions")
        weights = {(m.stage, m.peer.replica.stage.module.weight.detach().numpy().tobytes()) for m in survivors}
        check(len(weights) == len(seconds), "the replicas of a stage differ")
        return "finished"


async def _strike(world, run, victim, add):
    rng, network, machine = world.rng, world.network, victim.machine
    others, seconds = [member for member in run.live if member is not victim], rng.choice([0.5, 3, 10, 25])
    is_calm = not network.cuts and all(member.machine.backlog is None for member in run.live)
    may_go = len(run.in_stage(victim.stage)) > 1 or (victim.folder and is_calm)
    match rng.choice(
        ["join", "kill", "vanish", "leave", "freeze", "split", "cut", "reset", "stall", "spoil", "evaluate"]
    ):
        case "join" if is_calm:
            await add(rng.choice([None, victim.stage]))
        case "kill" | "vanish" | "leave" as kind if may_go and machine.backlog is None:
            if kind == "leave":
                machine.context.copy().run(victim.peer.request_leave)
                await world.within(30, [victim.task], "leaving")
                await machine.spawn(victim.leave())
            else:
                victim.kill(silently=kind == "vanish")
            if not run.in_stage(victim.stage):
                await asyncio.sleep(rng.uniform(0, 10))
                if rng.random() < 0.3:  # Its folder goes to another stage's peer.
                    await add((victim.stage + 1) % (run.last + 1), victim.folder)
                    await add(victim.stage)
                else:
                    await add(victim.stage, victim.folder)
        case "freeze":
            machine.freeze()
            network.loop.call_later(seconds, machine.thaw)
        case "split":
            side = [victim, *rng.sample(others, rng.randrange(len(others)))]
            network.partition([each.machine for each in side], [each.machine for each in others if each not in side])
            network.loop.call_later(seconds, network.heal)
        case "cut":
            network.cut(*[machine, rng.choice(others).machine][:: rng.choice([1, -1])])
            network.loop.call_later(seconds, network.heal)
        case "reset":
            network.reset(machine, rng.choice(others).machine)
        case "stall":
            victim.stalls_for = seconds
        case "spoil":
            victim.spoils_a_batch = True
        case "evaluate" if is_calm:
            victim.orders.append(lambda: _evaluate(run, victim))


def _evaluate(run, member):
    inputs, targets = torch.ones(2, 3, WIDTH, dtype=torch.float64)
    try:
        results = member.peer.evaluate([Batch(inputs, targets, 3)] * 2)
    except CoveyError:  # A stage was away for too long.
        return
    expected = nn.functional.mse_loss(run.ledger.states[member.version.history][0](inputs), targets).item()
    check(all(abs(result.loss - expected) < 1e-9 for result in results), "an evaluation has the wrong loss")


async def replica_lost(world, how):
    """Four stages of two replicas. Return the seconds that the loss costs, and the attempts that are made again."""
    async with Run(world, [0.1] * 4, target_batch_size=16) as run:
        for stage in [*range(4)] * 2:
            (await run.add(stage)).batch_size = 2  # Or the loss of a source would change the later epochs' length.
        await run.train(3, 60)
        started = world.now()
        await run.train(2, 60)
        usual = world.now() - started
        await asyncio.sleep(world.rng.uniform(0, usual / 2))
        victim, started, known = world.rng.choice(run.live), world.now(), {attempt for attempt, _ in run.ledger.done}
        states = len(run.ledger.states)
        victim.kill(silently=how == "vanish")
        await run.train(2, 60)
        attempts = len({attempt for attempt, _ in run.ledger.done} - known)
        run.check_that_no_batch_was_skipped()
        return round(world.now() - started - usual, 2), attempts - (len(run.ledger.states) - states)


async def wrong_scale(world):
    """One replica has it, and the ledger sees any step on its gradients. Return how many attempts it has cost."""
    rng, stages = world.rng, world.rng.randint(2, 4)
    async with Run(world, [0.1] * stages, is_tied=rng.random() < 0.3, target_batch_size=rng.choice([6, 24])) as run:
        for stage in [*range(stages), *rng.choices(range(stages), k=stages)]:
            await run.add(stage)
        await run.train(rng.randint(1, 4), 60)
        sound, broken = run.live, await run.add(rng.randrange(stages), scale=2.0**24)
        run.members.remove(broken)
        await world.until(broken.task.done, 120, "its error")
        check(isinstance(broken.task.exception(), StageError), "it has ended without an error")
        broken.kill()
        await run.train(2, 60)
        check(run.live == sound, "a sound peer was blamed")
        return len({attempt for attempt, _ in run.ledger.done}) - len(run.ledger.states)


async def slow_replica(world):
    """A joiner is ten times as slow for a while. That costs the run little, and it later has its share."""
    gap = worker._MICROBATCHES_BETWEEN_TRIALS
    async with Run(world, [0.01, 1.0], target_batch_size=12) as run:

        async def epoch_seconds(epochs):
            began = world.now()
            await run.train(epochs, 30 * epochs)
            return (world.now() - began) / epochs

        (await run.add(0)).batch_size = 2
        await run.add(1)
        await run.train(2, 60)
        usual, joiner = await epoch_seconds(5), await run.add(1, slowness=10)
        await world.until(lambda: joiner.peer._worker.speed, 200, "its first batches")
        await run.train(1, 60)
        slow = await epoch_seconds(round(11 * gap / usual))
        joiner.peer.replica.stage.module.seconds = 1.0
        await asyncio.sleep(11 * gap)
        await run.train(5, 60)
        check(slow < usual * (1 + 1 / gap), f"an epoch took {slow / usual:.2f} times as long with the slow replica")
        check(await epoch_seconds(5) < 0.6 * usual, "it gets no work now that it is fast")


async def stage_comes_back_from_a_spare_copy(world):
    async with Run(world, [0.1] * 3, is_tied=True) as run:
        *_, lost = [await run.add(stage, world.new_path()) for stage in range(3)]
        await run.train(3, 60)
        await asyncio.sleep(world.rng.uniform(0, 1))
        lost.kill()
        await run.add(world.rng.randrange(2), lost.folder)
        await run.add(2)
        await run.train(2, 60)


async def source_misses_epochs(world):
    """It wakes with batches that it has sent, and has not heard whether they counted."""
    async with Run(world, [0.1] * 2) as run:
        for stage in (0, 0, 1):
            await run.add(stage)
        await run.train(2, 60)
        await asyncio.sleep(world.rng.uniform(0, 1))
        (machine := run.in_stage(0)[0].machine).freeze()
        await asyncio.sleep(12)
        machine.thaw()
        await run.train(3, 60)
        run.check_that_no_batch_was_skipped()


async def replica_misses_the_end(world):
    """Its program stands still while the others take their last steps. Return each peer's last epoch."""
    async with Run(world, [0.1] * 2, target_batch_size=8, max_epochs=5) as run:
        sleeper, *_ = members = [await run.add(stage) for stage in (0, 0, 1)]
        await run.train(1, 60)
        sleeper.stalls_for = 90
        await world.within(200, [member.task for member in members], "the end")
        return [member.version.epoch for member in members]


async def half_of_a_stage_leaves(world):
    """Return the throughput ten epochs later, as a share of what the best assignment of the remaining peers has."""
    costs = [0.1, 0.3]
    async with Run(world, costs, target_batch_size=48) as run:
        for _ in range(8):
            await run.add(None)
        await run.train(6, 600)
        heavy = run.in_stage(1)
        for member in heavy[: len(heavy) // 2]:
            member.kill()
        await run.train(10, 600)

        def throughput(counts):
            return min(count / cost for count, cost in zip(counts, costs, strict=True))

        everyone = len(run.live)
        ways = [counts for counts in itertools.product(range(everyone), repeat=2) if sum(counts) == everyone]
        return throughput([len(run.in_stage(stage)) for stage in range(2)]) / max(map(throughput, ways))
