"""The commands that every rank of a site carries out, the leader too."""

import enum
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from covey.cluster import replicas
from covey.cluster.comm import shards
from covey.cluster.comm.communicator import Communicator
from covey.optim.config import Config
from covey.optim.site.digest import GradientDigest
from covey.optim.site.models import reshard
from covey.optim.site.spooling import Spooling
from covey.optim.site.whole_steps import WholeSteps
from covey.optim.training.gradients import RunningMeans
from covey.optim.training.learner import TorchLearner
from covey.optim.training.state import TrainingState
from covey.run.changes import Amendments, Layout
from covey.tensors.kinds import is_sharded, local_part
from covey.tensors.nested import tensors_in
from covey.tensors.transfer import copy_all, to_device

_EDIT_UNIT, _INFINITE = 2.0**-20, 1 << 60  # Ranks exchange whole numbers.


class Part(enum.Flag):
    WEIGHTS = enum.auto()
    BUFFERS = enum.auto()
    OPTIMIZER = enum.auto()
    FROZEN = enum.auto()
    MODEL = enum.auto()  # Its parameters, which for now are not the weights that train.


class Hyperparameters(NamedTuple):
    """The leader's count for the whole site. Those on a device are left out, since reading them would wait."""

    position: int
    groups: list[dict[str, Any]]

    @classmethod
    def of(cls, state: TrainingState) -> "Hyperparameters":
        groups = [{k: v for k, v in group.items() if not _on_devices(v)} for group in state.hyperparameters()]
        return cls(state.schedule.position if state.schedule else 0, groups)

    def give_to(self, state: TrainingState) -> None:
        if state.schedule:
            state.schedule.move_to(self.position)
        for group, values in zip(state.optimizer.param_groups, self.groups, strict=True):
            group.update(values)


class Rank:
    """`own` is the state of this rank's model. On a leader of replicas, it is also the whole state of its peer."""

    def __init__(self, comm: Communicator, config: Config, own: TrainingState, leader: TorchLearner | None) -> None:
        self.own, self._whole, self._comm, self._config = own, leader.state if leader else None, comm, config
        self._takes_local_steps = config.strategy.takes_local_steps
        self.digest = GradientDigest()
        own.keeps_frozen_values = own is self._whole

    def take_layout(self, layout: Layout) -> None:
        self._takes_local_steps = self._config.amended(Amendments(layout=layout)).mode.takes_local_steps
        if self.own is not self._whole:
            reshard(self.own.model)
            self.own.set_unfreezings(layout.unfreezings)

    def average_unfrozen_gradients(self) -> None:
        """DDP goes on leaving out the parameters that were frozen when it wrapped the model."""
        own = self.own
        if not (late := [p for name, p in own.parameters.items() if name in own.first_frozen and not is_sharded(p)]):
            return
        rows = self._comm.gather_numbers([parameter.grad is not None for parameter in late])
        used = [parameter for parameter, *flags in zip(late, *rows, strict=True) if any(flags)]
        means = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() / len(rows) for p in used]
        means = [mean.contiguous() for mean in means]
        for pending in list(map(self._comm.start_allreduce, means)):
            pending.wait()
        for parameter, mean in zip(used, means, strict=True):
            is_sparse = parameter.grad is not None and parameter.grad.is_sparse
            parameter.grad = mean.to_sparse(1) if is_sparse else torch.empty_like(parameter).copy_(mean)

    def adopt(self, hyperparameters: Hyperparameters) -> None:
        if self.own is not self._whole:
            hyperparameters.give_to(self.own)

    def step_locally(self, hyperparameters: Hyperparameters, loss_scale: float) -> None:
        self.adopt(hyperparameters)
        if rates := _on_devices(self.own.hyperparameters()):
            copy_all(rates, _on_devices((self._whole or self.own).hyperparameters()))
            replicas.broadcast_tensors(self._comm, rates)
        if self.own is not self._whole:
            self.own.take_model_gradients(loss_scale)
            self._step()
            self.own.update_model()

    def _step(self) -> None:
        self.own.step(self._config.max_grad_norm)

    def report_edits(self) -> float:
        """Return the size of the largest that any rank's program has made to its weights."""
        (units,) = max(self._comm.gather_numbers([math.ceil(min(self.own.edits.take() / _EDIT_UNIT, _INFINITE))]))
        return math.inf if units == _INFINITE else units * _EDIT_UNIT

    def report_digests(self) -> list[int]:
        """Return each rank's, of the gradients since the last report."""
        rows = self._comm.gather_numbers([self.digest.read()])
        self.digest = GradientDigest()
        return [digest for (digest,) in rows]

    def take(self, parts: Part) -> None:
        """From the leader's peer."""
        own = self.own
        own.edits.note_own_change()
        if Part.WEIGHTS in parts:
            self._take_weights()
        if Part.MODEL in parts:
            self._take_model()
        if Part.BUFFERS in parts:
            replicas.broadcast_tensors(self._comm, own.buffers.values())
        if Part.OPTIMIZER in parts and self._takes_local_steps:
            self._take_optimizer()
        if Part.FROZEN in parts:
            self._take_frozen()

    def _take_weights(self) -> None:
        if not self._takes_local_steps:
            self._take_model()
            return
        replicas.broadcast_tensors(self._comm, self.own.trained.values())
        if self.own is not self._whole:
            self.own.update_model()

    def _take_model(self) -> None:
        replicas.broadcast_tensors(self._comm, self.own.parameters.values())

    def _take_optimizer(self) -> None:
        replicas.broadcast_optimizer(self._comm, self.own.optimizer, self.own.trained.values())

    def _take_frozen(self) -> None:
        replicas.broadcast_tensors(self._comm, self.own.frozen.values())


