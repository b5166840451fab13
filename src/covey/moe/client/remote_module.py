"""What the modules that call experts have in common."""

import copy
from typing import Any, Self

from torch import nn

from covey.dht import DHT


class RemoteModule(nn.Module):
    """A deep copy, such as the one that holds a model's moving average, calls the same experts through the same DHT."""

    def __init__(self, dht: DHT) -> None:
        super().__init__()
        self.dht = dht

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.dht)] = self.dht
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
