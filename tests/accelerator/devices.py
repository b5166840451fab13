"""The accelerator of this test run: the stand-in with `--standin`, and otherwise a real one, if there is any."""

import pytest
import torch

from tests.accelerator import standin

COUNT = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
ACCELERATOR = torch.accelerator.current_accelerator().type if COUNT else "accelerator"

on_accelerator = pytest.mark.accelerator
on_standin = pytest.mark.standin
on_any_device = pytest.mark.parametrize("device", ["cpu", pytest.param(ACCELERATOR, marks=on_accelerator)])


def accelerator(number=0):
    """Peers get a device each while there are enough, so that one's waiting does not hide a wait that another lacks."""
    return torch.device(ACCELERATOR, number % COUNT)


def without_float64(device):
    """As Apple's GPUs are."""
    if standin.is_installed():
        standin.state(device).lacks_float64 = True
    return device
