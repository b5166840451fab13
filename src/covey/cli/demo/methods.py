"""The training methods that the demo offers. The supervisor reads this too, so torch is imported late."""

from collections.abc import Callable
from typing import Any, NamedTuple

import covey
from covey.cli.demo.errors import DemoError

DEFAULT_METHOD = "gradients"
TARGET_BATCH_SIZE, LEARNING_RATE = 64, 1e-2

_LOCAL_STEPS = 10


class Method(NamedTuple):
    summary: str
    options: Callable[[], dict[str, Any]]  # For the Optimizer.
    report_epochs: int = 5  # Peers report at the same epochs, so that their fingerprints can be compared by eye.
    schedule_pace: int = 1  # About how many optimizer steps a peer takes for each of its scheduler's.


METHODS = {
    "gradients": Method("average the gradients of each step", lambda: {"target_batch_size": TARGET_BATCH_SIZE}),
    "delayed": Method(
        "average the gradients in the background, and apply them a step late",
        lambda: {
            "target_batch_size": TARGET_BATCH_SIZE,
            "delay_grad_averaging": True,
            # The peers compare the last epoch's weights, so those must outlast a prediction and a further round.
            "offload_optimizer": True,
            "delay_optimizer_step": False,
        },
    ),
    "local": Method(
        f"step on their own, and average their weights after about {_LOCAL_STEPS} steps",
        lambda: {"target_batch_size": _LOCAL_STEPS * TARGET_BATCH_SIZE, "use_local_updates": True},
        report_epochs=1,
        schedule_pace=_LOCAL_STEPS,
    ),
    "powersgd": Method(
        "average rank-4 factors of the gradients (PowerSGD)",
        lambda: {"target_batch_size": TARGET_BATCH_SIZE, "strategy": covey.optim.PowerSGD(4)},
    ),
    "diloco": Method(
        "take an outer step on 8-bit updates after each 20 steps of their own (DiLoCo)",
        lambda: {"strategy": covey.optim.DiLoCo(20, outer_momentum=0.6, compression=covey.Uniform8BitQuantization())},
        report_epochs=1,
    ),
    "streaming": Method(
        "exchange a quarter of the model after each 5 steps, while they train on (streaming DiLoCo)",
        lambda: {
            "strategy": covey.optim.StreamingDiLoCo(5, outer_momentum=0.6, compression=covey.Uniform8BitQuantization())
        },
        report_epochs=2,
    ),
    "sparse": Method(
        "exchange the largest 3% of their updates, at 2 bits, after each 10 steps (SparseLoCo)",
        lambda: {"strategy": covey.optim.SparseLoCo(10)},
        report_epochs=1,
    ),
}


def check_method(name: str) -> str:
    if name not in METHODS:
        raise DemoError(f"there is no --strategy {name!r}; choose from {', '.join(METHODS)}")
    return name
