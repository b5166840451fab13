"""The mixture of experts, against one process that holds all experts and routes token by token."""

import collections
import copy
import math

import pytest
import torch
from torch import nn

from covey import cluster
from covey.cluster.gating import TopKGate
from covey.errors import RankMismatchError
from tests.cluster.models import assert_identical_everywhere, batch, close, weights
from tests.cluster.ranks import everyones, on_ranks, rank, ranks

WIDTH, LOCAL = 4, 2


def expert(number):
    torch.manual_seed(number)
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH)).double()


def mixture(**options):
    layer = cluster.MoE(WIDTH, expert(0), LOCAL, **options).double()
    for number, own in enumerate(layer.experts, layer.first_expert):
        own.load_state_dict(expert(number).state_dict())
    return layer


def token_by_token(gate, experts, tokens, is_used, k, capacity):
    probabilities = (tokens @ gate.T).softmax(1)
    loads, kept = collections.Counter(), [[] for _ in tokens]
    for turn in range(k):
        for token in is_used.nonzero().flatten().tolist():
            choice = probabilities[token].argsort(descending=True)[turn].item()
            loads[choice] += 1
            kept[token] += [choice] * (loads[choice] <= capacity)
    output = torch.zeros_like(tokens)
    for token, choices in enumerate(kept):
        total = probabilities[token, choices].sum() if k == 2 else 1
        for choice in choices:
            output[token] += probabilities[token, choice] / total * experts[choice](tokens[token])
    firsts = nn.functional.one_hot(probabilities.argmax(1), len(experts)) * is_used.unsqueeze(1)
    loss = len(experts) * (probabilities.mean(0) * firsts.double().mean(0)).sum() if len(tokens) else gate.sum() * 0
    return output, loss, firsts.sum(0)


def check_against_one_process(k, factor, device):
    layer = mixture(k=k, eval_capacity_factor=factor, min_capacity=1).to(device)
    model = cluster.DistributedDataParallel(layer).eval()  # So that it draws no random numbers.
    gate, experts = layer.gate.wg.weight.detach().cpu().requires_grad_(), list(map(expert, range(layer.num_experts)))
    inputs = [torch.randn(count, WIDTH).double().requires_grad_() for count in (21, 0, 8)[: len(ranks())]]
    masks = [torch.arange(len(tokens)) % 5 > 0 for tokens in inputs]
    results = [
        token_by_token(gate, experts, tokens, mask, k, math.ceil(k * factor * len(tokens) / len(experts)))
        for tokens, mask in zip(inputs, masks, strict=True)
    ]
    (sum(output.sin().sum() + loss for output, loss, _ in results) / len(results)).backward()

    own = inputs[rank()].detach().to(device).requires_grad_()
    output, loss, counts = model(own.unsqueeze(0), masks[rank()].to(device))
    (output.sin().sum() + loss).backward()
    close((output[0], loss, counts), results[rank()], check_device=False)
    expected = [gate, inputs[rank()], *nn.ModuleList(experts[layer.first_expert :][:LOCAL]).parameters()]
    found = [layer.gate.wg.weight.grad, own.grad / len(results), *(p.grad for p in layer.experts.parameters())]
    close(found, [torch.zeros_like(t) if t.grad is None else t.grad for t in expected], check_device=False)


@pytest.mark.parametrize("k", [1, 2])
@on_ranks(1, 2, 3)
def test_outputs_and_gradients_with_unequal_token_counts(k):
    for factor in (0.5, 10):
        check_against_one_process(k, factor, "cpu")


