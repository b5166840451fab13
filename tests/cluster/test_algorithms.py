"""Each algorithm against its formula, and in the loops that users write."""

import copy
import itertools
import math
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.cluster import QAdamAlgorithm, QAdamOptimizer
from covey.cluster.comm import reductions, swaps
from covey.compression import Float16Compression, MinMax8BitQuantization
from tests.cluster import formulas
from tests.cluster.models import assert_identical_everywhere, close, gradients, loss_of, net, sgd, train, weights
from tests.cluster.ranks import everyones, on_ranks, rank, ranks, run
from tests.support import ROOT

LAYOUTS = 2, 3, 4, (2,), (2, 1), (1, 3, 1)
SYNCHRONOUS = ["gradient_allreduce", "bytegrad", "qadam", "decentralized", "low_precision_decentralized"]


def nodes():
    numbers = everyones(cluster.get_node_rank())
    return [[r for r in ranks() if numbers[r] == node] for node in sorted(set(numbers))]


def teams():
    """With and without hierarchy, unless that is the same."""
    flat = [[r] for r in ranks()]
    return [(True, nodes())] + [(False, flat)] * (nodes() != flat)


def trained(algorithm, steps, device):
    model = net(rank()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), formulas.LR)
    train(DDP(model, optimizers=optimizer, algorithm=algorithm), optimizer, steps)
    return weights(model).cpu()


def wrapped(name, model, **options):
    optimizer = QAdamOptimizer(model.parameters(), 0.01, warmup_steps=3) if name == "qadam" else sgd(model)
    algorithm = QAdamAlgorithm(optimizer) if name == "qadam" else name
    return DDP(model, optimizers=optimizer, algorithm=algorithm, **options), optimizer


def check_bytegrad(device):
    for hierarchical, members in teams():
        found = trained(cluster.ByteGradAlgorithm(hierarchical), 4, device)
        close(found, formulas.bytegrad(members, 4)[rank()])
        assert_identical_everywhere(found)


def check_qadam_across_the_end_of_warm_up(device):
    for hierarchical, members in teams():
        model = net(rank()).to(device)
        groups = [{"params": model[:1].parameters(), "betas": (0.5, 0.999)}, {"params": model[1:].parameters()}]
        optimizer = QAdamOptimizer(groups, 0.01, warmup_steps=3, weight_decay=0.1)
        train(DDP(model, optimizers=optimizer, algorithm=QAdamAlgorithm(optimizer, hierarchical)), optimizer, 7)
        beta1 = torch.tensor([0.5] * 55 + [0.9] * 79, dtype=torch.float64)
        close(weights(model).cpu(), formulas.qadam(members, 7, 3, beta1, decay=0.1)[rank()])
        assert_identical_everywhere(weights(model))


def check_decentralized(device):
    for hierarchical, members in teams():
        for mode, interval in [("all", 1), ("all", 3), ("shift_one", 1), ("shift_one", 2)]:
            found = trained(cluster.DecentralizedAlgorithm(hierarchical, mode, interval), 5, device)
            close(found, formulas.decentralized(members, 5, mode, interval)[rank()])


def check_low_precision_decentralized(device):
    for hierarchical, members in teams():
        for interval in (1, 2):
            found = trained(cluster.LowPrecisionDecentralizedAlgorithm(hierarchical, interval), 6, device)
            close(found, formulas.low_precision(members, 6, interval)[rank()])


def check_formulas(device):
    check_bytegrad(device)
    check_qadam_across_the_end_of_warm_up(device)
    check_decentralized(device)
    check_low_precision_decentralized(device)


@on_ranks(*LAYOUTS)
def test_each_algorithm_equals_its_formula():
    check_formulas("cpu")


@on_ranks(1)
def test_a_name_whose_algorithm_needs_arguments_says_what_to_pass():
    with pytest.raises(TypeError, match=r"'qadam' needs arguments, so pass algorithm=QAdamAlgorithm\(q_adam_optimizer"):
        DDP(net(), algorithm="qadam")


@pytest.mark.parametrize("way", [swaps.WholeSwap, swaps.SlicedSwap])
@on_ranks(3)
def test_a_large_bucket_is_compressed_piece_by_piece_on_several_streams(way):
    reductions.best_way = lambda comm, device: way
    inputs = [torch.randn(1_700_001, generator=torch.Generator().manual_seed(r)) for r in ranks()]
    for codec, error in [("MinMaxUInt8", 2 * 11 / 255), (Float16Compression(), 0.01)]:
        member = cluster.BucketTensor("all", inputs[rank()].clone())
        group = cluster.new_group().duplicate(streams=2)
        bucket = cluster.Bucket([member], "one").append_centralized_synchronous_op(False, False, True, codec, group)
        member.mark_ready()
        list(bucket.operations[0].run())
        close(bucket.flattened_tensor(), sum(inputs), rtol=0, atol=1.3 * error)
        assert_identical_everywhere(bucket.flattened_tensor())


