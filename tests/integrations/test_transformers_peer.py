"""One SwarmTrainer: its checkpoints, its recovery and its refusals."""

import contextlib
import functools
import importlib
import math
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch

import covey
from covey.errors import CheckpointError, MissingExtraError, NonFiniteError
from tests.integrations.transformers_nursery import forked
from tests.optim.helpers import assert_identical

ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 6, "save_strategy": "steps", "save_steps": 2}


def make_peer(kit, kind="causal", arguments=None, **options):
    """Its data is one row, so that its weights depend on nothing but the number of steps."""
    rows = kit.make_rows(count=1)
    return kit.Peer(kind, ADAM | (arguments or {}), train_dataset=rows, **{"target_batch_size": 1} | options)


def at_step(kit, step, action):
    """Only the first time."""
    actions = [action]
    return kit.on(step_end=lambda state: state.global_step == step and actions and actions.pop()())


def spoil(peer):
    """The next step leaves NaN, so that no copy of the weights is sound."""

    def fill(*_):
        peer.model.lm_head.weight.data.fill_(torch.nan)
        hook.remove()

    hook = peer.swarm.opt.register_step_post_hook(fill)


@pytest.mark.parametrize("kind", ["causal", "lora"])
@forked
def test_a_resumed_run_equals_an_unbroken_one(kit, kind):
    whole = make_peer(kit, kind).run()
    resumed = make_peer(kit, kind, {"output_dir": "resumed"}, run_id="again").run("out/checkpoint-2")
    assert min(resumed.batches) == 2
    assert resumed.logs[:-1] == whole.logs[:-1]
    assert_identical(whole.weights, resumed.weights)


