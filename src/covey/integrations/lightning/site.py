"""Makes a strategy for one device into one for DDP.

A Trainer tells the two kinds apart by their classes, and refuses DDP's on some accelerators even for one device. But it
tells a strategy of its devices only after that has been made. So a strategy changes its class when it hears of several.
"""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy


class _Parallel(DDPStrategy, SingleDeviceStrategy):  # type: ignore[override]
    """Comes between a strategy and its base, so that DDP's methods take the place of the base's."""


def make_parallel(strategy: Any, num_nodes: int, options: Mapping[str, Any]) -> None:
    """`options` are arguments of `DDPStrategy`."""
    own, devices, fresh = vars(strategy), strategy.parallel_devices, vars(DDPStrategy(**options))
    # What the Trainer has filled in so far is None in a fresh one.
    own.update({name: value for name, value in fresh.items() if value is not None or name not in own})
    strategy.__class__ = _parallel_class(strategy.__class__)
    strategy.parallel_devices, strategy.num_nodes = devices, num_nodes


@functools.cache
def _parallel_class(kind: type) -> type:
    return type(kind.__name__, (kind, _Parallel), {"num_nodes": DDPStrategy.num_nodes})
