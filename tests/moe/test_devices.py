"""Experts and their clients on an accelerator, against the same modules on a CPU."""

import contextlib
import copy
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from covey.compression import CompressionType
from covey.errors import RemoteError
from covey.moe import (
    BatchTensorDescriptor,
    ModuleBackend,
    RemoteMixtureOfExperts,
    RemoteSwitchMixtureOfExperts,
    Server,
    get_experts,
    load_experts,
    store_experts,
)
from covey.moe.server import replicas
from covey.moe.wire import decode_tensor, encode_tensors
from covey.tensors.devices import on_stream
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_accelerator, on_standin, without_float64
from tests.moe.support import Turnstile, queued
from tests.support import eventually

WIDTH = 32

FUSED_ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=0.1, fused=True)  # With `eps`, rounding stays small.
PLAIN_ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=0.1, foreach=False)

assert_close = functools.partial(torch.testing.assert_close, check_device=False, atol=1e-4, rtol=1e-4)


def layers(count=1, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)), nn.Tanh())


def rows(count, seed=0):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def backend_of(module, device, optimizer=FUSED_ADAM, uid="expert.0", codec=CompressionType.NONE, **options):
    module = copy.deepcopy(module).to(device)
    schema = [BatchTensorDescriptor(WIDTH, compression=codec)]
    return ModuleBackend(uid, module, optimizer=optimizer(module.parameters()), args_schema=schema, **options)


def passes(module, x):
    """Return the output and the input's gradient."""
    x = x.clone().requires_grad_()
    output = module(x)
    output.square().sum().backward()
    return output.detach(), x.grad


def step(backend, seed=0):
    with backend.lock:
        backend.backward(rows(3, seed).to(backend.device), rows(3, seed + 1).to(backend.device))


def weights_of(backend):
    return backend.state_dict()["model"]


@pytest.fixture
def device():
    return without_float64(accelerator())


@pytest.fixture
def host(swarm):
    """Serve a backend, and return it as a client sees it."""

    def host(backend):
        Server(swarm(), {backend.name: backend}, start=True)
        return get_experts(swarm(), [backend.name])[0]

    return host


@on_accelerator
def test_a_server_takes_the_accelerator_by_default(swarm, device):
    with Server.create(1, hidden_dim=WIDTH, initial_peers=swarm().get_visible_maddrs(), start=True) as server:
        backend = server.module_backends["expert.0"]
        passes(get_experts(server.dht, ["expert.0"])[0], rows(2))
        assert (backend.device, backend.update_count, backend.optimizer.defaults["fused"]) == (device, 1, True)


@on_accelerator
@pytest.mark.parametrize("number", [0, 1], ids=["the server's device", "another"])
def test_a_client_on_a_stream_of_its_own_trains_an_expert(host, device, number):
    local, own = layers(), without_float64(accelerator(number))
    backend, optimizer = backend_of(local, device), FUSED_ADAM(local.parameters())
    remote = host(backend)
    for seed in range(3):
        with on_stream(torch.Stream(own)):
            found = passes(remote, rows(5, seed).to(own))
            assert [tensor.device for tensor in found] == [own, own]
            assert_close(found, passes(local, rows(5, seed)))
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights_of(backend), dict(local.state_dict()))


@on_accelerator
def test_dropout_draws_the_same_mask_in_both_passes(host, device):
    module = nn.Sequential(nn.Dropout(0.5), nn.PReLU(init=1.0))
    output, gradient = passes(host(backend_of(module, device)), torch.ones(4, WIDTH))
    assert set(output.unique().tolist()) == {0, 2}
    assert torch.equal(gradient, 4 * output)


@on_accelerator
def test_the_lock_orders_streams_and_the_server_uses_the_experts_device(swarm):
    device, current = accelerator(1), []
    backend, local = backend_of(layers(), device), layers()
    backend.module.register_forward_hook(lambda *_: current.append(torch.accelerator.current_stream().device))
    with torch.no_grad(), on_stream(torch.Stream(device)):
        backend.module[0].weight.mul_(2)
        local[0].weight.mul_(2)
        server = Server(swarm(), {"expert.0": backend}, start=True)
    remote = get_experts(server.dht, ["expert.0"])[0]
    assert_close(remote(rows(2)), local(rows(2)))
    with torch.no_grad(), on_stream(torch.Stream(device)), backend.lock:
        for module in (backend.module, local):
            module[0].bias.add_(1)
    assert_close(remote(rows(2)), local(rows(2)))
    assert set(current) == {device}


