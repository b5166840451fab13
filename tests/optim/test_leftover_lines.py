"""Lines of a plain loop that a port to covey has left in. Each gives the right result, or an error at once."""

import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import covey
from covey.optim import DiLoCo, LocalUpdates
from tests.optim.helpers import Peer, adam, assert_equals_plain_torch, assert_identical, mlp, sgd, warm_up, weights_of
from tests.optim.runs import METHODS, Member, Method, start, train

decay = functools.partial(lr_scheduler.ExponentialLR, gamma=0.5)


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([decay(optimizer), decay(optimizer)])


@pytest.mark.parametrize("name", ["default", "delayed averaging", "DiLoCo"])
@pytest.mark.parametrize("scheduler", [decay, warm_up, chained])
def test_a_scheduler_that_is_stepped_by_hand(swarm, name, scheduler):
    member = Member(swarm(), METHODS[name], scheduler=scheduler)
    member.train_until(2)
    rate = member.opt.param_groups[0]["lr"]
    member.opt.scheduler.step()
    with pytest.raises(RuntimeError, match=r"remove scheduler\.step\(\)"):
        member.step()
    assert member.opt.param_groups[0]["lr"] == rate


@pytest.mark.parametrize("made", ["before", "after"])
def test_a_scheduler_that_was_never_passed(swarm, made):
    model = mlp()
    inner = adam(model.parameters())
    scheduler = decay(inner) if made == "before" else None
    peer = Peer(swarm(), model, optimizer=inner, batch_size=16)
    scheduler = scheduler or decay(peer.opt)
    peer.step()
    scheduler.step()
    with pytest.raises(RuntimeError, match="pass it as scheduler="):
        peer.step()
    assert (peer.opt.local_epoch, inner.param_groups[0]["lr"]) == (1, 0.01)


def test_a_rate_may_be_set_by_hand_also_after_a_scheduled_runs_checkpoint(swarm):
    scheduled = Peer(swarm(), scheduler=decay, run_id="scheduled")
    scheduled.train_until(1)
    peer = Peer(swarm())
    peer.opt.load_state_dict(scheduled.opt.state_dict())
    peer.opt.param_groups[0]["lr"] = 0.3
    peer.train_until(2)
    assert peer.opt.param_groups[0]["lr"] == 0.3


def test_the_inner_optimizer_that_is_stepped_by_hand(swarm):
    model = mlp()
    inner = adam(model.parameters())
    peer = Peer(swarm(), model, optimizer=inner)
    peer.backward()
    with pytest.raises(RuntimeError, match=r"call step\(\) on the covey\.Optimizer alone"):
        inner.step()
    assert_identical(weights_of(mlp()), weights_of(model))
    peer.opt.shutdown()
    inner.step()
    assert not torch.equal(mlp()[0].bias, model[0].bias)


@pytest.mark.parametrize("options", [{}, {"target_batch_size": None, "strategy": DiLoCo(3)}], ids=["default", "DiLoCo"])
def test_a_second_optimizer_on_the_models_other_parameters(swarm, options):
    model = mlp()
    peer, second = Peer(swarm(), model, params=model[0].parameters(), **options), sgd(model[2].parameters())
    peer.step()
    second.step()
    with pytest.raises(RuntimeError, match=r"2\.weight is being trained by something else"):
        peer.step()


def test_a_change_to_one_value_of_a_large_table_is_enough(swarm):
    model = mlp()
    model.table = nn.Parameter(torch.zeros(100_000, 4).double())
    peer = Peer(swarm(), model, params=model[0].parameters())
    peer.step()
    model.table.data[54_321, 1] = 1e-3
    with pytest.raises(RuntimeError, match="table is being trained by something else"):
        peer.step()


def test_parameters_that_nothing_steps_need_not_be_frozen(swarm):
    model = mlp()
    peer, expected = Peer(swarm(), model, params=model[0].parameters()), mlp()
    peer.train_until(3)
    expected[2].requires_grad_(False)
    assert_equals_plain_torch([peer], expected)


