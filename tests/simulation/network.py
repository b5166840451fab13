"""Machines and the wires between them: a `Transport` with delay, bandwidth, crashes, freezes and cuts."""

import asyncio
import collections
import contextvars
import math
import random

from covey.errors import UnreachableError
from covey.net import Identity, Multiaddr
from covey.net.transport import PlainPayload, Route, Way
from covey.utils.concurrency.tasks import Signal
from tests.simulation.loop import current_machine

SLICE_SECONDS = 0.2  # A long frame shows progress this often.
FRAME_OVERHEAD = 60
HANG_UP = object()


class Network:
    def __init__(self, rng, *, jitter=0.0):
        self.rng, self.jitter = rng, jitter
        self.loop = asyncio.get_running_loop()
        self.machines = {}
        self.cuts = set()
        self.changed = Signal()
        self.on_send = None  # Sees each frame as it leaves, and may crash the sender first, or return another header.
        self.holds = None  # Says of an arriving frame whether it, and all behind it, must wait.
        self.context = contextvars.Context()

    def add_machine(self, *, delay=0.005, bandwidth=1e8, clock_offset=0.0):
        machine = Machine(self, f"m{len(self.machines)}", delay, bandwidth, clock_offset)
        self.machines[machine.name] = machine
        return machine

    def replace_machine(self, dead):
        """A new process at the address of one that has died."""
        machine = self.add_machine(delay=dead.delay, bandwidth=dead.bandwidth)
        machine.address, dead.successor = dead.address, machine
        return machine

    def machine_at(self, address):
        machine = self.machines[address.host.removesuffix(".invalid")]
        while machine.successor:
            machine = machine.successor
        return machine

    def cut(self, source, target):
        """Stop bytes in one direction. As with TCP, they arrive after all if the cut heals in time."""
        self.cuts.add((source.name, target.name))

    def partition(self, side, other_side):
        for one in side:
            for other in other_side:
                self.cut(one, other)
                self.cut(other, one)

    def heal(self):
        self.cuts.clear()
        for machine in self.machines.values():
            for channel in machine.channels:
                channel.wake()
        self.changed.notify()

    def hold(self, holds):
        self.holds = holds
        for machine in self.machines.values():
            for channel in machine.channels:
                self.loop.call_soon(channel.drain, context=machine.context)

    def reset(self, one, other):
        """Break the connections between two machines, as a middlebox would."""
        for channel in [channel for channel in one.channels if channel.other.machine is other]:
            for end in (channel, channel.other):
                end.queue = collections.deque([HANG_UP] if end.is_closed else [])
                self.loop.call_later(self.latency(one, other), end.arrive, HANG_UP, context=end.machine.context)

    def passes(self, source, target):
        return (source.name, target.name) not in self.cuts and not source.is_silent and not target.is_silent

    def latency(self, source, target):
        return (source.delay + target.delay) * (1 + self.jitter * self.rng.expovariate(1))


class Machine:
    """One process. It is also the `Transport` that its host is given."""

    def __init__(self, network, name, delay, bandwidth, clock_offset):
        self.network, self.name, self.delay, self.bandwidth = network, name, delay, bandwidth
        self.rng = random.Random(network.rng.getrandbits(64))
        self.identity = Identity(self.rng.randbytes(32))
        self.address = Multiaddr(f"{name}.invalid:1")
        self.clock_offset = clock_offset
        self.is_dead = self.is_silent = False
        self.backlog = None  # While frozen: the callbacks that are due.
        self.channels = {}
        self.sending = 0
        self.flow_bandwidth = math.inf  # What one connection can send.
        self.frames_sent = 0
        self.on_channel = self.circuits = self.successor = None
        self.relays = True
        self.context = contextvars.Context()
        self.context.run(current_machine.set, self)

    def __repr__(self):
        return self.name

    def wall_clock(self):
        return 1.8e9 + self.network.loop.time() + self.clock_offset

    def spawn(self, coroutine):
        return self.network.loop.create_task(coroutine, context=self.context.copy())

    def crash(self, *, silently=False):
        """Die like a killed process, whose connections close; or silently, like a machine that loses power.

        The machine's code runs on, cut off, so that it can be shut down in an orderly way later.
        """
        self.is_dead, self.is_silent, self.on_channel = True, silently, None
        for channel in list(self.channels):
            channel.close()
            channel.queue = collections.deque([HANG_UP])
        self.thaw()

    def freeze(self):
        if self.backlog is None and not self.is_dead:
            self.backlog = []

    def thaw(self):
        backlog, self.backlog = self.backlog or [], None
        self.network.loop.resume(backlog)
        self.network.changed.notify()

    async def listen(self, address, on_channel):
        self.on_channel = on_channel
        return [self.address]

    async def dial(self, address):
        if address.relay:
            return await self.circuits.open(address)
        network, target = self.network, self.network.machine_at(address)
        for _ in range(2):  # TCP's round trip, then the handshake's.
            await asyncio.sleep(network.latency(self, target) + network.latency(target, self))
            await network.changed.until(
                lambda: network.passes(self, target) and network.passes(target, self) and target.backlog is None
            )
            if target.on_channel is None or self.is_dead:
                raise UnreachableError(f"{address}: connection refused")
        return self.connect(target, target.accept)

    def connect(self, target, accept):
        near, far = SimulatedChannel(self, target), SimulatedChannel(target, self)
        near.other, far.other = far, near
        self.network.loop.call_soon(accept, far, context=target.context)
        return near

    def accept(self, channel):
        if self.on_channel:
            self.on_channel(channel)
        else:
            channel.close()

    async def aclose(self):
        self.on_channel = None


