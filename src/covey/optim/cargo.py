"""What an Optimizer's rounds carry: a strategy's exchanges, what rides along, and weights that have drifted."""

import functools
from collections.abc import Mapping, Sequence

import torch

from covey.averaging.state.snapshots import copy_to_cpu
from covey.averaging.tensors.layout import Rule, Segment, segment_of
from covey.averaging.tensors.reduction import is_finite
from covey.averaging.tensors.source import TensorSource
from covey.compression import CompressionBase, CompressionInfo, TensorRole
from covey.optim.agreed import Agreed
from covey.optim.probes import sketch_of
from covey.optim.statistics import Statistics
from covey.optim.strategies import Exchange
from covey.optim.training_state import TrainingState


class Riders:
    """What rides along in an epoch's last round: buffers, used flags, fingerprints, and the data's position."""

    def __init__(self, state: TrainingState, agreed: Agreed, used: torch.Tensor | None) -> None:
        self._state, self._agreed, self._used = state, agreed, used
        live = state.buffers
        self.buffers = {name: buffer.to(live[name].device, copy=True) for name, buffer in agreed.buffers.items()}
        self._fingerprint = torch.zeros(16, dtype=torch.uint8, device="cpu")

    def segments(self) -> list[Segment]:
        floats = {name: buffer for name, buffer in self.buffers.items() if buffer.is_floating_point()}
        integers = {name: buffer for name, buffer in self.buffers.items() if name not in floats}
        return [
            segment_of("used flags", {} if self._used is None else {"all": self._used}, rule=Rule.MAXIMUM),
            segment_of("buffer", floats, keeps_agreed=True),
            segment_of("integer buffer", integers, rule=Rule.MAXIMUM),
            segment_of("fingerprint", {"weights": self._fingerprint}, rule=Rule.GATHER),
            segment_of(
                "position", {"data": position.offered} if (position := self._state.position) else {}, rule=Rule.MAXIMUM
            ),
        ]

    def read(self) -> None:
        self._fingerprint.copy_(torch.frombuffer(bytearray(self._agreed.fingerprint), dtype=torch.uint8))
        live = self._state.buffers
        for name, shared in self.buffers.items():
            if live[name].shape != shared.shape:
                raise ValueError(f"buffer {name} has changed shape; register it with persistent=False if it is a cache")
            # The last agreed value stands in for a spoilt one, and so repairs it.
            shared.copy_(live[name] if is_finite(live[name]) else self._agreed.buffers[name])

    def agreed_buffers(self) -> dict[str, torch.Tensor]:
        """All the model's, with the values of the last round."""
        return {name: self._agreed.buffers.get(name, own).to(own.dtype) for name, own in self._state.buffers.items()}

    def write(self) -> None:
        for name, buffer in self._state.buffers.items():
            if name in self.buffers:
                buffer.copy_(self._agreed.buffers[name])


def source_of(exchange: Exchange, codec: CompressionBase, role: TensorRole, riders: Sequence[Segment]) -> TensorSource:
    """A lossy result is taken as published, with no local residual, so that all peers update alike."""
    tensors = exchange.tensors
    if exchange.gather and len({tensor.dtype for tensor in tensors.values()}) != 1:
        raise ValueError("an Exchange with gather=True needs tensors, all of one dtype")
    if not exchange.gather and not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise ValueError("only floating-point tensors can hold a mean; exchange others with gather=True")
    infos = [CompressionInfo.from_tensor(tensor, name, role) for name, tensor in tensors.items()]
    rule = Rule.GATHER if exchange.gather else Rule.MEAN
    own = Segment("gradient", list(tensors.values()), infos, exchange.codec or codec, rule)
    return TensorSource([own, *riders])


class WeightCopies:
    """The shared state, copied to the CPU for a round of its own. It takes no memory until the first such round."""

    def __init__(self, state: TrainingState, statistics: Statistics, codec: CompressionBase) -> None:
        self._state, self._statistics, self._codec = state, statistics, codec

    @functools.cached_property
    def _copies(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        return _copied(self._state.shared_weights), _copied(self._state.strategy_state)

    @functools.cached_property
    def source(self) -> TensorSource:
        weights, others = self._copies
        infos = [CompressionInfo.from_tensor(weight, name, TensorRole.PARAMETER) for name, weight in weights.items()]
        own = Segment("tensor", list(weights.values()), infos, self._codec, keeps_residual=True)
        return TensorSource([own, segment_of("state", others), self._statistics.segment()])

    def read(self) -> None:
        for copies, originals in zip(
            self._copies, (self._state.shared_weights, self._state.strategy_state), strict=True
        ):
            for name, copy in copies.items():
                copy.copy_(originals[name])
        self._statistics.read()

    def sketch(self) -> tuple[float, ...]:
        """Of the weights that were last read."""
        return sketch_of(self._copies[0].values())

    def write(self) -> None:
        state, (weights, others) = self._state, self._copies
        for name, weight in weights.items():
            if state.shared_weights is not state.trained:  # Local progress keeps its distance from the shared weights.
                state.trained[name].add_((weight - state.shared_weights[name]).to(state.trained[name]))
            state.shared_weights[name].copy_(weight)
        for name, tensor in others.items():
            state.strategy_state[name].copy_(tensor)
        self._statistics.write()


def _copied(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: copy_to_cpu(tensor) for name, tensor in tensors.items()}