def test_two_swarm_optimizers_may_share_a_model(swarm):
    model, dht = mlp(), swarm()
    first, second = (Peer(dht, model, params=model[n].parameters(), run_id=f"part {n}") for n in (0, 2))
    while second.opt.local_epoch < 3:
        first.step()
        second.step()
    assert not any(torch.equal(new, old) for new, old in zip(model.parameters(), mlp().parameters(), strict=True))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda peer: peer.model[0].requires_grad_(), r"0\.weight was frozen when the run began"),
        (lambda peer: peer.model.append(nn.Linear(1, 1).double()), r"3\.weight was added or replaced"),
        (lambda peer: peer.model.__setitem__(2, nn.Linear(8, 1).double()), r"2\.weight was added or replaced"),
        (lambda peer: peer.opt.opt.add_param_group({"params": [nn.Parameter(torch.ones(1))]}), "group was added"),
    ],
    ids=["unfrozen", "added", "replaced", "inner group"],
)
def test_parameters_that_begin_to_train_later(swarm, change, complaint):
    model = mlp()
    model[0].requires_grad_(False)
    peer = Peer(swarm(), model)
    peer.train_until(1)
    change(peer)
    with pytest.raises(RuntimeError, match=complaint):
        peer.step()


@pytest.mark.parametrize("name", ["target_batch_size", "max_epochs", "max_grad_norm", "run_id", "strategy"])
def test_settings_cannot_be_assigned(swarm, name):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(Peer(swarm()).opt, name, 5)


def test_neither_can_a_strategys_or_the_trackers(swarm):
    member = Member(swarm(), METHODS["DiLoCo"])
    with pytest.raises(AttributeError, match="target_batch_size is fixed"):
        member.opt.tracker.target_batch_size = 5
    member.opt.strategy.inner_steps = 50
    with pytest.raises(RuntimeError, match="strategy is fixed"):
        member.step()


def test_the_batch_size_can_be(swarm):
    peer = Peer(swarm(), batch_size_per_step=1)
    peer.opt.batch_size_per_step = 5
    peer.backward()
    peer.opt.step()
    assert peer.opt.local_progress.samples_accumulated == 5


@pytest.mark.parametrize("call", [lambda tracker: tracker.update_epoch(), lambda t: t.report_local_progress(7, 0)])
def test_the_tracker_cannot_be_moved_by_hand(swarm, call):
    members = start(swarm, METHODS["default"], (3, 4))
    with pytest.raises(RuntimeError, match="the Optimizer counts"):
        call(members[0].opt.tracker)
    train(members, 2)


@pytest.mark.parametrize("name", ["default", "local", "DiLoCo"])
def test_a_codec_in_the_averagers_options_is_used(swarm, name):
    def bytes_sent(**options):
        members = start(swarm, METHODS[name], (3, 4), run_id=f"run {len(options)}", **options)
        train(members, 1)
        return sum(member.opt.last_report.bytes_sent for member in members)

    assert bytes_sent(averager_opts={"compression": covey.Float16Compression()}) < 0.4 * bytes_sent()


def test_two_codecs_for_one_thing_conflict(swarm):
    with pytest.raises(ValueError, match="grad_compression conflicts with averager_opts"):
        Peer(swarm(), grad_compression=covey.NoCompression(), averager_opts={"compression": covey.NoCompression()})


def test_local_updates_follow_the_switches_however_they_were_chosen(swarm):
    switches = {"target_batch_size": 24, "delay_state_averaging": True, "average_state_every": 2}
    by_strategy = Member(swarm(), Method({"strategy": LocalUpdates(), **switches}))
    by_switch = Member(swarm(), Method({"use_local_updates": True, **switches}), seed=1)  # Or it could not join.
    train([by_strategy, by_switch], 2)
    assert (by_strategy.opt.strategy.overlaps, by_strategy.opt.strategy.every) == (True, 2)
