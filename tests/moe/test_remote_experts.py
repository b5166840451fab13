"""One expert at a time, against the same module run locally."""

import asyncio
import concurrent.futures
import copy
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import covey
from covey.compression import CompressionType
from covey.errors import ExpertNotFoundError, RemoteError, UnreachableError
from covey.moe import BatchTensorDescriptor, ExpertInfo, RemoteExpert, Server, background_server, get_experts
from covey.moe.client.passes import Signature
from covey.moe.schema import Schema
from covey.moe.server import runtime
from covey.moe.server.layers import find_expert_class
from covey.tensors.nested import leaves_of
from tests.accelerator.devices import on_any_device
from tests.moe.support import WIDTH, Expert, Turnstile, gradients_of, queued, rows
from tests.support import eventually


def find(dht, uid="expert.0"):
    return get_experts(dht, [uid])[0]


@on_any_device
@pytest.mark.parametrize("kind", ["ffn", "transformer", "det_dropout"])
def test_a_built_in_expert_learns_as_a_local_one_does(swarm, kind, device):
    dht, schedule = swarm(), {"scheduler": "linear", "num_warmup_steps": 2, "num_training_steps": 4}
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
    options = {"hidden_dim": 16, "optim_cls": sgd, "clip_grad_norm": 0.5, "device": device, **schedule}
    with Server.create(1, expert_cls=kind, initial_peers=dht.get_visible_maddrs(), start=True, **options) as server:
        served, remote = server.module_backends["expert.0"].module, find(dht)
        local = copy.deepcopy(served).cpu()
        optimizer = sgd(local.parameters())
        for factor in (0, 0.5, 1, 0.5):
            sample = leaves_of(find_expert_class(kind).sample_input(2, 16))
            x, *rest = (torch.rand_like(t) if t.is_floating_point() else torch.randint_like(t, 2) for t in sample)
            for mask in rest:
                mask[:, :5] = 0
            optimizer.zero_grad()
            found, expected = remote(x.requires_grad_(), *rest), local(x, *rest)
            torch.testing.assert_close(
                [found, *gradients_of(found, x)], [expected, *gradients_of(expected, x)], atol=1e-4, rtol=1e-4
            )
            nn.utils.clip_grad_norm_(local.parameters(), 0.5)
            optimizer.param_groups[0]["lr"] = 0.1 * factor
            optimizer.step()
        torch.testing.assert_close(served.state_dict(), local.state_dict(), check_device=False)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3)

    def forward(self, ids, pair, *, scale, unused):
        return {"sum": self.table(ids).sum(1) + pair[0] * scale, "parts": (pair[1]["b"].square(), ids.amax(1))}


def test_nested_keyword_and_integer_inputs_of_any_length(swarm, serve):
    three, module = BatchTensorDescriptor(3), Nested()
    schema = {
        "args_schema": [BatchTensorDescriptor(None, dtype=torch.long), (three, {"b": three})],
        "kwargs_schema": {"unused": three, "scale": BatchTensorDescriptor(1)},
    }
    serve({"expert.0": module}, schema=schema)
    remote, floats = find(swarm()), [torch.randn(2, size, requires_grad=True) for size in (3, 3, 1, 3)]
    assert remote.info["keyword_names"] == ("scale", "unused")
    for length in (1, 5):
        a, b, scale, unused = floats
        arguments = torch.randint(9, (2, length)), [a, {"b": b}]
        found, expected = (each(*arguments, scale=scale, unused=unused) for each in (remote, module))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(gradients_of(y["sum"] * y["parts"][0], a, b, scale) for y in (found, expected)))
    with pytest.raises(TypeError, match=r"inputs must be .*scale"):
        remote(*arguments, scale=scale)


def test_backward_trains_an_expert_whose_input_needs_no_gradient(swarm, serve):
    served, local = Expert(), Expert()
    serve({"expert.0": served}, rate=1.0)
    find(swarm())(rows(3)).sum().backward()
    local(rows(3)).sum().backward()
    torch.testing.assert_close(served.layer.weight, local.layer.weight - local.layer.weight.grad)


def test_an_expert_may_work_in_place_and_so_may_its_caller(swarm, serve):
    serve({"expert.0": nn.Sequential(nn.ReLU(inplace=True), Expert())})
    x = rows(3).requires_grad_()
    found, expected = find(swarm())(x).mul_(2), 2 * Expert()(x.relu())
    torch.testing.assert_close(*([y, *gradients_of(y, x)] for y in (found, expected)))


@pytest.mark.parametrize(
    "error", [StopIteration, SystemExit, asyncio.CancelledError, concurrent.futures.CancelledError]
)
def test_any_error_of_an_expert_reaches_its_caller(swarm, serve, error):
    def fail(_):
        raise error

    module = Expert()
    serve({"expert.0": module})
    remote, module.hook = find(swarm()), fail
    with pytest.raises(RemoteError, match=error.__name__):
        remote(rows(1))
    module.hook = None
    torch.testing.assert_close(remote(rows(1)), Expert()(rows(1)))


def test_a_codec_halves_the_bytes_and_64_mb_go_through():
    x, sent = torch.randn(4096, 4096, requires_grad=True), []
    for codec in (CompressionType.NONE, CompressionType.FLOAT16):
        with (
            background_server(1, expert_cls="nop", hidden_dim=4096, compression=codec) as server,
            covey.DHT(server.addrs, start=True) as dht,
        ):
            output = RemoteExpert(ExpertInfo("expert.0", server.peer_id), dht)(x)
            assert torch.equal(output, x.half().float() if codec else x)
            sent.append(dht.node.host.bytes_sent + dht.node.host.bytes_received)
    assert sent[0] / sent[1] == pytest.approx(2, rel=0.01)


