"""Runs a test's body in two long-lived processes, since importing Lightning takes seconds."""

import contextlib
import functools
import importlib
import inspect
import os
import select
import sys
import traceback

import pytest

from benchmarks.process import Child, serve
from tests.cluster.ranks import LOOPBACK, PATIENCE, free_port

_workers, _exits = [], contextlib.ExitStack()


def on_both(body):
    """The body's first argument is `lightning_kit`. It must take `tmp_path` and its parameters as plain data."""

    @functools.wraps(body)
    def test(pytestconfig, **arguments):
        if not _workers:
            _start(pytestconfig)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_stop)  # The other worker may be waiting for the one that failed.
            _run(body, {name: str(value) if name == "tmp_path" else value for name, value in arguments.items()})
            on_failure.pop_all()

    kit, *others = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([kit.replace(name="pytestconfig"), *others])
    return test


def _start(config):
    config.add_cleanup(_stop)
    common = {**LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    for rank in "01":  # Two nodes, or the hierarchical algorithms would compress nothing.
        _workers.append(_exits.enter_context(Child("-m", __name__, env=common | {"RANK": rank, "NODE_RANK": rank})))


def _stop():
    _workers.clear()
    _exits.close()


def _run(body, arguments):
    for worker in _workers:
        worker.begin("run", module=body.__module__, name=body.__name__, arguments=arguments)
    awaited = {worker.stdout: worker for worker in _workers}
    while awaited:
        ready, _, _ = select.select(awaited, [], [], 2 * PATIENCE)
        assert ready, "the workers hang"
        for worker in map(awaited.pop, ready):
            failure = worker.hear()
            assert not failure, f"worker {_workers.index(worker)}:\n{failure}"


class Worker:
    def run(self, module, name, arguments):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                kit = importlib.import_module("tests.integrations.lightning_kit")
                if "tmp_path" in arguments:
                    arguments["tmp_path"] = os.path.join(arguments["tmp_path"], os.environ["RANK"])
                inspect.unwrap(getattr(importlib.import_module(module), name))(kit, **arguments)
        except (Exception, SystemExit, pytest.fail.Exception):
            return traceback.format_exc()
        return None


if __name__ == "__main__":
    serve(Worker())
