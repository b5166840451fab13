"""Followers of real runs on loopback, against the trainers' own models."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import covey
from covey.errors import CheckpointError, MismatchError, StateError, UnknownRunError
from covey.follow import blocks, layout, publisher
from covey.follow.files import keep_current
from covey.follow.messages import Piece
from tests.accelerator.devices import accelerator, on_accelerator
from tests.cli.test_runs import at, run
from tests.optim.helpers import Peer, assert_identical, mlp, train, weights_of
from tests.optim.recipes import half_frozen
from tests.optim.runs import METHODS, Member, net, start
from tests.optim.runs import train as train_members
from tests.pipeline import kit
from tests.support import eventually, together

gentle = functools.partial(torch.optim.AdamW, lr=1e-6)


def wide(seed=0, dtype=torch.float32):
    """Of 16 blocks in bf16."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1000), nn.Linear(1000, 1)).to(dtype)


def rounded(model, dtype):
    return weights_of(copy.deepcopy(model).to(dtype))


def bytes_in(host, work):
    before = host.bytes_received
    work()
    return host.bytes_received - before


@pytest.mark.parametrize("name", METHODS)
def test_it_has_the_agreed_weights_of_every_mode(swarm, tmp_path, name):
    members = start(swarm, METHODS[name], (3, 4))
    follower = covey.Follower(swarm(), "run", net(1))
    for epoch in (1, 2):
        train_members(members, epoch)
        assert follower.sync() == follower.epoch == epoch
        (path,) = members[0].opt.export(tmp_path / f"{epoch}.safetensors")
        assert_identical(safetensors.torch.load_file(path), weights_of(follower.model))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_it_has_the_weights_and_buffers_rounded_to_its_dtypes(swarm, dtype):
    trainer, model = Peer(swarm(), mlp(norm=True, dtype=torch.float32)), mlp(1, norm=True, dtype=dtype)
    model[-1].float()
    trainer.train_until(2)
    assert covey.Follower(swarm(), "run", model).sync() == 2
    expected = {name: own.to(model.state_dict()[name].dtype) for name, own in weights_of(trainer.model).items()}
    assert_identical(expected, weights_of(model))


def test_small_steps_travel_as_patches_and_a_follower_far_behind_gets_a_snapshot(swarm):
    trainer = Peer(swarm(), wide(), optimizer=gentle, target_batch_size=4)
    follower = covey.Follower(dht := swarm(), "run", wide(1, torch.bfloat16))
    snapshot = bytes_in(dht.node.host, follower.sync)
    assert snapshot > 2_000_000
    for epoch, share in [(1, 1 / 20), (3, 1 / 10)]:
        trainer.train_until(epoch)
        assert bytes_in(dht.node.host, follower.sync) < snapshot * share
        assert_identical(rounded(trainer.model, torch.bfloat16), weights_of(follower.model))
    trainer.opt.change(lr=0.01)
    trainer.train_until(6)
    assert snapshot * 0.9 < bytes_in(dht.node.host, follower.sync) < snapshot * 1.1
    assert_identical(rounded(trainer.model, torch.bfloat16), weights_of(follower.model))


def test_followers_feed_each_other_also_those_that_cannot_be_dialled(swarm):
    trainer = Peer(swarm(), wide(), target_batch_size=4)
    followers = [covey.Follower(swarm(client_mode=n > 3), "run", wide(1), prefetch=True) for n in range(6)]
    together(covey.Follower.sync, followers)
    host = trainer.opt.dht.node.host
    before = host.bytes_sent
    trainer.train_until(1)
    for follower in followers:
        eventually(lambda follower=follower: follower.sync(wait=False) == 1)
        assert_identical(weights_of(trainer.model), weights_of(follower.model))
    assert host.bytes_sent - before < 3 * 4_200_000  # A stalled machine makes it repeat some.


def test_a_trainer_that_nobody_follows_copies_nothing(swarm, monkeypatch):
    copies = []
    monkeypatch.setattr(layout, "Spool", lambda nbytes, spool=layout.Spool: copies.append(nbytes) or spool(nbytes))
    trainer = Peer(swarm())
    trainer.train_until(2)
    assert not copies
    with covey.Follower(swarm(), "run", mlp(1)) as follower:
        trainer.train_until(5)
        follower.sync()
    with covey.Follower(follower.dht, "run", mlp(1)) as follower:
        assert follower.sync() == 5
    trainer.train_until(7)
    assert len(copies) == 2
    eventually(lambda: not trainer.opt.local_progress.is_followed)