@forked
def test_sigterm_saves_and_leaves(kit):
    peer, handler = make_peer(kit, leave_on_signal=True), signal.getsignal(signal.SIGTERM)
    peer.add_callback(at_step(kit, 3, lambda: signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(covey.optim.Left):
        peer.train()
    assert signal.getsignal(signal.SIGTERM) == handler
    Path("out/checkpoint-5").mkdir()  # As a kill during a save leaves it.
    resumed = make_peer(kit).run(True)
    assert min(resumed.batches) == 3
    assert_identical(make_peer(kit, run_id="unbroken").run().weights, resumed.weights)


@forked
def test_a_callback_stops_this_peer_and_finish_stops_the_run(kit):
    peer = make_peer(kit)
    peer.add_callback(at_step(kit, 2, lambda: setattr(peer.control, "should_training_stop", True)))
    assert peer.train().global_step == 2
    assert not peer.swarm.finished

    peer = make_peer(kit)
    peer.add_callback(at_step(kit, 3, lambda: peer.swarm.finish()))
    assert peer.train(resume_from_checkpoint=True).global_step == 3
    assert peer.last_checkpoint() == "out/checkpoint-3"
    with pytest.raises(RuntimeError, match="trains once"):
        peer.train()


@pytest.mark.parametrize("scales", [False, True])
@forked
def test_broken_weights_are_not_saved_and_are_rolled_back(kit, scales):
    peer = make_peer(kit, max_rollbacks=1)
    peer.accelerator.scaler = torch.amp.GradScaler("cpu") if scales else None
    peer.add_callback(at_step(kit, 3, functools.partial(spoil, peer)))
    result = peer.run()
    assert [log["step"] for log in result.logs[:-1]] == [1, 2, 3, 4, 3, 4, 5, 6]
    assert peer.swarm.generation == 1
    assert_identical(make_peer(kit, run_id="unbroken").run().weights, result.weights)


@forked
def test_weights_that_a_callback_has_spoilt_are_restored(kit):
    peer = make_peer(kit)
    peer.add_callback(at_step(kit, 3, lambda: peer.model.lm_head.weight.data.fill_(torch.nan)))
    result = peer.run()
    assert (peer.swarm.local_epoch, peer.swarm.generation) == (6, 0)
    assert all(weight.isfinite().all() for weight in peer.model.parameters())
    assert all(math.isfinite(log["loss"]) for log in result.logs[:-1])


@forked
def test_broken_weights_raise_unless_rollbacks_are_allowed(kit):
    peer = make_peer(kit)
    peer.add_callback(at_step(kit, 3, functools.partial(spoil, peer)))
    with pytest.raises(NonFiniteError):
        peer.train()
    assert not peer.swarm.is_alive()


@forked
def test_losses_are_logged_and_published_as_means_over_tokens(kit):
    rows, published = kit.make_rows(count=3), []
    arguments = {"learning_rate": 0.0, "max_steps": 2, "per_device_train_batch_size": 1}
    arguments |= {"gradient_accumulation_steps": 3, "include_num_input_tokens_seen": "all"}
    peer = kit.Peer(arguments=arguments, train_dataset=rows, target_batch_size=1)
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    loss = pytest.approx(peer.model(**batch).loss.item())

    def listen(_):
        peer.swarm.publish_metrics = lambda **metrics: published.append(metrics)

    peer.add_callback(kit.on(step_begin=listen))
    result = peer.run()
    assert published == [{"loss": loss, "weight": kit.size_of(batch, "causal")}] * 2
    assert [log["loss"] for log in result.logs[:-1]] == [loss, loss]
    assert result.output.training_loss == result.output.metrics["train_loss"] == result.logs[-1]["train_loss"] == loss
    assert peer.state.num_input_tokens_seen == 2 * 3 * kit.LENGTH
    assert peer.state.total_flos == 2 * peer.floating_point_ops(batch)


@pytest.mark.parametrize("mask", [False, True])
@forked
def test_padding_is_counted_as_a_plain_trainer_does(kit, mask):
    row = {"input_ids": [5, 6, 7, 7], "labels": [5, 6, 7, 7]} | ({"attention_mask": [1, 1, 1, 0]} if mask else {})
    arguments = {"max_steps": 2, "include_num_input_tokens_seen": "non_padding"}
    peer = kit.Peer(arguments=arguments, train_dataset=[row], target_batch_size=1)
    plain = kit.transformers.Trainer(kit.make_model(), kit.make_arguments(**arguments), train_dataset=[row])
    for trainer in peer, plain:
        trainer.processing_class = mock.Mock(pad_token_id=7)
        trainer.train()
    assert peer.state.num_input_tokens_seen == plain.state.num_input_tokens_seen == (6 if mask else 4)


@forked
def test_a_release_is_judged_by_its_members(kit):
    private, trainer = covey.integrations.transformers.private, kit.transformers.Trainer

    def load(version, **methods):
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(private.RELEASES.package, "__version__", version))
            for name, method in methods.items():
                patches.enter_context(mock.patch.object(trainer, name, method))
            importlib.reload(covey.integrations.transformers)

    def with_an_option(self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, new=None): ...

    load("5.999.0.dev0")
    load("5.999.0", _maybe_log_save_evaluate=with_an_option)
    load("5.3.0", _save_checkpoint=lambda *_: None, training_step=lambda *_: None)  # As other packages wrap them.
    for number, methods, fault in [
        ("5.2.0", {}, "it is too old"),
        ("6.0.0rc1", {}, "it is a new major release"),
        ("5.999.0", {"_run_epoch": None}, "it has no method Trainer._run_epoch"),
        ("5.999.0", {"_run_epoch": lambda self, loader: None}, "Trainer._run_epoch takes (loader), and covey needs"),
        ("5.999.0", {"_save_optimizer_and_scheduler": lambda self, output_dir, new: None}, "takes (output_dir, new)"),
        ("5.999.0", {"_inner_training_loop": lambda self: None}, "it no longer calls Trainer._run_epoch"),
    ]:
        with pytest.raises(MissingExtraError) as caught:
            load(number, **methods)
        for part in f"transformers {number}: ", fault, 'Run: pip install "transformers==5.27.*"':
            assert part in str(caught.value)


@forked
def test_a_trainer_that_behaves_otherwise_is_refused_before_it_trains(kit):
    trainer, start = kit.transformers.Trainer, kit.make_model().state_dict()
    step, values, epoch = trainer.training_step, trainer.set_initial_training_values, trainer._run_epoch

    def ignores_the_divisor(self, *arguments):
        self.current_gradient_accumulation_steps = self.args.gradient_accumulation_steps
        return step(self, *arguments)

    for owner, name, method, fault in [
        (trainer, "training_step", ignores_the_divisor, "scales the loss in another way"),
        (trainer, "training_step", lambda self, model, *_: model.config, "a trial of Trainer.training_step has failed"),
        (trainer, "set_initial_training_values", lambda *given: (*values(*given)[:-1], 99), "returns other values"),
        (kit.Peer, "_run_epoch", epoch, "does not call Trainer._run_epoch"),
    ]:
        peer = kit.Peer()
        with mock.patch.object(owner, name, method), pytest.raises(MissingExtraError, match=fault):
            peer.train()
        assert_identical(start, peer.model.state_dict())


@pytest.mark.skipif(version("transformers").startswith("5.3."), reason="that release does not track it")
@forked
def test_the_best_checkpoint_is_tracked(kit):
    arguments = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "best", "metric_for_best_model": "loss"}
    peer = make_peer(kit, arguments=arguments, eval_dataset=kit.make_rows(count=1))
    peer.train()
    assert peer.state.best_model_checkpoint == "out/checkpoint-6"


