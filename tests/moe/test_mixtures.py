"""Beam search against exhaustive search, and mixtures against the same experts run locally."""

import copy
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import covey
from covey.errors import ExpertNotFoundError, TooFewExpertsError
from covey.moe import (
    MoEBeamSearcher,
    RemoteMixtureOfExperts,
    RemoteSwitchMixtureOfExperts,
    declare_experts,
    get_experts,
)
from tests.moe.support import WIDTH, Expert, Turnstile, gradients_of, queued, rows
from tests.support import eventually

GRID = (2, 3)
CELLS = list(itertools.product(*map(range, GRID)))


def uid_at(cell):
    return "expert." + ".".join(map(str, cell))


@pytest.mark.parametrize("density", [1, 0.3, 0.02])
@pytest.mark.parametrize("grid", [(9,), (6, 7), (4, 5, 6)])
def test_beam_search_finds_what_exhaustive_search_does(swarm, grid, density):
    rng, servers, dht = random.Random(0), [swarm(), swarm()], swarm()
    cells = list(itertools.product(*map(range, grid)))
    owners = {cell: rng.choice(servers) for cell in rng.sample(cells, math.ceil(density * len(cells)))}
    for server, stray in zip(servers, [(99,) * len(grid), (0,) * (len(grid) + 1)], strict=True):
        for batch in ([cell for cell, owner in owners.items() if owner is server], [stray]):
            uids = list(map(uid_at, batch))
            assert declare_experts(server, uids, covey.get_dht_time() + 600) == dict.fromkeys(uids, True)
    scores, searcher = (
        [rows(40 * size, size).view(40, -1)[:, :size] for size in grid],
        MoEBeamSearcher(dht, "expert", grid),
    )
    for count in (1, 4):
        found = searcher.batch_find_best_experts(scores, count)
        for sample, experts in enumerate(found):
            best = sorted(owners, key=lambda cell: -sum(own[sample, n] for own, n in zip(scores, cell, strict=True)))
            assert [(e.uid, e.peer_id) for e in experts] == [(uid_at(c), owners[c].peer_id) for c in best[:count]]
    assert searcher.find_best_experts([own[0].tolist() for own in scores], 4) == found[0]

    before = dht.node.host.bytes_sent
    searcher.batch_find_best_experts(scores, 4)
    assert dht.node.host.bytes_sent - before < 200  # Upkeep at most: the answers are cached.


def test_each_declaration_lasts_until_its_own_time(swarm):
    server, dht, now = swarm(), swarm(), covey.get_dht_time()
    declare_experts(server, ["expert.0.0"], now + 600, wait=False).result()
    declare_experts(server, ["expert.0.1", "expert.1.0"], now + 0.3)
    searcher, scores = MoEBeamSearcher(dht, "expert.", GRID), [[0, 1], [0, 1, 2]]
    eventually(lambda: [expert.uid for expert in searcher.find_best_experts(scores, 3)] == ["expert.0.0"])
    assert list(map(bool, get_experts(dht, ["expert.0.0", "expert.0.1", "expert.0"]))) == [True, False, False]


@pytest.fixture
def experts(serve):
    """By cell. Each row of the grid has a server of its own."""
    modules = {cell: Expert(seed) for seed, cell in enumerate(CELLS)}
    for row in range(GRID[0]):
        server = serve({uid_at(cell): module for cell, module in modules.items() if cell[0] == row}, rate=1.0)
        for cell in CELLS:
            if cell[0] == row:
                modules[cell].server = server
    return modules


def mixture(dht, kind=RemoteMixtureOfExperts, **options):
    torch.manual_seed(0)
    return kind(in_features=WIDTH, grid_size=GRID, dht=dht, uid_prefix="expert.", **options).double()


def local_mixture(layer, x, k, *, without=(), cells=CELLS):
    """Return the output, the experts, and each sample's weights."""
    local, outputs, weights = {cell: Expert(seed) for seed, cell in enumerate(CELLS)}, [], []
    for sample, (first, second) in zip(x, (scores.split(GRID) for scores in layer.proj(x)), strict=True):
        best = sorted(cells, key=lambda cell: -(first[cell[0]] + second[cell[1]]).item())[:k]
        best = [cell for cell in best if cell not in without]
        shares = torch.stack([first[i] + second[j] for i, j in best]).softmax(0)
        outputs.append(sum(share * local[cell](sample) for share, cell in zip(shares, best, strict=True)))
        weights.append(dict(zip(best, shares.tolist(), strict=True)))
    return torch.stack(outputs), local, weights


def assert_equals_local(layer, k, **options):
    x = rows(16).requires_grad_()
    found, (expected, local, _) = layer(x), local_mixture(layer, x, k, **options)
    torch.testing.assert_close(*([y, *gradients_of(y, x, *layer.parameters())] for y in (found, expected)))
    return local


