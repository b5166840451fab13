"""Bagua's ways to wrap a model, and the engine under the names by which Bagua's algorithms know it."""

import csv
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from covey import cluster
from covey.cluster.algorithms.base import as_algorithm
from covey.cluster.comm.groups import as_group
from covey.cluster.data_parallel import attach, listed
from covey.cluster.engine.core import Engine
from covey.cluster.options import Options
from covey.compat.bagua import variables
from covey.compat.bagua.backend import Backend
from covey.compat.bagua.extension import Adapter, EitherAlgorithm

M = TypeVar("M", bound=nn.Module)

_model_numbers = itertools.count()


class BaguaEngine(Engine):
    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        algorithm: cluster.Algorithm,
        group: cluster.ProcessGroup,
        options: Options,
    ) -> None:
        if not hasattr(module, "bagua_module_name"):  # `get_backend` must tell two models of one class apart.
            vars(module)["bagua_module_name"] = f"{type(module).__name__}{next(_model_numbers)}"
        self._steps_counted = 0
        super().__init__(module, optimizers, EitherAlgorithm(algorithm), group, options)

    @property
    def bagua_algorithm(self) -> Any:
        return self.algorithm.theirs if isinstance(self.algorithm, Adapter) else self.algorithm

    @property
    def bagua_buckets(self) -> list[Any]:
        return self.algorithm.buckets if isinstance(self.algorithm, Adapter) else self.buckets

    @property
    def bagua_optimizers(self) -> list[Optimizer]:
        return self.optimizers

    @property
    def bagua_module_name(self) -> str:
        return self.name

    @property
    def process_group(self) -> cluster.ProcessGroup:
        return self.group

    @property
    def bagua_train_step_counter(self) -> int:
        """How many steps have begun."""
        return max(self._steps_counted, self.steps + self._is_step_open)

    def count_step(self) -> None:
        """Bagua counts a step before it asks whether to reset."""
        self._steps_counted = self.steps + 1

    def bagua_build_params(self) -> list[tuple[str, nn.Parameter]]:
        return list(self.parameters.items())

    def _before_forward(self, inputs: Any) -> None:
        """Bagua's algorithms expect an evaluation to begin no step, even with gradients on."""
        if self.module.training or not isinstance(self.algorithm, Adapter):
            super()._before_forward(inputs)
        else:
            self._watcher.before_forward()

    def _make_buckets(self) -> None:
        super()._make_buckets()
        if self.autotuner and self.autotuner.trials and variables.get_is_output_autotune_log():
            with open(f"bagua_autotune_{self.name}.csv", "w", newline="") as log:
                rows = [(plan.bucket_bytes, plan.hierarchical, seconds) for plan, seconds in self.autotuner.trials]
                csv.writer(log).writerows([("bucket_size", "hierarchical", "seconds_per_step"), *rows])

    def _set_up(self, *, broadcasts: bool) -> None:
        self._bagua_backend = Backend.of_model(self.name, self._scheduler)
        super()._set_up(broadcasts=broadcasts)


class BaguaDistributedDataParallel(BaguaEngine):
    """It hooks the module itself. Unused parameters are always found."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizer | Iterable[Optimizer],
        algorithm: cluster.Algorithm | str,
        process_group: Any = None,
        bagua_module_name: str | None = None,
        gradient_as_bucket_view: bool = True,
        find_unused_parameters: bool = False,
    ) -> None:
        if bagua_module_name is not None:
            vars(module)["bagua_module_name"] = bagua_module_name
        options = Options.choose(flatten=gradient_as_bucket_view, **variables.engine_options())
        super().__init__(module, listed(optimizers), as_algorithm(algorithm), as_group(process_group), options)
        attach(self)
        vars(module).update(bagua_algorithm=self.bagua_algorithm, bagua_buckets=self.bagua_buckets)


def with_bagua(
    module: M,
    optimizers: Optimizer | Iterable[Optimizer],
    algorithm: cluster.Algorithm | str,
    process_group: Any = None,
    do_flatten: bool = True,
) -> M:
    BaguaDistributedDataParallel(module, optimizers, algorithm, process_group, gradient_as_bucket_view=do_flatten)
    return module


class DistributedDataParallel(cluster.DistributedDataParallel):
    """With the arguments in the order of torch 1.9's."""

    engine_type = BaguaEngine
    inner: BaguaEngine

    def __init__(
        self,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = True,
        optimizers: Optimizer | Iterable[Optimizer] = (),
        algorithm: cluster.Algorithm | str = "gradient_allreduce",
    ) -> None:
        options = variables.engine_options()
        if bucket_cap_mb is not None:
            options["bucket_cap_mb"] = bucket_cap_mb
        super().__init__(
            module,
            device_ids,
            output_device,
            dim,
            broadcast_buffers,
            process_group=process_group,
            gradient_as_bucket_view=gradient_as_bucket_view,
            optimizers=optimizers,
            algorithm=algorithm,
            **options,
        )

    @property
    def bagua_algorithm(self) -> Any:
        return self.inner.bagua_algorithm

    @property
    def bagua_buckets(self) -> list[Any]:
        return self.inner.bagua_buckets
