"""A strategy that has been started on a state, and the data of each of its rounds."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping

import torch

from covey.averaging.tensors.source import TensorSource
from covey.compression import TensorRole
from covey.optim.config import Config
from covey.optim.strategies import AverageGradients, Exchange, LocalUpdates, Replica, Result
from covey.optim.training.agreed import AgreedState
from covey.optim.training.ema import MovingAverage
from covey.optim.training.gradients import Gradients
from covey.optim.training.payload import EpochExtras, Statistics, exchange_segment
from covey.optim.training.schedule_free import SharedIterates
from covey.optim.training.state import TrainingState
from covey.run.version import Version
from covey.tensors.norms import norm_of


class Exchanges:
    """Making one gives the state all that peers share beside the weights and the optimizer.

    `step` steps the optimizer on the mean gradient. Each exchange has a source, and they take turns.
    """

    def __init__(
        self,
        config: Config,
        state: TrainingState,
        agreed: AgreedState,
        gradients: Gradients | None,
        step: Callable[[], None],
    ) -> None:
        self._state, self.strategy = state, copy.copy(config.strategy)
        positions = {name: position for position, name in enumerate(state.trained)}
        self.replica = Replica(
            state.trained,
            state.shared_weights,
            dict(zip(state.trained, gradients.means, strict=True)) if gradients else {},
            is_used=lambda name: gradients is None or bool(gradients.used_flags[positions[name]]),
            step=step,
        )
        with torch.no_grad():
            self.exchanges = config.check_exchanges(self.strategy.start(self.replica))
        state.ema = None if config.ema_decay is None else MovingAverage(config.ema_decay, state.shared_weights)
        state.iterates = self._make_iterates()
        state.strategy_state = dict(self.strategy.shared_state())
        for part in filter(None, [state.iterates, state.ema]):
            state.strategy_state |= part.tensors

        self.extras = EpochExtras(state, agreed, gradients)
        # Local steps make statistics differ all the time; shared steps only when the weights drift too.
        self.statistics = Statistics(state, config.average_opt_statistics)
        self._sent_statistics = self.statistics if self.strategy.takes_local_steps else Statistics(state, ())
        changing = [turn for turn, exchange in enumerate(self.exchanges) if exchange.changes_weights]
        self._turn_of_statistics = max(changing, default=len(self.exchanges) - 1)
        self.sources = [self._make_source(turn, config) for turn in range(len(self.exchanges))]

    def turn(self, version: Version) -> int:
        return (version.epoch * self.strategy.rounds_per_epoch + version.phase) % len(self.sources)

    def contribute(self, turn: int) -> None:
        self.replica.distances.clear()
        self.strategy.contribute(turn)
        if turn == self._turn_of_statistics:
            self._sent_statistics.read()
            if self._state.iterates:
                self._state.iterates.read()

    def distance(self, turn: int) -> float:
        """Of the local weights from the shared ones. What the strategy has read of them need not travel again."""
        replica, exchange = self.replica, self.exchanges[turn]
        if not exchange.gather:  # What is gathered may be encoded.
            return norm_of(exchange.tensors.values())
        unread = replica.displacements([name for name in replica.weights if name not in replica.distances])
        return math.hypot(*list(replica.distances.values()), norm_of(unread))

    def update(self, turn: int, result: Result) -> None:
        iterates = self._state.iterates if turn == self._turn_of_statistics else None
        with iterates.updating() if iterates else contextlib.nullcontext():
            self.strategy.update(turn, result)
        if turn == self._turn_of_statistics:
            self._sent_statistics.write()

    def take_over(self, earlier: "Exchanges", shared_state: Mapping[str, torch.Tensor]) -> None:
        """Go on from that one, which had other weights or another strategy, and this shared state."""
        state = self._state
        _copy_what_fits(shared_state, state.strategy_state)
        _copy_what_fits(earlier.strategy.private_state(), self.strategy.private_state())
        if state.ema:
            state.ema.begin({n: t for n, t in state.shared_weights.items() if n not in earlier.replica.weights})
        if state.iterates and not earlier.strategy.takes_local_steps:
            state.iterates.begin()

    def _make_iterates(self) -> SharedIterates | None:
        state, strategy = self._state, self.strategy
        if not (state.is_schedule_free and strategy.takes_local_steps):
            return None
        if strategy.overlaps or any(exchange.gather for exchange in self.exchanges):
            raise ValueError(
                f"a schedule-free optimizer cannot take the local steps of {strategy!r}: its second set of weights "
                "must be averaged whole, while training waits. Use DiLoCo, or LocalUpdates without a delay"
            )
        return SharedIterates(state.optimizer, state.trained, state.shared_weights)

    def _make_source(self, turn: int, config: Config) -> TensorSource:
        state, strategy, exchange = self._state, self.strategy, self.exchanges[turn]
        role = TensorRole.PARAMETER if isinstance(strategy, LocalUpdates) else TensorRole.GRADIENT
        if type(strategy) is AverageGradients:
            exchange = Exchange({name: exchange.tensors[name] for name in state.backward_order})
        segments = [exchange_segment(exchange, config.round_codec, role)]
        segments += [] if (turn + 1) % strategy.rounds_per_epoch else self.extras.segments()
        if turn == self._turn_of_statistics:
            segments.append(self._sent_statistics.segment())
            if state.iterates:
                iterates = Exchange(state.iterates.exchanged, exchange.codec)
                segments.append(exchange_segment(iterates, config.round_codec, role, "iterate"))
        return TensorSource(segments, synchronizes=False)


def _copy_what_fits(old: Mapping[str, torch.Tensor], new: Mapping[str, torch.Tensor]) -> None:
    """New weights come last, so a tensor that holds all of them end to end keeps its beginning."""
    for name in old.keys() & new.keys():
        count = min(old[name].numel(), new[name].numel())
        new[name].view(-1)[:count].copy_(old[name].reshape(-1)[:count])
