"""Users' own algorithms, against their formulas. Each rank is a new process, which `install` may patch."""

import copy
import importlib
import threading

import pytest
import torch

import covey.compat
from covey.cluster.comm.groups import default_group
from covey.errors import ClusterError
from tests.cluster import formulas
from tests.cluster.models import close, loss_of, net, train, weights
from tests.cluster.ranks import PATIENCE, everyones, on_accelerators, on_ranks, own_device, rank, ranks


def own_algorithms():
    covey.compat.install()
    return importlib.import_module("tests.compat.programs.bagua_algorithms")


def trained(algorithm, steps, do_flatten=True, device="cpu"):
    model = net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=formulas.LR)
    train(model.with_bagua([optimizer], algorithm, do_flatten=do_flatten), optimizer, steps)
    return model


def descent(steps, combine):
    x = weights(net())
    for step in range(steps):
        x = x - formulas.LR * combine(step, torch.stack([formulas.gradient(x, step, other) for other in ranks()]))
    return x


@on_ranks(2)
def test_python_operations_resets_and_unused_parameters():
    own = own_algorithms()
    for do_flatten in (True, False):
        model = trained(own.Using(own.SignVote), 3, do_flatten)
        close(weights(model), descent(3, lambda step, gradients: gradients.sign().sum(0) / 2))
        assert isinstance(model.bagua_algorithm, own.SignVote)
        late = model.bagua_buckets[0]
        assert (late.bytes(), len(late.flattened_tensor()), late.check_flatten() or not do_flatten) == (104, 16, True)
    assert copy.deepcopy(model).bagua_algorithm is None

    model = trained(own.Using(own.SumsFromTheThirdStep), 2)
    if rank() == 0:  # An evaluation neither resets, nor uses up the step that does.
        loss_of(model.eval(), 0)
    train(model.train(), model.bagua_optimizers[0], [2, 3])
    close(weights(model), descent(4, lambda step, gradients: gradients.sum(0) if step >= 2 else gradients.mean(0)))

    model = net()
    model.spare = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    model.with_bagua([], own.Using(own.SignVote)).zero_grad()
    loss_of(model, 0).backward()
    assert model.spare.grad.tolist() == [0, 0]


def check_decentralized_operations(device):
    own = own_algorithms()
    nodes = default_group().nodes
    for hierarchical, do_flatten in [(True, False), (False, True)]:
        teams = nodes if hierarchical else [(other,) for other in ranks()]
        for mode in ("all", "shift_one"):
            gossip = own.Using(own.Gossip, hierarchical=hierarchical, peer_selection_mode=mode)
            model = trained(gossip, 5, do_flatten, device)
            close(weights(model).cpu(), formulas.decentralized(teams, 5, mode, interval=2)[rank()])

        model = trained(own.Using(own.Ring, hierarchical=hierarchical), 4, do_flatten, device)
        close(weights(model).cpu(), formulas.low_precision(teams, 4, interval=1)[rank()])
        states, leaders = everyones([part.cpu().clone() for part in model.bagua_algorithm.state]), [t[0] for t in teams]
        for place, leader in enumerate(leaders):
            _, left, right = states[leader]
            assert torch.equal(left, states[leaders[place - 1]][0])
            assert torch.equal(right, states[leaders[(place + 1) % len(leaders)]][0])


def check_the_asynchronous_operation(device):
    own = own_algorithms()
    model = trained(own.Using(own.Background), 1 + rank(), device=device)
    algorithm, before = model.bagua_algorithm, weights(model)
    mean = sum(everyones(before.cpu())).to(device) / 2

    loss = loss_of(model, 0)
    thread = threading.Thread(target=algorithm.keep_averaging, args=[model.bagua_ddp], daemon=True)
    thread.start()
    everyones(None)
    assert torch.equal(weights(model), before)
    loss.backward()
    for _ in range(1 + 5 * rank()):  # The second rank gets its rounds although the first has aborted.
        assert algorithm.rounds.acquire(timeout=PATIENCE)
    algorithm.operation.abort()
    thread.join(PATIENCE)
    assert not thread.is_alive()
    algorithm.operation.lock_weight()
    close(weights(model), mean)

    algorithm.operation.reset()
    model[0].bias.data += rank()
    algorithm.operation.unlock_weight()
    algorithm.exchange(model.bagua_ddp)
    close(model[0].bias.data, mean[44:55] + 0.5)


@on_ranks((2, 1))
def test_decentralized_operations():
    check_decentralized_operations("cpu")


@on_ranks(2)
def test_the_asynchronous_operation_waits_for_the_lock_and_stops_once_all_have_aborted():
    check_the_asynchronous_operation("cpu")


@on_accelerators(2)
def test_operations_on_accelerators():
    check_decentralized_operations(own_device())
    check_the_asynchronous_operation(own_device())


@on_ranks(2)
def test_buckets_without_a_model_and_bad_input():
    own = own_algorithms()
    values, holder = torch.full((3,), 2.0 * rank()), {"payload": torch.ones(2) + rank()}
    proxy = torch.empty(0).ensure_bagua_tensor(
        "proxy", "loose", lambda _: holder["payload"], lambda _, new: holder.update(payload=new)
    )
    bucket = own.BaguaBucket([values.ensure_bagua_tensor("values", "loose"), proxy], "0", flatten=True, alignment=4)
    bucket.append_centralized_synchronous_op()
    backend = own.bagua.get_backend("loose")
    backend.register_ordered_buckets([bucket.backend_bucket])
    proxy.bagua_setter_closure(torch.ones(2) + 4 * rank())
    for tensor in bucket.tensors:
        tensor.bagua_mark_communication_ready()
    backend.wait_pending_comm_ops()
    assert (values.tolist(), holder["payload"].tolist()) == ([1, 1, 1], [3, 3])
    assert bucket.flattened_tensor().tolist() == [1, 1, 1, 3, 3, 0, 0, 0]

    storage = torch.arange(5.0).untyped_storage()
    values.bagua_set_storage(storage, 2)
    assert values.tolist() == [2, 3, 4]
    view = values.to_bagua_tensor("view")
    assert (view.data_ptr(), view.bagua_tensor_name, values.bagua_tensor_name) == (values.data_ptr(), "view", "values")

    with pytest.raises(ClusterError, match="call its ensure_bagua_tensor"):
        torch.ones(1).bagua_mark_communication_ready()
    with pytest.raises(ClusterError, match="view is in no bucket"):
        view.bagua_mark_communication_ready()
    with pytest.raises(ValueError, match="peer_weight must hold 8 x"):
        bucket.append_decentralized_synchronous_op(torch.ones(5))
    with pytest.raises(ValueError, match="needs flatten=True"):
        own.BaguaBucket([view], "1", flatten=False).append_asynchronous_model_average_op("all")
    with pytest.raises(TypeError, match="reify must return an AlgorithmImpl"):
        net().with_bagua([], own.Using(lambda group: None))
