"""Starting, the environment, subgroups and nodes."""

import os

import pytest
import torch
import torch.distributed as dist

from covey import cluster
from covey.cluster.comm.groups import set_nccl_streams
from covey.errors import NotRunningError, RankMismatchError
from tests.cluster.models import assert_identical_everywhere, net, sgd, train, weights
from tests.cluster.ranks import everyones, on_ranks, rank, ranks, run

LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def sum_of_ranks(comm=None):
    tensor = torch.tensor(rank())
    cluster.allreduce_inplace(tensor, comm=comm)
    return tensor.item()


@on_ranks(1, starts=False)
def test_without_a_launcher_there_is_one_rank():
    for name in LAUNCHER:
        del os.environ[name]
    with pytest.raises(NotRunningError, match="init_process_group"):
        cluster.barrier()
    for _ in range(2):
        assert not cluster.is_initialized()
        cluster.init_process_group()
        assert (rank(), len(ranks()), cluster.get_local_size(), cluster.get_node_rank()) == (0, 1, 1, 0)
        assert dist.get_backend() == "gloo" or torch.cuda.is_available()
        with pytest.raises(RuntimeError, match="already"):
            cluster.init_process_group()
        dist.destroy_process_group()


def test_the_getters(monkeypatch):
    for name, value in {
        "RANK": " 5\r",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "NODE_RANK": "2",
        "GROUP_RANK": "",
    }.items():
        monkeypatch.setenv(name, value)
    assert (rank(), len(ranks()), cluster.get_local_rank(), cluster.get_node_rank()) == (5, 8, 1, 2)
    monkeypatch.setenv("GROUP_RANK", "3")
    assert cluster.get_node_rank() == 3
    monkeypatch.setenv("WORLD_SIZE", "eight")
    with pytest.raises(ValueError, match=r"WORLD_SIZE .* 'eight'"):
        cluster.get_world_size()


@on_ranks(4, starts=False)
def test_a_store_of_the_callers(tmp_path):
    store, me = dist.FileStore(str(tmp_path / "store")), rank()
    for name in LAUNCHER:
        del os.environ[name]
    with pytest.raises(ValueError, match="local_world_size"):
        cluster.init_process_group(store, me, 4)
    cluster.init_process_group(store, me, 4, 2)
    assert cluster.from_torch_group(dist.group.WORLD).nodes == [(0, 1), (2, 3)]
    assert sum_of_ranks() == 6


@pytest.mark.parametrize("also_ours", [False, True])
@on_ranks(2, starts=False)
def test_a_group_that_torch_has_made(also_ours):
    dist.init_process_group("gloo")
    if also_ours:
        cluster.init_process_group()
    model = cluster.DistributedDataParallel(net(rank()))
    train(model, sgd(model), 2)
    assert_identical_everywhere(weights(model))


def test_a_restart_is_not_misled_by_what_the_store_still_holds():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert [run(size, sum_of_ranks, store=store) for size in (2, 2, 3)] == [[1, 1], [1, 1], [3, 3, 3]]


@on_ranks(4)
def test_subgroups_count_their_own_ranks_and_leave_others_alone():
    group, torch_group = cluster.new_group([3, 1]), dist.new_group([0, 1, 2])
    comm, tensor = group.get_global_communicator(), torch.tensor(rank())
    cluster.broadcast(tensor, 1, comm)
    assert everyones((comm.rank(), tensor.item())) == [(-1, 0), (0, 3), (-1, 2), (1, 3)]
    assert sum_of_ranks(torch_group) == 3
    if rank() < 3:
        assert cluster.from_torch_group(torch_group) is cluster.from_torch_group(torch_group)
    for wrong in ([0, 4], [1, 1], [], [-1]):
        with pytest.raises(ValueError, match="rank"):
            cluster.new_group(wrong)
    with pytest.raises(RankMismatchError, match=r"rank 1 for one of \[1\]"):
        cluster.new_group([rank()])


@on_ranks((1, 3, 1))
def test_communicators_within_and_across_unequal_nodes():
    world, some = cluster.new_group(), cluster.new_group([2, 3, 4])
    assert everyones(sum_of_ranks(world.get_intra_node_communicator())) == [0, 6, 6, 6, 4]
    assert everyones(sum_of_ranks(world.get_inter_node_communicator())) == [5, 5, 2, 3, 5]
    assert everyones(sum_of_ranks(some.get_inter_node_communicator())) == [0, 1, 6, 3, 6]


def test_streams_become_nccls_socket_options_unless_the_user_has_set_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_NSOCKS_PERTHREAD": "3"})
    set_nccl_streams(4)
    assert os.environ == {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "3"}
