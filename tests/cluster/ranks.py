"""Running a test's body on real ranks, each a new process."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import secrets
import socket
import sys
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from covey import cluster
from tests.accelerator import standin
from tests.accelerator.standin import collectives

PATIENCE = 60
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "MASTER_ADDR": "127.0.0.1"}

_context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_context.set_forkserver_preload(["tests.cluster.preload"])


def free_port():
    """Below those that the system hands out, since another test's server may get one of those at any moment."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(12_000))) as server,
        ):
            return server.getsockname()[1]


def on_ranks(*layouts, **options):
    """Make a test run on every rank, once for each layout: a number of ranks, or a tuple of the nodes' sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(layout, **arguments):
            run(layout, body, **options, **arguments)

        own = inspect.Parameter("layout", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([own, *inspect.signature(body).parameters.values()])
        return pytest.mark.parametrize("layout", layouts, ids=str)(test)

    return decorate


def on_accelerators(*layouts, **options):
    """Like `on_ranks`, with an accelerator for each rank: real ones, or the stand-in's. See `own_device`."""
    return lambda body: pytest.mark.accelerator(on_ranks(*layouts, accelerated=True, **options)(body))


def run(layout, body, *, lost=(), **options):
    """Return what `body` returns on each rank, but for those that are meant to be `lost`."""
    with launched(layout, body, **options) as pipes:
        results = {}
        while awaited := [pipe for rank, pipe in enumerate(pipes) if rank not in (*results, *lost)]:
            for pipe in wait(awaited):
                failure, results[pipes.index(pipe)] = pipe.recv()
                assert not failure, f"rank {pipes.index(pipe)}:\n{failure}"
    return [results[rank] for rank in sorted(results)]


@contextlib.contextmanager
def launched(layout, body, *, starts=True, store=None, accelerated=False, **arguments):
    """Yield the pipes on which the ranks will report, and kill them afterwards. We serve the store."""
    if sys.platform == "win32":
        pytest.skip("clusters are not tested on Windows")
    if not hasattr(dist.ProcessGroup, "get_group_store"):
        pytest.skip("clusters need a newer torch")
    sizes = (1,) * layout if isinstance(layout, int) else layout
    if accelerated and torch.accelerator.device_count() < sum(sizes):
        pytest.skip(f"needs {sum(sizes)} accelerators")
    device_type = torch.accelerator.current_accelerator().type if accelerated else "cpu"
    store = store or dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    common = {**LOOPBACK, "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True, "WORLD_SIZE": sum(sizes)}
    places = [(node, local, size) for node, size in enumerate(sizes) for local in range(size)]
    processes, pipes = [], []
    try:
        for rank, (node, local, size) in enumerate(places):
            variables = common | {"RANK": rank, "GROUP_RANK": node, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": size}
            ours, theirs = _context.Pipe()
            job = theirs, variables, body.__module__, body.__name__, starts, device_type, arguments
            processes.append(_context.Process(target=_be_a_rank, args=job))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _be_a_rank(pipe, variables, module, name, starts, device_type, arguments):
    os.environ.update({key: str(value) for key, value in variables.items()})
    try:
        if device_type == standin.NAME:
            standin.install()
            collectives.register()
        if device_type != "cpu":
            torch.accelerator.set_device_index(variables["RANK"])
        if starts:
            cluster.init_process_group(timeout=PATIENCE)
        pipe.send((None, inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)))
    except (Exception, pytest.fail.Exception):
        pipe.send((traceback.format_exc(), None))
    wait([pipe])  # Until the others are done too, or the test has been killed.


def rank():
    return cluster.get_rank()


def own_device():
    """In a rank that was launched as `accelerated`, where it is also the current device."""
    return torch.device(torch.accelerator.current_accelerator().type, int(os.environ["RANK"]))


def assert_communicators_took_turns():
    """No collective so far could have run beside another communicator's. Only the stand-in can tell."""
    assert not standin.is_installed() or collectives.overlaps() == 0


def ranks():
    return range(cluster.get_world_size())


def everyones(value):
    """Through torch alone."""
    values = [None for _ in ranks()]
    dist.all_gather_object(values, value)
    return values
