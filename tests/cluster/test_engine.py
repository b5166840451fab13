"""Gradient all-reduce on all kinds of models and loops, against torch's DistributedDataParallel or one process."""

import asyncio
import collections
import copy
import dataclasses
import gc
import io
import logging
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.errors import ClusterError, RankMismatchError
from covey.tensors.nested import map_tensors
from tests.cluster.models import assert_identical_everywhere, batch, close, gradients, loss_of, net, sgd, train, weights
from tests.cluster.ranks import everyones, on_ranks, rank, ranks

TINY = 1e-4  # MiB, for several buckets.


def beside_torch(make, loop=train, theirs=None, **options):
    """Run `loop(model, optimizer, 4)` on both wrappers, from weights that differ between ranks."""
    models = DDP(make(rank()), **{"bucket_cap_mb": TINY} | options), TorchDDP(make(rank()), **theirs or {})
    for model in models:
        loop(model, torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5), 4)
    close(*(weights(model) for model in models))
    close(*(gradients(model) for model in models))
    assert_identical_everywhere(weights(models[0]))
    return models


def mean_gradients(model, loss):
    model = copy.deepcopy(model)
    model.zero_grad()
    (sum(loss(model, owner) for owner in ranks()) / len(ranks())).backward()
    return gradients(model)


def count_exchanges(model):
    exchanges = []
    model.bagua_buckets[0].append_python_op(exchanges.append)
    return exchanges


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": False}, {"algorithm": cluster.GradientAllReduceAlgorithm(hierarchical=True)}],
    ids=["views", "copies", "hierarchical"],
)
@on_ranks(1, 2, 3, (2, 2), (1, 3, 1))
def test_it_equals_torch(options):
    beside_torch(net, **options)


@on_ranks(3)
def test_several_streams():
    def wide(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 20_001), nn.Linear(20_001, 1)).double()

    beside_torch(wide, streams=3, bucket_cap_mb=1)


@on_ranks((2, 1))
def test_the_sum():
    model = DDP(net(), algorithm=cluster.GradientAllReduceAlgorithm(hierarchical=True, average=False))
    loss_of(model, 0).backward()
    close(gradients(model), mean_gradients(net(), lambda model, owner: 3 * loss_of(model, 0, owner)))


@on_ranks(2)
def test_four_passes_under_no_sync_take_one_exchange():
    def accumulate(model, optimizer, steps):
        exchanges = count_exchanges(model) if isinstance(model, DDP) else None
        for step in range(steps):
            optimizer.zero_grad(set_to_none=step % 2)
            with model.no_sync():
                for part in range(4):
                    loss_of(model, 10 * step + part).backward()
            loss_of(model, 10 * step + 4).backward()
            optimizer.step()
        assert exchanges is None or len(exchanges) == steps

    beside_torch(net, accumulate)


@on_ranks(2)
def test_exchanges_start_in_order_while_backward_runs():
    model, order, has_started = DDP(net(), bucket_cap_mb=0), [], threading.Event()
    for bucket in model.bagua_buckets:
        bucket.append_python_op(order.append).append_python_op(lambda name: has_started.set())
    model.module[0].weight.register_hook(lambda _: order.append(has_started.wait(30)))
    loss_of(model, 0).backward()
    assert [entry for entry in order if entry is not True] == list("012345")
    assert order.index(True) < order.index("5")


