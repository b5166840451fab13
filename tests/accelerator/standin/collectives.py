"""`sccl`, the stand-in's backend for torch.distributed. It behaves as NCCL may, by its documentation.

A call queues a kernel on its communicator's stream, behind the caller's current stream, and `wait()` makes the current
stream wait for that. A communicator's first call blocks the host until all its ranks have made it. Tags are ignored, so
the sends and receives of a pair match in order. A device runs one such kernel at a time, so ranks deadlock if they use
two communicators in different orders. A kernel that fails or times out ends the process, as torch's watchdog does.
"""

import ctypes
import datetime
import uuid

import torch
import torch.distributed as dist

from tests.accelerator import standin

NAME = "sccl"


class ProcessGroupSCCL:
    """Made as torch's `ProcessGroupNCCL` is."""

    Options = object

    def __new__(cls, store, rank, size, options):
        return _backend(store, rank, size, datetime.timedelta(minutes=1))


def register():
    dist.Backend.register_backend(NAME, _backend, devices=[standin.NAME])
    dist.ProcessGroupSCCL = ProcessGroupSCCL


def overlaps():
    """How many kernels no stream had to run after the one before, of another communicator. NCCL forbids that."""
    return standin.install().standin_overlaps()


def communicators():
    """How many this process has made, and neither shut down nor aborted."""
    return standin.install().standin_communicators()


def _backend(store, rank, size, timeout):
    """gloo moves the bytes. A group carries it to C++, and the result back, which spares compiling any bindings."""
    name = store.compare_set("name", "", f"/standin-{uuid.uuid4().hex}")
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroupGloo(store, rank, size, timeout)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    milliseconds = ctypes.c_int64(timeout // datetime.timedelta(milliseconds=1))
    standin.install().standin_add_backend(ctypes.c_void_p(group._id()), name, milliseconds)
    return group._get_backend(torch.device(standin.NAME))
