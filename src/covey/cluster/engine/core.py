"""Ties one model's training loop to an algorithm.

A *step* opens at a forward pass with gradients, outside `no_sync`, and closes at the end of a backward pass.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from covey.cluster import replicas
from covey.cluster.algorithms.base import Algorithm
from covey.cluster.buckets.scheduler import Scheduler
from covey.cluster.buckets.telemetry import Telemetry
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.cluster.comm.groups import ProcessGroup, default_group
from covey.cluster.comm.overflow import overflow_together
from covey.cluster.engine.autotune import Autotuner
from covey.cluster.engine.backward import BackwardWatcher
from covey.cluster.engine.join import Intent, Join, Stateful
from covey.cluster.engine.layout import Layout
from covey.cluster.engine.parameter_check import ParameterCheck
from covey.cluster.engine.turns import Immediately, Turn
from covey.cluster.moe import Experts
from covey.cluster.options import Options
from covey.cluster.sync_batchnorm import SyncBatchNorm
from covey.errors import CheckpointError, ClusterError
from covey.tensors.devices import is_accelerator
from covey.tensors.transfer import to_device

_COLLECTIVE_LAYERS = Experts, SyncBatchNorm, nn.SyncBatchNorm
_engines: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()  # By the id of their module.


class Engine(LeftOutOfCopies):
    """Making one is collective. It takes the place of any that the module has."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        algorithm: Algorithm,
        group: ProcessGroup,
        options: Options,
    ) -> None:
        if not group.is_member:
            raise ValueError("this rank is not in the process group; wrap the model on its members only")
        self._experts = [layer for layer in module.modules() if isinstance(layer, Experts)]
        for layer in self._experts:
            layer.mark()  # `to_empty` and `load_state_dict(assign=True)` make parameters that lack the mark.
        self._has_collective_layers = any(isinstance(layer, _COLLECTIVE_LAYERS) for layer in module.modules())
        replicas.check_supported(module, optimizers)
        self.module, self.optimizers, self.options = module, list(optimizers), options
        self.steps = 0  # How many have closed.
        self.parameters = replicas.trainable_parameters(module)
        self.device = next(iter(self.parameters.values())).device
        self._is_step_open = self._is_clear_to_overlap = False
        self._unused: list[str] = []
        self._unchecked: set[torch.Tensor] = set()  # Those whose gradients the ranks compare before a step.
        self._join: Join | None = None
        self._steppers = weakref.WeakKeyDictionary[torch.optim.Optimizer, bool]()  # Whether each has any of ours.

        # Connections of its own keep it clear of other models, and of the user's collectives inside backward.
        self.group = group.duplicate(options.streams)
        self._comm = self.group.get_global_communicator()
        replicas.check_alike(self._comm, [repr(algorithm), *options.describe(), *self._describe()])
        self.algorithm = algorithm.reify(self.group)
        self.algorithm.check(self)
        telemetry = Telemetry() if options.telemetry else None
        self._scheduler = Scheduler(self.group, self.device, lambda: self.name, telemetry)
        self.buckets = self._scheduler.buckets

        if previous := _engines.get(id(module)):
            previous.close()
        if options.deterministic:
            torch.use_deterministic_algorithms(True)
        self._set_up(broadcasts=options.init_sync)
        _watch_optimizers()
        self._hooks = [optimizer.register_step_post_hook(self._after_step) for optimizer in optimizers]
        _engines[id(module)] = self
        # Here, not as decorators, which would make importing covey.cluster load the compiler.
        self.before_forward = torch.compiler.disable(self._before_forward)  # type: ignore[no-untyped-call]
        self.after_forward = torch.compiler.disable(self._after_forward)  # type: ignore[no-untyped-call]

    @property
    def name(self) -> str:
        """For logs and spans."""
        return str(getattr(self.module, "bagua_module_name", type(self.module).__name__))

    @property
    def autotuner(self) -> Autotuner | None:
        return self._layout.tuner

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._watcher.is_active

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, is_required: bool) -> None:
        self._watcher.is_active = is_required

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. The next one outside it exchanges the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @contextlib.contextmanager
    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
        *,
        stateful: Sequence[Stateful] = (),
    ) -> Iterator[None]:
        """See `DistributedDataParallel.join`."""
        if not enable:
            yield
            return
        self._check_join(throw_on_early_termination)
        divides_by_all = divide_by_initial_world_size or not self.algorithm.average
        self._join = join = Join(self._comm, divides_by_all=divides_by_all, throws=throw_on_early_termination)
        try:
            yield
            join.wait_for_the_others(self._exchange_zeros)
        finally:
            self._join = None
        if not join.is_even:
            seen = [optimizer for optimizer, is_ours in self._steppers.items() if is_ours]
            with torch.no_grad():
                join.catch_up(self.module, list(dict.fromkeys([*self.optimizers, *seen])), stateful)

    def wait(self) -> None:
        """Wait for the buckets whose tensors have been marked ready."""
        self._scheduler.wait()

    def drop_unused_gradients(self) -> None:
        """Collective. A parameter that had no gradient on any rank has none again, as in plain torch."""
        unused = set(self._unused)
        is_used = torch.tensor([name not in unused for name in self.parameters], dtype=torch.uint8, device="cpu")
        if self._comm.has_device_backend:  # With gloo, the host would wait for the slowest rank's.
            is_used = to_device(is_used, self.device)
        self._comm.start_allreduce(is_used, torch.distributed.ReduceOp.MAX).wait()
        if unused:  # Only then is it worth waiting for the device.
            for parameter, flag in zip(self.parameters.values(), is_used.tolist(), strict=True):
                parameter.grad = parameter.grad if flag else None

    def share_buffers(self) -> None:
        """Collective. Give all ranks the first one's buffers, unless the options say not to."""
        if self.options.buffers_each_step:
            root = self._join.active[0] if self._join else 0
            replicas.broadcast_tensors(self._comm, replicas.shared_buffers(self.module).values(), root)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer must not overtake an exchange, as it could after a pass whose end we have not seen."""
        if optimizer not in self._steppers:
            self._steppers[optimizer] = not set(replicas.parameters_of(optimizer)).isdisjoint(self.parameters.values())
        stepped = [parameter for parameter in replicas.parameters_of(optimizer) if parameter.grad is not None]
        self._parameter_check.check_held(stepped)  # A pass that reaches none of ours closes no step.
        is_unfinished = self._is_step_open or self._watcher.is_in_a_pass
        if not (is_unfinished or self._unchecked):
            return
        if ours := set(replicas.parameters_of(optimizer)).intersection(self.parameters.values()):
            if self._watcher.is_in_a_pass:
                Turn.expect_no_ends()
                self._watcher.end()
            self.wait()
            if not ours.isdisjoint(self._unchecked):
                self._unchecked -= ours
                replicas.check_gradients_alike(self._comm, [p for p in stepped if p in ours], self.device)

    def close(self) -> None:
        """Collective. Finish the algorithm's work, and leave a plain local model."""
        if _engines.get(id(self.module)) is self:
            self._finish()
            self.detach()

    def detach(self) -> None:
        """Remove the hooks, without a word to the other ranks."""
        if _engines.get(id(self.module)) is self:
            del _engines[id(self.module)]
            self._stop_watching()
            self._scheduler.close()
            self.group.release()
            for hook in self._hooks:
                hook.remove()

    def _check_join(self, throws: bool) -> None:
        if not self.algorithm.allows_join:
            raise ValueError(
                f"join() cannot work with {type(self.algorithm).__name__}, which needs the weights or the optimizer "
                "state of every rank at every step; use gradient_allreduce or bytegrad, or give the ranks equally many "
                "batches"
            )
        if self._has_collective_layers and not throws:
            raise ValueError(
                "a rank without inputs cannot take part in a SyncBatchNorm or MoE layer; pass "
                "throw_on_early_termination=True, which stops all ranks when the first has run out"
            )
        if any(engine._join for engine in list(_engines.values())):
            raise ValueError("join() blocks cannot be nested")

    def _exchange_zeros(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
        self._end_pass(list(self.parameters))
        for parameter in self.parameters.values():  # The next backward pass would add to the others' mean.
            parameter.grad = None

    def _agree_to(self, intent: Intent) -> bool:
        """Whether all ranks still have inputs."""
        if self._join:
            self._join.announce(intent)
        return not self._join or self._join.is_even

    def _describe(self) -> list[str]:
        return replicas.describe(self.module, self.optimizers, with_buffers=self.options.buffers_at_start)

    def _reset(self, *, broadcasts: bool) -> None:
        """Collective. The model may have changed, so it is checked as when it was wrapped."""
        self._finish()
        replicas.check_alike(self._comm, self._describe())
        replicas.check_supported(self.module, self.optimizers)
        self.parameters = replicas.trainable_parameters(self.module)
        self.algorithm.check(self)
        self._stop_watching()
        self._set_up(broadcasts=broadcasts)

    def _set_up(self, *, broadcasts: bool) -> None:
        shared, algorithm = replicas.shared_parameters(self.module), self.algorithm
        self.parameters = replicas.trainable_parameters(self.module)
        self._frozen = [parameter for parameter in shared.values() if not parameter.requires_grad]
        self._parameter_check = ParameterCheck(self.module, shared)
        # One rank alone may yet load a checkpoint. Algorithms that average weights would mend that; the others never.
        self._compares_weights = broadcasts and algorithm.keeps_ranks_equal
        self._digests: dict[str, int] = {}
        if broadcasts:
            buffers = replicas.shared_buffers(self.module) if self.options.buffers_at_start else {}
            replicas.broadcast_tensors(self._comm, [*shared.values(), *buffers.values()])
            for optimizer in self.optimizers:
                replicas.broadcast_optimizer(self._comm, optimizer, shared.values())
        self._layout = Layout(algorithm, algorithm.init_tensors(self), self.options)
        self._make_buckets()
        self._on_forward = algorithm.init_forward_pre_hook(self)
        self._on_gradient = algorithm.init_backward_hook(self)
        self._on_backward_end = algorithm.init_post_backward_hook(self)
        self._on_optimizer_step = algorithm.init_post_optimizer_step_hook(self)
        self._turn = Turn(self, self.device, len(self.parameters)) if is_accelerator(self.device) else Immediately(self)
        self._watcher = BackwardWatcher(
            self.parameters, self._turn.begin, self._turn.offer, self._end_pass, counts_visits=self.options.static_graph
        )

    def _stop_watching(self) -> None:
        self._watcher.close()
        self._turn.leave()

    def _make_buckets(self) -> None:
        self._scheduler.register([])
        self._scheduler.register(self._layout.make_buckets())
        for bucket in self.buckets:
            self.algorithm.init_operations(self, bucket)

    def _finish(self) -> None:
        self.wait()
        self.algorithm.finish()

    def _before_forward(self, inputs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._scheduler.check()
        Turn.expect_no_ends()
        if self._watcher.is_in_a_pass:
            raise ClusterError(
                "the last backward pass never finished its exchange. Either it raised, or it left a parameter unused "
                "and did not go through tensors that forward returned, alone or in tuples, lists, dicts or dataclasses"
            )
        if self._join and self._join.throws:
            self._join.announce(Intent.FORWARD)
        if self.require_backward_grad_sync and not self._is_step_open:
            self._parameter_check.check_forms()
            has_thawed = any(parameter.requires_grad for parameter in self._frozen)
            if has_thawed or (self.module.training and self.algorithm.need_reset()):
                self._agree_to(Intent.RESET)
                self._reset(broadcasts=True)
            elif self.autotuner and self.autotuner.is_due and self._agree_to(Intent.TUNE):
                self.autotuner.advance(self._watcher.order)
                self._make_buckets()
            self._open_step(inputs)
        elif self.require_backward_grad_sync:  # The pass that opened the step may have been only a trial.
            self._take_digests()
        self._watcher.before_forward()

    def _after_forward(self, outputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return outputs
        if not any(parameter.requires_grad for parameter in self.parameters.values()):
            self._parameter_check.check_held()  # No backward pass will close this step.
        return self._watcher.tie(outputs)

    def _open_step(self, inputs: Any = ()) -> None:
        if not self._is_step_open:
            if not self._join and any(e._join and not e._join.throws for e in list(_engines.values())):
                raise ClusterError(
                    "inside one model's join(), a rank without inputs cannot take part in another's exchanges; wrap "
                    "both as one module, or pass throw_on_early_termination=True"
                )
            self._is_step_open = True
            # Through the host, each bucket would stall the pass. And a pass may go on into any other model.
            self._is_clear_to_overlap = self._comm.has_device_backend and not any(
                engine._has_collective_layers for engine in list(_engines.values())
            )
            self._take_digests()
            if self.autotuner:
                self.autotuner.begin_step()
            with torch.no_grad():
                self._on_forward(inputs)

    def _take_digests(self) -> None:
        """Before a forward pass, which may change weights. Ranks compare later, as one may make it alone."""
        if self._compares_weights:
            self._digests = replicas.digests(self.module, self.optimizers)

    def may_overlap(self, is_alone: bool) -> bool:
        """Where a bucket falls among a pass's other collectives would depend on which parameters the rank has used."""
        if self.options.overlap is not None:
            return self.options.overlap
        return is_alone and self._is_clear_to_overlap

    def take_gradient(self, name: str) -> None:
        self._open_step()  # A second pass through a retained graph has had no forward.
        if self._join:
            self._join.begin_exchange()
        self._on_gradient(name, self.parameters[name])

    @torch.no_grad()
    def _end_pass(self, unvisited: list[str]) -> None:
        self._unused = [name for name in unvisited if self.parameters[name].grad is None]
        self._turn.end(unvisited)

    def close_step(self) -> None:
        self._on_backward_end()
        if self._join:
            self._join.end_exchange()
            for parameter in self.parameters.values() if self._join.factor != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.mul_(self._join.factor)
        if self._experts:  # They sum the scaled gradients of the whole world, so its scalers must stay equal.
            overflow_together(default_group().get_global_communicator(), self.module.parameters(), self.device)
            if self.algorithm.keeps_ranks_equal:  # Clipping by a norm that includes the experts would undo that.
                self._unchecked = set(self.parameters.values())
        self._is_step_open, self.steps = False, self.steps + 1
        if self.autotuner:
            self.autotuner.end_step()
        self._parameter_check.check_held()
        if self._compares_weights:
            replicas.check_digests_alike(self._comm, self._digests)
            self._compares_weights = False

    @torch.no_grad()
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._on_optimizer_step(optimizer)


@contextlib.contextmanager
def replacing_weights(model: nn.Module) -> Iterator[None]:
    """Collective. Algorithms that keep copies of the weights start afresh from those that the block leaves."""
    found = (_engines.get(id(module)) for module in model.modules())
    engines = [engine for engine in found if engine and not engine.algorithm.keeps_ranks_equal]

    def restart() -> None:
        for engine in engines:
            engine._reset(broadcasts=engine.options.init_sync)

    for engine in engines:
        engine._finish()
    try:
        yield
    except CheckpointError:  # Raised on all ranks, which may go on with the weights that they have.
        restart()
        raise
    restart()


@functools.cache
def _watch_optimizers() -> None:
    """All of them, since an engine need not have been told of its model's."""

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for engine in list(_engines.values()):
            engine.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
