"""What a long run costs: LoRA's traffic and files, samples lost to churn, and a pre-emption of every peer."""

import argparse
import collections
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

import covey
from benchmarks import memory
from benchmarks.process import Child, call_all, serve
from benchmarks.systems import addresses_of, start_dht
from tests.optim.readers import Reader, one_pass_with_churn
from tests.support import together


def lora():
    import peft
    import transformers

    def join(run_id, inner_width, addresses):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, n_inner=inner_width))
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, task_type="CAUSAL_LM", fan_in_fan_out=True))
        dht = start_dht("covey", addresses)
        return model, covey.Optimizer(dht=dht, run_id=run_id, model=model, optimizer=memory.adam, target_batch_size=4)

    def train(peer):
        model, opt = peer
        while opt.local_epoch < 3:
            opt.zero_grad()
            model(tokens := torch.randint(1000, (1, 8)), labels=tokens).loss.backward()
            opt.step(batch_size=1)

    for inner_width in (3072, 30720):
        with start_dht("covey") as bootstrap, tempfile.TemporaryDirectory() as folder:
            peers = [join("lora", inner_width, addresses_of(bootstrap)) for _ in range(2)]
            together(train, peers)
            (model, opt), (_, joiner) = peers[0], join("lora", inner_width, addresses_of(bootstrap))
            joiner.load_state_from_peers()
            assert opt.fingerprint == peers[1][1].fingerprint == joiner.fingerprint
            opt.save_checkpoint(path := Path(folder, "checkpoint"))
            trained, total = model.get_nb_trainable_parameters()
            print(
                f"LoRA, {trained:,} of {total:,} parameters: a round sends {opt.last_report.bytes_sent:,} bytes, "
                f"a joiner receives {joiner.dht.node.host.bytes_received:,}, a checkpoint has {path.stat().st_size:,}"
            )


def churn(size=60_000):
    for name, options in {
        "default": {"target_batch_size": 480},
        "delayed": {"target_batch_size": 480, "delay_grad_averaging": True},
        "DiLoCo": {"strategy": covey.optim.DiLoCo(10)},
    }.items():
        with start_dht("covey") as bootstrap:

            def join(options=options, bootstrap=bootstrap):
                dht = start_dht("covey", addresses_of(bootstrap))
                return Reader(dht, torch.arange(size), 16, run_id="churn", **options)

            counts = collections.Counter(one_pass_with_churn(join)[:size])
        repeated, skipped = sum(counts.values()) - len(counts), size - len(counts)
        print(f"{name}: of a pass's {size:,} samples, {repeated / size:.2%} repeated and {skipped / size:.2%} skipped")


class Worker(memory.Worker):
    def resume(self, folder):
        self.opt.leave_on_signal()
        self.opt.resume(folder, every=1000)
        return self.opt.local_epoch

    def train_until_left(self):
        with contextlib.suppress(covey.optim.Left):
            self.train(10**6)
        return self.opt.local_progress.epoch + self.opt.local_progress.has_offered


def pre_emption(layers=24):
    @contextlib.contextmanager
    def started(mode, folder):
        with contextlib.ExitStack() as stack:
            peers = [stack.enter_context(Child("-m", "benchmarks.long_runs", "--worker")) for _ in range(3)]
            call_all(peers, "build", layers=layers)
            call_all(peers[1:], "join", mode=mode, initial_peers=peers[0].call("join", mode=mode))
            yield peers, max(peer.call("resume", folder=f"{folder}/{number}") for number, peer in enumerate(peers))

    for mode in ("default", "delayed", "DiLoCo"):
        with tempfile.TemporaryDirectory() as folder:
            with started(mode, folder) as (peers, _):
                call_all(peers, "train", epochs=2)
                for peer in peers:
                    peer.begin("train_until_left")
                time.sleep(3)
                signalled = time.perf_counter()
                for peer in peers:
                    peer.send_signal(signal.SIGTERM)
                reached, seconds = max(peer.hear() for peer in peers), time.perf_counter() - signalled
            with started(mode, folder) as (_, resumed):
                print(
                    f"{mode}: 3 peers of {layers * memory.WIDTH**2:,} parameters left within {seconds:.1f} s, "
                    f"with {reached} epochs computed, and resumed at epoch {resumed}"
                )


def main():
    cases = {case.__name__: case for case in (lora, churn, pre_emption)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    torch.set_num_threads(1)
    for case in parser.parse_args().cases:
        cases[case]()


if __name__ == "__main__":
    serve(Worker()) if "--worker" in sys.argv else main()