@pytest.mark.parametrize("k", [1, 3, 9])
def test_a_mixture_and_all_its_gradients_equal_a_local_one(swarm, experts, k):
    local = assert_equals_local(mixture(swarm(), k_best=k), k)
    for cell, module in local.items():
        gradient = module.layer.weight.grad
        torch.testing.assert_close(
            experts[cell].layer.weight, module.layer.weight - (0 if gradient is None else gradient)
        )
        assert experts[cell].server.module_backends[uid_at(cell)].update_count == (gradient is not None)


def test_one_request_goes_to_each_server_for_each_pass(swarm, experts, monkeypatch):
    layer, opened = mixture(swarm(), k_best=6), []
    stream = layer.dht.node.host.stream
    monkeypatch.setattr(layer.dht.node.host, "stream", lambda peer, method: opened.append(peer) or stream(peer, method))
    layer(rows(50)).sum().backward()
    assert sorted(opened) == sorted(2 * [experts[row, 0].server.dht.peer_id for row in range(2)])


def test_the_gate_sees_the_mean_over_middle_dimensions(swarm, serve):
    schema = {"args_schema": [covey.moe.BatchTensorDescriptor(3, WIDTH, dtype=torch.float64)]}
    serve({uid_at(cell): Expert(seed) for seed, cell in enumerate(CELLS)}, schema=schema)
    layer, x = mixture(swarm(), k_best=2), rows(12).view(4, 3, WIDTH)
    _, local, weights = local_mixture(layer, x.mean(1), 2)
    expected = [
        sum(share * local[cell](own) for cell, share in shares.items()) for own, shares in zip(x, weights, strict=True)
    ]
    torch.testing.assert_close(layer(x), torch.stack(expected))


@pytest.mark.parametrize("fault", [lambda x: x * math.nan, lambda x: 1 / 0], ids=["NaN", "raises"])
def test_a_broken_expert_is_left_out_of_both_passes(swarm, experts, fault, caplog):
    experts[0, 1].hook = fault
    assert_equals_local(mixture(swarm(), k_best=3), 3, without=[(0, 1)])
    assert experts[0, 1].server.module_backends["expert.0.1"].update_count == 0
    assert caplog.text.count("Left an expert out: expert expert.0.1") == 1


def test_a_slow_server_is_left_out_once_the_others_have_answered(swarm, serve):
    slow, cells = Expert(1), CELLS[:2]
    serve({uid_at(cells[0]): Expert(0)})
    server = serve({uid_at(cells[1]): slow})
    slow.hook = turnstile = Turnstile()
    try:
        assert_equals_local(mixture(swarm(), k_best=2, timeout_after_k_min=0), 2, cells=cells, without=cells[1:])
        with pytest.raises(TimeoutError, match=r"fewer than 2 experts answer: .*did not answer in time"):
            mixture(swarm(), k_best=2, k_min=2, forward_timeout=0.2)(rows(1))
        eventually(lambda: not queued(server))  # What nobody waits for is not kept.
    finally:
        turnstile.is_open.set()


def test_samples_whose_server_has_died_choose_again(swarm, experts):
    layer = mixture(swarm(), k_best=1)
    layer(rows(16))
    experts[0, 0].server.shutdown()
    assert_equals_local(layer, 1, cells=CELLS[3:])
    experts[1, 0].server.shutdown()
    with pytest.raises(TooFewExpertsError, match="16 of 16 samples"):
        layer(rows(16))
    layer.k_min, layer.allow_zero_outputs, x = 0, True, rows(2).requires_grad_()
    output = layer(x)
    assert not any(tensor.any() for tensor in [output, *gradients_of(output, x, layer.proj.weight)])


