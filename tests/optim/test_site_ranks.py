"""One site by itself: what its ranks share, how they save, and how they fail."""

import copy
import functools
import itertools
import math
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import PrefixStore
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, zeros

import covey
from covey import cluster
from covey.cluster.comm import shards
from covey.cluster.comm.communicator import Wiring
from covey.cluster.comm.groups import as_group
from covey.errors import CheckpointError, NotRunningError, RankError, RankMismatchError
from covey.optim import DiLoCo
from covey.optim.site.coordinator import Coordinator
from covey.tensors.names import plain_name
from tests.cluster.ranks import everyones, on_ranks, rank
from tests.optim.helpers import Odd, assert_identical, mlp, warm_up, weights_of
from tests.optim.runs import METHODS, Member, adam, assert_equals_reference, net
from tests.optim.sites import CASES, WRAPPERS, SiteMember, sharded, whole_weights


def assert_same_on_all_ranks(model):
    assert_identical(*everyones(whole_weights(model)))


def assert_equals_a_lone_peer(kind, name, make_model, act, **options):
    """Alone, a peer's epochs do not depend on timing."""
    site = SiteMember(kind, name, make_model(), **options)
    lone = Member(covey.DHT(start=True), METHODS[name], make_model(), **options)
    for member in (site, lone):
        act(member)
    torch.testing.assert_close(whole_weights(site.model), weights_of(lone.model))
    assert site.opt.local_epoch == lone.opt.local_epoch > 0
    return site, lone


