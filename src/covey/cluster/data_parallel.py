"""The two ways to wrap a model: in a module, as torch does, or in place, as Bagua does."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, as_algorithm
from covey.cluster.buckets.bucket import Bucket
from covey.cluster.comm.groups import as_group
from covey.cluster.engine.core import Engine
from covey.cluster.engine.join import Stateful
from covey.cluster.options import Autotune, Options
from covey.errors import ClusterError
from covey.tensors.nested import map_tensors

M = TypeVar("M", bound=nn.Module)


class DistributedDataParallel(nn.Module):
    """torch's class of this name, with a choice of algorithm. All ranks of the group must make it together.

    It checks that the ranks have the same model, optimizers, algorithm and options. It then gives them the first rank's
    parameters (frozen ones too), buffers, optimizer state and optimizer settings. `module` and the keys of
    `state_dict()` are as in torch. The engine that runs the exchanges is `inner`, and its `close()` leaves a plain
    model. Each wrapped model has connections of its own, so its data cannot get mixed up with any other collective's.

    Parameters with a true `expert` attribute, and those named in `_ddp_params_and_buffers_to_ignore` or
    `_bagua_params_and_buffers_to_ignore`, are neither broadcast nor exchanged. A deep copy or a pickle is a local
    model, and a copied wrapper refuses to train until its `module` is wrapped again.

    Unused parameters are always found. Such a parameter counts as zero, and keeps `grad=None` if no rank used it. Its
    bucket and the later ones wait for the end of the backward pass. covey finds that end through the tensors that
    `forward` returns, alone or in tuples, lists, dicts and dataclasses. If they are inside another kind of object and a
    parameter goes unused, the exchange ends only at the optimizer's step, and a forward pass before that raises.

    torch's arguments that are not listed here are accepted and change nothing, except that `mixed_precision` is refused
    in favour of `torch.autocast`. There is no `register_comm_hook`.

    Args:
        module: The model. Its trainable parameters must be on one device. Sparse embeddings and uninitialised lazy
            modules are refused.
        device_ids: One device, to which inputs are moved.
        broadcast_buffers: By default, all ranks take the first one's buffers at the start and after each step. False
            turns both off.
        optimizers: Their state is broadcast too. `qadam` and `low_precision_decentralized` need them. `LBFGS` and
            `SparseAdam` are refused.
        algorithm: An `Algorithm`, or the name of one that needs no arguments.
        process_group: A group of torch's or covey's, by default all ranks. Only its members wrap the model.
        device_mesh: A mesh of one dimension, in place of `process_group`.
        init_sync: False skips the first broadcast.
        forward_sync_buffers: If given, it decides whether buffers are shared after each step, and they are always
            shared at the start.
        bucket_cap_mb: A bucket closes once it has this many MiB, and the first one at 1 MiB. The default is 10, or
            `COVEY_DEFAULT_BUCKET_SIZE` in bytes.
        bucket_cap_mb_list: The size of each bucket in turn.
        gradient_as_bucket_view: Whether gradients are views of the buckets. False costs another copy of them.
        static_graph: Needed only if several reentrant checkpoints share a parameter. The first step then counts their
            visits.
        overlap: On an accelerator, whether buckets travel during the backward pass, or only at its end. By default they
            do from the second step on, unless covey finds other collectives in the pass. Pass False if it has some of
            your own. True is safe beside such collectives only if all ranks always use the same parameters.
        deterministic: Calls `torch.use_deterministic_algorithms(True)`, and refuses autotune and `async`. With your
            seeds fixed, two runs are then bit-identical. Its variable is `COVEY_DETERMINISTIC`.
        streams: The number of connections between two ranks: 1 by default, or `COVEY_STREAMS`, and at most 64. For NCCL
            it sets `NCCL_SOCKET_NTHREADS` and `NCCL_NSOCKS_PERTHREAD`, unless you have. NCCL reads those once, so use
            the variable if anything uses NCCL before the model is wrapped.
        autotune: True, or an `Autotune`, to search for the fastest buckets. Its variable is `COVEY_AUTOTUNE`.
        telemetry: Whether to send spans to your OpenTelemetry tracer provider, which needs the `telemetry` extra. The
            span `tensor_ready` has the attributes `model` and `tensor_name`. The span `exchange` has `model`, `bucket`,
            `operation`, `bytes` and `tensor_names`. Its variable is `COVEY_TELEMETRY`.
    """

    engine_type: ClassVar[type[Engine]] = Engine

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        *,
        optimizers: Optimizer | Iterable[Optimizer] = (),
        algorithm: Algorithm | str = "gradient_allreduce",
        process_group: Any = None,
        device_mesh: Any = None,
        init_sync: bool = True,
        forward_sync_buffers: bool | None = None,
        bucket_cap_mb: float | None = None,
        bucket_cap_mb_list: Sequence[float] | None = None,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        find_unused_parameters: bool = False,
        mixed_precision: None = None,
        overlap: bool | None = None,
        deterministic: bool | None = None,
        streams: int | None = None,
        autotune: Autotune | bool | None = None,
        telemetry: bool | None = None,
        check_reduction: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        skip_all_reduce_unused_params: bool = False,
        batched_grad_copy: bool = False,
    ) -> None:
        super().__init__()
        if mixed_precision is not None:
            raise ValueError("mixed_precision is not supported; use torch.autocast")
        if device_ids and len(device_ids) > 1:
            raise ValueError(f"device_ids must name one device, not {device_ids}; start a rank for each")
        if device_mesh is not None and (process_group is not None or device_mesh.ndim != 1):
            raise ValueError("device_mesh must have one dimension, and excludes process_group")
        self.module, self.device_ids, self.output_device, self.dim = module, device_ids, output_device, dim
        self.process_group = as_group(process_group if device_mesh is None else device_mesh.get_group())
        self._options = Options.choose(
            flatten=gradient_as_bucket_view,
            bucket_cap_mb=bucket_cap_mb,
            bucket_cap_mb_list=bucket_cap_mb_list,
            init_sync=init_sync,
            broadcast_buffers=broadcast_buffers,
            forward_sync_buffers=forward_sync_buffers,
            static_graph=static_graph,
            overlap=overlap,
            deterministic=deterministic,
            streams=streams,
            autotune=autotune,
            telemetry=telemetry,
        )
        self.set_algorithm(algorithm, optimizers)

    def set_algorithm(
        self, algorithm: Algorithm | str, optimizers: Optimizer | Iterable[Optimizer] | None = None
    ) -> None:
        """Switch to another algorithm. All ranks must call it, between two steps.

        The first rank's state is broadcast again, unless `init_sync` is off.
        """
        optimizers = self.inner.optimizers if optimizers is None else optimizers
        self.inner: Engine = self.engine_type(
            self.module, listed(optimizers), as_algorithm(algorithm), self.process_group, self._options
        )
        weakref.finalize(self, _detach, weakref.ref(self.inner))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            device = torch.device(self.device_ids[0])
            inputs, kwargs = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), (inputs, kwargs))
        if self.inner is not None:
            self.inner.before_forward(inputs)
            return self.inner.after_forward(self.module(*inputs, **kwargs))
        if self.training and torch.is_grad_enabled():
            raise ClusterError("a copy of a DistributedDataParallel is not connected; wrap its .module to train it")
        return self.module(*inputs, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes inside this block only accumulate. The next one outside it exchanges the sum."""
        return self.inner.no_sync()

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
        *,
        stateful: Sequence[Stateful] = (),
    ) -> contextlib.AbstractContextManager[None]:
        """Inside this block, ranks may take different numbers of steps. All ranks must enter it.

        A rank that has reached the block's end sends zeros until all have. Then every rank gets the weights and the
        optimizer state of one that has taken all the steps.

        Args:
            divide_by_initial_world_size: Whether a gradient is the mean over all ranks, or over those with inputs.
            enable: False makes the block do nothing.
            throw_on_early_termination: Raise `ClusterError` on all ranks as soon as one has run out. It is needed if a
                step has other collectives, such as those of `SyncBatchNorm`, `MoE` or a second wrapped model.
            stateful: Other objects that change with each step, such as a scheduler and a `GradScaler`. They are brought
                up to date too, by their `state_dict`.

        Raises:
            ValueError: The algorithm is neither `gradient_allreduce` nor `bytegrad`.
        """
        return self.inner.join(divide_by_initial_world_size, enable, throw_on_early_termination, stateful=stateful)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self.inner.require_backward_grad_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, is_required: bool) -> None:
        self.inner.require_backward_grad_sync = is_required

    @property
    def bagua_algorithm(self) -> AlgorithmImpl:
        return self.inner.algorithm

    @property
    def bagua_optimizers(self) -> list[Optimizer]:
        return self.inner.optimizers

    @property
    def bagua_buckets(self) -> list[Bucket]:
        return self.inner.buckets

    @property
    def bagua_module_name(self) -> str:
        return self.inner.name

    @bagua_module_name.setter
    def bagua_module_name(self, name: str) -> None:
        vars(self.module)["bagua_module_name"] = name


