"""examples/albert, with a tiny model. Where the text matters, it has the real tokenizer."""

import functools
import importlib
import json
import random
import runpy
import statistics
import string
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cluster.ranks import free_port
from tests.integrations.transformers_nursery import PATIENCE, forked, forking, in_processes
from tests.optim.helpers import assert_identical
from tests.support import ROOT, pretrained

EXAMPLE = ROOT / "examples/albert"
SHAPE = {"embedding_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.fixture
def tokenizer():
    return pretrained("albert/albert-base-v2", ["*.json"])


def script(name):
    sys.path.insert(0, str(EXAMPLE))
    return importlib.import_module(name)


def logbook(days=40):
    rng, birds = random.Random(0), ["quail", "partridges", "grouse", "plovers"]
    return [f"We saw {rng.choice(birds)} by the\ncafé. Then the {rng.choice(birds)} flew off." for _ in range(days)]


def prepare(tokenizer, *source):
    """Return all that it wrote about the text."""
    script("prepare").main([*source, "--tokenizer", tokenizer, "--length", "24"])
    return np.load("albert-data/pairs.npy").tolist(), np.fromfile("albert-data/tokens.bin", np.int32).tolist()


def prepare_logbook(tokenizer, **saving):
    Path("log.txt").write_text("\n\n".join(logbook()), **{"encoding": "utf-8"} | saving)
    return prepare(tokenizer, "--text", "log.txt")


def prepare_small_logbook(kit):
    """The real tokenizer's 30,000 pieces take most of a tiny model's time."""
    pieces = ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]", "\u2581", ".", *string.ascii_lowercase]
    kit.AlbertTokenizer([(piece, 0.0) for piece in pieces]).save_pretrained("letters")
    prepare_logbook("letters")


def prepare_run(prepare_data):
    """In a process of its own, since tokenising starts threads."""
    in_processes(prepare_data)
    Path("tiny.json").write_text(json.dumps(SHAPE | {"num_hidden_layers": 1, "max_position_embeddings": 24}))


def make_trainer(kit, name, *more):
    words = ["--initial_peers", *kit.swarm, "--config", "tiny.json", "--output_dir", name, "--peer_name", name]
    words += ["--per_device_train_batch_size", 2, "--target_batch_size", 6, "--learning_rate", 0.1]
    words += ["--warmup_steps", 2, "--use_cpu", "--disable_tqdm", True, *more]
    return script("train").make_trainer(list(map(str, words)))


def test_lamb_follows_the_papers_formula():
    generator, (rate, beta1, beta2, eps, decay) = np.random.default_rng(0), (0.1, 0.8, 0.9, 1e-3, 0.2)
    starts = [generator.normal(size=(3, 2)), np.zeros(4)]
    weights = [torch.tensor(start, requires_grad=True) for start in starts]
    unused = torch.ones(1, requires_grad=True)
    optimizer = runpy.run_path(str(EXAMPLE / "lamb.py"))["Lamb"]([*weights, unused], rate, (beta1, beta2), eps, decay)
    expected = [(start, 0, 0) for start in starts]
    for t in range(1, 6):
        for index, (x, m, v) in enumerate(expected):
            g = generator.normal(size=x.shape)
            weights[index].grad = torch.tensor(g)
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            u = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps) + decay * x
            expected[index] = x - rate * (np.linalg.norm(x) / np.linalg.norm(u) if x.any() else 1) * u, m, v
        optimizer.step()
        torch.testing.assert_close(weights, [torch.tensor(x) for x, _, _ in expected], rtol=1e-12, atol=1e-12)
    assert unused.item() == 1