def test_clients_share_batches_oldest_first_and_only_the_faulty_request_fails(swarm, serve):
    first, second, turnstile = Expert(), Expert(), Turnstile()
    server = serve({"expert.0": first, "expert.1": second}, backend={"max_batch_size": 7})
    experts = [get_experts(swarm(), ["expert.0", "expert.1"]) for _ in range(2)]

    def picky(x):
        turnstile(x)
        if (x == 13).any():
            raise ArithmeticError("thirteen\x1b[2J")

    first.hook = second.hook = picky
    batches = [(0, rows(1)), (1, rows(5)), (0, rows(2)), (0, torch.full_like(rows(3), 13)), (0, rows(6))]
    with ThreadPoolExecutor(len(batches)) as pool:
        answers = []
        for number, (expert, x) in enumerate(batches):
            answers.append(pool.submit(experts[number % 2][expert], x))
            eventually(lambda number=number: turnstile.is_reached.is_set() and queued(server) == number)
        turnstile.is_open.set()
    assert turnstile.sizes == [1, 5, 2 + 3, 2, 3, 6]
    with pytest.raises(RemoteError, match=r"expert\.0 failed on peer .* ArithmeticError: thirteen\\x1b"):
        answers.pop(3).result()
    del batches[3]
    torch.testing.assert_close([answer.result() for answer in answers], [Expert()(x) for _, x in batches])


def test_requests_wait_at_their_senders_while_the_queue_is_full(swarm, serve):
    module = Expert()
    server, remote = serve({"expert.0": module}, max_queued_bytes=2 * rows(2).nbytes), find(swarm())
    module.hook = turnstile = Turnstile()
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(remote, rows(2)) for _ in range(6)]
        eventually(lambda: len(server.dht.node.host.link_to(remote.dht.peer_id)._calls._served) >= 6)
        turnstile.is_open.set()
    assert all(answer.result().shape == (2, WIDTH) for answer in answers)
    assert max(turnstile.sizes) <= 4
    with pytest.raises(RemoteError, match="max_queued_bytes"):
        remote(rows(5))


def test_a_batch_waits_for_its_least_size_but_not_for_ever(swarm, serve, monkeypatch):
    module = Expert()
    serve({"expert.0": module}, backend={"min_batch_size": 4})
    remote, sizes = find(swarm()), []
    module.hook = lambda x: sizes.append(len(x))
    monkeypatch.setattr(runtime, "LONGEST_WAIT_SECONDS", 60)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(remote, [rows(1), rows(3)]))
    monkeypatch.setattr(runtime, "LONGEST_WAIT_SECONDS", 0.01)
    remote(rows(1))
    assert sizes == [4, 1]


def test_bad_requests_name_their_cause_and_the_server_goes_on(swarm, serve):
    module = Expert()
    server, dht = serve({"expert.0": module}, rate=1.0, backend={"max_batch_size": 8}), swarm()
    remote, unchecked = find(dht), find(dht)
    for x in (rows(2).float(), rows(2)[:, :3], rows(2)[0]):
        with pytest.raises(ValueError, match=r"must be torch.float64\[batch, 4\], not"):
            remote(x)
    unchecked._signature = Signature(Schema(((BatchTensorDescriptor(2),), {}), "input"), remote.signature.outputs)
    with pytest.raises(RemoteError, match=r"must be torch.float64\[batch, 4\], not torch.float32\[1, 2\]"):
        unchecked(torch.ones(1, 2))
    with pytest.raises(RemoteError, match="9 rows is past the expert's max_batch_size, 8"):
        remote(rows(9))
    with pytest.raises(RemoteError, match="NaN or infinity, so the expert was not updated"):
        (remote(rows(2)) * math.nan).sum().backward()
    assert find(dht, "expert.1") is None
    with pytest.raises(ExpertNotFoundError, match=r"expert\.1"):
        RemoteExpert(ExpertInfo("expert.1", server.dht.peer_id), dht)(rows(1))
    for uid in ("expert", "expert.01", "a.b.0", "../up.0", "expert.-1", 7):
        with pytest.raises(ValueError, match="is not an expert's UID"):
            find(dht, uid)
    torch.testing.assert_close([remote(rows(8)), remote(rows(0))], [Expert()(rows(8)), rows(0)])

    server.shutdown()
    assert find(dht) is None
    with pytest.raises(UnreachableError):
        remote(rows(1))


def test_a_backward_pass_whose_connection_breaks_updates_once(swarm, serve):
    served, local, x = Expert(), Expert(), rows(3).requires_grad_()
    server, dht = serve({"expert.0": served}, rate=1e-9), swarm()
    output = find(dht)(x)
    served.hook = turnstile = Turnstile()

    async def cut(_, node):
        node.host.link_to(server.dht.peer_id).close("a test")

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(gradients_of, output, x)
        turnstile.is_reached.wait()
        dht.run_coroutine(cut)
        turnstile.is_open.set()
    torch.testing.assert_close(found.result()[0].clone(), gradients_of(local(x), x)[0])
    assert (turnstile.sizes, server.module_backends["expert.0"].update_count) == ([3, 3], 1)
