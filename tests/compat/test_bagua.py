"""Bagua's names, as programs spell them. Each rank is a new process, which `install` may patch."""

import copy
import csv
import importlib
import logging.handlers
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

import covey.compat
from covey.compat.bagua import PATHS
from covey.errors import CheckpointError
from tests.cluster import formulas
from tests.cluster.models import assert_identical_everywhere, close, loss_of, net, sgd, train, weights
from tests.cluster.ranks import everyones, on_ranks, rank


def api():
    covey.compat.install()
    return importlib.import_module("bagua.torch_api")


def weights_under_torch(steps):
    model = nn.parallel.DistributedDataParallel(net())
    train(model, sgd(model), steps)
    return weights(model)


@on_ranks(2, starts=False)
def test_names_start_up_and_collectives():
    bagua = api()
    for path in PATHS:
        module = importlib.import_module(path)
        assert all(getattr(module, name) is not None for name in module.__all__)
    assert bagua.moe.MoE is bagua.model_parallel.moe.MoE
    assert isinstance(torch.ones(1), bagua.tensor.BaguaTensor)

    bagua.init_process_group(dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))
    communication, group = bagua.communication, dist.new_group([0, 1])
    assert group.bagua_patch().bagua_pg is group.bagua_pg is communication.from_torch_group(group)
    assert group.bagua_get_intra_node_communicator().nranks() == 1

    tensors = [torch.full((2, 2), 1.0 + rank()), torch.tensor(10 * rank())]
    communication.allreduce_coalesced_inplace(tensors, comm=group.bagua_get_global_communicator())
    assert [tensor.sum() for tensor in tensors] == [12, 10]
    tensors = [tensor + rank() for tensor in tensors]
    communication.broadcast_coalesced(tensors, src=1, comm=communication.CommMember.WORLD)
    assert [tensor.sum() for tensor in tensors] == [16, 11]
    assert bagua.data_parallel.functional.all_reduce(torch.tensor(1.0 + rank()), dist.ReduceOp.SUM, group) == 3


@on_ranks(2)
def test_each_way_to_wrap_equals_torch():
    bagua, expected = api(), weights_under_torch(3)
    algorithm = bagua.algorithms.gradient_allreduce.GradientAllReduceAlgorithm()
    engine_class = bagua.data_parallel.bagua_distributed.BaguaDistributedDataParallel
    ways = [
        lambda model, optimizers: model.with_bagua(optimizers, algorithm, dist.group.WORLD.bagua_patch().bagua_pg),
        lambda model, optimizers: model.with_bagua(optimizers, "decentralized").with_bagua(optimizers, algorithm),
        lambda model, optimizers: engine_class(model, optimizers, algorithm, None, "named").module,
        lambda model, optimizers: bagua.ddp_compatible.DistributedDataParallel(model, optimizers=optimizers),
        lambda model, optimizers: bagua.data_parallel.DistributedDataParallel(
            model, None, None, 0, True, dist.group.WORLD, 25, True, False, False, optimizers, algorithm
        ),
    ]
    names = set()
    for wrap in ways:
        model = net(seed=rank())
        optimizer = sgd(model)
        train(model := wrap(model, [optimizer]), optimizer, 3)
        close(weights(model), expected)
        assert model.bagua_optimizers == [optimizer]
        names.add(model.bagua_module_name)
    assert len(names) == len(ways)
    assert "named" in names

    model = net(seed=rank())
    optimizer = bagua.contrib.fuse_optimizer(sgd(model))
    model.with_bagua([optimizer], algorithm, do_flatten=False)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.fuse_step()
    close(weights(model), expected)
    assert bagua.contrib.fuse.optimizer.is_fused_optimizer(optimizer)


@on_ranks(2)
def test_impl_classes_do_what_their_algorithms_do():
    algorithms = api().algorithms

    class Constructing(algorithms.Algorithm):
        def __init__(self, kind, *settings):
            self.kind, self.settings = kind, settings

        def reify(self, process_group):
            return self.kind(process_group, *self.settings)

    def trained(make_algorithm, make_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=formulas.LR)):
        model = net()
        optimizer = make_optimizer(model.parameters())
        train(model.with_bagua([optimizer], make_algorithm(optimizer)), optimizer, 4)
        return model

    nodes, decentralized, q_adam = [(0,), (1,)], algorithms.decentralized, algorithms.q_adam
    for kind, settings, expected in [
        (algorithms.bytegrad.ByteGradAlgorithmImpl, [], formulas.bytegrad(nodes, 4)),
        (decentralized.DecentralizedAlgorithmImpl, [False, "all", 2], formulas.decentralized(nodes, 4, "all", 2)),
        (decentralized.LowPrecisionDecentralizedAlgorithmImpl, [False, 2], formulas.low_precision(nodes, 4, 2)),
    ]:
        close(weights(trained(lambda _, k=kind, s=settings: Constructing(k, *s))), expected[rank()])

    model = trained(
        lambda optimizer: Constructing(q_adam.QAdamAlgorithmImpl, optimizer),
        lambda parameters: q_adam.QAdamOptimizer(parameters, lr=0.01, warmup_steps=2),
    )
    close(weights(model), formulas.qadam(nodes, 4, 2, torch.full_like(weights(model), 0.9), decay=0)[rank()])

    model = trained(lambda _: Constructing(algorithms.async_model_average.AsyncModelAverageAlgorithmImpl, "all", 1))
    model.bagua_algorithm.abort(model)
    assert_identical_everywhere(weights(model))


