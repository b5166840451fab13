"""`covey demo --pipeline`: the demo's transformer in two stages of two peers each, of which one is killed."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import covey
from covey.cli.demo.corpus import Corpus
from covey.cli.demo.errors import DemoError
from covey.cli.demo.model import CONTEXT, ByteTransformer, hash_weights, windows_of

_BATCH_SIZE, _BATCHES_PER_EPOCH, _HELD_OUT_BATCHES = 16, 4, 8
_LINE_SECONDS, _STALL_SECONDS = 3.0, 120.0


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _pairs(windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return windows[:, :-1].long(), windows[:, 1:].long()


def _be_a_peer(addresses: list[str], secret: str, stage: int, corpus: Corpus, parent: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    torch.set_num_threads(1)
    torch.seed()
    windows, held_out = windows_of(corpus.training), windows_of(corpus.held_out)[::CONTEXT]
    batches = (_pairs(windows[torch.randint(len(windows), (_BATCH_SIZE,))]) for _ in itertools.count())
    with covey.DHT(addresses, secret=secret, start=True) as dht:
        pipeline = covey.Pipeline(
            dht=dht,
            run_id="demo",
            stages=[lambda: ByteTransformer().stages()[0], lambda: ByteTransformer().stages()[1]],
            stage=stage,
            loss=_loss,
            optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.005, (0.9, 0.98)),
            target_batch_size=_BATCHES_PER_EPOCH * _BATCH_SIZE,
        )

        def report(previous: int, epoch: int) -> None:
            parent.send(("epoch", epoch, pipeline.last_loss))
            if parent.poll() and parent.recv():
                loss = pipeline.evaluate(map(_pairs, torch.split(held_out, _BATCH_SIZE)[:_HELD_OUT_BATCHES]))
                parent.send(("held out", pipeline.local_epoch, loss))
                pipeline.finish()

        threading.Thread(target=_end_with_the_parent, args=(dht,), daemon=True).start()
        pipeline.add_epoch_callback(report)
        with pipeline:
            pipeline.fit(batches)
        parent.send(("weights", pipeline.local_epoch, hash_weights(pipeline.module)))


def _end_with_the_parent(dht: covey.DHT) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        dht.shutdown()


class _Peers:
    def __init__(self, stack: contextlib.ExitStack, corpus: Corpus) -> None:
        self._stack, self._corpus, self._secret = stack, corpus, secrets.token_hex(16)
        self._dht = stack.enter_context(covey.DHT(secret=self._secret, start=True))
        self.processes: dict[str, Any] = {}
        self.pipes: dict[str, Any] = {}

    def start(self, name: str, stage: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipes[name], theirs = context.Pipe()
        arguments = list(map(str, self._dht.get_visible_maddrs())), self._secret, stage, self._corpus, theirs
        self.processes[name] = process = context.Process(target=_be_a_peer, args=arguments)
        process.start()
        theirs.close()
        self._stack.callback(process.join)
        self._stack.callback(process.kill)

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        del self.pipes[name]

    def news(self) -> Iterator[tuple[str, str, int, Any]]:
        """Until all have sent their last."""
        while self.pipes:
            if not (ready := multiprocessing.connection.wait(self.pipes.values(), _STALL_SECONDS)):
                raise DemoError(f"no peer has spoken for {_STALL_SECONDS:.0f} s; is this machine overloaded?")
            name = next(name for name, pipe in self.pipes.items() if pipe is ready[0])
            try:
                kind, epoch, value = self.pipes[name].recv()
            except EOFError:
                raise DemoError(f"{name} has failed") from None
            if kind == "weights":
                del self.pipes[name]
            yield name, kind, epoch, value


def pipeline_demo(corpus: Corpus, seconds: float) -> bool:
    """Return whether each stage's replicas end with identical weights."""
    stages = {"front 1": 0, "front 2": 0, "back 1": 1, "back 2": 1}
    seen, weights = set[str](), dict[str, str]()
    ends_at, printed_at, killed_at = time.monotonic() + seconds, 0.0, 0.0
    print("Starting two peers for the front half of a small transformer, and two for the back half.", flush=True)
    with contextlib.ExitStack() as stack:
        peers = _Peers(stack, corpus)
        for name, stage in stages.items():
            peers.start(name, stage)
        for name, kind, epoch, value in peers.news():
            now, lines = time.monotonic(), []
            if kind == "weights":
                weights[name] = value
                lines.append(f"{name} ends at epoch {epoch} with weights {value[:16]}")
            elif kind == "held out":
                lines.append(f"The held-out loss, through both stages, is {value:.3f}.")
            elif name == "back 3" and name not in seen:
                lines.append(f"back 3 has downloaded its stage, and trains from epoch {epoch}.")
            elif now >= printed_at + _LINE_SECONDS and value == value:  # A joiner has no loss yet.
                lines, printed_at = [f"epoch {epoch:5}  loss {value:.3f}"], now
            seen.add(name)
            if not killed_at and len(seen) == len(stages) and now >= ends_at - seconds / 2:
                peers.kill("back 2")
                peers.start("back 3", 1)
                lines, killed_at = (
                    [*lines, f"Killed back 2 at epoch {epoch}. The others go on, and back 3 starts."],
                    now,
                )
            if "back 3" in seen and now >= ends_at:
                peers.pipes["front 1"].send(True)
                ends_at = float("inf")
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
    are_identical = weights["front 1"] == weights["front 2"] and weights["back 1"] == weights["back 3"]
    print("Each stage's replicas have identical weights." if are_identical else "The replicas' weights differ.")
    return are_identical
