"""What a Trainer or a module may ask for that a swarm cannot do. Each would otherwise train wrongly, in silence."""

import inspect

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden

_CALLBACKS = {
    callbacks.BatchSizeFinder: "its trial steps would count in the run; use it without SwarmStrategy",
    callbacks.LearningRateFinder: "its trial steps would count in the run; use it without SwarmStrategy",
    callbacks.BaseFinetuning: "it edits one peer's groups and rates; call the optimizer's add_param_group instead",
    callbacks.ModelPruning: "it changes the weights of one peer alone",
    callbacks.StochasticWeightAveraging: "it changes the schedule and the weights of one peer alone",
}
_HOOKS = {
    "configure_gradient_clipping": "it sees one peer's batch, not the swarm's gradient; use gradient_clip_val",
    "lr_scheduler_step": "the swarm steps the scheduler itself, and replays it for a joiner; use a torch LRScheduler",
}


def check_trainer(trainer: Trainer, steps_per_epoch: int) -> None:
    module = trainer.lightning_module
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        raise _refusal("fast_dev_run", "it would end the run for all peers; try the module without SwarmStrategy")
    if trainer.max_steps > 0 and trainer.max_steps % steps_per_epoch:
        raise _refusal(f"max_steps={trainer.max_steps}", f"it must be a multiple of inner_steps={steps_per_epoch}")
    for kind, reason in _CALLBACKS.items():
        if any(isinstance(callback, kind) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            raise _refusal(kind.__name__, reason)
    for hook, reason in _HOOKS.items():
        if is_overridden(hook, module, LightningModule):
            raise _refusal(f"a module's own {hook}", reason)
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise _refusal("training_step(dataloader_iter)", "it must see each batch, to weigh it")


def check_optimizers(trainer: Trainer) -> None:
    """After `configure_optimizers`."""
    configs = trainer.lr_scheduler_configs
    if not trainer.optimizers:
        raise _refusal("no optimizer", "return one from configure_optimizers")
    if len({config.monitor for config in configs if config.reduce_on_plateau}) > 1:
        raise _refusal("ReduceLROnPlateau on several metrics", "a run agrees on one; give all the same monitor")
    for config in configs:
        if config.reduce_on_plateau:
            continue
        if (config.interval, config.frequency) != ("step", 1):
            raise _refusal(
                f"a scheduler with interval={config.interval!r} and frequency={config.frequency}",
                "the swarm steps it at each of its own steps, since peers pass over their data at different speeds. "
                'Write it in steps, and return it as {"scheduler": scheduler, "interval": "step"}',
            )
        # Only the estimate makes Lightning load the data this early.
        if trainer.train_dataloader is not None and trainer.estimated_stepping_batches != trainer.max_steps:
            raise _refusal(
                "estimated_stepping_batches with max_epochs", "it counts one peer's batches; set only max_steps"
            )


def _refusal(what: str, reason: str) -> ValueError:
    return ValueError(f"SwarmStrategy cannot train with {what}: {reason}")
