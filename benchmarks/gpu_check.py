"""Run the device tests and the main benchmarks on this machine's accelerator, and write a report for a bug report.

Each part has a time limit, so that the whole ends within ten minutes even if something hangs.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import covey
from benchmarks.process import ROOT
from tests.accelerator import standin

LAST_LINES = 120


def parts(on_standin):
    """Each one's title, arguments to Python, and limit in seconds."""
    tests = ["-m", "pytest", "-m", "accelerator", "--quiet", "--tb=short", "--maxfail=10", "--timeout=90"]
    speed = ["-m", "benchmarks.device_speed"]
    return [
        ("Device tests", [*tests, "--standin"] if on_standin else tests, 420),
        ("Speed", [*speed, "--standin", "--width=64"] if on_standin else speed, 150),
    ]


def describe_machine():
    module = torch.get_device_module(kind := torch.accelerator.current_accelerator())
    name_of = getattr(module, "get_device_name", lambda index: kind.type)
    names = ", ".join(map(name_of, range(torch.accelerator.device_count())))
    versions = f"covey {covey.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    return f"{versions}, on {platform.platform()} with {os.cpu_count()} cores.\n\nDevices: {names}."


def run(arguments, limit):
    """Return what went wrong, if anything, and the end of the output, without the paths that name the user."""
    with tempfile.TemporaryFile() as file:  # A pipe would stay open in processes that a hung test has started.
        environment = os.environ | {"PYTHONUTF8": "1"}
        options = {"cwd": ROOT, "env": environment, "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], **options)
        try:
            code = process.wait(limit)
            failure = code and f"failed with exit code {code}"
        except subprocess.TimeoutExpired:
            failure = f"was stopped after {limit} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            process.wait()
        file.seek(0)
        output = "\n".join(file.read().decode(errors="replace").splitlines()[-LAST_LINES:])
    return failure, output.replace(str(ROOT), ".").replace(str(Path.home()), "~")


def write_report(path, parts):
    """Return whether all parts passed. The file is written after each, so that Ctrl-C loses little."""
    report, failures = f"# covey's GPU check\n\n{describe_machine()}\n", []
    for title, arguments, limit in parts:
        print(f"{title}, for at most {limit} s...", flush=True)
        start = time.monotonic()
        failure, output = run(arguments, limit)
        failures.append(failure)
        report += (
            f"\n## {title}\n\nIt {failure or f'passed in {time.monotonic() - start:.0f} s'}.\n\n````\n{output}\n````\n"
        )
        path.write_text(report, encoding="utf-8")
    return not any(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--standin", action="store_true", help="only to check this program; its times mean nothing")
    arguments = parser.parse_args()
    if arguments.standin:
        standin.install()
    if not torch.accelerator.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no accelerator. Check the driver, and install a build of torch for your "
            "GPU into .venv, as https://pytorch.org/get-started/ describes"
        )
    has_passed = write_report(arguments.output, parts(arguments.standin))
    print(f"{'All passed' if has_passed else 'Something failed'}. The report is in {arguments.output}.")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
