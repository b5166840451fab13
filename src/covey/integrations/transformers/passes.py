"""How many of the swarm's steps make one pass over the data. All peers must come to the same number."""

import math
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from covey.integrations.transformers.batches import Batch
from covey.tensors.generators import GeneratorStates

_MOST_ROWS = 2000  # That are read, to count the items in a data set.


def steps_per_pass(args: TrainingArguments, loader: Any, count: Callable[[Batch], int], target: int | None) -> int:
    """Without a `target`, each peer takes steps of its own, as a plain Trainer does."""
    dataset: Any = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ValueError(
            "num_train_epochs and the 'epoch' intervals need a data set, not a stream; set max_steps, and use 'steps'"
        )
    if target is None:
        return max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
    length = len(dataset)
    rows = [number * length // _MOST_ROWS for number in range(_MOST_ROWS)] if length > _MOST_ROWS else range(length)
    own = GeneratorStates.current(args.device)
    GeneratorStates.seeded(args.device, 0).install()  # A collator may choose the labels at random.
    try:
        items = sum(count(loader.collate_fn([dataset[row]])) for row in rows)
    finally:
        own.install()
    items *= getattr(args, "num_generations", 1) * getattr(args, "num_iterations", 1)  # TRL's uses of each prompt.
    return max(math.ceil(items * length / max(len(rows), 1) / target), 1)
