"""The leader's trainee, which keeps the ranks and its whole state in agreement."""

from covey.averaging.round.workload import Outcome
from covey.averaging.state.transfer import Snapshot
from covey.optim.averagers import RunAverager, RunState
from covey.optim.modes import Mode
from covey.optim.progress import Fault, Stamp
from covey.optim.screening import Measures
from covey.optim.site.orders import Orders
from covey.optim.site.rank import Hyperparameters, Part
from covey.optim.trainee import TorchTrainee

_NOTHING = Part(0)
_STATE = Part.WEIGHTS | Part.BUFFERS | Part.OPTIMIZER


class SiteTrainee(TorchTrainee):
    """For replicas. What changes here is owed to the ranks until they next need it, so a run of replays costs one."""

    def __init__(self, orders: Orders, mode: Mode, run_state: RunState, rounds: RunAverager) -> None:
        super().__init__(mode, run_state, rounds)
        self._orders, self._owed = orders, _STATE
        self._changed_by_rounds = Part.WEIGHTS | Part.OPTIMIZER if mode.statistics else Part.WEIGHTS

    def begin_call(self) -> None:
        """The user has had the model."""

    def owe(self, parts: Part) -> None:
        self._owed |= parts

    def settle(self) -> None:
        owed, self._owed = self._owed, _NOTHING
        if owed:
            self._orders.give("take", owed)

    def show_shared_weights(self) -> None:
        super().show_shared_weights()
        self.owe(Part.WEIGHTS | Part.BUFFERS)

    def hide_shared_weights(self) -> None:
        self.owe(Part.WEIGHTS | Part.BUFFERS)
        super().hide_shared_weights()

    def _drop_local_work(self) -> None:
        self._collect_local_steps()
        self.owe(Part.WEIGHTS | Part.BUFFERS)
        super()._drop_local_work()

    def _undo(self, fault: Fault) -> None:
        super()._undo(fault)
        if self._strategy.takes_local_steps:
            self.owe(_STATE)

    def update(self, outcome: Outcome, stamp: Stamp, after: Stamp, fault: Fault) -> None:
        if self._strategy.takes_local_steps:  # Otherwise this may be a worker thread, and the model is left alone.
            self.collect()
            self.owe(self._changed_by_rounds)
        super().update(outcome, stamp, after, fault)

    def present(self) -> bool:
        self.owe(Part.WEIGHTS | Part.BUFFERS)
        return super().present()

    def contribute(self, stamp: Stamp) -> Measures:
        self._collect_local_steps()
        return super().contribute(stamp)

    def take_weights(self) -> None:
        self._collect_local_steps()
        self.owe(self._changed_by_rounds)
        super().take_weights()

    def recover(self) -> bool:
        self._collect_local_steps()
        self.owe(_STATE)
        return super().recover()

    def load(self, snapshot: Snapshot, instead_of: Stamp) -> Stamp | None:
        stamp = super().load(snapshot, instead_of)
        self.owe(_STATE if stamp else _NOTHING)
        return stamp

    def start_over(self) -> None:
        self.owe(_STATE)
        super().start_over()

    def _drop_spoilt_steps(self) -> bool:
        has_dropped = super()._drop_spoilt_steps()
        self.owe(_STATE if has_dropped else _NOTHING)
        return has_dropped

    def _take_batch(self, batch_size: int) -> None:
        self._step_ranks()
        super()._take_batch(batch_size)

    def _step_ranks(self) -> None:
        if self._strategy.takes_local_steps:
            self.settle()
            self._orders.give("step_locally", Hyperparameters.of(self._state), self.stepper.loss_scale)

    def _collect_local_steps(self) -> None:
        if self._strategy.takes_local_steps:
            self.collect()


class ShardedTrainee(SiteTrainee):
    """Its model is a stand-in, which gets the ranks' gradients and local steps when a round or a file needs them."""

    _is_stale = False
    _samples = 0

    def begin_call(self) -> None:
        self._is_stale = True

    def collect(self) -> None:
        if self._is_stale and Part.WEIGHTS not in self._owed:
            with self._run_state.get_tensors():
                self._orders.give("give_state")
        self._is_stale = False

    def _take_batch(self, batch_size: int) -> None:
        if self._strategy.takes_local_steps:
            self._step_ranks()
            self._is_stale = True
        else:
            self._samples += batch_size
            self._orders.give("accumulate", batch_size / self._samples, self.stepper.loss_scale)

    def update(self, outcome: Outcome, stamp: Stamp, after: Stamp, fault: Fault) -> None:
        with self._run_state.get_tensors():
            self.agreed.restore_weights()  # A save may have gathered weights that the program had swapped in.
        super().update(outcome, stamp, after, fault)

    def discard(self) -> None:
        self._samples = 0
        super().discard()

    def _set_gradients_aside(self) -> None:
        if self._gradients and self._samples:
            with self._gradients.get_tensors():
                self._orders.give("give_gradients")
        else:
            super()._set_gradients_aside()