@on_ranks(4)
def test_shards_are_cut_as_torch_cuts_them():
    comm, mesh = as_group(None).get_global_communicator(), init_device_mesh("cpu", (2, 2))
    placements = itertools.product([Shard(0), Shard(1), Replicate()], repeat=2)
    for placement, shape in itertools.product(placements, [(4, 8), (5, 3), (1, 7)]):
        whole = torch.arange(math.prod(shape), dtype=torch.bfloat16).view(shape)
        expected, found = distribute_tensor(whole, mesh, placement), distribute_tensor(0 * whole, mesh, placement)
        shards.spread(comm, [shards.Piece.of(found, None if rank() else whole)])
        assert torch.equal(found.to_local(), expected.to_local())
        gathered = None if rank() else torch.full_like(whole, -1)
        shards.gather(comm, [shards.Piece.of(expected, gathered)])
        assert rank() or torch.equal(gathered, whole)
    with pytest.raises(ValueError, match="only Shard and Replicate"):
        shards.check_placement("it", zeros(4, device_mesh=mesh, placements=[Partial(), Shard(0)]), comm.members)

    hybrid = functools.partial(sharded, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    for name in ("default", "DiLoCo"):
        site = SiteMember(hybrid, name)
        site.train_until(2)
        assert_equals_reference([site.record()], METHODS[name].reference)


@on_ranks(2)
def test_schedules_and_rates_set_by_hand_reach_all_ranks():
    def act(member):
        for step in range(16):
            if step == 8:
                member.opt.param_groups[0]["betas"] = (0.5, 0.9)
            member.step()

    for kind, name in CASES:
        site, lone = assert_equals_a_lone_peer(kind, name, net, act, scheduler=warm_up)
        assert site.opt.param_groups[0]["lr"] == lone.opt.param_groups[0]["lr"] < 0.01
        assert site.opt.scheduler.get_last_lr() == lone.opt.scheduler.get_last_lr()


@on_ranks(2)
def test_frozen_tied_and_unused_parameters():
    for kind, name in itertools.product(["covey", "fsdp"], ["default", "DiLoCo"]):
        assert_equals_a_lone_peer(kind, name, Odd, lambda member: member.train_until(2))


@on_ranks(2)
def test_groups_of_parameters_and_a_compiled_wrapper():
    for kind in ("ddp", "fsdp"):
        wrapped, plain = torch.compile(WRAPPERS[kind](net()), backend="eager"), net()
        site, lone = (
            make(model, params=[{"params": tensors[:2], "lr": 0.1}, {"params": iter(tensors[2:])}])
            for make, model in [
                (functools.partial(SiteMember, lambda model: model, "default"), wrapped),
                (functools.partial(Member, covey.DHT(start=True), METHODS["default"]), plain),
            ]
            for tensors in [list(model.parameters())]
        )
        assert rank() or list(map(plain_name, site.opt.state_averager.state.shared_weights)) == list(plain.state_dict())
        with torch.compiler.set_stance("force_eager"):
            for member in (site, lone):
                member.train_until(2)
        torch.testing.assert_close(list(whole_weights(wrapped).values()), list(plain.parameters()))


@on_ranks(2)
def test_buffers_are_the_first_ranks_after_each_epoch():
    for kind, name in CASES:
        site = SiteMember(kind, name, mlp(norm=True), batch_size=8)
        site.train_until(2)
        assert_same_on_all_ranks(site.model)
        assert whole_weights(site.model)["1.running_mean"].any()


@on_ranks(2)
def test_sixteen_bit_replicas_take_local_steps_on_wide_copies():
    site = SiteMember("ddp", "DiLoCo", net(dtype=torch.bfloat16), optimizer=functools.partial(adam, lr=1e-5))
    site.train_until(2)
    site.step()
    assert_same_on_all_ranks(site.model)
    assert_identical(*everyones(site.opt.opt.param_groups[0]["params"]))
    assert site.opt.opt.param_groups[0]["params"][0].dtype == torch.float32


@on_ranks(2)
def test_a_resumed_site_equals_an_unbroken_one_and_a_lone_peer_can_take_over(tmp_path):
    for (kind, name), way in itertools.product(CASES, ["checkpoint", "state_dict"]):
        unbroken, resumed = SiteMember(kind, name), SiteMember(kind, name, net(1))
        lone = Member(covey.DHT(start=True), METHODS[name], net(2))
        for _ in range(18 if name == "default" else 19):
            unbroken.step()
        if way == "checkpoint":
            unbroken.opt.save_checkpoint(tmp_path / "run", extra={"saved by": rank()})
            assert resumed.opt.load_checkpoint(tmp_path / "run") == {"saved by": 0}
            lone.opt.load_checkpoint(tmp_path / "run")
        else:
            state_dict = copy.deepcopy(unbroken.opt.state_dict())
            assert bool(state_dict) == (rank() == 0)
            resumed.model.load_state_dict(unbroken.model.state_dict())
            resumed.opt.load_state_dict(state_dict)
            lone.model.load_state_dict(whole_weights(unbroken.model))
            lone.opt.load_state_dict(everyones(state_dict)[0])
        for member in (resumed, lone, unbroken):
            member.generator.set_state(unbroken.generator.get_state())
            for _ in range(8):
                member.step()
        assert_identical(whole_weights(unbroken.model), whole_weights(resumed.model))
        torch.testing.assert_close(weights_of(lone.model), whole_weights(unbroken.model))


@on_ranks(2)
def test_saving_periodically_or_on_the_first_rank_alone(tmp_path):
    for kind in ("ddp", "fsdp"):
        site, resumed = SiteMember(kind, "DiLoCo"), SiteMember(kind, "DiLoCo", net(1))
        site.opt.save_periodically(tmp_path / kind, every=2)
        site.train_until(2)
        if kind == "ddp" and rank() == 0:
            site.opt.save_checkpoint(tmp_path / "alone")
        for path in [tmp_path / kind, tmp_path / "alone"]:
            resumed.opt.load_checkpoint(path)
            torch.testing.assert_close(whole_weights(resumed.model), whole_weights(site.model))


@on_ranks(2)
def test_weights_loaded_after_making_the_optimizer_count():
    def act(member):
        model, is_site = member.model, isinstance(member, SiteMember)
        model.load_state_dict((WRAPPERS[kind](net(5)) if is_site else net(5)).state_dict())
        member.train_until(2)

    for kind, name in CASES:
        assert_equals_a_lone_peer(kind, name, net, act)


@on_ranks(2)
def test_a_load_after_an_evaluation_reaches_the_next_forward_pass(tmp_path):
    site, inputs = SiteMember("fsdp"), torch.ones(1, 4).double()
    site.opt.save_checkpoint(tmp_path / "start")
    site.train_until(1)
    with torch.no_grad():
        trained = site.model(inputs)
        site.opt.load_checkpoint(tmp_path / "start")
        assert site.model(inputs) == net()(inputs) != trained


@on_ranks(2)
def test_an_overflow_in_one_shard_is_skipped_by_all():
    site = SiteMember("fsdp", "DiLoCo", scaler=covey.GradScaler("cpu", init_scale=8))
    site.step()
    site.scaler.scale(site.loss_of(site.model, torch.ones(4, 4))).backward()
    if rank() == 1:
        site.model[0].weight.grad.to_local().fill_(math.inf)
    site.scaler.step(site.opt, batch_size=2)
    site.scaler.update()
    assert site.scaler.get_scale() == 4
    site.train_until(2)
    assert_equals_reference([site.record()], METHODS["DiLoCo"].reference)


@on_ranks(2)
def test_nan_in_another_ranks_weights_is_undone_although_every_batch_overflows():
    site = SiteMember("fsdp", scaler=covey.GradScaler("cpu"))
    site.train_until(1)
    agreed = whole_weights(site.model)
    if rank():
        site.model[0].weight.detach().to_local().fill_(math.nan)
    site.step()
    assert_identical(agreed, whole_weights(site.model))


@on_ranks(2)
def test_nan_is_dropped_on_all_ranks():
    def act(member):
        member.train_until(1)
        member.step(math.nan)
        member.train_until(3)

    for kind, name in [*CASES, ("fsdp", "streaming")]:
        site = SiteMember(kind, name)
        act(site)
        assert all(weight.isfinite().all() for weight in whole_weights(site.model).values())
        assert_same_on_all_ranks(site.model)


@on_ranks(2)
def test_mistakes_raise_on_all_ranks(tmp_path):
    with pytest.raises(RankMismatchError, match="different gradients"):
        SiteMember(lambda model: model).step()
    with pytest.raises(RankMismatchError, match=r"inner_steps=3.*rank 1 has .*inner_steps=4"):
        SiteMember("ddp", "DiLoCo", strategy=DiLoCo(3 + rank()))
    with pytest.raises(TypeError, match="dht must be"):
        covey.Optimizer(
            dht=None, run_id="run", optimizer=adam, model=net(), target_batch_size=1, process_group=dist.group.WORLD
        )
    for options in [{"reuse_grad_buffers": True}, {"auxiliary": True}]:
        with pytest.raises(ValueError, match="conflicts with process_group"):
            SiteMember("ddp", **options)
    with pytest.raises(ValueError, match="MixedPrecisionPolicy"):
        SiteMember("fsdp", "DiLoCo", net(dtype=torch.bfloat16))
    model = sharded(net())
    with pytest.raises(ValueError, match="must be functions"):
        SiteMember(lambda model: model, model=model, optimizer=adam(model.parameters()))
    with pytest.raises(ValueError, match="uses its argument"):
        SiteMember(lambda model: model, model=model, optimizer=lambda _: adam(model.parameters()))
    with pytest.raises(ValueError, match="process_group"):
        Member(covey.DHT(start=True), METHODS["default"], model)

    site = SiteMember("fsdp")
    with pytest.raises(RankMismatchError, match=r"called state_dict\(\), but rank 1 called step\(\)"):
        site.opt.step(batch_size=1) if rank() else site.opt.state_dict()
    with pytest.raises(CheckpointError, match="absent"):
        site.opt.load_checkpoint(tmp_path / "absent")
    with pytest.raises(ValueError, match="only the first rank's"):
        site.opt.load_state_dict({})
    assert hasattr(site.opt, "tracker") == (rank() == 0)
    site.train_until(1)
    assert_equals_reference([site.record()], METHODS["default"].reference)
    if site.dht:
        site.dht.shutdown()
    with pytest.raises(NotRunningError):
        site.step()


@on_ranks(2)
def test_an_error_on_another_rank_stops_the_site():
    def fail(*_):
        raise MemoryError

    site = SiteMember("fsdp", "DiLoCo")
    if rank() == 1:
        site.opt.opt.register_step_pre_hook(fail)
    with pytest.raises(MemoryError if rank() else RankError):
        site.step()
    assert not site.opt.is_alive()


@on_ranks(2)
def test_a_busy_leader_outlasts_the_timeout():
    timeout, store = 3, PrefixStore("short", dist.group.WORLD.get_group_store())
    dist.barrier()
    coordinator = Coordinator(cluster.ProcessGroup(store, (0, 1), Wiring(timeout), 0), print)
    assert coordinator.lead(lambda: threading.Event().wait(timeout + 1) or "done") == "done"


@on_ranks(2)
def test_leftover_lines_raise_on_all_ranks():
    for kind, name in CASES:
        site = SiteMember(kind, name, scheduler=warm_up)
        site.train_until(1)
        with pytest.raises(RuntimeError, match=r"belongs to a covey\.Optimizer"):
            site.opt.opt.step()
        site.opt.scheduler.step()
        with pytest.raises(RuntimeError, match="stepped by hand"):
            site.step()
        site.leave()


@on_ranks(2)
def test_a_site_ends_with_the_agreed_weights():
    for kind, name in CASES:
        site = SiteMember(kind, name)
        site.train_until(1)
        agreed = whole_weights(site.model)
        site.overwrite()
        site.opt.finish()
        assert_identical(agreed, whole_weights(site.model))
        site.leave()


@on_ranks(2)
def test_each_rank_gets_a_rollout_of_its_own_and_the_site_ends_its_run_while_it_waits():
    def stop_after_an_epoch():
        worker.sync(1)
        site.opt._peer.leader.service.control.stopped = 0  # As `covey stop` does.

    site = SiteMember("fsdp", "delayed averaging", target_batch_size=1)
    queue = site.opt.rollouts()
    if not rank():
        worker = covey.Follower(covey.DHT(site.dht.get_visible_maddrs(), start=True), "run", net(1))
        worker.sync()
        for number in range(2):
            worker.put(number)
    assert sorted(everyones(queue.get().data)) == [0, 1]
    site.step()
    if not rank():
        threading.Thread(target=stop_after_an_epoch, daemon=True).start()
    assert (queue.get(), queue.taken, site.opt.local_epoch) == (None, 2, 1)
    weights = whole_weights(site.model)
    if not rank():
        assert (worker.sync(), worker.finished) == (1, True)
        assert_identical(weights, dict(weights_of(worker.model)))
