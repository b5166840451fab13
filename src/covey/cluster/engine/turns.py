"""The order in which one backward pass gives the gradients of several models to their algorithms.

NCCL needs all ranks to launch their collectives in one order. A parameter that only one rank leaves unused delays its
model's buckets there, perhaps past those of the next model, as in a GAN. So on an accelerator models take turns, in the
order in which the pass reached them: one hands over no gradient until those before it have handed over all of theirs.
And what they do at the end of the pass waits until all have reached it.
"""

import contextlib
from typing import Protocol

import torch

from covey.cluster.comm.device_backends import launches
from covey.tensors.devices import on_stream


class Model(Protocol):
    def take_gradient(self, name: str) -> None: ...

    def close_step(self) -> None: ...

    def may_overlap(self, is_alone: bool) -> bool:
        """Whether to exchange while the pass goes on. `is_alone` if earlier passes have had no other collectives."""


class Immediately:
    """For the CPU, where each model's connections make progress on their own."""

    def __init__(self, model: Model) -> None:
        self._model, self.offer = model, model.take_gradient

    def begin(self) -> None:
        pass

    def end(self, unvisited: list[str]) -> None:
        for name in unvisited:
            self.offer(name)
        self._model.close_step()

    def leave(self) -> None:
        pass


_queue: list["Turn"] = []


class Turn:
    """One model's place in the queue of a pass.

    Autograd runs each hook on the stream of its node's forward pass, and joins those streams only after the last one.
    """

    def __init__(self, model: Model, device: torch.device, gradients: int) -> None:
        self._model, self._device, self._gradients = model, device, gradients
        self._held: list[tuple[str, torch.Stream]] = []
        self._missing, self._has_ended, self._is_sure_to_end = gradients, False, False
        self._streams: set[torch.Stream] = set()  # Those on which this pass has handed over gradients.
        self._launches = 0  # How many collectives the device had seen when we last looked.
        self._has_had_a_pass, self._is_alone = False, True

    @staticmethod
    def expect_no_ends() -> None:
        """Call it between passes, since one that has raised will never end."""
        for turn in _queue:
            turn._is_sure_to_end = False
        _queue[:] = [turn for turn in _queue if turn._missing < turn._gradients]

    def begin(self) -> None:
        """The pass has reached the model's outputs, and will call `end`."""
        self._hold([])
        self._is_sure_to_end = True

    def offer(self, name: str) -> None:
        self._hold([name])
        for turn in _queue:
            if not turn._model.may_overlap(is_alone=turn._has_had_a_pass and turn._is_alone):
                break
            turn._hand_over()
            if turn._missing:
                break

    def end(self, unvisited: list[str]) -> None:
        self._hold(unvisited)
        self._has_ended, self._is_sure_to_end = True, False
        if any(turn._is_sure_to_end for turn in _queue):
            return
        ended = [turn for turn in _queue if turn._has_ended]
        for turn in ended:
            turn.leave()
        for turn in ended:
            turn._hand_over()
        for turn in ended:
            turn._close()

    def leave(self) -> None:
        self._missing, self._has_ended, self._is_sure_to_end = self._gradients, False, False
        if self in _queue:
            _queue.remove(self)

    def _hold(self, names: list[str]) -> None:
        for turn in _queue:
            turn._is_alone &= turn._launches == launches[turn._device]
        if self not in _queue:
            _queue.append(self)
            self._launches, self._held, self._streams = launches[self._device], [], set()
        stream = torch.accelerator.current_stream(self._device)
        self._held += [(name, stream) for name in names]
        self._missing -= len(names)

    def _hand_over(self) -> None:
        """Each on the stream that made it, which may reuse its memory as soon as a bucket has taken its place."""
        held, self._held, current = self._held, [], torch.accelerator.current_stream(self._device)
        for name, stream in held:
            self._follow_gradients(stream)
            with contextlib.nullcontext() if stream == current else on_stream(stream):
                self._model.take_gradient(name)
        _overlook_launches()

    def _close(self) -> None:
        self._follow_gradients(torch.accelerator.current_stream(self._device))
        self._has_had_a_pass = True
        self._model.close_step()
        _overlook_launches()

    def _follow_gradients(self, stream: torch.Stream) -> None:
        for other in self._streams - {stream}:
            stream.wait_stream(other)
        self._streams.add(stream)


def _overlook_launches() -> None:
    """They were the algorithms' own."""
    for turn in _queue:
        turn._launches = launches[turn._device]
