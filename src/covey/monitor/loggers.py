"""Sends a run's curves to TensorBoard, or to Weights & Biases. The step is the epoch."""

from pathlib import Path
from typing import Self

from covey.monitor.view import RunView
from covey.utils.extras import import_extra


def _scalars(run: RunView) -> dict[str, float]:
    if run.state != "training" and not run.fresh_metrics:
        return {}
    return {**run.fresh_metrics, "swarm/samples_per_second": run.samples_per_second, "swarm/peers": len(run.peers)}


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        import_extra("tensorboard", "tensorboard")
        self._writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(str(folder), flush_secs=10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._writer.close()

    def show(self, run: RunView) -> None:
        for name, value in _scalars(run).items():
            self._writer.add_scalar(name, value, run.epoch, run.time)


class WeightsAndBiases:
    def __init__(self, project: str, run_id: str) -> None:
        wandb = import_extra("wandb", "wandb")
        self._run = wandb.init(project=project, name=run_id, settings=wandb.Settings(console="off"))
        self._run.define_metric("*", step_metric="swarm/epoch")  # Its own step could not go back with a rollback.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._run.finish()

    def show(self, run: RunView) -> None:
        if scalars := _scalars(run):
            self._run.log(scalars | {"swarm/epoch": run.epoch})