def test_only_what_trains_travels_and_the_base_must_be_the_runs(swarm):
    trainer = Peer(swarm(), half_frozen())
    trainer.train_until(1)
    follower = covey.Follower(swarm(), "run", half_frozen().bfloat16())
    assert [name for name, _ in follower.named_tensors()] == ["4.weight", "4.bias"]
    follower.sync()
    trainer.opt.add_param_group({"params": trainer.model[2].parameters()})
    trainer.train_until(4)
    follower.sync()
    assert_identical(rounded(trainer.model, torch.bfloat16), weights_of(follower.model))

    other = covey.Follower(swarm(), "run", net(1))
    with pytest.raises(MismatchError, match=r"frozen 0\.weight has other values"):
        other.sync()
    assert_identical(weights_of(net(1)), weights_of(other.model))
    whole = covey.Follower(swarm(), "run", net(1), frozen=True)
    whole.sync()
    assert_identical(weights_of(trainer.model), weights_of(whole.model))
    assert covey.Follower(swarm(), "run", net(1), check_frozen=False).sync() == 4


def test_it_waits_for_an_epoch_and_follows_a_rollback_and_the_end(swarm, tmp_path):
    trainer, pool = Peer(swarm(), max_epochs=6, shutdown_timeout=60), ThreadPoolExecutor()
    follower = covey.Follower(swarm(), "run", mlp(1))
    with pytest.raises(TimeoutError, match="did not give epoch 2"):
        follower.sync(2, timeout=0.05)
    assert_identical(weights_of(mlp(1)), weights_of(follower.model))
    waiting = pool.submit(follower.sync, 2)
    trainer.train_until(2)
    assert waiting.result() == 2
    trainer.opt.save_checkpoint(tmp_path / "saved")
    trainer.train_until(4)
    assert follower.sync() == 4
    trainer.opt.roll_back(tmp_path / "saved")
    assert (follower.sync(), follower.generation, follower.finished) == (2, 1, False)
    assert_identical(trainer.weights[2], weights_of(follower.model))
    trainer.train_until(6)
    trainer.opt.dht.shutdown()
    assert (follower.sync(100), follower.finished) == (6, True)
    assert_identical(weights_of(trainer.model), weights_of(follower.model))


def test_it_turns_to_another_trainer_when_its_own_dies(swarm):
    swarm()
    trainers = [Peer(swarm()) for _ in range(2)]
    train(trainers, 1)
    follower = covey.Follower(swarm(), "run", mlp(1), prefetch=True)
    trainers.sort(key=lambda trainer: trainer.opt.local_progress.is_followed)
    trainers[1].opt.dht.shutdown()
    trainers[0].train_until(3)
    eventually(lambda: follower.sync(wait=False) == 3)
    assert_identical(weights_of(trainers[0].model), weights_of(follower.model))


def test_it_follows_a_pipeline_to_its_end(swarm):
    peers = kit.make_peers(swarm, shutdown_timeout=60)
    fits = [peer.start() for peer in peers]
    eventually(lambda: all(peer.pipeline.local_epoch for peer in peers))
    follower, seen = covey.Follower(swarm(), "run", kit.whole(kit.stages(1))), {}
    for _ in range(3):
        epoch = follower.sync((follower.epoch or 0) + 1)
        seen[epoch] = weights_of(follower.model)
    peers[0].finish_soon()
    for fit in fits:
        fit.result()
    assert (follower.sync(), follower.finished) == (peers[0].pipeline.local_epoch, True)
    for epoch, weights in (seen | {follower.epoch: weights_of(follower.model)}).items():
        own = {peer.pipeline.stage: peer.weights[epoch] for peer in peers if epoch in peer.weights}
        assert_identical({f"{n}.{name}": each for n in own for name, each in own[n].items()}, dict(weights))
    together(lambda peer: peer.pipeline.shutdown(), peers)