@on_ranks(2)
def test_training_under_autocast_keeps_experts_apart():
    torch.manual_seed(0)
    layer = cluster.MoE(WIDTH, nn.Sequential(nn.Linear(WIDTH, WIDTH)), k=2, noisy_gate_policy="Jitter")
    layer.experts[0].register_buffer("own", torch.tensor(rank()))
    layer = copy.deepcopy(layer)
    assert [cluster.is_moe_param(parameter) for parameter in layer.parameters()] == [False, True, True]
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    model = cluster.DistributedDataParallel(layer, optimizers=optimizer)
    torch.manual_seed(rank())
    for _ in range(80):
        tokens = torch.randn(32 + rank(), WIDTH)
        with torch.autocast("cpu"):
            output, balancing_loss, _ = model(tokens)
        optimizer.zero_grad()
        (loss := (output + tokens).square().mean()).add(0.01 * balancing_loss).backward()
        optimizer.step()
    assert loss < 0.05
    assert layer.experts[0].own == rank()
    assert_identical_everywhere(layer.gate.wg.weight)
    assert not torch.equal(*everyones(layer.experts[0][0].weight.detach()))


@on_ranks(2)
def test_all_loss_scalers_skip_when_one_rank_overflows_in_an_expert():
    layer, scaler = mixture(k=2), torch.amp.GradScaler("cpu", 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    model = cluster.DistributedDataParallel(layer, optimizers=optimizer)
    layer.experts[0][2].bias.register_hook(lambda gradient: gradient * (math.inf if (step, rank()) == (1, 1) else 1))
    for step in range(3):
        before = weights(layer)
        optimizer.zero_grad()
        scaler.scale(model(batch(step))[0].square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(weights(layer), before) == (step == 1)
    assert scaler.get_scale() == 2
    assert_identical_everywhere(layer.gate.wg.weight)


@on_ranks(2)
def test_clipping_the_experts_with_the_rest_raises_before_the_ranks_differ():
    layer = mixture(k=2)
    model, optimizer = cluster.DistributedDataParallel(layer), torch.optim.SGD(layer.parameters(), 0.1)

    def step(*parts):
        optimizer.zero_grad()
        model(batch(0))[0].square().mean().backward()
        for part in parts:
            nn.utils.clip_grad_norm_(part.parameters(), 1e-3)
        optimizer.step()

    step(layer.gate, layer.experts)
    with pytest.raises(RankMismatchError, match="the shared parameters and the experts apart"):
        step(layer)
    assert_identical_everywhere(layer.gate.wg.weight)


@on_ranks(2)
def test_experts_whose_parameters_were_replaced_stay_each_ranks_own():
    layer = mixture()
    layer.load_state_dict(layer.state_dict(), assign=True)  # As after building it on the meta device.
    cluster.DistributedDataParallel(layer)
    close(weights(layer.experts[0]), weights(expert(LOCAL * rank())))
    assert all(map(cluster.is_moe_param, layer.experts.parameters()))


def gate_with(probabilities, k, factor, policy=None):
    torch.manual_seed(0)
    gate = TopKGate(1, len(probabilities), k, factor, factor, 0, policy)
    gate.wg.weight.data = torch.tensor(probabilities).log().unsqueeze(1)
    return gate(torch.ones(20_000, 1), None)


def test_noise_samples_by_probability_and_overflow_drops_at_random():
    def shares(routes):
        return pytest.approx((routes.loads / 20_000).tolist(), abs=0.02)

    assert shares(gate_with([0.6, 0.3, 0.1], 1, 3, "RSample")) == [0.6, 0.3, 0.1]
    assert shares(gate_with([0.6, 0.3, 0.1], 2, 3)) == [1, 0.75, 0.25]
    crowded = gate_with([0.6, 0.4], 1, 1)
    assert (crowded.loads.tolist(), crowded.first_choices.tolist()) == ([10_000, 0], [20_000, 0])
    assert crowded.tokens.float().mean() == pytest.approx(10_000, rel=0.03)
    jittered = gate_with([0.6, 0.4], 1, 2, "Jitter").weights
    assert 0.599 < jittered.min() < 0.5995 < 0.6005 < jittered.max() < 0.601


@on_ranks(1)
def test_bad_input():
    cases = {
        "k must be 1 or 2": lambda: mixture(k=3),
        "noisy_gate_policy": lambda: mixture(noisy_gate_policy="jitter"),
        "capacity_factor": lambda: mixture(capacity_factor=0),
        "tokens of size 4, not 8": lambda: mixture()(torch.ones(2, 8)),
        "3 values for 2 tokens": lambda: mixture()(torch.ones(2, 4), torch.ones(3)),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
