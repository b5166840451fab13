"""The stand-in refuses and delays what a GPU would. Without that, the tests that run on it would show nothing."""

import os
import signal

import numpy as np
import pytest
import torch

from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_standin, without_float64

pytestmark = on_standin


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_host_cannot_read_its_memory():
    address = torch.ones(4, device=accelerator()).data_ptr()
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os._exit(np.ctypeslib.ctypes.string_at(address, 4)[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


def test_devices_do_not_mix():
    ones = torch.ones(2, device=accelerator())
    for other in (torch.ones(2), torch.ones(2, device=accelerator(1))):
        with pytest.raises(RuntimeError, match="same device"):
            ones + other
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, dtype=torch.float64, device=without_float64(accelerator()))


def test_a_stream_sees_anothers_work_only_if_it_waits():
    values, side = torch.ones(2, device=accelerator()), torch.Stream(accelerator())
    main = torch.accelerator.current_stream(accelerator())
    with side:
        assert values.cpu().isnan().all()
        side.wait_stream(main)
        assert values.tolist() == [1, 1]


def test_a_pinned_copy_lands_late_and_is_counted():
    values, host = torch.ones(3, device=accelerator()), torch.zeros(3, pin_memory=True)
    with standin.counting(accelerator()) as counts:
        host.copy_(values, non_blocking=True)
        assert not host.any()
        torch.accelerator.synchronize(accelerator())
        assert host.all()
        values.copy_(torch.zeros(3), non_blocking=True)  # Not pinned, so it waits.
    assert (counts.synchronizations, counts.bytes_to_host, counts.bytes_to_device) == (2, 12, 12)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_freed_memory_is_reused_under_another_stream(is_recorded):
    values, side = torch.ones(2, device=accelerator()), torch.Stream(accelerator())
    main = torch.accelerator.current_stream(accelerator())
    side.wait_stream(main)
    with side:
        doubled = values * 2
    if is_recorded:
        values.record_stream(side)
    del values
    main.synchronize()
    with side:
        assert doubled.isfinite().all().item() == is_recorded
