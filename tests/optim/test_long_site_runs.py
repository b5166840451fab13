"""A site through a long run: all its ranks read, evaluate, leave, roll back and finish as one peer."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from covey.data import SwarmLoader
from covey.optim import Left
from tests.cluster.ranks import everyones, on_ranks, rank
from tests.optim.helpers import assert_identical
from tests.optim.runs import net
from tests.optim.sites import CASES, SiteMember, whole_weights
from tests.optim.test_site_ranks import assert_equals_a_lone_peer


@on_ranks(2)
def test_evaluating_rolling_back_finishing_and_exporting_equal_a_lone_peers(tmp_path):
    def act(member):
        opt, folder = member.opt, tmp_path / f"{kind} {name} {'site' if member.ranks > 1 else rank()}"
        member.train_until(1)
        opt.save_checkpoint(folder / "good")
        member.step()
        with opt.paused(), opt.shared_weights():
            member.shown = whole_weights(member.model)
        member.train_until(3)
        opt.roll_back(folder / "good", {"lr": 0.05})
        assert_identical(member.shown, whole_weights(member.model))
        while not opt.finished:
            member.step()
        member.exported = safetensors.torch.load_file(*opt.export(folder / "model.safetensors"))

    for kind, name in CASES:
        site, lone = assert_equals_a_lone_peer(kind, name, net, act, max_epochs=4)
        assert (site.opt.generation, site.opt.local_epoch) == (1, 4)
        torch.testing.assert_close(site.shown, lone.shown)
        assert_identical(site.exported, *everyones(whole_weights(site.model)))


@on_ranks(2)
def test_a_signal_to_one_rank_saves_the_site_and_it_resumes_with_the_next_samples(tmp_path):
    def join(kind, name):
        loader = SwarmLoader(torch.arange(240), 2)
        site = SiteMember(kind, name, data=loader)
        site.opt.resume(tmp_path / f"{kind} {name}")
        return site, iter(loader)

    def read_until(epoch):
        while site.opt.local_epoch < epoch:
            samples.extend(next(batches).tolist())
            site.step()

    for kind, name in CASES:
        (site, batches), samples = join(kind, name), []
        read_until(2)
        weights = whole_weights(site.model)
        if rank():
            site.opt.request_leave()
        with pytest.raises(Left):
            site.step()
        dist.barrier()
        site, batches = join(kind, name)
        assert_identical(weights, whole_weights(site.model))
        read_until(10 if name == "default" else 20)
        assert sorted(sample for own in everyones(samples) for sample in own) == list(range(240))
