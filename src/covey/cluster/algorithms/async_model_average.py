"""Asynchronous model averaging: ranks keep their own pace, and x ← x + mean(z) - z for snapshots z of the weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from covey.cluster.algorithms.background_average import BackgroundAverage
from covey.cluster.algorithms.base import Algorithm, AlgorithmImpl, EngineView
from covey.cluster.buckets.bucket import Bucket, BucketTensor
from covey.cluster.comm.groups import ProcessGroup
from covey.utils.checks import check_amount, check_count


@dataclasses.dataclass
class AsyncModelAverageAlgorithm(Algorithm):
    """Averages the weights in the background, so that no rank waits for another.

    A thread averages a snapshot z of the weights, and the next forward pass adds `mean(z) - z` to them. A rank that is
    evaluating postpones the round, and holds up nobody. Snapshots travel through gloo, also from an accelerator.

    All ranks must end with `model.bagua_algorithm.abort()`, which waits for the others and gives everyone the mean of
    the weights and the first rank's buffers. `resume()` starts averaging again. Both may be repeated.

    Attributes:
        peer_selection_mode: Only `"all"` is supported.
        sync_interval_ms: How long the thread rests between rounds.
        warmup_steps: How many steps of ordinary gradient all-reduce come first.
    """

    peer_selection_mode: str = "all"
    sync_interval_ms: float = 500
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        check_amount("sync_interval_ms", self.sync_interval_ms)
        check_count("warmup_steps", self.warmup_steps, minimum=0)
        if self.peer_selection_mode != "all":
            raise ValueError(f"peer_selection_mode must be 'all', not {self.peer_selection_mode!r}")

    def reify(self, process_group: ProcessGroup) -> AlgorithmImpl:
        return AsyncModelAverage(process_group, self)


class AsyncModelAverage(AlgorithmImpl):
    def __init__(self, group: ProcessGroup, settings: AsyncModelAverageAlgorithm) -> None:
        super().__init__(group)
        self._settings, self._is_aborted = settings, False
        self.averaging: BackgroundAverage | None = None

    def abort(self, model: object = None) -> None:
        """Collective. Keep averaging until all ranks have called it, and end with the same model on all."""
        self._is_aborted = True
        self.finish()

    def resume(self, model: object = None) -> None:
        """Collective. Average again after `abort`."""
        self._is_aborted = False
        self._start()

    def check(self, engine: EngineView) -> None:
        if engine.options.deterministic:
            raise ValueError("deterministic excludes the async algorithm, whose results follow the clock")

    def init_tensors(self, engine: EngineView) -> list[BucketTensor]:
        self._engine, self._is_warming_up = engine, engine.steps < self._settings.warmup_steps
        self._start()
        return super().init_tensors(engine) if self._is_warming_up else []

    def init_operations(self, engine: EngineView, bucket: Bucket) -> None:
        bucket.append_centralized_synchronous_op()

    def init_forward_pre_hook(self, engine: EngineView) -> Callable[[Any], None]:
        return lambda inputs: self.averaging.serve() if self.averaging else None

    def init_backward_hook(self, engine: EngineView) -> Callable[[str, torch.Tensor], None]:
        return super().init_backward_hook(engine) if self._is_warming_up else lambda name, parameter: None

    def init_post_backward_hook(self, engine: EngineView) -> Callable[[], None]:
        return super().init_post_backward_hook(engine) if self._is_warming_up else lambda: None

    def need_reset(self) -> bool:
        return self._is_warming_up and self._engine.steps >= self._settings.warmup_steps

    def finish(self) -> None:
        averaging, self.averaging = self.averaging, None
        if averaging:
            averaging.stop()
            self._engine.share_buffers()

    def _start(self) -> None:
        if not (self.averaging or self._is_aborted or self._is_warming_up):
            weights, interval = list(self._engine.parameters.values()), self._settings.sync_interval_ms / 1000
            self.averaging = BackgroundAverage(self.process_group, weights, interval)
