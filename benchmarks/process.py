"""Peers as real processes, driven through JSON lines."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).parent.parent


class Child(subprocess.Popen):
    """A Python process with one torch thread. It is killed, with any that it started, at the end of its block."""

    def __init__(self, *arguments, prefix=(), env=None, stderr=None):
        super().__init__(
            [*prefix, sys.executable, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
            process_group=0,
        )

    def tell(self, message):
        print(json.dumps(message), file=self.stdin, flush=True)

    def hear(self):
        line = self.stdout.readline()
        assert line, f"the process ended with status {self.wait()}"
        return json.loads(line)

    def begin(self, method, **arguments):
        """Call a method of the object that the process passed to `serve`. Its result comes by `hear`."""
        self.tell([method, arguments])

    def call(self, method, **arguments):
        self.begin(method, **arguments)
        return self.hear()

    def __exit__(self, *exc_info):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self.kill() if sys.platform == "win32" else os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):  # Its input is a broken pipe.
            super().__exit__(*exc_info)
        self.wait()


def call_all(children, method, **arguments):
    for child in children:
        child.begin(method, **arguments)
    return [child.hear() for child in children]


def say(message):
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def serve(worker):
    """In the child: answer calls until the parent closes the pipe."""
    try:
        for line in sys.stdin:
            method, arguments = json.loads(line)
            say(getattr(worker, method)(**arguments))
    except Exception:
        traceback.print_exc()
    if sys.platform != "win32" and os.getpgrp() == os.getpid():  # Hivemind's helper processes would outlive this one.
        os.killpg(0, signal.SIGKILL)


def resources(pid="self"):
    """Megabytes in use now and at the peak, threads and descriptors, from Linux's /proc."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    megabytes = {
        name: int(status[field].split()[0]) * 1024 / 1e6 for name, field in [("mb", "VmRSS"), ("peak_mb", "VmHWM")]
    }
    return {**megabytes, "threads": int(status["Threads"]), "descriptors": len(os.listdir(f"/proc/{pid}/fd"))}


def reset_peak_memory(pid="self"):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
