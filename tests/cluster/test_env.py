import pytest
import torch

from covey import cluster
from tests.accelerator.devices import COUNT, accelerator, on_accelerator


@on_accelerator
@pytest.mark.parametrize("local_rank", [1, COUNT])
def test_each_local_rank_gets_a_device_which_becomes_the_current_one(monkeypatch, local_rank):
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    with torch.accelerator.device_index(0):
        device = cluster.set_local_device()
        assert device == torch.empty(1, device=device.type).device == accelerator(local_rank)
