"""What a Trainer can do and a swarm cannot. Each is refused before the peer joins."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import Trainer

from covey.integrations.accelerate import unfit_parallelism
from covey.optim.training import schedule_free

# Optimizer arguments that the Trainer settles, and what to do in their place.
_SETTLED_OPTIONS = {
    "optimizer": "pass optimizers= or optimizer_cls_and_kwargs=, as to any Trainer",
    "params": "pass optimizers=, as to any Trainer",
    "scheduler": "set lr_scheduler_type in the TrainingArguments, or pass optimizers=",
    "max_epochs": "set max_steps in the TrainingArguments",
    "max_grad_norm": "set it in the TrainingArguments",
    "batch_size_per_step": "it counts each batch itself",
    "reuse_grad_buffers": "batches would count equally, whatever their sizes",
    "process_group": "the ranks that torchrun starts are one peer already",
    "data": "pass train_dataset=",
    "auxiliary": "an auxiliary peer trains nothing, so make it with covey.Optimizer",
}
# These step inside the backward pass, or keep objects that cannot travel.
_UNFIT_OPTIMIZERS = ("lomo", "layerwise", "galore", "apollo")


def check_options(options: Mapping[str, Any]) -> None:
    for name, advice in _SETTLED_OPTIONS.items():
        if name in options:
            raise TypeError(f"a SwarmTrainer takes no {name}: {advice}")


def check_arguments(trainer: Trainer, inner_steps: int) -> None:
    """Name every obstacle at once."""
    if obstacles := [*_in_parallelism(trainer), *_in_arguments(trainer, inner_steps)]:
        raise ValueError("a SwarmTrainer cannot train with " + "; nor with ".join(obstacles))


def check_optimizers(optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        if hasattr(optimizer, "eval") and not schedule_free.members_in(optimizer):
            raise ValueError(f"{type(optimizer).__name__} rewrites the weights to evaluate, which peers cannot share")
    for scheduler in schedulers:
        is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if "metrics" in inspect.signature(scheduler.step).parameters and not is_plateau:
            raise ValueError(f"{type(scheduler).__name__} follows one peer's metric; use ReduceLROnPlateau")


def _in_parallelism(trainer: Trainer) -> Iterator[str]:
    args, kind = trainer.args, unfit_parallelism(trainer.accelerator)
    advice = "start several devices as DDP or FSDP2, with `covey run` or torchrun"
    if args.deepspeed or kind == "DEEPSPEED":
        yield f"DeepSpeed, which takes the optimizer's steps itself: {advice}"
    elif kind:
        yield f"{kind}: {advice}"
    elif args.parallelism_config or getattr(trainer, "is_distributed_loading_by_transformers", False):
        yield f"a model or sequences that are split over ranks: {advice}"
    elif args.n_gpu > 1:
        yield f"DataParallel, which loses the batches' weights: {advice}, or choose one with CUDA_VISIBLE_DEVICES"


def _in_arguments(trainer: Trainer, inner_steps: int) -> Iterator[str]:
    args = trainer.args
    if args.max_steps <= 0 and args.num_train_epochs <= 0:
        yield "num_train_epochs and max_steps both at 0 or less: set one of them"
    if args.max_steps > 0 and args.max_steps % inner_steps:
        yield f"max_steps={args.max_steps}: make it a multiple of the strategy's {inner_steps} inner steps"
    if any(word in args.optim for word in _UNFIT_OPTIMIZERS):
        yield f"optim={str.__str__(args.optim)!r}, whose steps peers cannot share: use another, such as 'adamw_torch'"
    if args.load_best_model_at_end:
        yield "load_best_model_at_end, after which peers would differ: load state.best_model_checkpoint yourself"
    if getattr(args, "sync_ref_model", False):
        yield "sync_ref_model, which would give each peer another reference model"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size, which starts training again: set each peer's per_device_train_batch_size"
    if args.enable_jit_checkpoint:
        yield "enable_jit_checkpoint, which hands nothing over: pass leave_on_signal=True to the SwarmTrainer"