@on_accelerator
@pytest.mark.parametrize(
    "kind",
    [RemoteMixtureOfExperts, functools.partial(RemoteSwitchMixtureOfExperts, jitter_eps=0)],
    ids=["mix", "switch"],
)
def test_a_mixture_on_a_device_equals_one_on_a_cpu(swarm, device, kind):
    def run(device, name):
        backends = [backend_of(layers(seed=n), device, uid=f"{name}.{n // 2}.{n % 2}") for n in range(4)]
        Server(swarm(), {backend.name: backend for backend in backends}, start=True)
        options = {"in_features": WIDTH, "grid_size": (2, 2), "k_best": 2, "detect_anomalies": True}
        layer = kind(dht=swarm(), uid_prefix=name, **options).to(device)

        def with_loss(x):
            return sum(result) if isinstance(result := layer(x), tuple) else result

        found = [passes(with_loss, rows(9, seed).to(device)) for seed in range(2)]
        backends[0].on_backward = lambda _: 1 / 0  # The others must stand for it.
        found.append(passes(with_loss, rows(9).to(device)))
        assert layer._complaints
        assert all(tensor.device == device for pair in found for tensor in pair)
        return found, layer.proj.weight.grad, layer.state_dict(), list(map(weights_of, backends))

    assert_close(run(device, "there"), run(torch.device("cpu"), "here"))


@on_standin
def test_a_mixture_waits_no_more_often_for_more_experts(swarm, device):
    backends = [backend_of(layers(), "cpu", uid=f"expert.{n // 4}.{n % 2}.{n // 2 % 2}") for n in range(8)]
    Server(swarm(), {backend.name: backend for backend in backends}, start=True)
    layer = RemoteSwitchMixtureOfExperts(
        in_features=WIDTH, grid_size=(2, 2, 2), dht=swarm(), uid_prefix="expert", k_best=8
    ).to(device)
    x = rows(4).to(device)
    with standin.counting(device) as counts:
        passes(lambda x: sum(layer(x)), x)
    assert [backend.update_count for backend in backends] == [1] * 8
    assert counts.synchronizations <= 3  # For the gate's scores, the inputs and the gradients.


@on_standin
def test_a_device_runs_the_codecs_and_sends_nan_exactly(device):
    tensors, codecs = [*rows(64).view(8, -1), torch.arange(5)], [CompressionType.BLOCKWISE_8BIT] * 9
    given = [tensor.to(device) for tensor in tensors]
    with standin.counting(device) as counts:
        encoded = encode_tensors(given, codecs)
    assert counts.synchronizations == 1
    assert counts.bytes_to_host < 0.3 * sum(tensor.nbytes for tensor in tensors)
    assert_close(list(map(decode_tensor, encoded)), tensors, atol=0.04)

    state = standin.state(device)
    state.capacity = state.bytes
    assert_close(list(map(decode_tensor, encode_tensors(given, codecs))), tensors, atol=0.04)

    state.capacity, tensors[1][3] = 0, torch.nan
    encoded = encode_tensors([tensor.to(device) for tensor in tensors], codecs)
    assert_close(decode_tensor(encoded[1]), tensors[1], equal_nan=True)


@on_standin
def test_a_batch_and_its_step_wait_twice_for_any_number_of_tensors_and_requests(swarm, device):
    backend = backend_of(layers(20), device, codec=CompressionType.FLOAT16, clip_grad_norm=1.0)
    server, turnstile = Server(swarm(), {"expert.0": backend}, start=True), Turnstile()
    remote = get_experts(swarm(), ["expert.0"])[0]
    with standin.counting(device) as counts:
        outputs = [remote(rows(2, seed)) for seed in range(5)]
    assert counts.synchronizations == 5
    backend.module.register_forward_pre_hook(lambda _, inputs: turnstile(*inputs))
    with standin.counting(device) as counts, ThreadPoolExecutor(5) as pool:
        first = pool.submit(outputs[0].sum().backward)
        assert turnstile.is_reached.wait(60)
        others = [pool.submit(output.sum().backward) for output in outputs[1:]]
        eventually(lambda: queued(server) == 4)
        turnstile.is_open.set()
        assert [future.result() for future in (first, *others)] == [None] * 5
    assert turnstile.sizes == [2, 8]
    assert counts.synchronizations == 2 * 2


@on_accelerator
def test_a_gradient_that_is_not_finite_or_absurd_updates_nothing(host, device):
    backend = backend_of(layers(), device)
    remote = host(backend)
    passes(remote, rows(2))
    before = weights_of(backend)
    with pytest.raises(RemoteError, match="NaN or infinity"):
        (remote(rows(2)) * torch.nan).sum().backward()
    (remote(rows(2)) * 1e30).sum().backward()
    assert backend.update_count == 1
    assert_close(weights_of(backend), before, atol=0, rtol=0)


