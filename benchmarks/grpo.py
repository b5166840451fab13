"""The GRPO example on two trainers and three workers, of which one is killed and one joins late."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

import covey
from benchmarks.process import Child
from covey.net import Invitation


def main():
    with contextlib.ExitStack() as stack:
        dht = stack.enter_context(covey.DHT(start=True, secret="a secret of this benchmark's own"))
        folder, invitation = Path(stack.enter_context(tempfile.TemporaryDirectory())), dht.get_invitation()

        def start(role, invitation, *more):
            command = "examples/grpo.py", role, "--initial_peers", invitation, *more
            return stack.enter_context(Child(*command, stderr=subprocess.DEVNULL))

        started, limited = time.monotonic(), Invitation.parse(invitation).for_followers()
        trainers = [start("train", invitation, "--output", folder / str(number)) for number in range(2)]
        workers = [start("work", limited) for _ in range(2)]
        with covey.Follower(dht, "grpo", wait_for_run=600) as watcher:
            dict(watcher.named_tensors(3))
            workers[0].kill()
            workers[0] = start("work", limited)
        for trainer in trainers:
            print(trainer.stdout.read(), end="")
        assert not any(process.wait() for process in [*trainers, *workers])
        exports = [safetensors.torch.load_file(path) for path in folder.glob("*/*.safetensors")]
        torch.testing.assert_close(*exports, rtol=0, atol=0)
        print(f"Both trainers have the same adapters, after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
