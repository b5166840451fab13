"""Peers in real processes, against one plain Trainer."""

import functools
import itertools

import pytest
import torch

import covey
from tests.cluster.ranks import free_port
from tests.integrations.transformers_nursery import PATIENCE, forked, forking, in_processes
from tests.optim.helpers import assert_identical

SMALL = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
LARGE = {"per_device_train_batch_size": 5}


def train_together(kit, *sizes, kind="causal", arguments=None, prepare=lambda peer, index: None, **options):
    def train(index, own):
        peer = (kit.Seq2SeqPeer if kind == "seq2seq" else kit.Peer)(
            kind, own | (arguments or {}), min_group_size=2, peer_seed=index, **options
        )
        prepare(peer, index)
        return peer.run()

    return in_processes(*(functools.partial(train, index, own) for index, own in enumerate(sizes)))


def assert_equals_plain_trainer(kit, peers, kind="causal", tolerance=1e-4, **arguments):
    plain = kit.train_plainly(peers, kind, **arguments)
    start, expected, found = (
        torch.cat([weight.flatten() for weight in weights.values()])
        for weights in (kit.make_model(kind).state_dict(), plain.model.state_dict(), peers[0][0].weights)
    )
    assert (error := (found - expected).norm() / (expected - start).norm()) < tolerance, error
    assert_identical(*(rank.weights for ranks in peers for rank in ranks))
    return plain


@pytest.mark.parametrize("kind", ["causal", "lora", "seq2seq", "classifier"])
@forked
def test_two_unequal_peers_equal_one_trainer(kit, kind):
    first, second = train_together(kit, SMALL, LARGE, kind=kind)
    plain = assert_equals_plain_trainer(kit, [[first], [second]], kind)
    for logs in (first.logs, second.logs):
        assert [(log["step"], log.get("learning_rate")) for log in logs] == [
            (log["step"], log.get("learning_rate")) for log in plain.state.log_history
        ]


@forked
def test_the_swarms_gradient_is_clipped_and_not_each_batch(kit):
    first, second = train_together(kit, SMALL, LARGE, arguments={"max_grad_norm": 0.1}, offload_optimizer=True)
    plain = assert_equals_plain_trainer(kit, [[first], [second]], max_grad_norm=0.1)
    assert min(log["grad_norm"] for log in plain.state.log_history[:-1]) > 0.1


@forked
def test_a_loss_function_divides_by_the_tokens_of_all_accumulated_batches(kit):
    def loss_of(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    first, second = train_together(kit, SMALL, LARGE, compute_loss_func=loss_of)
    assert_equals_plain_trainer(kit, [[first], [second]])


@forked
def test_a_batch_without_labels_counts_for_nothing(kit):
    rows = [row | {"labels": [-100] * kit.LENGTH} if index % 2 else row for index, row in enumerate(kit.make_rows())]
    first, second = train_together(kit, SMALL, SMALL, train_dataset=rows)
    assert_equals_plain_trainer(kit, [[first], [second]])
    assert all(0 < log["loss"] < 10 for log in first.logs[:-1])


@forked
def test_bf16_computes_in_16_bits_beside_a_peer_that_does_not(kit):
    def check_dtype(peer, index):
        def check(module, inputs, output):
            assert output.dtype == [torch.bfloat16, torch.float32][index]

        peer.model.lm_head.register_forward_hook(check)

    slow = {"learning_rate": 0.02}
    first, second = train_together(kit, SMALL | {"bf16": True}, LARGE, arguments=slow, prepare=check_dtype)
    assert_equals_plain_trainer(kit, [[first], [second]], tolerance=0.1, **slow)


@forked
def test_a_loss_scaler_unscales_each_batch_and_skips_those_that_overflow(kit):
    def scale(peer, index):
        """Accelerate makes a scaler only for fp16 on a GPU."""
        scaler = peer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024 << index)
        steps = itertools.count()

        def overflow_once(_):
            if next(steps) == 0:
                peer.model.lm_head.weight.grad[0, 0] = torch.inf

        def check(_):
            assert scaler.get_scale() == 512 << index

        peer.add_callback(kit.on(pre_optimizer_step=overflow_once, train_end=check))

    first, second = train_together(kit, SMALL, LARGE, prepare=scale)
    del first.batches[0][0], second.batches[0][0]
    assert_equals_plain_trainer(kit, [[first], [second]])