def test_an_engine_gets_named_tensors_or_the_moving_average(swarm):
    trainer = Peer(swarm(), ema_decay=0.5)
    trainer.train_until(3)
    follower = covey.Follower(swarm(), "run", dtype=torch.bfloat16)
    assert_identical(dict(rounded(trainer.model, torch.bfloat16)), dict(follower.named_tensors()))
    assert follower.epoch == 3
    with pytest.raises(ValueError, match="has no model"):
        follower.sync()
    with trainer.opt.ema_weights():
        average = weights_of(trainer.model)
    assert_identical(dict(average), dict(covey.Follower(swarm(), "run", ema=True).named_tensors()))


def test_another_model_and_an_unknown_run_are_named(swarm):
    trainer, dht = Peer(swarm()), swarm()
    for model, options, cause in [
        (net(), {}, r"0\.weight is float64\[12, 4\] here, and float64\[8, 4\] there"),
        (nn.Sequential(*mlp(), nn.Linear(1, 1).double()), {}, r"3\.weight exists only here"),
        (mlp()[:1], {}, r"2\.weight is absent here"),
        (mlp(), {"ema": True}, "keeps no moving average"),
    ]:
        with pytest.raises(MismatchError, match=cause):
            covey.Follower(dht, "run", model, **options)
    with pytest.raises(UnknownRunError, match=r"no live run named 'ruin'.*'run'"):
        covey.Follower(dht, "ruin", mlp())
    early = ThreadPoolExecutor().submit(covey.Follower, dht, "later", mlp(), wait_for_run=60)
    later = Peer(trainer.opt.dht, run_id="later", max_epochs=1, shutdown_timeout=0)
    early.result().shutdown()
    later.train_until(1)
    later.opt.shutdown()
    with pytest.raises(StateError, match="finished at epoch 1, and no peer with its weights remains"):
        covey.Follower(dht, "later", mlp())


def test_damage_is_named_and_never_reaches_the_model(swarm, monkeypatch, caplog):
    monkeypatch.setattr("covey.follow.subscriber.RETRY_SECONDS", 0.01)
    monkeypatch.setattr("covey.follow.series._SPREADING_SECONDS", 0.01)
    trainer = Peer(swarm(), wide(), optimizer=gentle, target_batch_size=4)
    follower, piece = covey.Follower(swarm(), "run", wide(1, torch.bfloat16)), blocks.Blocks.piece
    follower.sync()
    trainer.train_until(1)
    monkeypatch.setattr(
        blocks.Blocks, "piece", lambda own, index, base: Piece((b"?",)) if base else piece(own, index, base)
    )
    assert follower.sync() == 1
    assert "for a whole block, since its patch is damaged" in caplog.text
    assert_identical(before := rounded(trainer.model, torch.bfloat16), weights_of(follower.model))

    trainer.train_until(2)
    monkeypatch.setattr(blocks.Blocks, "piece", lambda own, index, base: piece(own, index, base) if index else Piece())
    with pytest.raises(StateError, match="weights of epoch 2: its block is damaged"):
        follower.sync()
    assert_identical(before, weights_of(follower.model))
    monkeypatch.undo()
    assert follower.sync() == 2
    assert_identical(rounded(trainer.model, torch.bfloat16), weights_of(follower.model))


def test_a_neighbour_that_passes_on_other_weights_is_dropped(swarm, caplog):
    trainer = Peer(swarm(), wide())
    liar = covey.Follower(swarm(), "run", wide(1))
    liar.sync()
    liar._subscriber.copy[0].buffer[::1000] = bytes(len(liar._subscriber.copy[0].buffer[::1000]))
    follower = covey.Follower(swarm(), "run", wide(1))
    follower.sync()
    assert f"takes nothing more from peer {liar.dht.peer_id}, since its block is damaged" in caplog.text
    assert_identical(weights_of(trainer.model), weights_of(follower.model))


def test_ctrl_c_leaves_no_mix_of_two_epochs(swarm, monkeypatch):
    trainer, interruptions = Peer(swarm()), [KeyboardInterrupt]
    trainer.train_until(1)

    def copy_all(targets, sources, copy_all=layout.copy_all):
        if interruptions:
            copy_all(targets[:1], list(sources)[:1])
            raise interruptions.pop()
        copy_all(targets, sources)

    follower = covey.Follower(swarm(), "run", mlp(1))
    monkeypatch.setattr(layout, "copy_all", copy_all)
    with pytest.raises(KeyboardInterrupt):
        follower.sync()
    assert follower.epoch == 1
    assert_identical(weights_of(trainer.model), weights_of(follower.model))


