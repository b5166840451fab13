"""Sites whose ranks have an accelerator each, against peers on the CPU."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import covey
from covey.errors import RankMismatchError
from covey.tensors.nested import map_tensors
from tests.accelerator import standin
from tests.accelerator.devices import on_standin, without_float64
from tests.cluster.ranks import everyones, on_accelerators, own_device, rank
from tests.optim.helpers import assert_identical, loss_of, weights_of
from tests.optim.runs import METHODS, Member, adam, assert_equals_reference, net
from tests.optim.sites import CASES, WRAPPERS, SiteMember, whole_weights
from tests.support import eventually

net32 = functools.partial(net, dtype=torch.float32)


def assert_go_on_alike(site, lone):
    for member in (site, lone):
        member.generator.manual_seed(7)
        member.train_until(member.opt.local_epoch + 1)
    assert site.opt.local_epoch == lone.opt.local_epoch
    torch.testing.assert_close(whole_weights(site.model), weights_of(lone.model), check_device=False)


@on_accelerators(2)
def test_a_site_trains_saves_serves_joins_and_loads(tmp_path):
    device = without_float64(own_device())
    for kind, name in CASES:
        site = SiteMember(kind, name, net32().to(device), max_grad_norm=0.5)
        lone = Member(covey.DHT(start=True), METHODS[name], net32(), max_grad_norm=0.5)
        assert_go_on_alike(site, lone)
        site.opt.save_checkpoint(tmp_path / "site")
        lone.opt.save_checkpoint(tmp_path / f"lone {rank()}")
        dist.barrier()

        addresses = everyones(site.dht and list(map(str, site.dht.get_visible_maddrs())))[0]
        joiner = SiteMember(kind, name, net32(1).to(device), addresses, max_grad_norm=0.5)
        eventually(lambda joiner=joiner: not joiner.opt.is_synchronized_with_peers())
        joiner.opt.load_state_from_peers()
        assert joiner.opt.fingerprint == site.opt.fingerprint
        site.leave()
        assert_go_on_alike(joiner, lone)

        joiner.opt.load_checkpoint(tmp_path / f"lone {rank()}")
        lone.opt.load_checkpoint(tmp_path / "site")
        assert_go_on_alike(joiner, lone)
        joiner.leave()


@on_accelerators(2)
def test_mistakes_are_found_when_the_epoch_closes():
    for name in ("default", "DiLoCo"):
        site = SiteMember("ddp", name, net().to(own_device()))
        with site.model.no_sync():
            site.step()
        with pytest.raises(RankMismatchError, match="different gradients"):
            site.train_until(1)
        assert_identical(*everyones(map_tensors(torch.Tensor.cpu, site.opt.opt.state_dict()["state"])))
        site.steps.clear()
        site.opt.opt.state.clear()  # The reference has not seen the dropped steps.
        site.train_until(1)
        assert_equals_reference([site.record()], METHODS[name].reference)
        site.leave()


@on_accelerators(2)
def test_a_rate_that_is_kept_on_the_device_is_the_leaders():
    rate = torch.tensor(0.01, device=own_device())
    site = SiteMember("ddp", "DiLoCo", net32().to(own_device()), optimizer=lambda p: torch.optim.SGD(p, lr=rate))
    before = whole_weights(site.model)
    if rank() == 0:
        rate.zero_()
    site.step()
    assert site.opt.param_groups[0]["lr"] is rate
    torch.testing.assert_close(whole_weights(site.model), before)


@on_standin
@on_accelerators(2)
def test_only_the_step_that_closes_an_epoch_waits_for_the_device():
    def waits_of_each_step(model, optimizer, **arguments):
        for _ in range(6):
            with standin.counting(device) as counts:
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step(**arguments)
            yield counts.synchronizations

    def deep():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)), nn.Linear(4, 1)).to(device)

    device = own_device()
    batch = torch.ones(4, 4, device=device)
    for kind, name in CASES:
        model = WRAPPERS[kind](deep())
        plain = list(waits_of_each_step(model, adam(model.parameters())))[3:]
        site = SiteMember(kind, name, deep(), max_grad_norm=0.5)
        first, second, closing = list(waits_of_each_step(site.model, site.opt, batch_size=4))[3:]
        assert site.opt.local_epoch == 2
        assert [first, second] == plain[:2]
        assert 0 < closing - plain[2] <= 4
        site.leave()
