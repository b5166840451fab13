"""Followers and rollouts: how fast weights spread, the size of patches, what they cost, and the queue's speed."""

import argparse
import contextlib
import copy
import functools
import statistics
import sys
import time

import torch

import covey
from benchmarks.learner import bytes_sent
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import call_all, reset_peak_memory, resources, serve
from benchmarks.systems import addresses_of, start_dht, workers
from covey.cli.demo.corpus import load_corpus
from covey.compression.raw import hash_tensors

MBIT, FOLLOWERS, ITEM_BYTES = 100, 8, 100_000


def new_model(width, dtype="float32"):
    return torch.nn.Linear(width, width).to(getattr(torch, dtype))


class Peer:
    def join(self, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        return addresses_of(self.dht)

    def train(self, run_id, width, lr):
        self.model, optimizer = new_model(width), functools.partial(torch.optim.AdamW, lr=lr, fused=True)
        self.opt = covey.Optimizer(
            dht=self.dht, run_id=run_id, model=self.model, optimizer=optimizer, target_batch_size=1
        )

    def step(self, seconds=0.0, count=1):
        """A batch sleeps, as a processor does while a GPU computes. Return the mean time."""
        started = time.perf_counter()
        for _ in range(count):
            self.opt.zero_grad()
            self.model(torch.randn(self.model.in_features)).square().mean().backward()
            time.sleep(seconds)
            self.opt.step(batch_size=1)
        return (time.perf_counter() - started) / count

    def build(self, width, dtype="float32"):
        self.model = new_model(width, dtype)

    def follow(self, run_id, **options):
        self.follower = covey.Follower(self.dht, run_id, self.model, **options)
        self.follower.sync()

    def sync(self):
        return self.follower.sync()

    def leave(self):
        self.follower.shutdown()

    def digest(self, dtype="float32"):
        return hash_tensors(weight.to(getattr(torch, dtype)) for weight in self.model.parameters()).hex()

    def sent(self):
        return bytes_sent()

    def put(self, count):
        for number in range(count):
            self.follower.put({"number": number, "tokens": torch.zeros(ITEM_BYTES, dtype=torch.uint8)})

    def get(self, count):
        """Return the seconds from the first item to the last."""
        queue = self.opt.rollouts()
        seen, started = [queue.get()], time.perf_counter()
        seen += [queue.get() for _ in range(count - 1)]
        assert len({(each.worker, each.data["number"]) for each in seen}) == count
        return time.perf_counter() - started


@contextlib.contextmanager
def swarm_of(count, network=None):
    with workers("benchmarks.followers", "covey", count, network) as (trainer, *followers):
        call_all(followers, "join", initial_peers=trainer.call("join"))
        yield trainer, followers


def spreading(width=2236):
    with Namespaces(1 + FOLLOWERS) as network, swarm_of(1 + FOLLOWERS, network) as (trainer, followers):
        trainer.call("train", run_id="run", width=width, lr=0.01)
        call_all(followers, "build", width=width)
        call_all(followers, "follow", run_id="run")
        for host in range(1 + FOLLOWERS):
            network.set_rate(host, MBIT)
        results = []
        for _ in range(7):
            trainer.call("step")
            started, sent = time.perf_counter(), trainer.call("sent")
            call_all(followers, "sync")
            results.append((time.perf_counter() - started, (trainer.call("sent") - sent) / (4 * width * (width + 1))))
            assert set(call_all(followers, "digest")) == {trainer.call("digest")}
        seconds, copies = zip(*results, strict=True)
        print(
            f"20 MB reach {FOLLOWERS} followers in {statistics.median(seconds):.2f} s ({max(seconds):.2f} s at worst)"
        )
        print(
            f"The trainer sends {statistics.median(copies):.2f} copies ({max(copies):.2f} at worst), headers included"
        )


def patches(steps=8):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, corpus = "distilbert/distilgpt2", load_corpus(None).training.decode()
    model, tokens = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name)(corpus[:40_000], verbose=False).input_ids,
    )
    with covey.DHT(start=True) as home, covey.DHT(home.get_visible_maddrs(), start=True) as dht:
        optimizer, host, sizes = functools.partial(torch.optim.AdamW, lr=1e-6), dht.node.host, []
        opt = covey.Optimizer(dht=home, run_id="run", model=model, optimizer=optimizer, target_batch_size=1)
        follower = covey.Follower(dht, "run", copy.deepcopy(model).bfloat16())
        for batch in torch.tensor(tokens[: 256 * (steps + 1)]).view(-1, 2, 128):
            before, started = host.bytes_received + host.bytes_sent, time.perf_counter()
            follower.sync()
            sizes.append((host.bytes_received + host.bytes_sent - before, time.perf_counter() - started))
            pairs = zip(model.parameters(), follower.model.parameters(), strict=True)
            assert all(torch.equal(ours.bfloat16(), theirs) for ours, theirs in pairs)
            opt.zero_grad()
            model(batch, labels=batch).loss.backward()
            opt.step(batch_size=1)
    (snapshot, _), *rest = sizes
    ratios, seconds = [round(snapshot / nbytes) for nbytes, _ in rest], statistics.median(s for _, s in rest)
    print(f"distilgpt2 in bf16: a snapshot has {snapshot / 1e6:.0f} MB, and patches are {ratios} times smaller")
    print(f"Making, sending and applying one takes {seconds:.2f} s, in one process")