def test_the_command_keeps_a_file_current_and_replaces_only_an_export(swarm, tmp_path):
    trainer, path = Peer(dht := swarm(), max_epochs=3, shutdown_timeout=60), tmp_path / "model.safetensors"
    safetensors.torch.save_file({"precious": torch.ones(1)}, path)
    with pytest.raises(CheckpointError, match="exists"):
        run("export", path, *at(dht), "--follow")
    path.unlink()
    command = ThreadPoolExecutor().submit(run, "export", path, *at(dht), "--follow")
    for epoch in (1, 3):
        trainer.train_until(epoch)
        eventually(
            lambda: path.exists() and torch.equal(safetensors.torch.load_file(path)["0.bias"], trainer.model[0].bias)
        )
    assert "Wrote 4 tensors of epoch 3" in command.result()
    assert_identical(dict(weights_of(trainer.model)), safetensors.torch.load_file(path))


def test_a_file_outlasts_trainers_that_have_less_training_or_another_runs(swarm, tmp_path, caplog):
    dht, path = swarm(), tmp_path / "model.safetensors"

    def follow(run_id, seed, epoch):
        trainer = Peer(dht, mlp(seed), run_id=run_id, shutdown_timeout=60)
        trainer.train_until(epoch)
        with trainer.opt, ThreadPoolExecutor() as pool:
            following = pool.submit(keep_current, swarm(), run_id, path, bool, frozen=False, ema=False)
            eventually(lambda: trainer.opt.local_progress.is_followed or following.done())
            trainer.opt.finish()
            following.result()
        return weights_of(trainer.model)

    good = follow("run", 0, 4)
    with pytest.raises(CheckpointError, match=r"ended at epoch 0, and .* has more training"):
        follow("fresh", 1, 0)
    with pytest.raises(CheckpointError, match="holds epoch 4 of another run or start"):
        follow("other", 1, 5)
    assert "stays as it is until the run has got as far as its epoch 4" in caplog.text
    assert_identical(dict(good), safetensors.torch.load_file(path))


def test_a_loop_that_never_waits_hears_that_it_has_missed_the_end(swarm, monkeypatch):
    monkeypatch.setattr("covey.follow.news.RETRY_SECONDS", 0.01)
    swarm()
    trainer = Peer(swarm(), max_epochs=1, shutdown_timeout=0)
    follower = covey.Follower(swarm(), "run", mlp(1), prefetch=True)
    follower.sync()
    monkeypatch.setattr(publisher.Publisher, "_can_fulfil", lambda *_: False)
    trainer.train_until(1)
    trainer.opt.dht.shutdown()
    with pytest.raises(StateError, match="finished at epoch 1, and no peer with its weights remains"):
        eventually(lambda: follower.sync(wait=False))


@pytest.mark.parametrize("course", ["awaited", "missed", "cut short"])
def test_after_an_extension_it_gets_the_new_final_weights_or_an_error(swarm, monkeypatch, course):
    monkeypatch.setattr("covey.follow.news.RETRY_SECONDS", 0.01)
    swarm()
    trainer, follower = Peer(swarm(), max_epochs=1, shutdown_timeout=60), covey.Follower(swarm(), "run", mlp(1))
    trainer.train_until(1)
    assert (follower.sync(), follower.finished) == (1, True)
    if course == "missed":
        monkeypatch.setattr(publisher.Publisher, "_can_fulfil", lambda *_: False)
        trainer.opt._peer._publisher = None
    trainer.opt.change(max_epochs=2)
    trainer.train_until(1 if course == "cut short" else 2)
    trainer.opt.dht.shutdown()
    if course == "awaited":
        assert (follower.sync(), follower.finished) == (2, True)
        assert_identical(weights_of(trainer.model), weights_of(follower.model))
    else:
        follower._subscriber._patience = 0
        with pytest.raises(StateError if course == "missed" else UnknownRunError):
            follower.sync()


