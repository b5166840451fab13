import gc
import sys

import pytest
import torch

import covey
from benchmarks.process import resources
from covey.averaging import AveragingStage
from tests.support import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_200_aborted_rounds_leave_nothing_behind(swarm):
    """In each, two members fill their windows with chunks, and then the third cancels."""
    tensors = [torch.full((1 << 20,), float(value)) for value in range(3)]
    # One stream, since trying more would open connections at a moment that depends on the load.
    *others, quitter = [
        covey.DecentralizedAverager(
            [tensor], swarm(parallel_streams=1), start=True, prefix="aborted", target_group_size=3, min_group_size=3
        )
        for tensor in tensors
    ]

    def abort(rounds):
        for _ in range(rounds):
            steps = [other.step(wait=False, allow_retries=False) for other in others]
            received = quitter.dht.node.host.bytes_received
            held = quitter.step(wait=False, require_trigger=True)
            eventually(lambda: held.stage is AveragingStage.AWAITING_TRIGGER)  # noqa: B023
            eventually(lambda: quitter.dht.node.host.bytes_received > received + 1_000_000)  # noqa: B023
            assert held.cancel()
            for step in steps:
                with pytest.raises(covey.errors.GroupingError, match="min_group_size=3"):
                    step.result()
        return resources()

    gc.disable()  # Large buffers must not have to wait for a collection.
    try:
        before, after = abort(20), abort(200)
    finally:
        gc.enable()
    assert after["mb"] < before["mb"] + 64  # Each round moves over 10 MB.
    assert after["threads"] <= before["threads"] + 2
    assert after["descriptors"] <= before["descriptors"]
    assert [tensor.unique().tolist() for tensor in tensors] == [[0.0], [1.0], [2.0]]
