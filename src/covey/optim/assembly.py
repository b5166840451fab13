"""Builds the parts of an Optimizer, and starts them in order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from covey.averaging.membership.member import check_prefix
from covey.averaging.round.group import MAX_GROUP_SIZE
from covey.averaging.state.transfer import Provider
from covey.data.position import Position
from covey.dht import DHT
from covey.errors import LimitError
from covey.optim.averagers import RunAverager, RunGradients, RunState
from covey.optim.driver import RunTracker, run_here
from covey.optim.epochs import Epochs
from covey.optim.modes import Mode, conflict, download_codec
from covey.optim.roles import DEFAULT_GROUP_SIZE, EpochOptions
from covey.optim.settings import run_settings
from covey.optim.strategies import AverageGradients
from covey.optim.trainee import TorchTrainee
from covey.utils.checks import check_amount, check_count


class Timeouts(NamedTuple):
    averaging: float
    load_state: float


class Recipe(NamedTuple):
    """`training`, `averaging` and `tracking` are arguments for the state, the averagers and the tracker."""

    dht: DHT | None
    run_id: str
    mode: Mode
    timeouts: Timeouts
    training: dict[str, Any]
    averaging: dict[str, Any]
    tracking: dict[str, Any]
    max_epochs: int | None
    position: Position | None
    peer_name: str | None


class Parts:
    def __init__(self, recipe: Recipe, make_trainee: Callable[..., TorchTrainee] = TorchTrainee) -> None:
        dht, run_id, mode, timeouts, training, averaging, tracking, max_epochs, position, self._name = recipe
        if dht is None:
            raise TypeError("dht must be a covey.DHT; only the ranks of a site after its first may pass None")
        self.mode = mode
        check_prefix("run_id", run_id, spare=len("_state_averager"))
        group_size = _take_group_size(averaging)
        self.is_auxiliary = bool(averaging["auxiliary"])
        self.run_state = RunState(
            dht=dht,
            prefix=f"{run_id}_state_averager",
            offload_optimizer=mode.offloads,
            **training,
            **averaging
            | {"compression": mode.state_codec, "state_compression": download_codec(averaging["state_compression"])},
        )
        self.state = state = self.run_state.state
        strategy = mode.strategy
        state.inner_steps, state.position = strategy.inner_steps, position
        shared: dict[str, Any] = {
            "dht": dht,
            "prefix": f"{run_id}_grad_averager",
            "start": False,
            **averaging,
            "state_compression": None,
            "allow_state_sharing": False,
        }
        self.gradients = None if strategy.takes_local_steps else self._make_gradients(mode, shared)
        self.rounds = self.gradients or RunAverager([], **shared)
        self.trainee = make_trainee(mode, self.run_state, self.rounds)

        self.options = EpochOptions(
            run_id=run_id,
            max_epochs=None if max_epochs is None else check_count("max_epochs", max_epochs),
            target_batch_size=mode.target_batch_size,
            inner_steps=strategy.inner_steps,
            rounds_per_epoch=strategy.rounds_per_epoch,
            takes_local_steps=strategy.takes_local_steps,
            delays_round=mode.delays_round,
            delays_update=mode.delays_update,
            delays_weights=mode.delays_weights,
            group_size=group_size,
            matchmaking_time=check_amount("matchmaking_time", averaging["min_matchmaking_time"]),
            averaging_timeout=check_amount("averaging_timeout", timeouts.averaging, allow_zero=False),
            load_state_timeout=check_amount("load_state_timeout", timeouts.load_state, allow_zero=False),
            average_state_every=mode.average_state_every,
            state_bytes=sum(tensor.nbytes for tensor in state.shared_weights.values()),
        )
        settings = run_settings(
            state,
            mode.description,
            target_batch_size=mode.target_batch_size,
            max_epochs=max_epochs,
            data=position and position.description,
            target_group_size=group_size,
            max_grad_norm=mode.max_grad_norm,
            average_state_every=mode.average_state_every,
            average_opt_statistics=list(mode.statistics),
            grad_compression=mode.grad_codec,
            state_averaging_compression=mode.state_codec,
        )
        unshared = [name for name in state.buffers if name not in self.trainee.riders.buffers]
        self._settings = [*settings, ("the number of buffers that start out non-finite", str(len(unshared)))]
        self.tracker = RunTracker(dht, self.options, self._settings, **tracking)

    def start(self, give_export: Provider) -> Epochs:
        epochs = self.tracker.start_epochs(self.trainee, give_export, self._name, lambda: self.trainee.fingerprint)
        self.claims = epochs.company
        self.rounds.start_as(self.tracker.member_index, self._settings, self.trainee.release)
        self.rounds.follow(self.tracker.fallback)
        self.run_state.start_as(self.tracker.member_index, self._settings)
        run_here(epochs.join(self.state.origin(), auxiliary=self.is_auxiliary))
        return epochs

    def _make_gradients(self, mode: Mode, options: dict[str, Any]) -> RunGradients:
        state = self.state
        means = [torch.zeros_like(weight) for weight in state.trained.values()] if mode.offloads else []
        options = {**options, **mode.gradient_options, "compression": mode.grad_codec}
        is_plain = type(mode.strategy) is AverageGradients and not (mode.offloads or mode.delays_round)
        options["in_place"] = is_plain and not mode.reuses_grad_buffers
        return RunGradients(
            state.parameters.values(), parameter_names=list(state.parameters), averaged_grads=means, **options
        )


def _take_group_size(averaging: dict[str, Any]) -> int:
    """The run deals its own groups, so the averagers are not given a size."""
    if averaging.pop("averaging_alpha", 1) != 1:
        conflict("averaging_alpha", "the Optimizer", "its peers must all take the whole mean")
    if averaging.pop("initial_group_bits", ""):
        conflict("initial_group_bits", "the Optimizer", "it deals rotating groups itself; set target_group_size")
    least, size = check_count("min_group_size", averaging["min_group_size"]), averaging.pop("target_group_size")
    size = max(DEFAULT_GROUP_SIZE, least) if size is None else check_count("target_group_size", size, max(least, 2))
    if size > MAX_GROUP_SIZE:
        raise LimitError(f"target_group_size can be at most {MAX_GROUP_SIZE}, not {size}")
    return size
