"""Scenarios for clients that have no peer left that accepts connections."""

import asyncio

from covey.run.progress import Activity
from tests.simulation.loop import check
from tests.simulation.trainers import Trainer
from tests.simulation.training import CLIENT, MODES, Run, random_training_faults


class RunWithClients(Run):
    """All of its peers join through one `door`."""

    def __init__(self, world, door, mode):
        rng = world.rng
        world.network.jitter = rng.choice([0.1, 1])
        super().__init__(world, shape=(3, rng.choice([4, 4200])), step_seconds=rng.choice([0.5, 2]), **MODES[mode])
        self.door, self.delay = door, rng.choice([0.001, 0.005, 0.04])
        self.clients = []

    async def add_hub(self, machine=None, **options):
        machine = machine or await self.world.add_node([self.door], delay=self.delay)
        hub = await Trainer.start(self.world, machine, self.ledger, **self.options | options)
        (self.auxiliaries if hub.is_auxiliary else self.trainers).append(hub)
        return hub

    async def add_client(self):
        machine = await self.world.add_node([self.door], client_mode=True, delay=self.delay)
        self.trainers.append(client := await Trainer.start(self.world, machine, self.ledger, **self.options))
        self.clients.append(client)
        return client

    async def add_clients(self, count):
        return [await self.add_client() for _ in range(count)]

    async def lose(self, trainer, *, in_a_round=False):
        await asyncio.sleep(self.world.rng.uniform(0, 6))
        if in_a_round or self.world.rng.random() < 0.5:
            deadline = self.world.now() + 30
            while trainer.roster.status.activity is not Activity.AVERAGING and self.world.now() < deadline:
                await trainer.roster.changed.wait(self.delay)
            await asyncio.sleep(self.world.rng.uniform(0, 4 * self.delay))
        kind = self.world.rng.choice(["kill", "vanish", "leave"])
        if kind == "leave":
            await trainer.machine.spawn(trainer.leave())
            await asyncio.sleep(0.5)
        trainer.machine.crash(silently=kind == "vanish")

    async def go_on(self, seconds):
        await self.train(2, seconds)
        await self.unite(seconds)
        self.check_none_trained_apart()

    async def stand_still(self, seconds):
        await asyncio.sleep(20)  # A result that was on its way may still be applied.
        epoch = self.epoch
        await asyncio.sleep(seconds)
        check(self.epoch == epoch, "clients trained on, though they could not reach each other")

    def check_none_trained_apart(self):
        """A crash may leave two results of one round. No live client may end an epoch apart, or build on such a one."""
        steps, history, line = self.ledger.steps, self.live[0].version.history, set()
        while history in steps:
            line.add(history)
            history = steps[history][0]
        for history, (parent, members) in steps.items():
            clients = [t for t in self.live if t.id in members and t in self.clients]
            is_harmless = not clients or (parent in line and len(members) > 1)
            check(history in line or is_harmless, f"{clients} trained apart from the run")


async def _with_bootstrap_node(world, mode):
    """Some runs have an auxiliary, which accepts connections but tells no client of another."""
    run = RunWithClients(world, await world.add_node(), mode)
    if world.rng.random() < 0.3:
        await run.add_hub(auxiliary=True)
    return run


async def hub_lost(world, mode="default", in_a_round=False):
    """The only peer that accepts connections goes. Clients take over, and give way to the next such peer."""
    run = await _with_bootstrap_node(world, mode)
    hub = await run.add_hub()
    clients = await run.add_clients(world.rng.randint(2, 4))
    await run.unite(60)
    await run.lose(hub, in_a_round=in_a_round)
    await run.go_on(60)
    await run.add_hub()
    await run.go_on(60)
    check(all(client.roster.me.is_client for client in clients), "a client still stands in, beside a hub")


async def only_clients(world, mode="default"):
    """They start at once. Then the one that stands in goes, again and again, until the last trains alone."""
    run = await _with_bootstrap_node(world, mode)
    await asyncio.gather(*(run.add_client() for _ in range(world.rng.randint(2, 4))))
    await run.go_on(60)
    while len(run.live) > 1:
        await world.until(lambda: not all(client.roster.me.is_client for client in run.live), 30, "standing in")
        await run.lose(next(client for client in run.live if not client.roster.me.is_client))
        await run.go_on(90)


async def hub_idle(world, mode="default"):
    """The hub stays connected, but stops stepping for minutes."""
    run = await _with_bootstrap_node(world, mode)
    hub = await run.add_hub()
    clients = await run.add_clients(world.rng.randint(2, 3))
    await run.unite(60)
    await asyncio.sleep(world.rng.uniform(6, 12))
    hub.is_paused = True
    await run.train(4, 120, clients)
    hub.is_paused = False
    await run.go_on(60)


async def no_node_left(world, mode="default"):
    """The hub is the bootstrap node too. The clients wait, until a node with or without a trainer is at its address."""
    run = RunWithClients(world, await world.add_node(), mode)
    hub = await run.add_hub(run.door)
    await run.add_clients(world.rng.randint(2, 3))
    await run.unite(60)
    await run.lose(hub)
    await run.stand_still(70)
    run.door = await world.start_node(world.network.replace_machine(run.door))
    if world.rng.random() < 0.5:
        hub = await run.add_hub(run.door)
        hub.is_paused = True  # Or it would train from its own start, and get an error when the clients return.
        await world.until(lambda: hub.roster.members, 30, "the clients' return")
        hub.is_paused = False
    await run.go_on(120)


async def relay_lost(world, mode="default"):
    """A run of clients loses its one relay, which comes back knowing nothing."""
    run = RunWithClients(world, await world.add_node(), mode)
    await run.add_clients(world.rng.randint(2, 3))
    await run.unite(60)
    await asyncio.sleep(world.rng.uniform(0, 6))
    run.door.crash(silently=world.rng.random() < 0.5)
    if world.rng.random() < 0.5:
        await run.stand_still(100)
    run.door = await world.start_node(world.network.replace_machine(run.door))
    await run.go_on(120)


async def no_relay(world, mode="default"):
    """The bootstrap node lives, but does not relay. One client trains, two wait, and a hub brings them together."""
    run = RunWithClients(world, await world.add_node(), mode)
    run.door.relays = False
    await run.add_client()
    await run.train(2, 60)
    await run.add_client()
    await run.stand_still(100)
    await run.add_hub()
    await run.go_on(120)


async def clients_under_random_faults(world, mode="default"):
    """Clients stand in and step down while hubs freeze, pause and are cut off. In the end all are in one round."""
    await random_training_faults(world, mode, guests=True, kinds=[CLIENT])