@forked
def test_a_batch_counts_what_its_loss_is_the_mean_over(kit):
    labels = torch.tensor([[1, 2, 3, -100], [-100, 2, 3, 4]])

    def count(kind, weigh_by=None, **batch):
        return kit.SwarmTrainer.count_items(kit.Peer(kind, weigh_by=weigh_by), {"input_ids": labels} | batch)

    assert [count(kind, labels=labels) for kind in ("causal", "gpt2", "lora", "seq2seq")] == [5, 5, 5, 6]
    assert count("causal", labels=labels, shift_labels=labels) == 6
    assert count("causal", "samples", labels=labels) == count("classifier", labels=labels.float()) == 2
    with pytest.raises(ValueError, match="no labels"):
        count("causal", "tokens")


@forked
def test_what_cannot_work_is_refused(kit):
    for arguments in [
        {"num_train_epochs": 0, "max_steps": -1},
        {"optim": "lomo"},
        {"load_best_model_at_end": True},
        {"auto_find_batch_size": True},
        {"enable_jit_checkpoint": True},
    ]:
        with pytest.raises(ValueError, match=f"cannot train with .*{next(iter(arguments))}"):
            kit.Peer(arguments=arguments)
    with pytest.raises(ValueError, match="multiple of the strategy's 3"):
        kit.Peer(strategy=covey.optim.DiLoCo(3))
    for option in ("max_grad_norm", "reuse_grad_buffers", "optimizer"):
        with pytest.raises(TypeError, match=f"takes no {option}"):
            kit.Peer(**{option: 1})
    with pytest.raises(ValueError, match="gives no batch"):
        kit.Peer(arguments={"per_device_train_batch_size": 99, "dataloader_drop_last": True}).train()

    with pytest.raises(ValueError, match="are all labels -100"):
        kit.Peer(train_dataset=[{"input_ids": [1, 2], "labels": [1, -100]}] * 100).train()

    arguments = kit.make_arguments()
    arguments.deepspeed = "config.json"  # Its constructor would need DeepSpeed.
    with pytest.raises(ValueError, match="DeepSpeed"):
        kit.SwarmTrainer(kit.make_model(), arguments, run_id="run")

    make_peer(kit, arguments={"save_only_model": True}, run_id="weights").train()
    with pytest.raises(CheckpointError, match="save_only_model"):
        make_peer(kit).train(resume_from_checkpoint=True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "covey.integrations.transformers", raising=False)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[transformers\]'"):
        importlib.import_module("covey.integrations.transformers")
