"""Subclasses of the Trainer, FSDP, epochs and special optimizers, each against the plain Trainer."""

import functools
import math
import os
from unittest import mock

import msgspec
import pytest
import schedulefree
import torch

import covey
from tests.cluster.ranks import free_port
from tests.integrations.test_transformers import LARGE, SMALL, assert_equals_plain_trainer, train_together
from tests.integrations.transformers_nursery import PATIENCE, forked, in_processes
from tests.optim.helpers import assert_identical

close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)


def one_row(kit, make, arguments=None, model=None, **options):
    """A peer or a plain Trainer whose weights depend on nothing but the number of steps."""
    rows = kit.make_rows(count=1)
    if make is kit.SwarmTrainer:
        options = {"run_id": "run", "initial_peers": kit.swarm, "target_batch_size": 1} | options
    arguments = kit.make_arguments(**{"learning_rate": 0.05, "warmup_steps": 0} | (arguments or {}))
    return make(model or kit.make_model(), arguments, train_dataset=rows, eval_dataset=rows, **options)


def logged(trainer, name):
    return [log[name] for log in trainer.state.log_history if name in log]


@forked
def test_trl_peers_equal_one_of_its_trainers(kit):
    import datasets
    import tokenizers
    import trl

    datasets.disable_progress_bars()
    vocabulary = {"<pad>": 0, "<end>": 1} | {str(n): n for n in range(2, kit.VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = kit.transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")
    rows = [
        {"prompt": f"{n} {n + 1} ", "chosen": f"{n + 2} " * (n % 4 + 1), "rejected": f"{n + 9} " * (n % 3 + 1)}
        for n in range(2, 12)
    ]
    common = {"output_dir": "out", "max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}
    common |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}

    def train(kind, rows, *, accumulation=1, **options):
        """Each step has all the rows."""
        is_dpo, base = kind == "DPO", getattr(trl, f"{kind}Trainer")
        sizes = {"per_device_train_batch_size": len(rows) // accumulation, "gradient_accumulation_steps": accumulation}
        trainer = (type("Peer", (kit.SwarmTrainer, base), {}) if options else base)(
            kit.make_model(),
            args=getattr(trl, f"{kind}Config")(**common, **sizes),
            train_dataset=datasets.Dataset.from_list(
                rows if is_dpo else [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
            ),
            processing_class=tokenizer,
            **options | ({"ref_model": kit.make_model()} if is_dpo else {}),
        )
        trainer.train()
        return trainer.model.state_dict(), sorted(trainer.swarm.last_round.values()) if options else None

    def peer(own, accumulation):
        options = {
            "initial_peers": kit.swarm,
            "target_batch_size": 1,
            "min_group_size": 2,
            "matchmaking_time": PATIENCE,
        }
        return [train(kind, own, accumulation=accumulation, run_id=kind, **options) for kind in ("SFT", "DPO")]

    first, second = in_processes(lambda: peer(rows[:6], 3), lambda: peer(rows[6:], 1))
    for kind, (weights, counts), (others, _), items in zip(
        ("SFT", "DPO"), first, second, ([14, 23], [4, 6]), strict=True
    ):
        assert counts == items  # The completions' tokens, and the pairs.
        assert_identical(weights, others)
        close(weights, train(kind, rows)[0])
        assert not torch.allclose(weights["lm_head.weight"], kit.make_model().lm_head.weight, atol=1e-3)

    def prompts_of_grpo(run_id):
        def reward(prompts, completions, **_):
            seen.extend(prompts)
            return [float(len(completion)) for completion in completions]

        sizes, seen = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, []
        arguments = trl.GRPOConfig(**common, **sizes, num_generations=2, max_completion_length=2)
        data = datasets.Dataset.from_list([{"prompt": str(n)} for n in range(2, 30)])
        options = {"train_dataset": data, "processing_class": tokenizer, "run_id": run_id, "target_batch_size": 8}
        trainer = type("Peer", (kit.SwarmTrainer, trl.GRPOTrainer), {})(kit.make_model(), reward, arguments, **options)
        trainer.train()
        assert (len(seen), list(trainer.swarm.last_round.values())) == (16, [8])
        return seen

    assert prompts_of_grpo("a") != prompts_of_grpo("b")


@forked
def test_the_ranks_of_fsdp_are_one_peer_and_resume(kit):
    port = free_port()
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}, "ddp_backend": "gloo", "max_grad_norm": 0.1}
    fsdp |= {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}

    def train(rank):
        options = {"min_group_size": 2, "eval_dataset": kit.make_rows(count=4)}
        if rank is None:
            return kit.Peer(arguments=LARGE | {"max_grad_norm": 0.1}, **options).run()
        kit.become_rank(rank, port)
        kit.allow_fsdp()
        result = (peer := kit.Peer(arguments=SMALL | fsdp, **options)).run()
        assert peer.model.lm_head.weight.to_local().shape[0] == kit.VOCABULARY // 2
        assert_identical(kit.Peer(arguments=SMALL | fsdp, **options).run(True).weights, result.weights)
        return result

    leader, follower, single = in_processes(*(functools.partial(train, rank) for rank in (0, 1, None)))
    assert_equals_plain_trainer(kit, [[leader, follower], [single]], max_grad_norm=0.1)


@forked
def test_epochs_are_passes_of_the_swarm_over_the_data(kit):
    arguments = {"max_steps": -1, "num_train_epochs": 2.5, "per_device_train_batch_size": 2}
    arguments |= {"logging_strategy": "epoch", "eval_strategy": "epoch", "save_strategy": "epoch"}
    rows = kit.make_rows("classifier", 1) * 8

    def train(make, folder, accumulation, **options):
        own, events = {"output_dir": folder, "gradient_accumulation_steps": accumulation}, []
        trainer = make(kit.make_model("classifier"), kit.make_arguments(**arguments | own), None, rows, rows, **options)
        trainer.add_callback(kit.on(epoch_begin=lambda _: events.append("("), epoch_end=lambda _: events.append(")")))
        trainer.model_accepts_loss_kwargs = False  # BERT accepts them, and does not divide by num_items_in_batch.
        trainer.train()
        logs = [[log["step"], log["epoch"], log.get("loss", log.get("eval_loss"))] for log in trainer.state.log_history]
        return (trainer.model.state_dict(), logs[:-1]), events, sorted(os.listdir(folder))

    found = train(kit.SwarmTrainer, "swarm", 1, run_id="run", target_batch_size=4)
    expected = train(kit.transformers.Trainer, "plain", 2)
    close(found[0], expected[0])
    assert found[1:] == expected[1:]

    rows, epochs = kit.make_rows(count=9), {"max_steps": -1, "num_train_epochs": 1}
    tokens = sum(label != -100 for row in rows for label in row["labels"][1:])
    assert kit.Peer(arguments=epochs, train_dataset=rows).train().global_step == math.ceil(tokens / 12)
    diloco = {"strategy": covey.optim.DiLoCo(3), "target_batch_size": None, "run_id": "diloco"}
    assert kit.Peer(arguments=epochs, train_dataset=rows, **diloco).train().global_step == 6  # It has five batches.
    with pytest.raises(ValueError, match="not a stream"):
        kit.Peer(arguments=epochs, train_dataset=torch.utils.data.ChainDataset([])).train()


@forked
def test_two_optimizers_follow_a_live_change_of_the_end(kit):
    def optimizers(model):
        inner = [weight for name, weight in model.named_parameters() if "proj" in name]
        rest = [weight for name, weight in model.named_parameters() if "proj" not in name]
        return [torch.optim.Muon(inner, 0.02), torch.optim.AdamW(rest, 0.01)]

    peer = one_row(kit, kit.SwarmTrainer, model=(model := kit.make_model()), optimizers=(optimizers(model), None))
    peer.add_callback(kit.on(step_end=lambda state: state.global_step == 1 and peer.swarm.change(max_epochs=6)))
    assert peer.train().global_step == peer.state.max_steps == 6

    factors = [1, 3 / 4, 2 / 4, 3 / 6, 2 / 6, 1 / 6]  # The second step's round carries the change.
    plain, batch = kit.make_model(), {name: torch.tensor([row]) for name, row in kit.make_rows(count=1)[0].items()}
    steppers = optimizers(plain)
    steppers += [torch.optim.lr_scheduler.LambdaLR(each, [*factors, 0].__getitem__) for each in steppers]
    for _ in factors:
        plain.zero_grad()
        plain(**batch).loss.backward()
        for each in steppers:
            each.step()
    close(model.state_dict(), plain.state_dict())


@forked
def test_a_finished_run_is_extended_as_a_plain_trainers_is(kit):
    weights = []
    for make in kit.SwarmTrainer, kit.transformers.Trainer:
        saving = {"save_strategy": "steps", "output_dir": make.__name__}
        one_row(kit, make, saving | {"max_steps": 2}).train()
        trainer = one_row(kit, make, saving | {"max_steps": 5})
        assert trainer.train(True).global_step == 5
        weights.append(trainer.model.state_dict())
    close(*weights)


@forked
def test_a_schedule_free_optimizer_evaluates_saves_and_ends_as_in_a_plain_trainer(kit):
    arguments = {"lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    options = {"optimizer_cls_and_kwargs": (schedulefree.SGDScheduleFree, {"lr": 0.1})}
    peer, plain = (one_row(kit, make, arguments, **options) for make in (kit.SwarmTrainer, kit.transformers.Trainer))
    plain.train(), peer.train()
    close(logged(peer, "eval_loss"), logged(plain, "eval_loss"))
    close(peer.model.state_dict(), plain.model.state_dict())
    close(kit.LlamaForCausalLM.from_pretrained("out/checkpoint-4").state_dict(), plain.model.state_dict())
    assert peer.evaluate()["eval_loss"] == logged(peer, "eval_loss")[-2]


@forked
def test_a_plateau_lowers_the_rate_as_in_a_plain_trainer(kit):
    arguments = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 2, "max_steps": 7}
    arguments["lr_scheduler_kwargs"] = {"mode": "max", "patience": 0, "factor": 0.5}
    peer = one_row(kit, kit.SwarmTrainer, arguments, ema_decay=0.5, strategy="auto")
    plain = one_row(kit, kit.transformers.Trainer, arguments)
    plain.train(), peer.train()
    assert logged(plain, "learning_rate") == pytest.approx([0.05] * 4 + [0.025] * 2 + [0.0125])
    close(peer.model.state_dict(), plain.model.state_dict())


@forked
def test_a_run_goes_on_when_it_has_chosen_local_steps(kit):
    def on_a_slow_link(choice, settings_for=covey.optim.config.settings_for):
        return settings_for(msgspec.structs.replace(choice, ratio=100.0))

    def check(peer, index):
        def has_switched(state):
            assert peer.swarm.strategy.takes_local_steps
            assert state.global_step == 30

        peer.add_callback(kit.on(train_end=has_switched))

    arguments = {"max_steps": 30, "learning_rate": 0.05, "eval_strategy": "steps", "eval_steps": 15}
    options = {"strategy": "auto", "eval_dataset": kit.make_rows(count=8), "prepare": check}
    with mock.patch("covey.optim.config.settings_for", on_a_slow_link):
        first, second = train_together(kit, LARGE, LARGE, arguments=arguments, **options)
    assert_identical(first.weights, second.weights)
    losses = [[log["eval_loss"] for log in peer.logs if "eval_loss" in log] for peer in (first, second)]
    assert losses[0][-1] == losses[1][-1] != losses[0][0]