def with_bagua(
    module: M,
    optimizers: Optimizer | Iterable[Optimizer],
    algorithm: Algorithm | str,
    process_group: Any = None,
    do_flatten: bool = True,
    **options: Any,
) -> M:
    """Do what `DistributedDataParallel` does by adding hooks to the module itself, and return the module.

    All ranks must call it, and may call it again to switch algorithm. The module gets `bagua_algorithm`,
    `bagua_optimizers`, `bagua_buckets` and `bagua_module_name`, as the wrapper has them. Its engine, with `no_sync()`,
    `join()` and `close()`, is `module.bagua_ddp`. `do_flatten` stands for `gradient_as_bucket_view`, and `options` are
    the wrapper's other arguments that have an effect.
    """
    chosen = Options.choose(flatten=do_flatten, **options)
    attach(Engine(module, listed(optimizers), as_algorithm(algorithm), as_group(process_group), chosen))
    return module


def attach(engine: Engine) -> None:
    """Make the forward passes of the engine's module drive it."""
    module = engine.module
    if not hasattr(module, "bagua_ddp"):
        module.register_forward_pre_hook(_before_forward)
        module.register_forward_hook(_after_forward)
    vars(module).update(
        bagua_ddp=engine,
        bagua_algorithm=engine.algorithm,
        bagua_optimizers=engine.optimizers,
        bagua_buckets=engine.buckets,
        bagua_module_name=engine.name,
    )


def listed(optimizers: Optimizer | Iterable[Optimizer]) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _detach(reference: weakref.ref[Engine]) -> None:
    if engine := reference():
        engine.detach()


def _before_forward(module: nn.Module, inputs: Any) -> None:
    if engine := vars(module)["bagua_ddp"]:
        engine.before_forward(inputs)


def _after_forward(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    engine = vars(module)["bagua_ddp"]
    return engine.after_forward(outputs) if engine else outputs