class ShardedRank(Rank):
    """Without local steps, it accumulates its shards' gradients, and its own optimizer never steps."""

    def __init__(self, comm: Communicator, config: Config, own: TrainingState, leader: TorchLearner | None) -> None:
        super().__init__(comm, config, own, leader)
        self._leader = leader
        self._make_gradients()

    def take_layout(self, layout: Layout) -> None:
        super().take_layout(layout)
        self._make_gradients()

    def _step(self) -> None:
        self.own.step(self._config.max_grad_norm, self._whole_steps.step)
        if self._whole:  # Its optimizer takes no local steps, and some count theirs in the groups.
            Hyperparameters.of(self.own).give_to(self._whole)

    @functools.cached_property
    def _whole_steps(self) -> WholeSteps:
        return WholeSteps(self.own.optimizer)

    def _make_gradients(self) -> None:
        accumulated = [] if self._takes_local_steps else map(local_part, self.own.parameters.values())
        self._gradients = RunningMeans(accumulated, self._config.accumulate_grads_on)

    def accumulate(self, share: float, loss_scale: float) -> None:
        if share == 1:
            self._gradients.clear()
        gradients = [None if p.grad is None else local_part(p.grad) for p in self.own.parameters.values()]
        self._gradients.add(gradients, share, loss_scale)

    def give_gradients(self) -> None:
        """FSDP requires that all ranks use the same parameters."""
        wholes, means, pieces = self._leader.gradients if self._leader else None, self._gradients.means(), []
        for index, (parameter, mean) in enumerate(zip(self.own.parameters.values(), means, strict=True)):
            whole = wholes.means[index] if wholes else None
            if mean is not None:
                pieces.append(shards.Piece(parameter, mean, whole))
            elif whole is not None:
                whole.zero_()
        shards.gather(self._comm, pieces)
        if wholes:
            wholes.used_flags.copy_(torch.tensor([mean is not None for mean in means], device="cpu"))

    def give_state(self) -> None:
        pieces, spooling = [], Spooling(self.own.parameters.values())
        for name, parameter in self.own.parameters.items():
            whole = self._whole.parameters[name] if self._whole else None
            pieces.append(shards.Piece.of(parameter, whole))
            for key, value in sorted(self.own.optimizer.state.get(parameter, {}).items()):
                statistics = self._whole.optimizer.state[whole] if self._whole and whole is not None else {}
                if not isinstance(value, torch.Tensor):
                    statistics[key] = value
                    continue
                shards.check_placement(f"the optimizer's {key} of {name}", value, self._comm.members)
                if self._whole and not isinstance(statistics.get(key), torch.Tensor):
                    with spooling:
                        statistics[key] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
                pieces.append(shards.Piece.of(value, statistics.get(key)))
        shards.gather(self._comm, pieces)

    def _take_weights(self) -> None:
        self._take_model()

    def _take_model(self) -> None:
        self._spread(self.own.parameters, self._whole.parameters if self._whole else {})

    def _take_frozen(self) -> None:
        self._spread(self.own.frozen, self._whole.frozen if self._whole else {})

    def _take_optimizer(self) -> None:
        """A statistic of its parameter's shape is sharded like it. Any other goes whole to all ranks."""
        optimizer, parameters = self.own.optimizer, replicas.parameters_of(self.own.optimizer)
        wholes = self._whole.optimizer.state_dict()["state"] if self._whole else {}
        outline = {
            index: {key: v.dtype if _is_like(v, parameters[index]) else v for key, v in statistics.items()}
            for index, statistics in wholes.items()
        }
        optimizer.state.clear()
        state, pieces = self._comm.broadcast_object(outline, 0), []
        groups = optimizer.state_dict()["param_groups"]
        # torch would move these groups' counts to the device, and wait for each.
        counted = {i for group in groups if group.get("fused") or group.get("capturable") for i in group["params"]}
        for index, statistics in state.items():
            for key, value in statistics.items():
                if isinstance(value, torch.dtype):
                    statistics[key] = torch.empty_like(parameters[index], dtype=value, requires_grad=False)
                    pieces.append(shards.Piece.of(statistics[key], wholes[index][key] if wholes else None))
                elif isinstance(value, torch.Tensor) and (key != "step" or index in counted):
                    statistics[key] = to_device(value, parameters[index].device)
        shards.spread(self._comm, pieces)
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _spread(self, tensors: Mapping[str, torch.Tensor], wholes: Mapping[str, torch.Tensor]) -> None:
        reshard(self.own.model)
        shards.spread(self._comm, [shards.Piece.of(tensor, wholes.get(name)) for name, tensor in tensors.items()])


def _on_devices(value: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if not tensor.is_cpu]


def _is_like(value: object, parameter: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == parameter.shape
