"""One peer's part in one attempt at an epoch, or in an evaluation: forward and backward passes, backward ones first."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from covey.compression import CompressionBase
from covey.net import PeerID
from covey.pipeline.balance import Route
from covey.pipeline.feeder import Batch, Feeder
from covey.pipeline.packets import Header, Packet, Way, packed, unpacked
from covey.pipeline.reports import Tally, Work
from covey.pipeline.service import PipelineService
from covey.pipeline.stage import Stage
from covey.tensors.nested import map_tensors, tensors_in
from covey.tensors.transfer import to_device
from covey.utils.text import describe, printable

Loss = Callable[[Any, Any], torch.Tensor]


class Rules(NamedTuple):
    loss: Loss
    codec: CompressionBase | None
    in_flight: int | None


class _Held(NamedTuple):
    """A microbatch that awaits its backward pass."""

    samples: int
    inputs: list[torch.Tensor]  # The leaves whose gradients go back.
    outputs: list[torch.Tensor]


class Attempt:
    """After `run`, `work` is what the stage's gradient holds. `failures` are our stage's, `refusals` our data's."""

    def __init__(self, service: PipelineService, stage: Stage, rules: Rules, name: bytes, routes: list[Route]) -> None:
        self._service, self._mailbox, self._stage, self._rules = service, service.mailbox, stage, rules
        self._name, self._routes, self._me = name, routes, service.membership.roster.me.id
        self._is_last = bool(routes) and stage.index == len(routes[0].hops) - 1
        self._through = [index for index, route in enumerate(routes) if route.hops[stage.index] == self._me]
        self._own = [index for index, route in enumerate(routes) if route.origin == self._me]
        self._partners = {id_ for route in routes for id_ in (route.origin, *route.hops)}
        self._held: dict[int, _Held] = {}
        self._batches: dict[int, Batch] = {}
        self._open = len(self._through)
        self.work = Work(stage.index)
        self.is_tainted = False  # The gradient may also hold part of a backward pass that has failed.
        self.failures: list[Exception] = []
        self.refusals: list[str] = []
        self.seconds = self.longest_seconds = 0.0

    def train(self, feeder: Feeder, in_flight: int) -> bool:
        """Return whether all of our microbatches are done."""
        index, due = self._stage.index, collections.deque(self._own)
        expected = {(Way.FORWARD, i): self._routes[i].hops[index - 1] for i in self._through if index}
        expected |= {(Way.BACKWARD, i): self._routes[i].hops[index + 1] for i in self._through if not self._is_last}
        self._service.wait(lambda: self._service.begin(expected))
        self._feeder, arrived = feeder, self._mailbox.arrived

        def has_room() -> bool:
            return len(self._held) < (self._rules.in_flight or in_flight)

        while self._open:
            if not self._await(lambda: arrived[Way.BACKWARD] or (has_room() and (due or arrived[Way.FORWARD]))):
                return False
            if arrived[Way.BACKWARD]:
                self._take_gradients(arrived[Way.BACKWARD].popleft())
            elif due:
                self._take_batch(due.popleft())
            else:
                self._take_activations(arrived[Way.FORWARD].popleft())
        return True

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> list[Header] | None:
        """Return the results of our own batches, or None if the attempt has failed."""
        index, routes = self._stage.index, self._routes
        expected = {(Way.FORWARD, i): routes[i].hops[index - 1] if index else routes[i].origin for i in self._through}
        expected |= {(Way.RESULT, i): routes[i].hops[-1] for i in self._own}
        self._service.wait(lambda: self._service.begin(expected))
        arrived = self._mailbox.arrived
        for number, batch in zip(self._own, batches, strict=True):
            packet, _ = packed(Header(Way.FORWARD, number, batch.size), (batch.inputs, batch.targets), None)
            self._mailbox.send(routes[number].hops[0], packet)
        with _evaluating(self._stage.module):
            for _ in self._through:
                if not self._await(lambda: arrived[Way.FORWARD]):
                    return None
                self._pass_on(arrived[Way.FORWARD].popleft())
        if not self._await(lambda: len(arrived[Way.RESULT]) == len(self._own)):
            return None
        return [packet.header for packet in arrived[Way.RESULT]]

    def _await(self, is_ready: Callable[[], object]) -> bool:
        service = self._service
        service.note_progress()
        if is_ready():
            return not service.has_failed()
        return service.wait(lambda: service.await_packet(is_ready, self._partners))

    # Training.

    def _take_batch(self, index: int) -> None:
        if (batch := self._feeder.take()) is not None:
            self._batches[index] = batch
        if batch is None or not batch.size:
            self._skip(index, None if batch is None else "it has no samples")
            return
        pair = map_tensors(lambda tensor: to_device(tensor, self._stage.device), (batch.inputs, batch.targets))
        self._forward(index, batch.size, lambda: (pair, []))

    def _take_activations(self, packet: Packet) -> None:
        if packet.header.tree is None:
            self._skip(packet.header.index, None)
        else:
            self._forward(packet.header.index, packet.header.samples, lambda: unpacked(packet, self._stage.device))

    def _forward(self, index: int, samples: int, read: Callable[[], tuple[Any, list[torch.Tensor]]]) -> None:
        try:
            with self._timed(), torch.enable_grad():
                (inputs, targets), leaves = read()
                if self._is_last:
                    loss = self._loss_of(self._call(inputs), targets)
                else:
                    header = Header(Way.FORWARD, index, samples)
                    packet, outputs = packed(header, (self._call(inputs), targets), self._rules.codec)
        except Exception as error:
            self._skip(index, self._blame(error))
            return
        if self._is_last:
            self._backward(
                index,
                _Held(samples, leaves, [loss]),
                [torch.full_like(loss, self._stage.weight_of(samples))],
                loss.item(),
            )
        else:
            self._held[index] = _Held(samples, leaves, outputs)
            self._send_on(packet)

    def _take_gradients(self, packet: Packet) -> None:
        header = packet.header
        if (held := self._held.pop(header.index, None)) is None:
            return  # We had skipped it ourselves.
        if header.tree is None:
            self._close(Packet(header))
        else:
            self._backward(header.index, held, unpacked(packet, self._stage.device)[0], header.loss)

    def _backward(self, index: int, held: _Held, gradients: Sequence[torch.Tensor | None], loss: float) -> None:
        try:
            with self._timed(), torch.autocast(self._stage.device.type, enabled=False):
                pairs = [(own, g) for own, g in zip(held.outputs, gradients, strict=True) if g is not None]
                if pairs := [(own, gradient) for own, gradient in pairs if own.requires_grad]:
                    torch.autograd.backward([own for own, _ in pairs], [gradient for _, gradient in pairs])
                header = Header(Way.BACKWARD, index, loss=loss)
                packet, _ = packed(header, [leaf.grad for leaf in held.inputs], self._rules.codec)
        except Exception as error:  # The attempt will be made again without it.
            self.is_tainted = True
            self._close(Packet(Header(Way.BACKWARD, index, error=self._blame(error))))
            return
        self._close(packet)  # Before our own sums, for which the stage before need not wait.
        with self._timed():
            self._stage.count_microbatch(held.samples)
        work = self.work
        self.work = Work(work.stage, work.tally + Tally.of(index, held.samples), work.loss + loss * held.samples)

    def _skip(self, index: int, error: str | None) -> None:
        """No stage has a gradient of it yet. Those after ours stop waiting for it, and those before let it go."""
        if not self._is_last:
            self._send_on(Packet(Header(Way.FORWARD, index)))
        self._close(Packet(Header(Way.BACKWARD, index, error=error)))

    def _close(self, packet: Packet) -> None:
        header, self._open = packet.header, self._open - 1
        if self._stage.index:
            self._mailbox.send(self._routes[header.index].hops[self._stage.index - 1], packet)
        elif (batch := self._batches.pop(header.index, None)) and header.tree is None:
            self._feeder.drop(batch)
            self.refusals.append(printable(header.error or "a stage has skipped it", 500))
        elif batch:
            batch.attempts.add(self._name)
            self._service.count(batch.size)

    # Evaluating.

    def _pass_on(self, packet: Packet) -> None:
        header = packet.header
        result = Header(Way.RESULT if self._is_last else Way.FORWARD, header.index, header.samples, error=header.error)
        packet_on = Packet(result)
        try:
            if header.tree is not None:
                inputs, targets = unpacked(packet, self._stage.device)[0]
                if self._is_last:
                    result.loss = self._loss_of(self._call(inputs), targets).item()
                else:
                    packet_on, _ = packed(result, (self._call(inputs), targets), None)
        except Exception as error:
            result.error = self._blame(error)
        if self._is_last:
            self._mailbox.send(self._routes[header.index].origin, packet_on)
        else:
            self._send_on(packet_on)

    # Both.

    def _call(self, inputs: Any) -> Any:
        try:
            return self._stage.module(inputs)
        except Exception as error:
            shapes = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors_in(inputs)[:8])
            error.add_note(f"Its input was {shapes}")
            raise
        finally:
            self._service.log.vitals.note_batch(0)  # Samples count when they are back at the first stage.
            torch.clear_autocast_cache()  # A program may have put all of `fit` under autocast.

    def _loss_of(self, outputs: Any, targets: Any) -> torch.Tensor:
        loss = self._rules.loss(outputs, targets)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("loss must return one number, as a tensor: the mean over the batch")
        if not math.isfinite(loss.item()):
            raise FloatingPointError(f"the loss is {loss.item()}")
        return loss

    def _blame(self, error: Exception) -> str:
        self.failures.append(error.with_traceback(error.__traceback__ if not self.failures else None))
        return printable(f"stage {self._stage.index} on peer {self._me} raised {explain(error)}", 500)

    def _send_on(self, packet: Packet) -> None:
        self._mailbox.send(self._next_hop(packet.header.index), packet)

    def _next_hop(self, index: int) -> PeerID:
        return self._routes[index].hops[self._stage.index + 1]

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = self._service.now()
        yield
        seconds = self._service.now() - started
        self.seconds, self.longest_seconds = self.seconds + seconds, max(self.longest_seconds, seconds)


def explain(error: Exception) -> str:
    return ". ".join([describe(error), *getattr(error, "__notes__", ())])


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode
