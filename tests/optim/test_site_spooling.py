"""What a sharded site's leader keeps in temporary files, and that this changes no bit of its training."""

import functools
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from covey.optim.site import spooling
from covey.utils import spool
from tests.cluster.ranks import everyones, on_ranks, rank
from tests.optim.helpers import assert_identical
from tests.optim.runs import net
from tests.optim.sites import SiteMember, whole_weights
from tests.support import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's list of mapped files")


def is_in_a_file(tensor):
    spans = re.findall(r"^(\w+)-(\w+) rw-s .* \(deleted\)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def assert_only_the_agreed_weights_are_in_memory(site):
    if rank():
        return
    learner = site.opt._peer.leader.learner
    statistics = [tensor for own in site.opt.opt.state.values() for tensor in own.values() if tensor.dim()]
    inputs = learner.source(learner.version).segments[0].tensors
    assert len(statistics) == 2 * len(inputs) > 0
    others = [*learner.state.parameters.values(), *learner.state.strategy_state.values()]
    for_drift, _ = learner.offer_weights()
    others += [*for_drift.segments[0].tensors, torch.frombuffer(for_drift._pool.allocate(1 << 16), dtype=torch.uint8)]
    assert all(map(is_in_a_file, [*statistics, *inputs, *others]))
    assert not any(map(is_in_a_file, learner.agreed.weights.values()))


@on_ranks(2)
def test_the_state_stays_in_files_through_loads_and_a_download(tmp_path):
    for name in ("default", "DiLoCo"):
        spool.LEAST_SPOOLED_BYTES = 1 << 40
        in_memory = SiteMember("fsdp", name)
        in_memory.train_until(2)
        spool.LEAST_SPOOLED_BYTES = spooling._LEAST_BYTES = 1

        site = SiteMember("fsdp", name)
        site.train_until(1)
        assert_only_the_agreed_weights_are_in_memory(site)
        site.opt.save_checkpoint(tmp_path / name)
        site.opt.load_checkpoint(tmp_path / name)
        assert_only_the_agreed_weights_are_in_memory(site)
        site.opt.load_state_dict(everyones(site.opt.state_dict())[rank()])  # A copy, in memory.
        assert_only_the_agreed_weights_are_in_memory(site)
        site.train_until(2)
        assert_identical(whole_weights(in_memory.model), whole_weights(site.model))

        joiner = SiteMember("fsdp", name, net(1), site.dht and site.dht.get_visible_maddrs())
        eventually(lambda joiner=joiner: not joiner.opt.is_synchronized_with_peers())
        joiner.opt.load_state_from_peers()
        assert_only_the_agreed_weights_are_in_memory(joiner)
        assert_identical(whole_weights(in_memory.model), whole_weights(joiner.model))
        for member in (in_memory, site, joiner):
            member.leave()


class WithViews(torch.optim.Optimizer):
    """Its state is one tensor, which it changes through views."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state["both"] = parameter.new_ones(2, *parameter.shape)
                state["first"], state["second"] = state["both"]
            state["first"].add_(parameter.grad)
            parameter.sub_(state["both"].prod(0))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon", "Rprop", "SGD", "WithViews"])
def test_an_optimizer_that_makes_its_state_in_files_steps_exactly(monkeypatch, name):
    make = {"SGD": functools.partial(torch.optim.SGD, momentum=0.9), "WithViews": WithViews}.get(name)
    if not (make := make or getattr(torch.optim, name, None)):
        pytest.skip(f"this torch has no {name}")
    monkeypatch.setattr(spool, "LEAST_SPOOLED_BYTES", 1)
    torch.manual_seed(0)
    start, *gradients = torch.randn(4, 1024, 8)
    plain, spooled = (make([nn.Parameter(start.clone())]) for _ in range(2))
    (ours,), (theirs,) = spooled.param_groups[0]["params"], plain.param_groups[0]["params"]
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        plain.step()
        with spooling.Spooling([ours]):
            spooled.step()
    assert_identical(theirs, ours)
    assert_identical(plain.state[theirs], spooled.state[ours])
    assert any(map(is_in_a_file, spooled.state[ours].values()))
