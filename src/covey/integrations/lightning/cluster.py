"""Lightning's DDP strategy, on `covey.cluster`'s wrapper."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from covey import cluster
from covey.cluster.algorithms.async_model_average import AsyncModelAverage
from covey.cluster.algorithms.base import as_algorithm

AlgorithmFactory = Callable[..., cluster.Algorithm]


class ClusterStrategy(DDPStrategy):
    """Trains as Lightning's `DDPStrategy` does, with any of `covey.cluster`'s algorithms.

    Args:
        algorithm: An algorithm, its name, or a function that makes one from the module's optimizers, such as
            `lambda optimizer: QAdamAlgorithm(optimizer, hierarchical=False)`.
        process_group_backend: The backend of `torch.distributed`. By default, Lightning chooses it.
        timeout: How long a collective may take.
        start_method: How Lightning starts the ranks' processes.
        **options: Arguments of `covey.cluster.DistributedDataParallel`, such as `bucket_cap_mb` and `autotune`.
    """

    def __init__(
        self,
        algorithm: cluster.Algorithm | str | AlgorithmFactory = "gradient_allreduce",
        *,
        process_group_backend: str | None = None,
        timeout: datetime.timedelta = datetime.timedelta(minutes=30),
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **options: Any,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, start_method=start_method)
        if algorithm == "qadam":
            algorithm = _q_adam
        self._algorithm = algorithm if callable(algorithm) else as_algorithm(algorithm)
        self._options, self._patience = options, timeout
        self._wrapper: cluster.DistributedDataParallel | None = None

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if not cluster.is_initialized():  # Not all of Lightning's launchers tell the environment who shares a node.
            world: Any = torch.distributed.group.WORLD
            cluster.init_process_group(
                world.get_group_store(), self.global_rank, self.world_size, self.num_processes, timeout=self._patience
            )

    def configure_ddp(self) -> None:
        """Wrapping waits for the optimizers, which algorithms need and Lightning makes next."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        algorithm = self._algorithm(*self.optimizers) if callable(self._algorithm) else self._algorithm
        self.model = self._wrapper = cluster.DistributedDataParallel(
            trainer.lightning_module, optimizers=self.optimizers, algorithm=algorithm, **self._options
        )

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._wrapper.no_sync() if self._wrapper else contextlib.nullcontext():
            yield

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self._wrapper and not self._wrapper.module.automatic_optimization:
            # The engine finds a pass's end through the wrapper's outputs, and `manual_backward` comes before those.
            closure_loss = self._wrapper.inner.after_forward(closure_loss)
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if averaging := self._background_averaging():
            averaging.resume()

    def on_validation_start(self) -> None:
        self._agree_on_weights()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._agree_on_weights()
        return super().lightning_module_state_dict()

    def teardown(self) -> None:
        wrapper, self._wrapper = self._wrapper, None
        if wrapper and (module := self.lightning_module):
            self.model = module
            if module.trainer.interrupted:  # The other ranks may never come to a collective.
                wrapper.inner.detach()
            else:
                wrapper.inner.close()
        super().teardown()

    def _agree_on_weights(self) -> None:
        """Collective. The next batch starts the averaging again."""
        if averaging := self._background_averaging():
            averaging.abort()

    def _background_averaging(self) -> AsyncModelAverage | None:
        algorithm = self._wrapper and self._wrapper.bagua_algorithm
        return algorithm if isinstance(algorithm, AsyncModelAverage) else None


def _q_adam(*optimizers: Any) -> cluster.Algorithm:
    if len(optimizers) != 1:
        raise ValueError(f"qadam needs one QAdamOptimizer from configure_optimizers, not {len(optimizers)} optimizers")
    return cluster.QAdamAlgorithm(optimizers[0])
