"""Runs first in each process that a test starts. Walking torch's objects is half the cost of a short one."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