class SimulatedCircuits:
    """Stands for `Circuits` and `Relay`, which handle sockets. A circuit ends with either end's link to its relay."""

    def __init__(self, machine, host):
        self.reserved, self.changed = {}, Signal()
        self._machine, self._host = machine, host

    async def reserve(self, link):
        relay = await self._ask(link)
        if not relay.relays:
            raise UnreachableError("it does not relay")
        self.reserved[link] = link.dialled
        link.watch("relay", lambda _: (self.reserved.pop(link, None), self.changed.notify()))
        self.changed.notify()

    async def open(self, address):
        machine, network = self._machine, self._machine.network
        if address.relay == self._host.peer_id:
            raise UnreachableError("we are its relay, and it is not connected to us")
        link = await self._host.connect(address.relay, [str(address.of_relay())])
        for _ in range(3):  # The request, the connection to the relay, and the handshake.
            await self._ask(link)
        target = next(other for other in network.machines.values() if other.identity.peer_id == address.peer_id)
        onward = next((own for own in target.circuits.reserved if own.peer_id == address.relay), None)
        if onward is None or target.is_dead or target.backlog is not None:
            raise UnreachableError("its relay failed: that peer is not connected to this relay")
        near = machine.connect(target, target.circuits._host._table.accept)
        near.route = near.other.route = Route(Way.RELAYED)
        for end, own in ((near, link), (near.other, onward)):
            own.watch("relay", lambda _, end=end: end.arrive(HANG_UP))
        return near

    async def _ask(self, link):
        if link.dialled is None or not await link.answers(8):
            raise UnreachableError("its relay does not answer")
        return self._machine.network.machine_at(link.dialled)


class SimulatedChannel:
    route, binding = Route(Way.DIRECT), b""

    def __init__(self, machine, remote):
        self.machine, self.network, self.loop = machine, machine.network, machine.network.loop
        self.peer_id = remote.identity.peer_id
        self.other = None
        self.queue = collections.deque()
        self.is_closed = False
        self.bytes_received = 0
        self._receiver = self._source = None
        self._inbox = collections.deque()
        self._leaving, self._bytes_left = None, 0
        self._is_sending = False
        self._last_arrival = 0.0
        machine.channels[self] = None

    def attach(self, receiver):
        self._receiver = receiver
        if receiver and self._inbox:
            self.loop.call_soon(self.drain)

    def send(self, header, payload=None, owner=None):
        if not self.is_closed:
            self.queue.append((header, payload, owner))
            self.wake()

    def pull(self, source):
        if not self.is_closed:
            self._source = source
            self.wake()

    def revoke(self, owner):
        self.queue = collections.deque(frame for frame in self.queue if frame is HANG_UP or frame[2] is not owner)

    def close(self):
        if not self.is_closed:
            self.is_closed, self._receiver, self._source = True, None, None
            # Only what fits a socket's buffer still leaves.
            self.queue = collections.deque(frame for frame in self.queue if not frame[1])
            self.queue.append(HANG_UP)
            self.wake()

    def wake(self):
        if not self._is_sending:
            self._is_sending = True
            self.machine.sending += 1
            self.loop.call_soon(self._transmit, context=self.network.context)

    def _transmit(self):
        machine, remote = self.machine, self.other.machine
        if self._leaving is None and not self.queue and self._source and (frame := self._source()):
            self.queue.append(frame)
        if (self._leaving is None and not self.queue) or not self.network.passes(machine, remote):
            self._is_sending = False
            machine.sending -= 1
            return
        if self._leaving is None and not self._take_next_frame():
            self.loop.call_soon(self._transmit)
            return
        # The channels of one machine share its link.
        rate = min(machine.bandwidth / machine.sending, remote.bandwidth, machine.flow_bandwidth)
        nbytes = min(self._bytes_left, rate * SLICE_SECONDS)
        self._bytes_left -= nbytes
        item, self._leaving = (None, self._leaving) if self._bytes_left > 0 else (self._leaving, None)
        arrival = self.loop.time() + nbytes / rate + self.network.latency(machine, remote)
        self._last_arrival = max(arrival, self._last_arrival)
        self.loop.call_at(self._last_arrival, self.other.arrive, item, round(nbytes), context=remote.context)
        self.loop.call_later(nbytes / rate, self._transmit, context=self.network.context)

    def _take_next_frame(self):
        if self.queue[0] is not HANG_UP and self.network.on_send:
            header, *rest = self.queue[0]
            if changed := self.network.on_send(self.machine, header):
                self.queue[0] = (changed, *rest)
        if not self.queue:  # A fault has just emptied it.
            return False
        frame = self.queue.popleft()
        if frame is HANG_UP:
            self._leaving, self._bytes_left = HANG_UP, FRAME_OVERHEAD
            self.machine.channels.pop(self, None)
        else:
            self.machine.frames_sent += 1
            self._leaving = (frame[0], bytes(frame[1] or b""))  # The payload is read only now, as on a socket.
            self._bytes_left = sum(map(len, self._leaving)) + FRAME_OVERHEAD
        return True

    def arrive(self, item, nbytes=0):
        if not self.is_closed:
            self.bytes_received += nbytes
            self._inbox.append(item)
            self.drain()

    def drain(self):
        while self._receiver and self._inbox:
            item, receiver, holds = self._inbox[0], self._receiver, self.network.holds
            if holds and isinstance(item, tuple) and holds(self.other.machine, self.machine, item[0]):
                return
            self._inbox.popleft()
            if item is None:
                receiver.on_progress(self)
            elif item is HANG_UP:
                self.close()
                receiver.on_closed(self, "it closed the connection")
            else:
                receiver.on_frame(self, item[0], PlainPayload(item[1]))