@forked
def test_the_ranks_of_ddp_are_one_peer(kit):
    port = free_port()

    def train(rank):
        if rank is not None:
            kit.become_rank(rank, port)
        own = LARGE if rank is None else SMALL | {"ddp_backend": "gloo", "save_strategy": "steps", "eval_steps": 2}
        own |= {} if rank is None else {"eval_strategy": "steps"}
        return kit.Peer(arguments=own, min_group_size=2, eval_dataset=kit.make_rows(count=4)).run()

    leader, follower, single = in_processes(*(functools.partial(train, rank) for rank in (0, 1, None)))
    assert leader.id == follower.id
    assert all(leader.rounds[epoch].keys() == {leader.id, single.id} for epoch in range(4))
    assert not torch.equal(leader.batches[0][0][0]["input_ids"], follower.batches[0][0][0]["input_ids"])
    assert_equals_plain_trainer(kit, [[leader, follower], [single]])


@forked
def test_peers_with_the_same_arguments_draw_other_data(kit):
    def first_batch(peer_seed, run_id):
        result = kit.Peer(arguments={"per_device_train_batch_size": 16}, peer_seed=peer_seed, run_id=run_id).run()
        return str(result.batches[0][0][0]["input_ids"].tolist())

    assert first_batch(None, "a") != first_batch(None, "b")
    assert first_batch(1, "c") == first_batch(1, "d") != first_batch(2, "e")


@forked
def test_a_late_peer_logs_evaluates_and_saves_at_the_swarms_steps(kit):
    is_under_way, has_joined = forking.Event(), forking.Event()
    arguments = {"max_steps": 11, "logging_steps": 4, "eval_steps": 4, "save_steps": 4}
    arguments |= {"eval_strategy": "steps", "save_strategy": "steps"}

    def train(name, **events):
        peer, steps = kit.Peer(arguments=arguments | {"output_dir": name}, eval_dataset=kit.make_rows(count=2)), []
        peer.add_callback(kit.on(**{event: functools.partial(f, peer) for event, f in events.items()}))
        peer.add_callback(kit.on(save=lambda state: steps.append(state.global_step)))
        return peer.run(), steps

    def await_the_other(peer, state):
        if state.global_step == 5:
            with peer.swarm.paused():
                is_under_way.set()
                assert has_joined.wait(PATIENCE)

    def late():
        assert is_under_way.wait(PATIENCE)
        return train("late", evaluate=lambda *_: has_joined.set())

    (first, first_saves), (second, saves) = in_processes(lambda: train("early", step_end=await_the_other), late)
    assert (first_saves[0], first_saves[-1], saves[0], saves[-1]) == (4, 11, 6, 11)
    assert [log["step"] for log in second.logs if "eval_loss" in log] == saves
    assert [log["step"] for log in second.logs if "learning_rate" in log] == saves
    assert second.logs[0]["learning_rate"] == pytest.approx(0.5 * (11 - 5) / (11 - 1))
    assert first.output.global_step == second.output.global_step == 11
    assert_identical(first.weights, second.weights)


@forked
def test_diloco_counts_inner_steps_and_evaluates_the_shared_weights(kit):
    def evaluate_between_rounds(peer, index):
        def evaluate(state):
            if peer.swarm.local_epoch == 0 and peer.swarm.local_progress.steps:
                peer.evaluate()

        peer.add_callback(kit.on(optimizer_step=evaluate))

    arguments = {"max_steps": 9, "warmup_steps": 0, "eval_on_start": True, "logging_steps": 2}
    options = {"strategy": covey.optim.DiLoCo(3), "target_batch_size": None, "eval_dataset": kit.make_rows(count=2)}
    first, second = train_together(kit, SMALL, LARGE, arguments=arguments, prepare=evaluate_between_rounds, **options)
    assert_identical(first.weights, second.weights)
    rates = {log["step"]: log["learning_rate"] for log in first.logs if "learning_rate" in log}
    assert rates == pytest.approx({3: 0.5, 6: 0.5 * 6 / 9, 9: 0.5 * 3 / 9})
    # The slower peer's first step may be the one that closes the round, and then it has evaluated only at the start.
    losses = [log["eval_loss"] for log in first.logs + second.logs if "eval_loss" in log]
    assert len(losses) > 2
    assert len(set(losses)) == 1