class Branches(nn.Module):
    """One layer is never used, one by some ranks on some steps, one is frozen, and two are tied."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("frozen", "a", "b", "sometimes", "never")})
        self.layers.b.weight = self.layers.a.weight
        self.layers.frozen.requires_grad_(False)
        self.calls = 0
        self.double()

    def forward(self, inputs):
        self.calls += 1
        hidden = self.layers.b(self.layers.a(self.layers.frozen(inputs)).tanh())
        return (self.layers.sometimes(hidden) if self.calls == rank() + 2 else hidden).sum(1, keepdim=True)


@pytest.mark.parametrize("as_view", [True, False])
@on_ranks(2, 3)
def test_unused_frozen_and_tied_parameters(as_view):
    ours, _ = beside_torch(Branches, theirs={"find_unused_parameters": True}, gradient_as_bucket_view=as_view)
    assert ours.module.layers.never.weight.grad is None


@on_ranks(2)
def test_a_parameter_that_thaws_is_exchanged_from_then_on():
    model = DDP(Branches(0))
    loss_of(model, 0).backward()
    model.requires_grad_()
    train(model, sgd(model, 0.01), 2)
    assert not torch.equal(model.module.layers.frozen.weight, Branches(0).layers.frozen.weight)
    assert_identical_everywhere(weights(model))


def normalised(seed):
    return net(seed).insert(1, nn.BatchNorm1d(11).double())


@on_ranks(2)
def test_buffers_are_the_first_ranks_and_evaluation_is_local():
    ours, theirs = beside_torch(normalised)
    close(ours.state_dict(), everyones(theirs.state_dict())[0])
    if rank() == 1:
        with torch.no_grad():
            ours.eval()(batch(0))
    apart = DDP(normalised(0), broadcast_buffers=False)
    train(apart, sgd(apart), 1)
    assert not torch.equal(*everyones(apart.module[1].running_mean))


class Mixed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(4, 4).double(), nn.Linear(4, 8).bfloat16()
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.scale, self.nothing = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.empty(0))

    def forward(self, inputs):
        hidden = self.second(self.first(inputs.double()).bfloat16()).float().view(-1, 2, 2, 2)
        return self.scale * self.convolution(hidden).flatten(1).sum(1, keepdim=True) + self.nothing.sum()


@on_ranks(2)
def test_mixed_dtypes_and_layouts():
    ours, _ = beside_torch(Mixed, bucket_cap_mb=1)
    assert ours.module.convolution.weight.grad.stride() == ours.module.convolution.weight.stride()


@on_ranks(2)
def test_autocast_with_loss_scaling_and_an_overflow_on_one_rank():
    def scaled(model, optimizer, steps):
        scaler = torch.amp.GradScaler("cpu", init_scale=16)
        for step in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, step) * (1e9 if (step, rank()) == (1, 1) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 8

    beside_torch(lambda seed: net(seed, torch.float32), scaled)


class Checkpointed(nn.Module):
    def __init__(self, seed, is_reentrant, repeats):
        super().__init__()
        self.net, self.unused, self.is_reentrant, self.repeats = net(seed), nn.Linear(1, 1), is_reentrant, repeats
        self.square = nn.Linear(4, 4).double()

    def forward(self, inputs):
        hidden = inputs.requires_grad_()
        for part in [self.square] * self.repeats + [self.net]:
            hidden = checkpoint(part, hidden, use_reentrant=self.is_reentrant)
        return hidden


@pytest.mark.parametrize(("is_reentrant", "repeats", "static"), [(False, 2, False), (True, 1, False), (True, 2, True)])
@on_ranks(2)
def test_activation_checkpointing(is_reentrant, repeats, static):
    model = DDP(Checkpointed(0, is_reentrant, repeats), bucket_cap_mb=TINY, static_graph=static)
    for step in range(3):
        model.zero_grad()
        loss_of(model, step).backward()
        close(
            gradients(model), mean_gradients(model.module, lambda model, owner, step=step: loss_of(model, step, owner))
        )


@on_ranks(2)
def test_reentrant_checkpoints_that_share_a_parameter_get_advice():
    model = DDP(Checkpointed(0, True, 2))
    with pytest.raises(ClusterError, match=r"square.* grew again .* static_graph=True"):
        loss_of(model, 0).backward()


def two_forwards(model, owner):
    return loss_of(model, 0, owner) * loss_of(model, 1, owner)


def gradient_penalty(model, owner):
    inputs = batch(0, owner).requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return slope.square().sum() + loss_of(model, 1, owner)


def changed_in_place_with_decay(model, owner):
    decay = sum(parameter.square().sum() for parameter in model.parameters())
    return model(batch(0, owner)).mul_(2).square().sum() + decay


@pytest.mark.parametrize("has_unused", [False, True])
@on_ranks(2)
def test_unusual_losses_take_one_exchange(has_unused):
    module = net()
    module.register_parameter("spare", nn.Parameter(torch.ones(2).double()) if has_unused else None)
    model = DDP(module, bucket_cap_mb=TINY)
    exchanges = count_exchanges(model)
    for number, loss in enumerate([two_forwards, gradient_penalty, changed_in_place_with_decay], 1):
        model.zero_grad()
        loss(model, rank()).backward()
        close(gradients(model), mean_gradients(module, loss))
        assert len(exchanges) == number


@on_ranks(2)
def test_a_retained_graph_and_backward_with_inputs():
    model = DDP(normalised(0))
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    loss.backward(inputs=list(model.parameters()))
    close(gradients(model), mean_gradients(model.module, lambda model, owner: 2 * loss_of(model, 0, owner)))


class Detour(nn.Module):
    """Only rank 0 takes it."""

    def __init__(self):
        super().__init__()
        self.net, self.detour = net(), nn.Linear(4, 4).double()

    def forward(self, inputs, owner):
        return self.net(inputs if owner else self.detour(inputs))


@on_ranks(2)
def test_a_chain_of_models_whose_last_has_a_parameter_that_one_rank_leaves_unused():
    def loss(chain, owner):
        return chain[1](chain[0](batch(0, owner)), owner).sum()

    modules = nn.ModuleList([nn.Linear(4, 4).double(), Detour()])
    chain = [DDP(module) for module in modules]
    loss(chain, rank()).backward()
    close(gradients(modules), mean_gradients(modules, loss))


@on_ranks(2)
def test_a_model_that_is_cast_or_given_new_parameters_must_be_wrapped_again():
    model = DDP(net(0, torch.float32))
    loss_of(model, 0).backward()
    model.double().zero_grad()
    with pytest.raises(ClusterError, match=r"0\.weight has become torch\.float64 on cpu"):
        loss_of(model, 1).backward()
    model.set_algorithm("gradient_allreduce")
    model.module[4] = nn.Linear(6, 1).double()
    with pytest.raises(ClusterError, match=r"4\.weight has been replaced"):
        loss_of(model, 1).backward()
    model.set_algorithm("gradient_allreduce")
    model.zero_grad()
    loss_of(model, 1).backward()
    close(gradients(model), mean_gradients(model.module, lambda model, owner: loss_of(model, 1, owner)))


@on_ranks(2)
def test_no_parameter_is_trained_outside_the_buckets():
    for is_the_rest_frozen in (False, True):
        model = DDP(net(0)).requires_grad_(not is_the_rest_frozen)
        model.module.insert(2, nn.Linear(11, 11).double())
        with pytest.raises(ClusterError, match=r"2\.weight has been replaced or added"):
            loss_of(model, 0).backward()
    with pytest.raises(ClusterError, match=r"2\.weight has been replaced or added"):
        train(model.module, sgd(model), 1)
    model.set_algorithm("gradient_allreduce")
    train(model, sgd(model), 2)
    assert_identical_everywhere(weights(model))

    def half_frozen(**options):
        module = net(0)
        module[0].requires_grad_(False), module[2].requires_grad_(False)
        optimizer = torch.optim.SGD(module[4].parameters(), 0.1)
        return DDP(module, optimizers=optimizer, **options)

    model = half_frozen()
    loss_of(model, 0)  # An evaluation without no_grad leaves its step open.
    model.requires_grad_()
    with pytest.raises(ClusterError, match=r"0\.weight was thawed too late"):
        loss_of(model, 1).backward()

    model = half_frozen()
    model.module[2 * rank()].requires_grad_()
    with pytest.raises(RankMismatchError, match=r"rank 1 has frozen parameter 0\.weight"):
        loss_of(model, 0)

    with pytest.raises(ValueError, match=r"needs the optimizer of 0\.weight"):
        loss_of(half_frozen(algorithm="low_precision_decentralized").requires_grad_(), 0)


@on_ranks(1)
def test_a_packed_sequence_moves_as_in_torch():
    module = nn.Linear(1, 1)
    module.forward = lambda inputs: inputs["packed"]
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = DDP(module, device_ids=["meta"])({"packed": packed})
    assert [part.device for part in moved] == [part.device for part in packed.to("meta")]
    assert moved.batch_sizes.tolist() == [2, 1, 1]


@on_ranks(1)
def test_an_operation_that_is_cancelled_within_fails_the_step():
    def operation(name):
        raise asyncio.CancelledError

    model = DDP(net(0))
    model.bagua_buckets[0].append_python_op(operation)
    with pytest.raises(RuntimeError, match="CancelledError"):
        loss_of(model, 0).backward()


@dataclasses.dataclass(frozen=True)
class Output:
    parts: dict


class Hidden:
    def __init__(self, parts):
        self.parts = parts


class Boxed(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.net, self.aside, self.box = net(), nn.Linear(4, 1).double(), box

    def forward(self, inputs):
        return self.box({"main": [(self.net(inputs), "text")], "aside": self.aside(inputs)})


def main_loss(model, owner):
    return model(batch(0, owner)).parts["main"][0][0].sum()


@on_ranks(2)
def test_nested_outputs_of_which_some_are_unused():
    model = DDP(Boxed(Output))
    main_loss(model, rank()).backward()
    close(gradients(model), mean_gradients(model.module, main_loss))


def test_containers_keep_their_types():
    ones = torch.ones(2, 1)
    for value in (ones.max(1), nn.utils.rnn.pack_sequence([ones]), collections.OrderedDict(a=ones), Output([ones])):
        mapped = map_tensors(lambda tensor: 2 * tensor if tensor.is_floating_point() else tensor, value)
        assert type(mapped) is type(value)
        assert ("2." in repr(mapped), "2." in repr(value)) == (True, False)


@on_ranks(2)
def test_a_pass_whose_end_is_hidden_ends_at_the_optimizer_or_raises():
    model = DDP(Boxed(Hidden))
    main_loss(model, rank()).backward()
    sgd(model, 0).step()
    close(gradients(model), mean_gradients(model.module, main_loss))
    main_loss(model, rank()).backward()
    with pytest.raises(ClusterError, match="never finished"):
        main_loss(model, rank())


@on_ranks(2, 3, 5)
def test_collectives_inside_backward():
    def chatty(seed):
        def talk(gradient):
            dist.all_reduce(torch.ones(3))
            return cluster.all_reduce(gradient, cluster.ReduceOp.AVG)

        model = net(seed)
        model[0].register_forward_hook(lambda _, inputs, output: output.register_hook(talk) and None)
        return model

    ours, theirs = DDP(chatty(0), bucket_cap_mb=0), chatty(0)
    for model in (ours, theirs):
        loss_of(model, 0).backward()
    close(gradients(ours), [sum(own) / len(own) for own in zip(*everyones(gradients(theirs)), strict=True)])


@on_ranks(3)
def test_the_first_rank_gives_weights_optimizer_state_and_scalars():
    model, fresh = normalised(rank()), net(rank())
    model[0].requires_grad_(False)
    model[1].running_var += rank()
    optimizer, idle = torch.optim.Adam(model.parameters(), 0.1 + rank()), sgd(fresh, 0.1 + rank())
    train(model, optimizer, [2, 0, 1][rank()])
    before = everyones((model.state_dict(), optimizer.state_dict()))[0]
    DDP(model, optimizers=[optimizer])
    DDP(fresh, optimizers=idle)
    close((model.state_dict(), optimizer.state_dict()["state"]), (before[0], before[1]["state"]), rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == before[1]["param_groups"]
    assert (idle.param_groups[0]["lr"], idle.state) == (0.1, {})


@on_ranks(2)
def test_experts_and_ignored_names_stay_each_ranks_own():
    model = net(rank())
    model[0].weight.expert, model._ddp_params_and_buffers_to_ignore = True, ["2.bias"]
    wrapped = DDP(model)
    loss_of(wrapped, 0).backward()
    for name, parameter in model.named_parameters():
        is_shared = name not in ("0.weight", "2.bias")
        assert torch.equal(*everyones(parameter.detach())) == torch.equal(*everyones(parameter.grad)) == is_shared


@on_ranks(4)
def test_models_on_subgroups():
    groups = [cluster.new_group([0, 2]), dist.new_group([1, 3])]
    with pytest.raises(ValueError, match="not in the process group"):
        DDP(net(), process_group=groups[1 - rank() % 2])
    model = DDP(net(rank()), process_group=groups[rank() % 2])
    train(model, sgd(model), 2)
    first, second, third, fourth = everyones(weights(model))
    assert (torch.equal(first, third), torch.equal(second, fourth), torch.equal(first, second)) == (True, True, False)


@on_ranks(2)
def test_checkpoint_code_for_torch_works_and_copies_are_local():
    ours, theirs = beside_torch(net)
    ours.load_state_dict(theirs.state_dict())
    net().load_state_dict(ours.module.state_dict())
    hooked, file = cluster.with_bagua(net(), [], "gradient_allreduce"), io.BytesIO()
    torch.save(hooked, file)
    for local in (copy.deepcopy(hooked), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        train(local, sgd(local), rank() + 1)
    close(copy.deepcopy(ours).eval()(batch(0)), ours.module(batch(0)))
    with pytest.raises(ClusterError, match="not connected"):
        copy.deepcopy(ours)(batch(0))


@on_ranks(2)
def test_the_function_form_and_switching_algorithm():
    ours, theirs = net(rank()), TorchDDP(net(rank()))
    optimizers = sgd(ours), sgd(theirs)
    for turn, name in enumerate(["gradient_allreduce", "async", "bytegrad", "decentralized", "gradient_allreduce"]):
        assert cluster.with_bagua(ours, optimizers[:1], cluster.Algorithm.init(name)) is ours
        if turn in (0, 4):  # The oracle takes up from the state that the switch left.
            theirs.module.load_state_dict(ours.state_dict())
            optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
            train(theirs, optimizers[1], 2)
        train(ours, optimizers[0], 2)
        if turn in (0, 4):
            close(weights(ours), weights(theirs))
    assert (ours.bagua_optimizers, ours.bagua_module_name, len(ours.bagua_buckets)) == (
        [optimizers[0]],
        "Sequential",
        1,
    )


@on_ranks(2)
def test_a_dropped_wrapper_leaves_a_local_model_that_can_be_freed():
    module = net()
    model = DDP(module)
    model.set_algorithm("bytegrad")
    train(model, sgd(model), 1)
    del model
    train(module, sgd(module), rank() + 1)
    reference = weakref.ref(module[0].weight)
    del module
    gc.collect()
    assert reference() is None


@on_ranks(2)
def test_torch_compile_inside_and_outside():
    for wrap in (lambda m: DDP(torch.compile(m, backend="eager")), lambda m: torch.compile(DDP(m), backend="eager")):
        model = wrap(net())
        loss_of(model, 0).backward()
        close(gradients(model), mean_gradients(net(), lambda model, owner: loss_of(model, 0, owner)))


@on_ranks(1)
def test_the_debug_log_names_each_operations_tensors():
    log, logger = io.StringIO(), logging.getLogger("covey.cluster")
    logger.addHandler(logging.StreamHandler(log))
    logger.setLevel(logging.DEBUG)
    model = DDP(net(), bucket_cap_mb_list=[50 / 2**20, 1])
    model.bagua_module_name = "critic"
    loss_of(model, 0).backward()
    assert log.getvalue().splitlines() == [
        "critic: allreduce on bucket 0 (56 bytes): 4.bias, 4.weight",
        "critic: allreduce on bucket 1 (1016 bytes): 2.bias, 2.weight, 0.bias, 0.weight",
    ]


@on_ranks(2)
def test_what_one_rank_loads_after_wrapping_raises_at_the_first_step():
    trained = net(7)
    train(trained, donor := sgd(trained), 1)
    for part in ("weights", "optimizer"):
        optimizer = sgd(module := net())
        model = DDP(module, optimizers=[optimizer])
        if rank() == 0:
            model(batch(0))  # A trial, which must not communicate.
            target, source = (module, trained) if part == "weights" else (optimizer, donor)
            target.load_state_dict(source.state_dict())
        with pytest.raises(RankMismatchError, match=r"parameter 0\.weight or its optimizer state has come to differ"):
            train(model, optimizer, 1)

    ours, theirs = DDP(net()), TorchDDP(net(7))
    ours.module.load_state_dict(net(7).state_dict())
    for model in (ours, theirs):
        train(model, sgd(model), 1)
    with mock.patch("covey.cluster.replicas.digests", side_effect=AssertionError("only the first step pays")):
        for model in (ours, theirs):
            train(model, sgd(model), 1)
    close(weights(ours), weights(theirs))
