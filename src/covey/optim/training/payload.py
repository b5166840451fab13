"""What an Optimizer's rounds carry, and the few numbers by which other peers judge it."""

from collections.abc import Iterator, Sequence

import torch

from covey.averaging.tensors.layout import Rule, Segment, segment_of
from covey.averaging.tensors.source import TensorSource
from covey.compression import CompressionBase, CompressionInfo, TensorRole
from covey.optim.config import check_statistics
from covey.optim.strategies import Exchange
from covey.optim.training.agreed import AgreedState
from covey.optim.training.gradients import Gradients
from covey.optim.training.state import TrainingState
from covey.tensors.copies import Copies
from covey.tensors.kinds import wide_dtype
from covey.tensors.norms import is_finite
from covey.tensors.transfer import Readback, copy_all, scale_and_add


def exchange_segment(exchange: Exchange, codec: CompressionBase, role: TensorRole, name: str = "gradient") -> Segment:
    """A lossy result is taken as published, with no local residual, so that all peers update alike."""
    tensors = exchange.tensors
    if exchange.gather and len({tensor.dtype for tensor in tensors.values()}) != 1:
        raise ValueError("an Exchange with gather=True needs tensors, all of one dtype")
    if not exchange.gather and not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise ValueError("only floating-point tensors can hold a mean; exchange others with gather=True")
    infos = [CompressionInfo.from_tensor(tensor, key, role) for key, tensor in tensors.items()]
    rule = Rule.GATHER if exchange.gather else Rule.MEAN
    return Segment(name, list(tensors.values()), infos, exchange.codec or codec, rule)


class EpochExtras:
    """What an epoch's last round carries beside the strategy's tensors: buffers, used flags, fingerprints, position."""

    def __init__(self, state: TrainingState, agreed: AgreedState, gradients: Gradients | None) -> None:
        self._state, self._agreed, self._used = state, agreed, {}
        if gradients:
            self._used = {"all": gradients.used_flags} | {f"rows {i}": rows for i, rows in gradients.used_rows.items()}
        self.buffers = {name: buffer.clone() for name, buffer in agreed.buffers.items()}
        self._fingerprint = torch.zeros(16, dtype=torch.uint8, device="cpu")

    def segments(self) -> list[Segment]:
        floats = {name: buffer for name, buffer in self.buffers.items() if buffer.is_floating_point()}
        integers = {name: buffer for name, buffer in self.buffers.items() if name not in floats}
        return [
            segment_of("used flags", self._used, rule=Rule.MAXIMUM),
            segment_of("buffer", floats, keeps_agreed=True),
            segment_of("integer buffer", integers, rule=Rule.MAXIMUM),
            segment_of("fingerprint", {"weights": self._fingerprint}, rule=Rule.GATHER),
            segment_of(
                "position", {"data": position.offered} if (position := self._state.position) else {}, rule=Rule.MAXIMUM
            ),
        ]

    def start_reading(self) -> Readback:
        live = self._state.buffers
        return Readback([live[name] for name in self.buffers])

    def read(self, buffers: Readback) -> None:
        self._fingerprint.copy_(torch.frombuffer(bytearray(self._agreed.fingerprint), dtype=torch.uint8))
        for (name, shared), live in zip(self.buffers.items(), buffers.get(), strict=True):
            if live.shape != shared.shape:
                raise ValueError(f"buffer {name} has changed shape; register it with persistent=False if it is a cache")
            # The last agreed value stands in for a spoilt one, and so repairs it.
            shared.copy_(live if is_finite(live) else self._agreed.buffers[name])


class Statistics:
    """The optimizer's statistics of some names, such as Adam's `exp_avg_sq`, as the tensors of a round.

    They are copied, since optimizers create them at the first step, and replace them when a state is loaded.
    """

    def __init__(self, state: TrainingState, names: Sequence[str]) -> None:
        self._state, self._names = state, list(dict.fromkeys(check_statistics("average_opt_statistics", names)))
        self.copies = {
            f"{key}/{name}": torch.zeros(weight.shape, dtype=wide_dtype(weight), device="cpu")
            for key, weight in state.trained.items()
            for name in self._names
        }

    def segment(self) -> Segment:
        return segment_of("statistic", self.copies, keeps_agreed=True)

    def check(self) -> None:
        """Refuse a name that the optimizer, once it has stepped, does not keep for each value."""
        for weight in self._state.trained.values() if self._names else ():
            found = self._state.optimizer.state.get(weight)
            fitting = [key for key, value in (found or {}).items() if getattr(value, "shape", None) == weight.shape]
            if found and (missing := [name for name in self._names if name not in fitting]):
                raise ValueError(
                    f"average_opt_statistics names {missing[0]!r}, but this optimizer keeps only {fitting}"
                )

    def read(self) -> None:
        pairs = dict(self._pairs())
        copy_all(pairs.keys(), pairs.values())

    def write(self) -> None:
        pairs = dict(self._pairs())
        copy_all(pairs.values(), pairs.keys())

    def _pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self.check()
        for key, weight in self._state.trained.items():
            if found := self._state.optimizer.state.get(weight):
                for name in self._names:
                    yield self.copies[f"{key}/{name}"], found[name]


class SharedCopies:
    """The shared weights and the strategy's shared state, copied to the CPU for a round that averages them."""

    def __init__(self, state: TrainingState, statistics: Statistics, codec: CompressionBase) -> None:
        self._state, self._statistics = state, statistics
        self._weights = Copies(state.shared_weights.values, keeps_progress=False)
        self._others = Copies(state.strategy_state.values, keeps_progress=False)
        self.weights = dict(zip(state.shared_weights, self._weights.tensors, strict=True))
        infos = [CompressionInfo.from_tensor(copy, name, TensorRole.PARAMETER) for name, copy in self.weights.items()]
        own = Segment("tensor", self._weights.tensors, infos, codec, keeps_residual=True)
        others = segment_of("state", dict(zip(state.strategy_state, self._others.tensors, strict=True)))
        self.source = TensorSource([own, others, statistics.segment()])

    def read(self) -> None:
        for part in (self._weights, self._others, self._statistics):
            part.read()

    def write(self) -> None:
        state = self._state
        if state.shared_weights is not state.trained:  # Local progress keeps its distance from the shared weights.
            for name, mean in self.weights.items():
                scale_and_add(state.trained[name], 1.0, mean - state.shared_weights[name])
        for part in (self._weights, self._others, self._statistics):
            part.write()
