"""Time a pipeline beside torch's own and on slow links, and measure its memory and what its codecs cost in loss."""

import argparse
import contextlib
import itertools
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import safetensors
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import covey
from benchmarks.learner import rate_factor
from benchmarks.memory import anonymous_bytes, polling
from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import call_all, serve
from benchmarks.systems import addresses_of, start_dht, workers
from covey.cli.demo.corpus import load_corpus
from covey.cli.demo.model import CONTEXT, ByteTransformer, windows_of

WIDTH, BATCH_SIZE, WARM_UP = 1024, 64, 2
EIGHT, FOUR = covey.BlockwiseQuantization(), covey.Blockwise4BitQuantization()
CODECS = {
    "none": None,
    "8 bits": EIGHT,
    "8 bits forward, 4 back": covey.RoleAdaptiveCompression(activation=EIGHT, gradient=FOUR),
    "4 bits": FOUR,
}


class Asleep(nn.Linear):
    """It sleeps as a processor does while a GPU computes: a third of its time forward, and the rest backward."""

    def __init__(self, seconds):
        super().__init__(16, 16)
        self.seconds = seconds

    def forward(self, values):
        time.sleep(self.seconds / 3)
        outputs = super().forward(values)
        outputs.register_hook(lambda _: time.sleep(2 * self.seconds / 3))
        return outputs


def layers(stage, width=WIDTH, count=4):
    torch.manual_seed(stage)
    return nn.Sequential(*(part for _ in range(count) for part in (nn.Linear(width, width), nn.Tanh())))


def batch(*shape):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return inputs, inputs.sin()


def checksum(module):
    return sum(weight.double().square().sum().item() for weight in module.parameters())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5)


class Worker:
    def join(self, initial_peers=()):
        self.dht = start_dht("covey", initial_peers)
        return addresses_of(self.dht)

    def connect(self, rank, ranks, file):
        self.stage, self.count = rank, ranks
        if file:
            dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=ranks)

    def covey_steps(self, run_id, microbatches, steps):
        inputs, targets = batch(microbatches, BATCH_SIZE, WIDTH)
        stages = [lambda: layers(self.stage)] * self.count
        return self._time(run_id, stages, list(zip(inputs, targets, strict=True)), microbatches * BATCH_SIZE, steps)

    def torch_steps(self, run_id, microbatches, steps):
        inputs, targets = (part.flatten(0, 1) for part in batch(microbatches, BATCH_SIZE, WIDTH))
        module, ends = layers(self.stage), []
        stage = PipelineStage(module, self.stage, self.count, torch.device("cpu"))
        schedule, optimizer = Schedule1F1B(stage, microbatches, nn.functional.mse_loss), sgd(module.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            schedule.step(*[inputs] * (self.stage == 0), target=targets if self.stage == self.count - 1 else None)
            optimizer.step()
            ends.append(time.perf_counter())
        return statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP:])), checksum(module)

    def sleepy_steps(self, run_id, seconds, values, microbatches, steps):
        stages = [lambda: Asleep(seconds)] * self.count
        inputs, _ = batch(1, values // 16, 16)
        options = {"loss": lambda outputs, _: outputs.square().mean()}
        return self._time(run_id, stages, [(inputs, None)], microbatches, steps, **options)

    def _time(self, run_id, stages, batches, samples, steps, **options):
        options = {"loss": nn.functional.mse_loss, "optimizer": sgd, "target_batch_size": samples} | options
        with self._pipeline(run_id, stages, steps, **options) as pipeline:
            ends = []
            pipeline.add_epoch_callback(lambda *_: ends.append(time.perf_counter()))
            pipeline.fit(batches)
        return statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP:])), checksum(pipeline.module)

    def large(self, run_id, folder, steps, output):
        stages = [lambda: layers(self.stage, 2048, 8)] * self.count
        options = {"loss": nn.functional.mse_loss, "target_batch_size": 16, "shutdown_timeout": 30}
        with self._pipeline(
            run_id, stages, steps, optimizer=lambda own: torch.optim.AdamW(own, 1e-5), **options
        ) as own:
            epochs = []
            own.add_epoch_callback(lambda previous, epoch: epochs.append(epoch))
            own.resume(Path(folder) / str(self.stage), keep=2)
            own.fit([batch(8, 2048)])
            if output and self.stage == 0:
                own.export(output)
        return epochs, checksum(own.module)

    def language(self, run_id, codec, seed, steps):
        torch.manual_seed(seed)
        corpus, model, sent = load_corpus(None), ByteTransformer(), self.dht.node.host.bytes_sent
        windows, held_out = windows_of(corpus.training), windows_of(corpus.held_out)[::CONTEXT].long()
        chosen = (windows[torch.randint(len(windows), (32,))].long() for _ in itertools.count())
        options = {
            "loss": lambda logits, targets: nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
            "optimizer": lambda own: torch.optim.AdamW(own, 0.01, (0.9, 0.98), weight_decay=0.05, fused=True),
            "scheduler": lambda own: torch.optim.lr_scheduler.LambdaLR(own, lambda step: rate_factor(step, steps)),
            "activation_compression": CODECS[codec],
        }
        stages = [lambda: model.stages()[self.stage]] * 2
        with self._pipeline(run_id, stages, steps, target_batch_size=64, **options) as pipeline:
            pipeline.fit((own[:, :-1], own[:, 1:]) for own in chosen)
            sent = self.dht.node.host.bytes_sent - sent
            return pipeline.evaluate([(held_out[:, :-1], held_out[:, 1:])]), sent

    def _pipeline(self, run_id, stages, steps, **options):
        return covey.Pipeline(dht=self.dht, run_id=run_id, stages=stages, stage=self.stage, max_epochs=steps, **options)