def test_samples_whose_server_is_still_leaving_choose_again(swarm, experts, monkeypatch):
    layer, leaving, turnstile = mixture(swarm(), k_best=1), experts[0, 0].server, Turnstile()
    layer(rows(16))
    monkeypatch.setattr(leaving, "_save", lambda: turnstile([]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(leaving.shutdown)
        try:
            assert turnstile.is_reached.wait(60)
            assert_equals_local(layer, 1, cells=CELLS[3:])
        finally:
            turnstile.is_open.set()


def test_a_deep_copy_has_its_own_gate_and_the_same_experts(swarm, experts):
    layer, x = mixture(swarm(), RemoteSwitchMixtureOfExperts).eval(), rows(4)
    expected, [expert] = layer(x), get_experts(layer.dht, ["expert.0.0"])
    twin, twin_expert = copy.deepcopy([layer, expert])
    torch.testing.assert_close([twin(x), twin_expert(x)], [expected, expert(x)])
    twin.proj.reset_parameters()
    torch.testing.assert_close(layer(x), expected)
    twin.load_state_dict(layer.state_dict())
    torch.testing.assert_close(twin(x), expected)


def test_under_autocast_inputs_take_the_experts_dtype(swarm, serve):
    serve({"expert.0.0": torch.nn.Tanh()}, schema={"args_schema": [covey.moe.BatchTensorDescriptor(WIDTH)]})
    layer, x = mixture(swarm(), k_best=1).float(), rows(3).bfloat16().requires_grad_()
    expected = x.float().tanh()
    expected = [expected, *gradients_of(expected, x)]
    for remote in (layer, *get_experts(layer.dht, ["expert.0.0"])):
        with torch.autocast("cpu", torch.bfloat16):
            found = remote(x)
        torch.testing.assert_close([found, *gradients_of(found, x)], expected)


def test_an_empty_batch_and_an_input_that_is_no_tensor(swarm, experts):
    layer = mixture(swarm(), RemoteSwitchMixtureOfExperts)
    output, loss = layer(rows(0))
    assert (output.shape, loss) == ((0, WIDTH), 0)
    with pytest.raises(TypeError, match="must be a tensor, not list"):
        layer([rows(1)])


def test_an_expert_that_fails_in_the_backward_pass_is_stood_in_for(swarm, serve):
    modules, x = {uid_at(cell): Expert(seed) for seed, cell in enumerate(CELLS[:2])}, rows(5).requires_grad_()
    serve(modules)
    layer, strict = mixture(swarm(), k_best=2), mixture(swarm(), k_best=2, backward_k_min=2)
    layer.proj.weight.data.zero_()  # So that only the experts give the input a gradient.
    found, doomed = layer(x), strict(x)
    modules["expert.0.1"].hook = lambda x: 1 / 0
    torch.testing.assert_close(gradients_of(found, x), gradients_of(Expert(0)(x), x))
    with pytest.raises(TooFewExpertsError, match=r"in the backward pass: .*ZeroDivisionError"):
        doomed.sum().backward()


def test_anomalies_and_an_empty_grid(swarm, serve):
    layer, x = mixture(swarm(), k_best=1, k_min=0, allow_zero_outputs=True, detect_anomalies=True), rows(3)
    with pytest.raises(ExpertNotFoundError, match=r"no server in this swarm has experts under expert\."):
        layer(x)
    module = Expert()
    serve({"expert.0.0": module}, rate=1.0)
    with pytest.raises(ValueError, match="input holds NaN"):
        layer(x * math.inf)
    with pytest.raises(ValueError, match="gradient of the mixture's output holds NaN"):
        (layer(x) * math.nan).sum().backward()

    module.hook = lambda x: x.where(x[:, :1] != 7, math.nan)
    x[1], local = 7, Expert()
    layer(x).sum().backward()
    local(x[[0, 2]]).sum().backward()
    torch.testing.assert_close(module.layer.weight, local.layer.weight - local.layer.weight.grad)


def test_the_switch_layer_equals_its_formula(swarm, experts):
    layer = mixture(swarm(), RemoteSwitchMixtureOfExperts, jitter_eps=0, utilization_alpha=0.75)
    x, local = rows(16).requires_grad_(), {cell: Expert(seed) for seed, cell in enumerate(CELLS)}
    output, loss = layer(x)
    probabilities = [scores.softmax(1) for scores in layer.proj(x).split(GRID, 1)]
    (p, i), (q, j) = (own.max(1) for own in probabilities)
    expected = x + torch.stack([p[n] * q[n] * local[i[n].item(), j[n].item()](x[n]) for n in range(len(x))])
    expected_loss = sum(
        size**2 * (own.mean(0) * (0.75 / size + 0.25 * chosen.bincount(minlength=size) / len(x))).mean()
        for size, own, chosen in zip(GRID, probabilities, (i, j), strict=True)
    )
    results = [
        [y, own, *gradients_of(y + own, x, *layer.parameters())]
        for y, own in [(output, loss), (expected, expected_loss)]
    ]
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)


def test_jitter_and_grid_dropout_act_in_training_alone(swarm, experts):
    x = rows(64)
    for options in [{"jitter_eps": 0.5}, {"jitter_eps": 0, "grid_dropout": 1e-9}]:
        layer = mixture(swarm(), RemoteSwitchMixtureOfExperts, utilization_alpha=0, **options)
        plain = layer.eval()(x)[0]
        assert torch.equal(layer(x)[0], plain)
        output, loss = layer.train()(x)
        assert not torch.allclose(output, plain)
    assert sorted(layer.grid_utilization.tolist()) == [0, 0, 0, 1, 1]
    assert all(gradient.isfinite().all() for gradient in gradients_of(output + loss, *layer.parameters()))
