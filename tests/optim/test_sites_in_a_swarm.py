"""Sites of real ranks and lone peers in one run, against the references of one process."""

import contextlib
import functools

import pytest
import torch

from tests.optim.runs import METHODS, Member, adam, assert_equals_reference, net, train
from tests.optim.sites import job
from tests.support import eventually

# Without statistics, it does not matter whose inner optimizer a joiner gets.
plain_sgd = functools.partial(torch.optim.SGD, lr=0.05)


@pytest.fixture(scope="module")
def jobs():
    with job("ddp") as ddp, job("fsdp") as fsdp, job("covey", 3) as covey:
        yield {"ddp": ddp, "fsdp": fsdp, "covey": covey}


@pytest.fixture
def join(jobs):
    with contextlib.ExitStack() as stack:

        def join(kind, dht, method, **options):
            jobs[kind].join(dht, method, **options)
            stack.callback(jobs[kind].call, "leave")
            return jobs[kind]

        yield join


def records_of(*sites):
    return [record for site in sites for record in site.call("record")]


@pytest.mark.parametrize(
    "name",
    [
        "default",
        "offloaded",
        "delayed averaging",
        "PowerSGD",
        "local, delayed",
        "DiLoCo",
        "streaming",
        "sparse, head start",
    ],
)
def test_sites_and_a_lone_peer_equal_one_process(swarm, join, name):
    lone = Member(swarm(), METHODS[name], batch_size=3, max_grad_norm=0.5)
    sizes = {"ddp": 4, "fsdp": 8, "covey": 6}
    sites = [join(kind, lone.dht, name, seed=size, batch_size=size, max_grad_norm=0.5) for kind, size in sizes.items()]
    train([lone, *sites], 4)
    assert [len(lone.rounds[epoch]) for epoch in range(1, 5)] == [4] * 4
    assert_equals_reference([lone, *records_of(*sites)], METHODS[name].reference, max_grad_norm=0.5)


@pytest.mark.parametrize("name", ["default", "DiLoCo"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_late_site_takes_the_weights_and_the_optimizer_on_all_ranks(swarm, join, kind, name):
    lone = Member(swarm(), METHODS[name])
    lone.train_until(2)
    site = join(kind, lone.dht, name, model=net(1), seed=1)
    site.call("catch_up")
    eventually(lambda: lone.opt.tracker.global_progress.samples_accumulated)
    train([lone, site], 4)
    assert len(lone.rounds[3]) == 2
    assert_equals_reference([lone, *records_of(site)], METHODS[name].reference, optimizer=adam)


@pytest.mark.parametrize("name", ["default", "DiLoCo"])
def test_a_sharded_site_gives_a_joiner_its_whole_state(swarm, join, name):
    site = join("fsdp", swarm(), name)
    site.train_until(2)
    lone = Member(swarm(), METHODS[name], net(1), seed=1)
    eventually(lambda: not lone.opt.is_synchronized_with_peers())
    lone.opt.load_state_from_peers()
    lone.step()
    eventually(lambda: site.call("samples_in_the_run")[0])
    train([lone, site], 4)
    assert len(lone.rounds[3]) == 2
    assert_equals_reference([*records_of(site), lone], METHODS[name].reference)


@pytest.mark.parametrize(
    ("name", "kind", "other", "rank"), [("default", "fsdp", "ddp", 0), ("DiLoCo", "ddp", "fsdp", 1)]
)
def test_a_site_is_killed_and_returns(swarm, join, name, kind, other, rank):
    lone = Member(swarm(), METHODS[name], optimizer=plain_sgd)
    survivor = join(other, lone.dht, name, seed=1, optimizer=plain_sgd)
    with job(kind) as victim:
        victim.join(lone.dht, name, seed=2, optimizer=plain_sgd)
        train([lone, survivor, victim], 2)
        gone = records_of(victim)
        [(message, is_alive)] = victim.call("lose_a_rank", rank, lost=rank)
        assert f"lost rank {rank}" in message
        assert not is_alive
        train([lone, survivor], 4)

    returned = join(kind, lone.dht, name, model=net(1), seed=3, optimizer=plain_sgd)
    returned.call("catch_up")
    eventually(lambda: lone.opt.tracker.global_progress.samples_accumulated and survivor.call("samples_in_the_run")[0])
    train([lone, survivor, returned], 6)
    assert [len(lone.rounds[epoch]) for epoch in range(1, 7)] == [3, 3, 2, 2, 3, 3]
    members = [lone, *records_of(survivor, returned)]
    assert_equals_reference(members, METHODS[name].reference, optimizer=plain_sgd, gone=gone)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["default", "DiLoCo"])
@pytest.mark.parametrize("mistake", ["overwrite", "misscale"])
def test_a_mistake_in_a_site_is_left_out_and_undone(swarm, join, kind, name, mistake):
    lone = Member(swarm(), METHODS[name], optimizer=plain_sgd)
    site = join(kind, lone.dht, name, optimizer=plain_sgd)
    train([lone, site], 1)
    site.call(mistake)
    train([lone, site], 2)
    site.call("misscale", 1)
    train([lone, site], 3)
    for record in records_of(site):
        assert [lone.rounds[epoch].get(record.name, 0) > 0 for epoch in (1, 2, 3)] == [True, False, True]
        torch.testing.assert_close(record.model.state_dict(), lone.model.state_dict())