@on_ranks(2)
def test_variables(tmp_path):
    bagua, notices = api(), logging.handlers.BufferingHandler(10)
    logging.getLogger("covey.compat").addHandler(notices)
    os.chdir(tmp_path)
    os.environ.update(BAGUA_DEFAULT_BUCKET_SIZE="1", BAGUA_NET_IMPLEMENT="TOKIO")
    assert len(net().with_bagua([], "gradient_allreduce").bagua_buckets) == 6
    assert len(bagua.data_parallel.DistributedDataParallel(net(), bucket_cap_mb=1).bagua_buckets) == 1
    assert [record.getMessage().split()[0] for record in notices.buffer] == ["BAGUA_NET_IMPLEMENT"]

    os.environ.update(BAGUA_AUTOTUNE="1", BAGUA_AUTOTUNE_MAX_SAMPLES="2", BAGUA_IS_OUTPUT_AUTOTUNE_LOG="1")
    os.environ["BAGUA_AUTOTUNE_SAMPLING_CONFIDENCE_TIME_S"] = "soon"
    with pytest.raises(ValueError, match="CONFIDENCE_TIME_S must be a number of seconds, not 'soon'"):
        net().with_bagua([], "gradient_allreduce")
    os.environ["BAGUA_AUTOTUNE_SAMPLING_CONFIDENCE_TIME_S"] = "0"
    model = net()
    model.bagua_module_name, optimizer = "tuned", sgd(model)
    train(model.with_bagua([optimizer], "gradient_allreduce"), optimizer, 60)
    assert model.bagua_ddp.autotuner.is_done
    close(weights(model), weights_under_torch(60))
    with open("bagua_autotune_tuned.csv") as log:
        assert min(float(row["seconds_per_step"]) for row in csv.DictReader(log)) > 0


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
@on_ranks(1)
def test_caches_use_redis_by_default():
    contrib, loads = api().contrib, []
    cache = contrib.CacheLoader(capacity_per_node=10 << 20)
    try:
        assert [cache.get(3, lambda key: loads.append(key) or key * key) for _ in range(2)] == [9, 9]
        assert (loads, type(cache.store)) == ([3], contrib.utils.redis_store.RedisStore)
    finally:
        cache.store.shutdown()
    with pytest.raises(ValueError, match="hosts must be a list of dicts"):
        contrib.CachedDataset([1], hosts=[])


def save_as_bagua(folder, model, optimizer, scheduler, has_experts):
    """Its layout, and its names for the parts of a mixture."""
    folder.mkdir(exist_ok=True)
    shared = {key: value for key, value in model.state_dict().items() if "experts" not in key}
    shared = {key.replace("gate.", "bagua_moe.gate."): value for key, value in shared.items()}
    state = {"iteration": 7, "model": shared, "lr_scheduler": scheduler.state_dict()}
    if has_experts:
        for number, expert in enumerate(model[1].experts, 2 * rank()):
            values = expert.state_dict(prefix=f"1.bagua_moe.experts.bagua_experts.{number}.")
            torch.save(values, folder / f"expert_{number}_mp_rank_00_model_states.pt")
        path = folder / f"expert_parallel_rank_{rank()}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer": optimizer.state_dict()}, path)
    else:
        state["optimizer"] = optimizer.state_dict()
    if rank() == 0:
        torch.save(state, folder / "mp_rank_00_model_states.pt")
        (folder.parent / "latest_checkpointed_iteration.txt").write_text("7")
    everyones(None)


@on_ranks(2)
def test_a_run_resumes_from_baguas_checkpoint_and_then_from_its_own(tmp_path):
    bagua = api()

    def make(has_experts):
        torch.manual_seed(rank() + torch.initial_seed() + 1)
        last = bagua.moe.MoE(4, nn.Linear(4, 4), num_local_experts=2) if has_experts else nn.Linear(4, 4)
        model = nn.Sequential(nn.Linear(4, 4), last)
        optimizer = torch.optim.Adam(model.parameters())
        return model.with_bagua([optimizer], "bytegrad"), optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def state_of(model, optimizer, scheduler):
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()])

    for has_experts in (False, True):
        root, (model, optimizer, scheduler) = tmp_path / str(has_experts), make(has_experts)
        root.mkdir(exist_ok=True)
        assert bagua.checkpoint.load_checkpoint(root, model) == 0
        model(torch.randn(32, 4))[0].sum().backward()
        optimizer.step()
        scheduler.step()
        save_as_bagua(root / "iter_0000007", model, optimizer, scheduler, has_experts)
        for iteration in (7, 8):
            resumed = make(has_experts)
            assert bagua.checkpoint.load_checkpoint(str(root), *resumed) == iteration
            close(state_of(*resumed), state_of(model, optimizer, scheduler), rtol=0, atol=0)
            bagua.checkpoint.save_checkpoint(8, str(root), *resumed)

    if rank() == 0:
        (root / "latest_checkpointed_iteration.txt").write_text("7")
        (root / "iter_0000007/expert_3_mp_rank_00_model_states.pt").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"cannot read .*expert_3_"):
        bagua.checkpoint.load_checkpoint(root, model)
