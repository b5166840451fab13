"""A worker that comes out of torch while Python is ending would abort the process."""

from tests.support import Child

PROGRAM = """
import atexit, threading
atexit.register(print, "Python ends")  # The oldest handler runs last.

import torch
from covey.utils.concurrency import futures, runtime

def compute():
    has_begun.set()
    is_exiting.wait()
    for _ in range(200):
        torch.ones(1 << 20).sum()
    print("the job ends")

has_begun, is_exiting = threading.Event(), threading.Event()
atexit.register(is_exiting.set)
runtime._EXIT_SECONDS = 1e6
runtime.background_loop().call_soon_threadsafe(lambda: runtime.in_worker(threading.Event().wait, only_waits=True))
futures.on_worker(compute)
has_begun.wait()
"""


def test_an_exit_waits_for_a_job_that_computes_but_not_for_one_that_waits():
    with Child("-c", PROGRAM) as program:
        assert program.communicate()[0].splitlines() == ["the job ends", "Python ends"]
        assert program.returncode == 0
