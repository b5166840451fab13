"""What tests in several packages share."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent


def eventually(condition, timeout=30.0):
    """Return once `condition()` is true. For state that offers no event to wait on."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.005)
    return result


def together(function, items):
    """Call `function` on every item at once, each on its own thread, and return the results in order."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class Child(subprocess.Popen):
    """A Python process that talks in JSON lines, and is killed at the end of its `with` block."""

    def __init__(self, *arguments, prefix=(), env=None):
        super().__init__(
            [*prefix, sys.executable, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        )

    def tell(self, message):
        print(json.dumps(message), file=self.stdin, flush=True)

    def hear(self):
        line = self.stdout.readline()
        assert line, f"the process ended with status {self.wait()}"
        return json.loads(line)

    def __exit__(self, *exc_info):
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            super().__exit__(*exc_info)
        self.wait()