@contextlib.contextmanager
def stages_in_processes(count, network=None, file=None):
    with workers("benchmarks.pipeline", "covey", count, network) as children:
        call_all(children[1:], "join", initial_peers=children[0].call("join"))
        for rank, child in enumerate(children):
            child.begin("connect", rank=rank, ranks=count, file=file)
        for child in children:
            child.hear()
        yield children


def step():
    for count in (2, 4):
        with tempfile.TemporaryDirectory() as folder, stages_in_processes(count, file=f"{folder}/store") as children:
            times = {"covey": [], "torch": []}
            for _ in range(3):
                results = {
                    system: call_all(
                        children, f"{system}_steps", run_id=secrets.token_hex(4), microbatches=16, steps=10
                    )
                    for system in times
                }
                for system, own in results.items():
                    times[system].append(own[0][0])
                found, expected = ([checksum for _, checksum in own] for own in results.values())
                torch.testing.assert_close(found, expected, rtol=1e-7, atol=0)
        ours, theirs = map(statistics.median, times.values())
        print(f"{count} stages on loopback: covey {ours:.3f} s, torch {theirs:.3f} s, {ours / theirs:.2f}x", flush=True)


def links(seconds=0.1, mbit=100):
    """A microbatch's activations and their gradients together take half of its computing to send."""
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}.")
    values = round(seconds / 4 * mbit * 1e6 / 32)
    with Namespaces(4) as network:
        for host in range(4):
            network.set_rate(host, mbit)
            network.add_delay(host, 12.5)
        with stages_in_processes(4, network) as children:
            for microbatches in (16, 32, 64):
                case = {"seconds": seconds, "values": values, "microbatches": microbatches, "steps": WARM_UP + 3}
                [(epoch, _), *_] = call_all(children, "sleepy_steps", run_id=secrets.token_hex(4), **case)
                print(
                    f"{microbatches} batches in an epoch: peers compute {microbatches * seconds / epoch:.1%}",
                    flush=True,
                )


def memory(count=8):
    peaks, parameters = [0], count * 8 * 2049 * 2048
    with tempfile.TemporaryDirectory() as folder:
        for steps, output in [(1, None), (2, f"{folder}/model.safetensors")]:
            with stages_in_processes(count) as children:
                with polling(lambda: peaks.append(max(map(anonymous_bytes, children))), 0.02):
                    case = {"run_id": "large", "folder": folder, "steps": steps, "output": output}
                    epochs, checksums = zip(*call_all(children, "large", **case), strict=True)
                assert all(own == list(range(1, steps + 1)) for own in epochs), epochs
        with safetensors.safe_open(output, "pt") as file:
            exported = sum(file.get_tensor(name).double().square().sum().item() for name in file.keys())  # noqa: SIM118
    torch.testing.assert_close(exported, sum(checksums))
    print(
        f"{parameters / 1e6:.0f} million parameters take {4 * parameters / 1e9:.2f} GB, and "
        f"{16 * parameters / 1e9:.2f} GB to train. Training, resuming and exporting, "
        f"{count} peers held at most {max(peaks) / 1e9:.2f} GB each"
    )


def codecs(steps=400):
    usual = None
    with stages_in_processes(2) as children:
        for codec in CODECS:
            runs = [
                call_all(children, "language", run_id=secrets.token_hex(4), codec=codec, seed=seed, steps=steps)
                for seed in (1, 2, 3)
            ]
            loss, sent = statistics.mean(own[0][0] for own in runs), statistics.mean(a[1] + b[1] for a, b in runs)
            usual = usual or (loss, sent)
            print(
                f"{codec}: loss {loss:.3f}, {loss / usual[0] - 1:+.2%}, {usual[1] / sent:.2f}x fewer bytes", flush=True
            )


def main():
    parts = {part.__name__: part for part in (step, links, memory, codecs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--worker", help="internal")
    arguments = parser.parse_args()
    if arguments.worker:
        serve(Worker())
    for name in arguments.parts:
        parts[name]()


if __name__ == "__main__":
    main()