def test_qadam_is_adam_until_it_is_warm_and_takes_a_closure():
    ours = nn.Sequential(nn.Linear(4, 70_000), nn.Linear(70_000, 1)).double()  # Large enough to be stepped in parts.
    theirs = copy.deepcopy(ours)
    optimizer = QAdamOptimizer(ours.parameters(), warmup_steps=3, weight_decay=0.1)
    train(theirs, torch.optim.Adam(theirs.parameters(), weight_decay=0.1), 3)
    train(ours, optimizer, 2)
    optimizer.zero_grad()
    loss = loss_of(ours, 2)
    with torch.no_grad():
        assert optimizer.step(lambda: torch.is_grad_enabled() and (loss.backward() or loss)) is loss
    close(weights(ours), weights(theirs))


def test_qadam_takes_no_long_step_where_it_saw_no_gradient_in_warm_up():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = QAdamOptimizer([weight], 0.01, warmup_steps=1)
    for gradient in ([0.0, 0.0], [0.0, 1e30]):
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    close(weight.detach(), torch.tensor([0, -0.01 * math.sqrt(10)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(4)
def test_ring_neighbours_hold_exact_copies_although_steps_are_skipped(dtype):
    model, optimizer = wrapped("low_precision_decentralized", net(0, dtype), autotune=True, streams=2)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        (place,) = model.bagua_algorithm.places
        published = everyones(place.published)
        assert len(place.copies) == 2
        assert all(torch.equal(copy, published[peer]) for peer, copy in place.copies.items())
        if step != rank():
            optimizer.step()


def check_an_overflow_on_one_rank(name, device):
    (model, optimizer), scaler = wrapped(name, net(0, torch.float32).to(device)), torch.amp.GradScaler(device.type)
    for step in range(8):
        optimizer.zero_grad()
        loss = loss_of(model, step) * (math.inf if (step, rank()) in [(1, 0), (5, 1), (6, 2)] else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.barrier()
    assert weights(model).isfinite().all()
    assert loss_of(model.module, 0).item() < loss_of(net(), 0)
    model.inner.close()


@on_ranks((2, 1))
def test_an_overflow_on_one_rank_spoils_nothing_and_stalls_nobody():
    for name in [*SYNCHRONOUS, "async"]:
        check_an_overflow_on_one_rank(name, torch.device("cpu"))


@on_ranks(3)
def test_an_overflow_does_not_stay_in_the_padding():
    for name in ("bytegrad", "qadam"):
        model, optimizer = wrapped(name, net())
        assert model.bagua_buckets[0].flattened_tensor().numel() > len(weights(model))
        train(model, optimizer, 4)
        for factor in (math.inf, 1):
            optimizer.zero_grad()
            (loss_of(model, 4) * factor).backward()
        assert all(gradient.isfinite().all() for gradient in gradients(model))


@on_ranks((2,))
def test_a_node_skips_together_while_its_publication_is_put_off():
    module, scaler = net(0, torch.float32), torch.amp.GradScaler("cpu")
    optimizer, algorithm = sgd(module), cluster.LowPrecisionDecentralizedAlgorithm(communication_interval=3)
    model = DDP(module, optimizers=optimizer, algorithm=algorithm)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * (math.inf if rank() == 0 and step < 2 else 1)).backward()
        assert everyones(module[0].bias.grad.isfinite().all().item()) == [step == 2] * 2
        scaler.step(optimizer)
        scaler.update()
    assert_identical_everywhere(weights(model))


@pytest.mark.parametrize("name", SYNCHRONOUS)
@on_ranks(2)
def test_accumulation_and_spare_forward_passes_change_nothing(name):
    (plain, plain_optimizer), (fussy, optimizer) = wrapped(name, net()), wrapped(name, net())
    train(plain, plain_optimizer, 5)
    for step in range(5):
        optimizer.zero_grad()
        with fussy.no_sync():
            (loss_of(fussy, step) / 2).backward()
        loss_of(fussy, 99)
        (loss_of(fussy, step) / 2).backward()
        optimizer.step()
    close(weights(fussy), weights(plain))


@on_ranks(2)
def test_a_forward_pass_before_the_optimizers_step_does_not_lose_the_step():
    (plain, plain_optimizer), (model, optimizer) = (wrapped("decentralized", net()) for _ in range(2))
    train(plain, plain_optimizer, 1)
    loss_of(model, 0).backward()
    loss_of(model, 99)
    optimizer.step()
    loss_of(model, 1).backward()
    close(weights(model), weights(plain))


def weights_after_deterministic_runs():
    return {name: weights_after_a_deterministic_run(name) for name in SYNCHRONOUS}


def weights_after_a_deterministic_run(name):
    torch.use_deterministic_algorithms(False)
    model, optimizer = wrapped(name, net(rank(), torch.float32), deterministic=True, streams=2, bucket_cap_mb=1e-4)
    train(model, optimizer, 6)
    assert torch.are_deterministic_algorithms_enabled()
    return weights(model).tolist()


def test_two_deterministic_runs_are_bit_identical():
    first, second = (run((2, 1, 1), weights_after_deterministic_runs) for _ in range(2))
    assert first == second


def manual():
    page = (ROOT / "docs/how-to/cluster-algorithms.md").read_text()
    return re.search(r"```python\n(.*?)```", page.split("## Write your own")[1], re.S)[1]


@on_ranks(3, starts=False)
def test_the_manuals_own_algorithm():
    page = {}
    exec(manual(), page)
    model = DDP(net(), algorithm="majority_vote")
    local = copy.deepcopy(model.module)
    for module in (model, local):
        loss_of(module, 0).backward()
    votes = zip(*everyones(gradients(local)), strict=True)
    close(gradients(model), [sum(map(torch.sign, own)).sign() for own in votes])
    assert_identical_everywhere(weights(page["model"]))


class Replaceable(cluster.Algorithm):
    """Sums a tensor that is new at each step, and asks for a reset before the third."""

    def reify(self, process_group):
        return ReplaceableImpl(process_group)


class ReplaceableImpl(cluster.AlgorithmImpl):
    set_ups = 0

    def init_tensors(self, engine):
        self.engine, self.set_ups = engine, self.set_ups + 1
        self.member = cluster.BucketTensor(
            "count", torch.zeros(3), lambda: self.count, lambda new: vars(self).update(count=new)
        )
        return [self.member]

    def init_operations(self, engine, bucket):
        bucket.append_centralized_synchronous_op(average=False).append_python_op(
            lambda _: bucket.flattened_tensor().neg_()
        )

    def init_forward_pre_hook(self, engine):
        return lambda inputs: vars(self).update(count=torch.full([3], rank() + 10.0 * engine.steps))

    def init_backward_hook(self, engine):
        return lambda name, parameter: self.member.mark_ready() if name == "0.bias" else None

    def need_reset(self):
        return self.engine.steps == 2


@on_ranks(2)
def test_replaceable_tensors_padding_and_resets():
    model = DDP(net(), algorithm=Replaceable())
    for step in range(3):
        loss_of(model, step).backward()
        total = -1.0 - 20 * step
        assert model.bagua_algorithm.count.tolist() == [total] * 3
        assert model.bagua_buckets[0].flattened_tensor().tolist() == [total] * 3 + [0]
        assert model.bagua_algorithm.set_ups == 1 + step // 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [3, 33, 1001, (1 << 19) + 1])
@pytest.mark.parametrize("odd_value", [0, math.inf, math.nan])
def test_coding_in_place_is_as_exact(count, dtype, odd_value):
    codec, values = MinMax8BitQuantization(), torch.randn(count).to(dtype)
    values[0] = odd_value
    unaligned = torch.cat([torch.zeros(1, dtype=torch.uint8), codec.encode(values)])[1:]
    expected = codec.decode(unaligned, count, dtype)
    packed = codec.encode_in_place(values.clone())
    if not odd_value:
        half_step = (values.max() - values.min()).item() / 510 + 4 * torch.finfo(dtype).eps
        assert (codec.decode(packed, count, dtype) - values).abs().max() <= 1.001 * half_step
        codec.decode_into(packed, values)
        assert torch.equal(values, codec.decode(packed, count, dtype))
        assert values[0] == 0
    else:
        assert not codec.decode(packed, count, dtype).isfinite().all()
    codec.decode_into(unaligned, values)
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


def test_extremes_that_lie_on_a_tie_do_not_wrap_around():
    codec = MinMax8BitQuantization()
    for shift, scale in itertools.product([-900.5, -127.5, -0.5001, 0.4999, 0.5, 3000.5], [1e-30, 0.3, 1, 1e32]):
        values = (torch.arange(256.0) + shift) * scale
        decoded = codec.decode(codec.encode_in_place(values.clone()), 256, torch.float32)
        assert (decoded - values).abs().max() < 0.51 * scale
