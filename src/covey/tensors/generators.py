"""The process's default random number generators: Python's, NumPy's, and torch's for the CPU and for one device."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash


class GeneratorStates(NamedTuple):
    python: Any
    numpy: Any
    devices: dict[torch.device, torch.Tensor]

    @classmethod
    def current(cls, device: torch.device) -> "GeneratorStates":
        devices = {torch.device("cpu"): torch.get_rng_state()}
        if device.type != "cpu":
            devices[device] = torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), devices)

    @classmethod
    def seeded(cls, device: torch.device, seed: int) -> "GeneratorStates":
        devices = {d: torch.Generator(d).manual_seed(seed).get_state() for d in (torch.device("cpu"), device)}
        # Seeded apart, since all three are Mersenne Twisters and could give the same numbers.
        python = random.Random(seed)
        numpy = np.random.RandomState(python.getrandbits(32))
        return cls(python.getstate(), numpy.get_state(), devices)

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for device, state in self.devices.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def digest(self) -> int:
        """Of 32 bits. It changes with every number that is drawn."""
        digest = xxhash.xxh32(repr((hash(self.python[1]), self.numpy[2:])).encode())
        for state in (self.numpy[1], *(state.numpy() for state in self.devices.values())):
            digest.update(state.tobytes())
        return digest.intdigest()
