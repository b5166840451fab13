"""Tiny models, a SwarmTrainer that records what it trained on, and the plain Trainer that it must equal."""

import collections
import gc
import itertools
import os
import random
import types

import peft
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType
from accelerate.utils import FullyShardedDataParallelPlugin
from transformers import (
    AlbertForPreTraining,
    AlbertTokenizer,
    BertForSequenceClassification,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    T5ForConditionalGeneration,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import covey.optim.site  # noqa: F401  # Each fork would load it again.
from covey.integrations.transformers import SwarmTrainer
from tests.cluster.ranks import LOOPBACK
from tests.integrations.transformers_nursery import PATIENCE

__all__ = ["AlbertForPreTraining", "AlbertTokenizer", "FullyShardedDataParallelPlugin"]

VOCABULARY, LENGTH = 32, 8

swarm = []  # The address of the running test's bootstrap node.

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
get_checkpoint_conversion_mapping("llama")  # Each fork that saves would compile its thousand patterns again.
gc.freeze()  # Collections in a fork would copy all that has been imported.


def make_model(kind="causal"):
    torch.manual_seed(0)
    shape = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "seq2seq":
        options = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        return T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **options)
        )
    if kind == "classifier":
        options = {"intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return BertForSequenceClassification(transformers.BertConfig(**shape, **options, initializer_range=0.3))
    if kind == "gpt2":
        return GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    model = LlamaForCausalLM(transformers.LlamaConfig(**shape, intermediate_size=8, initializer_range=0.3))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if kind == "lora" else model


def make_rows(kind="causal", count=64):
    """Their numbers of labels differ widely."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        tokens, kept = [rng.randrange(VOCABULARY) for _ in range(LENGTH)], rng.randint(2, LENGTH)
        labels = tokens[0] % 2 if kind == "classifier" else tokens[:kept] + [-100] * (LENGTH - kept)
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def make_arguments(kind="causal", **changes):
    """Unlike Adam, SGD shows a gradient of the wrong size."""
    defaults = {"output_dir": "out", "max_steps": 4, "optim": "sgd", "learning_rate": 0.5, "warmup_steps": 1}
    defaults |= {"per_device_train_batch_size": 2, "max_grad_norm": 0, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"use_cpu": True, "disable_tqdm": True}
    make = transformers.Seq2SeqTrainingArguments if kind == "seq2seq" else transformers.TrainingArguments
    return make(**defaults | changes)


def on(**events):
    """A callback whose methods get the Trainer's state."""
    callback = type("On_" + "_".join(events), (transformers.TrainerCallback,), {})()
    for event, function in events.items():
        setattr(callback, f"on_{event}", lambda args, state, control, f=function, **_: (f(state), None)[1])
    return callback


class Peer(SwarmTrainer):
    def __init__(self, kind="causal", arguments=None, **options):
        defaults = {"model": make_model(kind), "train_dataset": make_rows(kind), "initial_peers": swarm}
        defaults |= {"run_id": "run", "target_batch_size": 12, "matchmaking_time": PATIENCE}
        super().__init__(args=make_arguments(kind, **arguments or {}), **defaults | options)
        self.batches = collections.defaultdict(list)  # By epoch, a list for each of the Optimizer's steps.
        self.rounds, self._open, self._epoch = {}, [], 0
        self.add_callback(on(optimizer_step=self._record))

    def count_items(self, batch):
        if self._swarm:  # Before that, the data set is being counted.
            self._epoch = self.swarm.local_epoch
            self._open.append(dict(batch))
        return super().count_items(batch)

    def _record(self, _):
        self.batches[self._epoch].append(self._open)
        self.rounds[self.swarm.local_epoch - 1], self._open = self.swarm.last_round, []

    def run(self, *arguments):
        output = self.train(*arguments)
        rounds = {epoch: {str(id_): count for id_, count in counts.items()} for epoch, counts in self.rounds.items()}
        return types.SimpleNamespace(
            id=str(self.swarm.peer_id),
            batches=self.batches,
            rounds=rounds,
            weights=whole_weights(self.model),
            logs=self.state.log_history,
            output=output,
        )


class Seq2SeqPeer(Peer, Seq2SeqTrainer):
    pass


def become_rank(rank, port):
    """One of two, as torchrun would start it."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (LOOPBACK | variables).items()})


def allow_fsdp():
    """Accelerate shards only on accelerators, and torch also on the CPU."""
    initialize = AcceleratorState.__init__

    def as_on_a_gpu(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin

    AcceleratorState.__init__ = as_on_a_gpu


def whole_weights(model):
    return {name: getattr(weight, "full_tensor", weight.clone)() for name, weight in model.state_dict().items()}


def size_of(batch, kind):
    labels = batch["labels"]
    return len(labels) if kind == "classifier" else int((labels[:, kind != "seq2seq" :] != -100).sum())


def counted_batches(ranks, epoch, kind):
    """A peer's batches from before a common start was agreed are dropped, so the last ones are those that count."""
    steps, batches = list(zip(*(rank.batches[epoch] for rank in ranks), strict=True)), []
    while sum(size_of(batch, kind) for batch in batches) < ranks[0].rounds[epoch][ranks[0].id]:
        batches += itertools.chain(*steps.pop())
    assert sum(size_of(batch, kind) for batch in batches) == ranks[0].rounds[epoch][ranks[0].id]
    return batches


def train_plainly(peers, kind="causal", **arguments):
    """Give one Trainer, as one batch a step, all that the swarm counted. Each peer is a list of its ranks' results."""
    steps = []
    for epoch in range(make_arguments(**arguments).max_steps):
        batches = [batch for ranks in peers for batch in counted_batches(ranks, epoch, kind)]
        steps.append({name: torch.cat([batch[name] for batch in batches]) for name in batches[0]})
    order = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    trainer = transformers.Trainer(
        make_model(kind), make_arguments(**arguments, **order), lambda rows: rows[0], train_dataset=steps
    )
    trainer.model_accepts_loss_kwargs = False  # Older Trainers count the first token too, which nothing predicts.
    trainer.train()
    return trainer
