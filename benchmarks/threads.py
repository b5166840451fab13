"""What worker threads add on a fast link. Two peers share a process and its event loop, which leaves a core free."""

import argparse
import contextlib
import statistics
import time

import torch

import covey
from benchmarks.process import Child, call_all, serve

VALUES = 50_000_000


class Worker:
    def start(self):
        first = covey.DHT(start=True)
        self.dhts, self.tensors = [first, covey.DHT(first.get_visible_maddrs(), start=True)], torch.zeros(2, VALUES)
        self.averagers = [
            covey.DecentralizedAverager([tensor], dht, prefix="threads", target_group_size=2, start=True)
            for tensor, dht in zip(self.tensors, self.dhts, strict=True)
        ]

    def average(self):
        """Return the seconds of a round, and those for which it kept the loop's thread busy."""

        async def loop_time(*_):
            return time.thread_time()

        self.tensors[0], self.tensors[1] = 1, 3
        busy, start = self.dhts[0].run_coroutine(loop_time), time.perf_counter()
        for control in [averager.step(wait=False) for averager in self.averagers]:
            control.result()
        seconds, busy = time.perf_counter() - start, self.dhts[0].run_coroutine(loop_time) - busy
        assert self.tensors.min() == self.tensors.max() == 2
        return seconds, busy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--worker", action="store_true", help="internal")
    arguments = parser.parse_args()
    if arguments.worker:
        serve(Worker())
        return
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(Child("-m", __spec__.name, "--worker", env={"COVEY_IO_THREADS": str(count)}))
            for count in arguments.threads
        ]
        call_all(children, "start")
        rounds = [[child.call("average") for child in children] for _ in range(arguments.rounds + 1)]
    gigabits = 2 * VALUES * 32e-9
    for count, times in zip(arguments.threads, zip(*rounds[1:], strict=True), strict=True):
        seconds, busy = map(statistics.median, zip(*times, strict=True))
        print(f"{count} threads: {seconds:.3f} s, or {gigabits / seconds:.1f} Gbit/s; the loop works for {busy:.3f} s")


if __name__ == "__main__":
    main()