@forked
def test_text_gives_the_same_pairs_however_it_was_saved(kit, tokenizer):
    plain = prepare_logbook(tokenizer)
    assert prepare_logbook(tokenizer, encoding="utf-8-sig", newline="\r\n") == plain
    assert prepare_logbook(tokenizer, encoding="utf-16", newline="\r\n") == plain
    assert prepare_logbook(tokenizer, encoding="utf-16-le") == plain
    with pytest.raises(SystemExit, match=r"cannot read log\.txt as UTF-8 or UTF-16"):
        prepare_logbook(tokenizer, encoding="cp1252")

    Path("hub").mkdir()
    Path("hub/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in [*logbook(), "", None]))
    importlib.import_module("datasets").config.HF_DATASETS_CACHE = Path("cache")
    assert prepare(tokenizer, "--dataset", "hub") == plain
    with pytest.raises(SystemExit, match="no text in a column 'body'"):
        prepare(tokenizer, "--dataset", "hub", "--column", "body")


@forked
def test_a_pair_is_two_passages_in_their_order_or_swapped(kit, tokenizer):
    Path("a.txt").write_text('A heading\n \nHe said "stop." She ran\nhome.\n\n' + "word " * 40, encoding="utf-8")
    prepare(tokenizer, "--text", "a.txt")
    tokenizer = kit.AlbertTokenizer.from_pretrained("albert-data")
    pairs = script("prepare").Pairs(Path("albert-data"), tokenizer)
    assert [len(pairs[index]["input_ids"]) for index in range(1, len(pairs))] == [3 + 21, 3 + 19]

    random.seed(0)
    readings = {pair["sentence_order_label"]: pair for pair in (pairs[0] for _ in range(20))}
    for label, passages in enumerate([('He said "stop."', "She ran home."), ("She ran home.", 'He said "stop."')]):
        expected = tokenizer(*passages, return_token_type_ids=True, return_attention_mask=False)
        assert readings[label] == {**expected, "sentence_order_label": label}


@forked
def test_two_ranks_and_a_client_train_one_model_and_the_loss_falls(kit, tokenizer):
    prepare_run(functools.partial(prepare_logbook, tokenizer))
    port, site_joined, all_joined = free_port(), forking.Event(), forking.Barrier(3)

    def train(rank):
        if rank is not None:
            kit.become_rank(rank, port)
        name, *own = ["client", "--client_mode"] if rank is None else ["site", "--ddp_backend", "gloo"]
        trainer, groups = make_trainer(kit, name, "--max_steps", 20, *own), []

        def await_the_others(state):
            if not groups:
                site_joined.set()
                all_joined.wait(PATIENCE)

        trainer.add_callback(
            kit.on(step_begin=await_the_others, step_end=lambda _: groups.append(len(trainer.swarm.last_round)))
        )
        assert rank is not None or site_joined.wait(PATIENCE)  # Nobody can dial a client that came first.
        script("train").train(trainer)
        return trainer.model.state_dict(), trainer.state.log_history, max(groups)

    weights, logs, groups = zip(*in_processes(*(functools.partial(train, rank) for rank in (0, 1, None))), strict=True)
    assert groups == (2, 2, 2)
    assert_identical(
        *weights, *(kit.AlbertForPreTraining.from_pretrained(name).state_dict() for name in ("site", "client"))
    )
    losses = [log["loss"] for log in logs[0] if "loss" in log]
    assert statistics.mean(losses[-3:]) < losses[0] - 0.5


@pytest.mark.parametrize(("peers", "spoilt", "rolls_back"), [(1, 1, True), (2, 1, False), (2, 2, True)])
@forked
def test_a_run_recovers_from_broken_weights(kit, peers, spoilt, rolls_back):
    prepare_run(functools.partial(prepare_small_logbook, kit))
    all_joined = forking.Barrier(peers)

    def train(index):
        trainer, waits = make_trainer(kit, f"peer{index}", "--max_steps", 9, "--save_steps", 2), [all_joined]

        def spoil(optimizer, *_):
            """As a diverging update does, in the copies that the optimizer steps."""
            weight = optimizer.param_groups[0]["params"][0]
            if index < spoilt and optimizer.state[weight]["step"] == 5 and not trainer.swarm.generation:
                weight.data.fill_(torch.nan)

        def begin(_):
            if waits:
                trainer.swarm.opt.register_step_post_hook(spoil)
                waits.pop().wait(PATIENCE)

        trainer.add_callback(kit.on(step_begin=begin))
        script("train").train(trainer)
        return trainer.model.state_dict(), trainer.state.global_step, trainer.swarm.generation

    weights, steps, generations = zip(*in_processes(*(functools.partial(train, i) for i in range(peers))), strict=True)
    assert set(steps) == {9}
    assert {generation > 0 for generation in generations} == {rolls_back}
    assert_identical(*weights)
    assert all(weight.isfinite().all() for weight in weights[0].values())
