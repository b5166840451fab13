"""An optimizer and its parameters, which peers can average and download."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.averager import DecentralizedAverager
from covey.compression import CompressionInfo, TensorRole
from covey.dht import DHT
from covey.optim.schedule import SchedulerSpec
from covey.optim.training_state import OptimizerSpec, Params, TrainingState
from covey.optim.unbuilt import refuse_unbuilt
from covey.utils.checks import check_count


class TrainingStateAverager(DecentralizedAverager):
    """Steps an optimizer, counts epochs, averages the parameters in place, and shares all of that with joiners.

    `optimizer` and `scheduler` are instances or factories, as for `Optimizer`. Other keyword arguments are
    those of `DecentralizedAverager`.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        prefix: str,
        optimizer: OptimizerSpec,
        params: Params | None = None,
        scheduler: SchedulerSpec | None = None,
        model: torch.nn.Module | None = None,
        start: bool = True,
        offload_optimizer: bool = False,
        reuse_tensors: bool | None = None,
        delta_rule_averaging: bool = False,
        sync_epoch_when_averaging: bool = False,
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Sequence[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        refuse_unbuilt(
            delta_rule_averaging=delta_rule_averaging,
            average_opt_statistics=average_opt_statistics,
        )
        self._state = TrainingState(
            optimizer, params, scheduler, model, offload=offload_optimizer, extra_tensors=extra_tensors
        )
        self.sync_epoch_when_averaging = sync_epoch_when_averaging
        trained = self._state.trained
        infos = [CompressionInfo.from_tensor(tensor, name, TensorRole.PARAMETER) for name, tensor in trained.items()]
        super().__init__(trained.values(), dht, start=start, prefix=prefix, **{"tensor_infos": infos, **options})

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        return self._state.schedule.scheduler if self._state.schedule else None

    @property
    def local_epoch(self) -> int:
        return self._state.epoch

    @local_epoch.setter
    def local_epoch(self, epoch: int) -> None:
        with self.get_tensors():
            self._state.set_epoch(check_count("local_epoch", epoch, 0))
            self.state_sharing_priority = epoch

    def step(  # type: ignore[override]
        self,
        wait_for_delayed_updates: bool | None = None,
        *,
        increment_epoch: bool = False,
        optimizer_step: bool = False,
        zero_grad: bool = False,
        delay_optimizer_step: bool = False,
        averaging_round: bool = False,
        delay_averaging: bool = False,
        averaging_opts: dict[str, Any] | None = None,
    ) -> Any:
        """Do what is chosen, in the order: optimizer step, zeroing, next epoch, averaging. Return any group."""
        refuse_unbuilt(delay_optimizer_step=delay_optimizer_step, delay_averaging=delay_averaging)
        with self.get_tensors():
            if optimizer_step:
                self.optimizer.step()
            if zero_grad:
                self.optimizer.zero_grad()
            if increment_epoch:
                self._state.advance()
                self.state_sharing_priority = self.local_epoch
        if not averaging_round:
            return None
        epochs = super().step(gather=self.local_epoch, **(averaging_opts or {}))
        latest = max(epoch for epoch in epochs.values() if isinstance(epoch, int))
        if self.sync_epoch_when_averaging and latest > self.local_epoch:
            self.local_epoch = latest
        return epochs

    def get_current_state(self) -> Sequence[Any]:
        with self.get_tensors():
            return self._state.export()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Download the state of the furthest peer and apply it, unless it is older than ours. Return it, or None."""
        refuse_unbuilt(**{"wait=False": not wait})
        state = super().load_state_from_peers(timeout=timeout)
        epoch = state[0].get("epoch") if state and isinstance(state[0], dict) else None
        if state is None or (isinstance(epoch, int) and epoch < self.local_epoch):
            return None
        with self.get_tensors():
            self._state.load(*state)
        self.state_sharing_priority = self.local_epoch
        return state
