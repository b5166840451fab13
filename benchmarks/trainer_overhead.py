"""What a SwarmTrainer costs over a bare loop around `covey.Optimizer`, and what a plain Trainer does.

All train the same small Llama on the same batch, taking turns. The peers are alone in their runs, so that no wait for
others hides the cost.
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time

import torch
import transformers

import covey
from benchmarks.systems import start_dht
from covey.integrations.transformers import SwarmTrainer

BATCH_SIZE, LENGTH, BATCHES_PER_STEP = 4, 64, 4
RATE, TOKENS_PER_BATCH = 1e-3, BATCH_SIZE * (LENGTH - 1)
ROWS = [{"input_ids": list(range(LENGTH)), "labels": list(range(LENGTH))}] * 1024


def make_model():
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, use_cache=False, **shape))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def train_bare(model, steps, stopwatch, **swarm):
    loader = torch.utils.data.DataLoader(ROWS, BATCH_SIZE, shuffle=True, collate_fn=transformers.default_data_collator)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    with covey.Optimizer(
        model=model, optimizer=make_optimizer(model), max_grad_norm=1.0, max_epochs=steps, **swarm
    ) as opt:
        while not opt.finished:
            epoch = opt.local_epoch
            opt.zero_grad()
            model(**next(batches)).loss.backward()
            opt.step(batch_size=TOKENS_PER_BATCH)
            if opt.local_epoch != epoch:
                stopwatch.on_step_end()


def train_with(kind, model, steps, stopwatch, accumulation, **swarm):
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            gradient_accumulation_steps=accumulation,
            lr_scheduler_type="constant",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        optimizers = make_optimizer(model), None
        trainer = kind(model, arguments, train_dataset=ROWS, optimizers=optimizers, callbacks=[stopwatch], **swarm)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def measure(system, dht, turn, steps):
    """Return the seconds of a batch, for each step but the first and the last, and the final weights."""
    model, stopwatch = make_model(), Stopwatch()
    swarm = {"dht": dht, "run_id": f"{system}{turn}", "target_batch_size": BATCHES_PER_STEP * TOKENS_PER_BATCH}
    if system == "Optimizer":
        train_bare(model, steps, stopwatch, **swarm)
    elif system == "SwarmTrainer":
        train_with(SwarmTrainer, model, steps, stopwatch, 1, **swarm)
    else:
        train_with(transformers.Trainer, model, steps, stopwatch, BATCHES_PER_STEP)
    return [(b - a) / BATCHES_PER_STEP for a, b in itertools.pairwise(stopwatch.times[:-1])], model.state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("covey").setLevel(logging.WARNING)

    systems = ["Optimizer", "SwarmTrainer", "Trainer"]
    times, weights = {system: [] for system in systems}, {}
    with start_dht("covey") as dht:
        for turn in range(arguments.turns):
            for system in systems[turn % 3 :] + systems[: turn % 3]:
                seconds, weights[system] = measure(system, dht, turn, arguments.steps)
                times[system] += seconds
            for system in systems:
                torch.testing.assert_close(weights[system], weights["Optimizer"], rtol=0, atol=RATE / 2)

    print(f"A batch of {BATCH_SIZE} x {LENGTH} tokens, {BATCHES_PER_STEP} batches a step; all reach the same weights")
    medians = {system: statistics.median(own) for system, own in times.items()}
    for system, median in medians.items():
        print(f"  {system:12} {median * 1e3:7.2f} ms  {median / medians['Optimizer'] - 1:+6.1%}")


if __name__ == "__main__":
    main()