@on_accelerator
@pytest.mark.parametrize("optimizers", [(FUSED_ADAM, PLAIN_ADAM), (PLAIN_ADAM, FUSED_ADAM)], ids=["fused", "plain"])
def test_training_goes_on_from_a_checkpoint_of_another_device(tmp_path, device, optimizers):
    reference = backend_of(layers(), "cpu")
    for seed, place in enumerate([device, "cpu", device]):
        backend = backend_of(layers(seed=seed), place, optimizers[seed % 2])
        load_experts({"expert.0": backend}, tmp_path)
        assert bool(backend.optimizer.param_groups[0]["fused"]) == (optimizers[seed % 2] is FUSED_ADAM)
        for each in (backend, reference):
            step(each, seed)
        store_experts({"expert.0": backend}, tmp_path)
    assert_close(weights_of(backend), weights_of(reference))


@on_standin
@pytest.mark.parametrize("optimizer", [FUSED_ADAM, PLAIN_ADAM], ids=["fused", "plain"])
def test_saving_waits_once_and_loading_never(tmp_path, device, optimizer):
    experts = {"expert.0": backend_of(layers(20), device, optimizer)}
    step(experts["expert.0"])
    with standin.counting(device) as saving:
        store_experts(experts, tmp_path)
    with standin.counting(device) as loading:
        load_experts(experts, tmp_path)
    assert (saving.synchronizations, loading.synchronizations) == (1, 0)


@on_accelerator
def test_replicas_on_unlike_devices_average(swarm, device, monkeypatch):
    async def not_yet(self):
        """No round begins before both have learnt."""

    review = replicas.Replicas.review
    monkeypatch.setattr(replicas.Replicas, "review", not_yet)
    modules = [layers(20, seed) for seed in range(2)]
    for module in modules:
        module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    backends = [backend_of(module, place) for module, place in zip(modules, ["cpu", device], strict=True)]
    servers = [Server(swarm(), {"expert.0": each}, update_period=0.1, expiration=60, start=True) for each in backends]
    assert_close(*map(weights_of, backends), atol=0, rtol=0)
    for seed, backend in enumerate(backends):
        step(backend, seed)
    first, second = map(weights_of, backends)
    with standin.counting(device) if standin.is_installed() else contextlib.nullcontext() as counts:
        for server in servers:
            server.dht.run_coroutine(lambda *_, server=server: review(server.replicas))
        eventually(lambda: all(server.replicas.rounds for server in servers))
    assert not counts or counts.synchronizations <= 3 + 2 * (servers[1].replicas.rounds + 1)
    for backend in backends:
        assert_close(weights_of(backend), {name: (first[name] + second[name]) / 2 for name in first})


@on_standin
@pytest.mark.parametrize("optimizer", [FUSED_ADAM, PLAIN_ADAM], ids=["fused", "plain"])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_whichever_allocation_fails_the_weights_stay_whole(device, optimizer, earlier_steps):
    def trained(steps):
        backend = backend_of(layers(), device, optimizer, clip_grad_norm=1.0)
        for _ in range(steps):
            step(backend)
        return backend

    backend, state = trained(earlier_steps), standin.state(device)
    before = weights_of(backend)
    with standin.counting(device) as counts:
        step(backend)
    after = weights_of(backend)
    for failing in range(1, counts.allocations + 1):
        backend = trained(earlier_steps)
        state.failing_allocation = state.allocations + failing
        with pytest.raises(torch.OutOfMemoryError):
            step(backend)
        assert_close(weights_of(backend), before, atol=0, rtol=0)
        step(backend)
        assert_close(weights_of(backend), after, atol=2e-3 if earlier_steps else 0, rtol=0)


@on_standin
def test_a_batch_that_does_not_fit_fails_alone(host, device):
    backend, local, state = backend_of(layers(), device), layers(), standin.state(device)
    remote = host(backend)
    output = remote(rows(2000))
    gc.collect()
    held = state.bytes
    state.capacity = held + 3 * output.nbytes + 10_000
    with pytest.raises(RemoteError, match="out of memory"):
        output.sum().backward()
    with pytest.raises(RemoteError, match="out of memory"):
        remote(rows(4000))
    assert state.bytes <= held
    assert_close(passes(remote, rows(5)), passes(local, rows(5)))
    assert backend.update_count == 1


@on_standin
def test_a_checkpoint_that_does_not_fit_in_memory_changes_nothing(tmp_path, device):
    saved, backend, state = backend_of(layers(), "cpu"), backend_of(layers(seed=1), device), standin.state(device)
    step(saved)
    store_experts({"expert.0": saved}, tmp_path)
    for failing in range(1, 9):  # Two weights, each with two moments and a count.
        state.failing_allocation = state.allocations + failing
        with pytest.raises(torch.OutOfMemoryError):
            load_experts({"expert.0": backend}, tmp_path)
        assert not backend.optimizer.state
        assert_close(weights_of(backend), dict(layers(seed=1).state_dict()), atol=0, rtol=0)
