"""Runs one scenario from a seed, and says how to replay it if it fails."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import shlex
import tempfile
from pathlib import Path
from unittest import mock

from covey.dht import DHTNode
from covey.net import Host
from covey.net.nat.reservations import Reservations
from tests.simulation.loop import BrokenPromise, VirtualLoop, check, current_machine
from tests.simulation.network import Network, SimulatedCircuits
from tests.simulation.threads import virtual_workers


class World:
    def __init__(self, seed, folder):
        self.rng = random.Random(seed)
        self.network = Network(self.rng)
        self.now = asyncio.get_running_loop().time
        self._cleanups, self._nodes = contextlib.AsyncExitStack(), []
        self._paths = (folder / str(number) for number in itertools.count())

    def new_path(self):
        """For a file that lasts as long as the simulation."""
        return next(self._paths)

    async def add_node(self, via=(), *, client_mode=False, limits=None, gate=None, **link):
        """Start a machine with a DHT node, which joins through the machines `via`."""
        machine = self.network.add_machine(**link)
        return await self.start_node(machine, via, client_mode=client_mode, limits=limits, gate=gate)

    async def start_node(self, machine, via=(), *, client_mode=False, **options):
        async def start():
            host = await Host.create(
                identity=machine.identity, transport=machine, client_mode=client_mode, rng=machine.rng, **options
            )
            machine.circuits = SimulatedCircuits(machine, host)
            host.reservations = Reservations(host, machine.circuits)
            return await DHTNode.create([other.address for other in via], host=host, wall_clock=machine.wall_clock)

        machine.node = await machine.spawn(start())
        self._nodes.append(machine)
        return machine

    def on_exit(self, machine, cleanup):
        self._cleanups.push_async_callback(lambda: machine.spawn(cleanup()))

    async def within(self, seconds, tasks, what):
        """Promise 6: nothing hangs."""
        tasks = list(tasks)
        if tasks:
            await asyncio.wait(tasks, timeout=seconds)
        check(all(task.done() for task in tasks), f"hang: {what} took over {seconds} s")

    async def until(self, condition, seconds, what):
        deadline = self.now() + seconds
        while not condition():
            check(self.now() < deadline, f"hang: {what} took over {seconds} s")
            await asyncio.sleep(0.05)

    async def close(self):
        for machine in self.network.machines.values():
            machine.thaw()
        await self._cleanups.aclose()
        # All at once, since one by one they would pass their records on and on.
        await asyncio.gather(*(machine.spawn(machine.node.shutdown()) for machine in self._nodes))
        await asyncio.sleep(0.001)
        leaked = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leaked:
            task.cancel()
        await asyncio.sleep(0.001)
        return leaked


class _Journal(logging.Handler):
    def __init__(self, loop, verbose):
        super().__init__()
        self.loop, self.verbose = loop, verbose

    def emit(self, record):
        if self.verbose:
            print(f"{self.loop.time():9.4f} {current_machine.get()} {self.format(record)}")
        if record.levelno >= logging.ERROR:
            self.loop.errors.append(record.exc_info[1] if record.exc_info else RuntimeError(record.getMessage()))


@contextlib.contextmanager
def _journal(loop, verbose):
    logger = logging.getLogger("covey")
    saved = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Journal(loop, verbose)], False
    logger.setLevel(logging.DEBUG if verbose else logging.ERROR)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = saved[:2]
        logger.setLevel(saved[2])


@contextlib.contextmanager
def _folder():
    """It also takes the states that peers give up."""
    with tempfile.TemporaryDirectory(prefix="covey-") as folder, mock.patch.dict(os.environ, COVEY_ABANDONED=folder):
        yield Path(folder)


def _drafts_of_any_size():
    return mock.patch("covey.optim.training.draft.PART_BYTES", 1)


def simulate(scenario, seed, *, verbose=False, **options):
    """Return what `scenario(world, **options)` returns, or raise `BrokenPromise`."""

    async def main(folder):
        world = World(seed, folder)
        try:
            result = await scenario(world, **options)
        finally:
            leaked = await world.close()
        check(not leaked, f"tasks outlived their owners: {leaked}")
        return result

    loop = VirtualLoop()
    arguments = "".join(" --option " + shlex.quote(f"{name}={value!r}") for name, value in options.items())
    replay = f"Replay: python -m tests.simulation {scenario.__name__} --seed {seed}{arguments}"
    try:
        with _journal(loop, verbose), virtual_workers(loop), _folder() as folder, _drafts_of_any_size():
            result = loop.run(main(folder))
    except Exception as error:
        raise BrokenPromise(f"{type(error).__name__}: {error}. {replay}") from (loop.errors or [error])[0]
    if loop.errors:
        raise BrokenPromise(f"background error: {loop.errors[0]!r}. {replay}") from loop.errors[0]
    return result