def cost(width=3162, seconds=0.5, turns=24):
    with swarm_of(1 + FOLLOWERS) as (trainer, followers):
        trainer.call("train", run_id="run", width=width, lr=1e-6)
        call_all(followers, "build", width=width, dtype="bfloat16")
        times = {False: [], True: []}
        for is_followed in [False, True] * turns:
            if is_followed:
                call_all(followers, "follow", run_id="run", prefetch=True)
            times[is_followed].append(trainer.call("step", seconds=seconds, count=6))
            if is_followed:
                call_all(followers, "sync")
                assert set(call_all(followers, "digest", dtype="bfloat16")) == {
                    trainer.call("digest", dtype="bfloat16")
                }
                call_all(followers, "leave")
        alone, followed = (statistics.fmean(own) for own in times.values())
        error = statistics.stdev(b - a for a, b in zip(*times.values(), strict=True)) / turns**0.5 / alone
        print(f"A step takes {alone:.3f} s, and {followed:.3f} s with {FOLLOWERS} followers")
        print(f"That is {followed / alone - 1:+.1%}, with a standard error of {error:.1%}")


def memory(width=12_000):
    with swarm_of(2) as (trainer, (follower,)):
        trainer.call("train", run_id="run", width=width, lr=1e-6)
        follower.call("build", width=width, dtype="bfloat16")
        before = resources(follower.pid)["mb"]
        reset_peak_memory(follower.pid)
        follower.call("follow", run_id="run", prefetch=True)
        for _ in range(6):
            trainer.call("step")
            follower.call("sync")
        added = (resources(follower.pid)["peak_mb"] - before) * 1e6 / (2 * width * (width + 1))
        print(f"Beyond its model of {2 * width**2 / 1e6:.0f} MB, a follower holds at most {added:.2f} copies")


def queue(count=300):
    for milliseconds, size in [(0, 1), (25, 1), (25, 3)]:
        with Namespaces(1 + size) as network:
            network.set_rate(0, MBIT)
            if milliseconds:
                network.add_delay(0, milliseconds)
            with swarm_of(1 + size, network) as (trainer, others):
                trainer.call("train", run_id="run", width=4, lr=0.01)
                call_all(others, "build", width=4)
                call_all(others, "follow", run_id="run")
                trainer.begin("get", count=3 * count)
                call_all(others, "put", count=3 * count // size)
                share = 8 * ITEM_BYTES * (3 * count - 1) / trainer.hear() / (MBIT * 1e6)
                print(
                    f"{size} workers and round trips of {2 * milliseconds} ms: the queue fills {share:.0%} of the link"
                )


def main():
    parts = {part.__name__: part for part in (spreading, queue, patches, cost, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        if name in ("spreading", "queue") and (reason := why_unavailable()):
            print(f"The benchmark of {name} {reason}.")
        else:
            parts[name]()


if __name__ == "__main__":
    serve(Peer()) if "--worker" in sys.argv else main()
