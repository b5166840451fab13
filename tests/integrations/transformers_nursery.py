"""Runs tests in forks of one process that has imported Transformers, which takes seconds.

A fork also starts without Accelerate's process-wide state, and may fork peers of its own.
"""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import sys
import traceback
from multiprocessing.connection import wait

import pytest

from benchmarks.process import Child, serve

PATIENCE = 120  # Only a failing test waits this long.
KIT = "tests.integrations.transformers_kit"

forking = multiprocessing.get_context("fork")


def forked(body):
    """The test runs in an empty folder. Its first argument is the kit, whose `swarm` has a bootstrap node."""

    @functools.wraps(body)
    def test(swarm, tmp_path, **arguments):
        job = {"module": body.__module__, "name": body.__name__, "arguments": arguments}
        nursery, is_in_step = _nursery(), False
        try:
            failure = nursery.call("run", **job, folder=str(tmp_path), address=str(swarm().get_visible_maddrs()[0]))
            is_in_step = True
        finally:
            if not is_in_step:
                _nursery.cache_clear()
                nursery.__exit__(None, None, None)
        if failure:
            pytest.fail(failure, pytrace=False)

    _, *own = inspect.signature(body).parameters
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ["swarm", "tmp_path", *own]])
    return test


def in_processes(*functions):
    """Call them at once, each in a fork, and return their results. This process must have no threads yet."""
    processes, pipes, results = [], [], {}
    try:
        for function in functions:
            ours, theirs = forking.Pipe()
            processes.append(forking.Process(target=_report, args=(function, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        while awaited := [pipe for pipe in pipes if pipe not in results]:
            for pipe in wait(awaited):
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert not failure, f"process {pipes.index(pipe)}:\n{failure}"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[pipe] for pipe in pipes]


def _report(function, pipe):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The nursery's answers travel there.
    try:
        outcome = None, function()
    except (Exception, SystemExit, pytest.fail.Exception):
        outcome = traceback.format_exc(), None
    pipe.send_bytes(pickle.dumps(outcome))  # `send` would share tensors with a process that is about to end.
    wait([pipe], PATIENCE)  # Other ranks may still need this one.


@functools.cache
def _nursery():
    child = Child("-m", __name__, env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"})
    atexit.register(child.__exit__, None, None, None)
    return child


class Nursery:
    def run(self, module, name, arguments, folder, address):
        kit, body = importlib.import_module(KIT), inspect.unwrap(getattr(importlib.import_module(module), name))

        def run():
            os.chdir(folder)
            kit.swarm[:] = [address]
            body(kit, **arguments)

        try:
            in_processes(run)
        except (AssertionError, EOFError) as error:
            return str(error) or "the test's process died"
        return None


if __name__ == "__main__":
    serve(Nursery())
