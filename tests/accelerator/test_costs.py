"""What a peer asks of its device, by the stand-in's counters: waits, copied bytes and memory."""

import pytest
import torch
from torch import nn

from benchmarks.devices import MODES, measure
from covey.compression import BlockwiseQuantization
from covey.tensors import transfer
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_standin
from tests.averaging.helpers import group_of, step_all
from tests.optim.helpers import Peer, loss_of, mlp

pytestmark = on_standin

BUFFERS = {"PowerSGD": 3.3, "DiLoCo": 0, "DiLoCo bf16": 0, "streaming": 0, "sparse": 0, "offloaded": -1}


@pytest.mark.parametrize("name", MODES)
def test_waits_bytes_and_memory(name):
    mode = MODES[name]
    costs = measure(mode, tensors=8, values=1 << 17)
    assert costs.ordinary_waits == 0
    assert costs.closing_waits <= 4
    assert costs.memory <= BUFFERS.get(name, 1) + 0.02
    if name in ("PowerSGD", "sparse"):  # The first has two rounds. The second is worked out on the host.
        assert max(costs.to_host, costs.to_device) <= 1.1
        return
    agreed_weights = "strategy" not in mode.options and not mode.options.get("offload_optimizer")
    assert costs.to_host <= 1.01 * (costs.sent + agreed_weights)
    assert costs.to_device <= 1.01 * costs.sent


@pytest.mark.parametrize("name", ["default", "8-bit codec", "offloaded", "DiLoCo"])
def test_waits_follow_the_buckets_and_not_the_tensors(name, monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 1 << 16)
    costs = measure(MODES[name], tensors=64, values=1 << 16)
    assert costs.closing_waits <= 4 + 4


def test_small_tensors_share_their_codecs_kernels(swarm):
    kernels = []
    for count in (4, 64):
        tensors = [
            [torch.full([256], number + 1.0, device=accelerator(number)) for _ in range(count)] for number in (0, 1)
        ]
        peers = group_of(swarm, tensors, prefix=str(count), compression=BlockwiseQuantization())
        with standin.counting(accelerator()) as counts:
            step_all(peers)
        kernels.append(
            counts.kernels - count
        )  # The stand-in has no kernel that splits a chunk, so it copies each part.
        assert torch.stack(tensors[0]).eq(1.5).all()
    assert kernels[1] <= 2 * kernels[0]


def test_the_guard_adds_no_wait_to_accumulation_or_to_unheld_parameters(swarm):
    model = mlp().to(accelerator())
    peer = Peer(swarm(), model, optimizer=torch.optim.SGD(model[0].parameters(), lr=0.1), target_batch_size=1000)
    peer.step()
    batch = torch.ones(4, 4, dtype=torch.float64, device=accelerator())
    with standin.counting(accelerator()) as counts:
        for _ in range(2):
            for _ in range(10):
                loss_of(model, batch).backward()
            peer.opt.step(batch_size=4)
    assert counts.synchronizations == 0

    def train_the_rest():
        for _ in range(4):
            nn.init.normal_(model[2].weight)
            peer.step()

    with pytest.raises(RuntimeError, match="trained by something else"):
        train_the_rest()
