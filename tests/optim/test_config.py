"""The Optimizer's settings, and what it shows under the names of Hivemind's classes."""

import dataclasses
import functools
import inspect

import pytest
import torch

import covey
from covey.optim import Config, GradientAverager, PowerSGDGradientAverager, TrainingStateAverager
from covey.optim.config import configure
from covey.run.config import setting
from covey.utils.checks import check_count
from tests.optim.helpers import Peer, adam, assert_equals_plain_torch, assert_identical, mlp, train, weights_of
from tests.support import eventually, together


def configured(**arguments):
    return configure({"run_id": "run", "target_batch_size": 8} | arguments, can_offload=True, has_narrow_weights=False)


def test_the_settings_are_frozen_with_the_dependent_ones_worked_out(swarm):
    config = Peer(swarm(), delay_grad_averaging=True).opt.config
    assert (config.offload_optimizer, config.delay_optimizer_step, config.target_group_size) == (True, True, 256)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.target_batch_size = 1


def test_one_field_makes_a_setting_that_is_checked_and_compared():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Extended(Config):
        depth: int = setting(1, check_count, compared=True)

    assert ("depth", "3") in Extended(run_id="run", depth=3).terms()
    with pytest.raises(ValueError, match="depth must be a whole number"):
        Extended(run_id="run", depth=0)


def test_every_setting_is_in_the_optimizers_signature():
    parameters = inspect.signature(covey.Optimizer).parameters
    assert {field.name for field in dataclasses.fields(Config)} - parameters.keys() == {"mode"}
    assert parameters["matchmaking_time"].default == 15


@pytest.mark.parametrize(
    ("hivemind", "own"),
    [
        ({"averager_opts": {"min_matchmaking_time": 3, "daemon": True}}, {"matchmaking_time": 3}),
        ({"averager_opts": {"bandwidth": 20, "averaging_alpha": 1}}, {"bandwidth": 20}),
        ({"tracker_opts": {"max_refresh_period": 1, "performance_ema_alpha": 0.5}}, {"performance_ema_alpha": 0.5}),
        ({"use_local_updates": True}, {"strategy": covey.optim.LocalUpdates(delayed=True)}),
        (
            {"grad_averager_factory": functools.partial(PowerSGDGradientAverager, averager_rank=2)},
            {"strategy": covey.optim.PowerSGD(2)},
        ),
        (
            {"grad_averager_factory": functools.partial(GradientAverager, reuse_grad_buffers=True)},
            {"reuse_grad_buffers": True},
        ),
    ],
)
def test_hiveminds_arguments_become_plain_settings(hivemind, own):
    assert repr(configured(**hivemind)) == repr(configured(**own)) != repr(configured())


@pytest.mark.parametrize("arguments", [{"max_epoch": 3}, {"averager_opts": {"max_epoch": 3}}, {"mode": None}])
def test_an_unknown_argument_is_named(arguments):
    with pytest.raises(TypeError, match=r"unexpected keyword argument '(max_epoch|mode)'"):
        configured(**arguments)


def test_a_factory_whose_own_code_would_never_run_is_refused():
    with pytest.raises(TypeError, match="grad_averager_factory must be"):
        configured(grad_averager_factory=type("Mine", (GradientAverager,), {}))


def test_nothing_that_is_done_to_the_views_changes_the_run(swarm):
    peers = [Peer(swarm(), target_batch_size=24) for _ in range(2)]
    train(peers, 1)
    peers[0].step()
    opt = peers[0].opt
    assert (opt.grad_averager.local_samples_accumulated, opt.grad_averager.local_times_accumulated) == (4, 1)
    assert_identical(dict(weights_of(peers[0].model)), opt.state_averager.state.shared_weights)
    with opt.grad_averager.get_tensors() as gradients, opt.state_averager.get_tensors() as weights:
        for tensor in (*gradients, *weights, *opt.state_averager.state.shared_weights.values()):
            tensor.fill_(torch.nan)
    for view in (opt.grad_averager, opt.state_averager):
        with pytest.raises(RuntimeError, match="runs its own rounds"):
            view.step()
    with pytest.raises(AttributeError, match="local_samples_accumulated is fixed"):
        opt.grad_averager.local_samples_accumulated = 0
    train(peers, 3)
    assert_equals_plain_torch(peers, mlp())


@pytest.mark.parametrize("is_allowed", [True, False])
def test_an_observer_downloads_the_runs_state_if_it_may(swarm, is_allowed):
    peer, model = Peer(swarm(), allow_state_sharing=is_allowed), mlp(1)
    peer.train_until(2)
    observer = TrainingStateAverager(dht=swarm(), prefix="run_state_averager", optimizer=adam, model=model)
    assert (observer.load_state_from_peers() is not None) == is_allowed
    assert observer.local_epoch == 2 * is_allowed
    assert_identical(weights_of(peer.model if is_allowed else mlp(1)), weights_of(model))


def test_an_observer_hears_at_once_that_sharing_is_allowed(swarm):
    peer = Peer(swarm(), allow_state_sharing=False)
    observer = TrainingStateAverager(dht=swarm(), prefix="run_state_averager", optimizer=adam, model=mlp(1))
    peer.opt.state_averager.allow_state_sharing = True
    assert eventually(observer.load_state_from_peers)
    with pytest.raises(ValueError, match="client mode"):
        Peer(swarm(), client_mode=True).opt.state_averager.allow_state_sharing = True


def test_an_epoch_set_by_hand_cannot_end_the_run(swarm):
    peer = Peer(swarm(), max_epochs=50)
    with pytest.raises(ValueError, match="would end the run"):
        peer.opt.state_averager.local_epoch = 50
    peer.train_until(1)
    assert not peer.opt.finished


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"averaging_timeout": None}, ValueError, "averaging_timeout must be a number"),
        ({"tracker_opts": {"target_batch_size": 99}}, TypeError, "of the Optimizer itself"),
        ({"target_group_size": 0}, ValueError, "at least 2"),
    ],
)
def test_a_bad_value_does_not_become_another(arguments, error, cause):
    with pytest.raises(error, match=cause):
        configured(**arguments)


def test_power_sgd_averages_parameters_whose_names_repeat(swarm):
    def averager(gradient):
        parameters = [torch.zeros(3, requires_grad=True) for _ in range(2)]
        for parameter in parameters:
            parameter.grad = torch.full((3,), gradient)
        options = {"dht": swarm(), "prefix": "low", "target_group_size": 2, "parameter_names": ["bias", "bias"]}
        made = PowerSGDGradientAverager(parameters, 1, **options)
        made.accumulate_grads_(1)
        return made

    averagers = [averager(1.0), averager(3.0)]
    together(lambda each: each.step(), averagers)
    for each in averagers:
        with each.get_tensors() as means:
            assert_identical([torch.full((3,), 2.0)] * 2, list(means))