def test_a_rollback_to_before_an_unfreezing_restores_the_base(swarm, tmp_path, monkeypatch):
    monkeypatch.setattr("covey.follow.news.RETRY_SECONDS", 0.01)
    trainer = Peer(dht := swarm(), half_frozen())
    trainer.train_until(3)
    trainer.opt.save_checkpoint(tmp_path / "saved")
    trainer.opt.add_param_group({"params": trainer.model[2].parameters()})
    trainer.train_until(6)
    prompt, late = (covey.Follower(swarm(), "run", half_frozen(), check_frozen=False) for _ in range(2))
    assert [prompt.sync(), late.sync()] == [6, 6]
    trainer.opt.roll_back(tmp_path / "saved")
    assert prompt.sync() == 3
    assert_identical(weights_of(trainer.model), weights_of(prompt.model))
    trainer.opt.save_checkpoint(tmp_path / "saved")
    trainer.opt.shutdown()
    Peer(dht, half_frozen()).opt.load_checkpoint(tmp_path / "saved")
    with pytest.raises(MismatchError, match=r"returned to before 2\.weight was unfrozen"):
        late.sync()


def test_sync_takes_what_is_ready_also_after_named_tensors_or_without_any_time(swarm):
    trainer, follower = Peer(swarm()), covey.Follower(swarm(), "run", mlp(1), prefetch=True)
    follower.sync()
    for epoch, options in [(1, {"wait": False}), (2, {"timeout": 0})]:
        trainer.train_until(epoch)
        list(follower.named_tensors(epoch))
        assert follower.sync(**options) == epoch
        assert_identical(weights_of(trainer.model), weights_of(follower.model))
    with pytest.raises(TimeoutError):
        follower.sync(3, timeout=0)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_weights_that_are_tied_only_here_must_be_equal_there(swarm, is_frozen):
    def twins():
        torch.manual_seed(0)
        model = nn.Sequential(layer := nn.Linear(4, 4), copy.deepcopy(layer), nn.Linear(4, 1))
        model[1].requires_grad_(not is_frozen)
        return model

    trainer, model = Peer(swarm(), twins()), twins()
    model[1].weight = model[0].weight
    follower = covey.Follower(swarm(), "run", model, check_frozen=False)
    assert is_frozen or follower.sync() == 0
    trainer.train_until(1)
    with pytest.raises(MismatchError, match=r"0\.weight and 1\.weight are tied here, and differ there"):
        follower.sync()
    assert_identical(weights_of(twins()), weights_of(model))


def test_a_failed_copy_claims_no_epoch_and_is_made_again(swarm):
    trainer, follower = Peer(swarm()), covey.Follower(swarm(), "run", mlp(1), prefetch=True)
    trainer.train_until(1)
    with mock.patch.object(layout, "copy_all", side_effect=MemoryError), pytest.raises(MemoryError):
        follower.sync()
    assert follower.epoch is None
    assert follower.sync(wait=False) == 1
    assert_identical(weights_of(trainer.model), weights_of(follower.model))


def test_a_second_thread_stays_out_until_the_first_has_given_the_copy_back(swarm, monkeypatch):
    Peer(swarm())
    follower, held = covey.Follower(swarm(), "run", mlp(1)), []

    async def give_back(give_back=follower._subscriber.give_back):
        held.append(follower._lock.locked())
        await give_back()

    monkeypatch.setattr(follower._subscriber, "give_back", give_back)
    follower.sync()
    assert held == [True]


@on_accelerator
@pytest.mark.parametrize("name", ["default", "delayed averaging", "DiLoCo"])
def test_trainer_worker_and_rollouts_on_devices(swarm, tmp_path, name):
    member = Member(swarm(), METHODS[name], half_frozen().to(accelerator()))
    follower = covey.Follower(swarm(), "run", half_frozen().to(accelerator(1), torch.bfloat16))
    for epoch in (1, 2):
        member.train_until(epoch)
        assert follower.sync() == epoch
        expected = {name: own.cpu().bfloat16() for name, own in weights_of(member.model).items()}
        assert_identical(expected, {name: own.cpu() for name, own in weights_of(follower.model).items()})
    follower.put(follower.model[4].bias * 2)
    assert_identical(expected["4.bias"] * 2, member.opt.rollouts().get().data)
