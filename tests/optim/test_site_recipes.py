"""A site with several optimizers, averaged weights and changes equals a lone peer with them."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler

from covey.run.efficiency import Efficiency
from tests.cluster.ranks import on_ranks
from tests.optim.helpers import warm_up
from tests.optim.recipes import Shampoo, half_frozen, muon_and_adamw, schedule_free
from tests.optim.runs import net
from tests.optim.sites import CASES, whole_weights
from tests.optim.test_site_ranks import assert_equals_a_lone_peer, assert_same_on_all_ranks


@on_ranks(2)
def test_muon_sees_whole_matrices_beside_a_plateau_and_a_moving_average():
    def act(member):
        for epoch in range(3):
            member.opt.report_metric(epoch)
            member.train_until(epoch + 1)
        member.step()
        with member.opt.ema_weights():
            member.shown = whole_weights(member.model)
        member.train_until(4)

    schedulers = [functools.partial(lr_scheduler.ReduceLROnPlateau, patience=0), warm_up]
    for kind, name in CASES:
        options = {"optimizer": muon_and_adamw, "scheduler": schedulers, "ema_decay": 0.5}
        site, lone = assert_equals_a_lone_peer(kind, name, net, act, **options)
        torch.testing.assert_close(site.shown, lone.shown)
        assert site.opt.param_groups[0]["lr"] == pytest.approx(0.0002)


@on_ranks(2)
def test_shampoo_sees_whole_matrices_and_keeps_its_statistics_through_a_checkpoint(tmp_path):
    def act(member):
        path = tmp_path / f"{kind} {name} {member.ranks} {member.ranks > 1 or member.name}"
        member.train_until(2)
        member.opt.save_checkpoint(path)
        member.train_until(3)
        member.opt.roll_back(path)
        member.train_until(4)

    for kind, name in CASES:
        assert_equals_a_lone_peer(kind, name, net, act, optimizer=Shampoo)


@on_ranks(2)
def test_changes_unfreezing_and_a_rollback(tmp_path):
    def act(member):
        opt, path = member.opt, tmp_path / f"{kind} {name} {member.ranks} {member.ranks > 1 or member.name}"
        member.train_until(1)
        opt.save_checkpoint(path)
        opt.change(lr=0.03)
        opt.add_param_group({"params": getattr(member.model, "module", member.model)[2].parameters()})
        member.train_until(4)
        member.grown = whole_weights(member.model)
        opt.roll_back(path)
        member.train_until(2)

    for kind, name in CASES:
        site, lone = assert_equals_a_lone_peer(kind, name, half_frozen, act, scheduler=warm_up)
        torch.testing.assert_close(site.grown, lone.grown)
        assert not torch.equal(site.grown["2.weight"], half_frozen()[2].weight)
        assert torch.equal(whole_weights(site.model)["2.weight"], half_frozen()[2].weight)


@on_ranks(2)
def test_schedule_free_evaluation():
    def act(member):
        member.train_until(2)
        member.step()
        member.opt.eval()
        member.shown = whole_weights(member.model)
        member.opt.train()
        member.train_until(3)

    for kind, name in CASES:
        optimizer = functools.partial(schedule_free, foreach=False)
        site, lone = assert_equals_a_lone_peer(kind, name, net, act, optimizer=optimizer)
        torch.testing.assert_close(site.shown, lone.shown)


@on_ranks(2)
def test_an_automatic_choice():
    def act(member):
        for _ in range(40):
            member.step()
            member.flush()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("covey.run.changes._LEAST_RATIOS", 1)  # Only a lone peer's epochs can be compared.
        for kind, ratio in [("ddp", 0.5), ("fsdp", 0.5), ("ddp", 4.1), ("fsdp", 4.1), ("fsdp", 9)]:
            patch.setattr(Efficiency, "ratio", ratio)
            site, _ = assert_equals_a_lone_peer(kind, "default", net, act, strategy="auto", max_epochs=22)
            assert site.opt.config.mode.takes_local_steps == (ratio > 4)
            assert_same_on_all_ranks(site.model)
