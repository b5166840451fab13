"""Replicas, checkpoints, the choice of UIDs, and `covey server`."""

import asyncio
import functools
import logging
import signal
import subprocess

import pytest
import torch
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.errors import CheckpointError, StateError
from covey.moe import (
    BatchTensorDescriptor,
    ModuleBackend,
    RemoteMixtureOfExperts,
    Server,
    discovery,
    get_experts,
    load_experts,
)
from covey.moe.client.router import Router
from covey.moe.server import replicas, sharing
from covey.net.nat.circuits import Circuits
from covey.tensors.nested import unflatten
from tests.moe.support import WIDTH, Expert, gradients_of, rows
from tests.net.support import until
from tests.support import ROOT, Child, eventually, together


def weight_of(server, uid="expert.0"):
    with server.module_backends[uid].lock:
        return server.module_backends[uid].module.layer.weight.detach().clone()


def train_directly(server, seed):
    server.module_backends["expert.0"].backward(rows(3, seed), rows(3))


@pytest.mark.parametrize("updates", [(3, 1), (0, 2)])
def test_a_replica_starts_from_a_live_one_and_each_counts_by_its_updates(serve, monkeypatch, updates):
    async def not_yet(self):
        """No round begins before both have learnt."""

    review = replicas.Replicas.review
    monkeypatch.setattr(replicas.Replicas, "review", not_yet)
    servers = [serve({"expert.0": Expert(seed)}, rate=1.0, update_period=0.1, expiration=60) for seed in range(2)]
    assert torch.equal(*map(weight_of, servers))
    for seed, (server, count) in enumerate(zip(servers, updates, strict=True)):
        for _ in range(count):
            train_directly(server, seed)
    mean = sum(count * weight_of(server) for server, count in zip(servers, updates, strict=True)) / sum(updates)
    for server in servers:
        server.dht.run_coroutine(lambda *_, server=server: review(server.replicas))
    eventually(lambda: all(server.replicas.rounds for server in servers))
    torch.testing.assert_close(list(map(weight_of, servers)), [mean, mean], atol=1e-4, rtol=0)


def test_the_experts_of_a_server_share_its_limit_on_copies(swarm, monkeypatch):
    uids, copying, most = [f"{'long' * 30}.{n}" for n in range(3)], [], []
    schema = [BatchTensorDescriptor(WIDTH, dtype=torch.float64)]
    backends = {uid: ModuleBackend(uid, Expert(n), args_schema=schema) for n, uid in enumerate(uids)}
    server = Server(swarm(limits=covey.Limits(state_downloads=1)), backends, start=True)

    async def in_turn(work, *arguments):
        copying.append(work)
        most.append(copying.count(sharing._snapshot))
        await asyncio.sleep(0.05)  # Time for another copy to overlap, if it may.
        copying.remove(work)
        return work(*arguments)

    joiners = {uid: swarm() for uid in uids}

    def download(uid):
        return joiners.get(uid, server.dht).run_coroutine(
            lambda _, node: sharing.download_state(node.host, server.dht.peer_id, uid)
        )

    monkeypatch.setattr(sharing, "in_worker", in_turn)
    for uid, state in zip(uids, together(download, uids), strict=True):
        assert torch.equal(unflatten(*state)["model"]["layer.weight"], weight_of(server, uid))
    assert max(most) == 1
    with pytest.raises(StateError, match="no longer has it"):
        download("absent.0")


def test_a_replica_must_be_the_same_kind_of_module(serve):
    serve({"expert.0": Expert()})
    with pytest.raises(StateError, match=r"another kind of module as expert\.0"):
        serve({"expert.0": torch.nn.Linear(WIDTH, WIDTH).double()})


def test_of_replicas_that_began_apart_the_more_trained_one_wins(serve, monkeypatch):
    async def blind(self):
        """As if both had started at the same moment."""

    monkeypatch.setattr(replicas.Replicas, "start_from_live_ones", blind)
    trained = serve({"expert.0": Expert(0)}, rate=1.0, update_period=0.1, expiration=60)
    train_directly(trained, 0)
    weight, fresh = weight_of(trained), serve({"expert.0": Expert(1)}, rate=1.0, update_period=0.1, expiration=60)
    eventually(lambda: fresh.replicas.rounds)
    torch.testing.assert_close([weight_of(trained), weight_of(fresh)], [weight, weight])


def test_clients_try_every_replica_and_then_prefer_the_faster(swarm, serve):
    modules, calls = [Expert(), Expert()], []
    slow, fast = (serve({"expert.0": module}).dht.peer_id for module in modules)
    dht = swarm()
    remote = get_experts(dht, ["expert.0"])[0]
    for module, server in zip(modules, (slow, fast), strict=True):
        module.hook = lambda _, server=server: calls.append(server)

    async def an_hour_passes(_, node):
        Router.of(node).note_pace(slow, "expert.0", 1, 3600)

    for step in range(5):
        remote(rows(1))
        if step == 1:
            dht.run_coroutine(an_hour_passes)
    assert (set(calls[:2]), calls[2:]) == ({slow, fast}, [fast] * 3)


def test_a_server_is_killed_under_load_and_its_replica_fails_no_batch(swarm):
    dht, uids = swarm(), ["ffn.0", "ffn.1"]
    words = "-m", "covey", "server", "--hidden_dim", 8, "--host_maddrs", "127.0.0.1:0", "--expert_uids", *uids
    with Child(*words, "--initial_peers", dht.get_visible_maddrs()[0]) as doomed:
        assert "Serving ffn.0 ffn.1" in doomed.stdout.readline()
        layer = RemoteMixtureOfExperts(
            in_features=8, grid_size=[2], dht=dht, uid_prefix="ffn", k_best=2, k_min=2, backward_k_min=2
        )
        x = torch.randn(64, 8, requires_grad=True)
        output = layer(x)
        with Server.create(expert_uids=uids, hidden_dim=8, initial_peers=dht.get_visible_maddrs(), start=True) as spare:
            doomed.send_signal(signal.SIGSTOP)
            sent = dht.node.host.bytes_sent
            kill = dht.run_coroutine(lambda *_: kill_once_sent(dht, sent + x.nbytes, doomed), return_future=True)
            output.square().sum().backward()
            kill.result()
            assert [backend.update_count for backend in spare.module_backends.values()] == [0, 0]
            torch.testing.assert_close(layer(x), output)
            layer(x).square().sum().backward()
            assert [backend.update_count for backend in spare.module_backends.values()] == [1, 1]


async def kill_once_sent(dht, nbytes, process):
    await until(lambda: dht.node.host.bytes_sent > nbytes)
    process.kill()


def test_uids_follow_the_pattern_and_avoid_those_that_are_claimed(swarm):
    options = {"expert_cls": "nop", "initial_peers": swarm().get_visible_maddrs(), "start": True}
    pattern = {"expert_pattern": "grid.7.[1:3].[0:2]", **options}
    with Server.create(3, **pattern) as first, Server.create(1, **pattern) as second:
        assert {*first.module_backends, *second.module_backends} == {f"grid.7.{i}.{j}" for i in (1, 2) for j in (0, 1)}
        with pytest.raises(ValueError, match="only 0 UIDs"):
            Server.create(1, **pattern)
    assert not first.dht.is_alive()
    with Server.create(1, **options), Server.create(2, **options) as later:
        assert list(later.module_backends) == ["expert.1", "expert.2"]
    for bad, cause in [
        ({"num_experts": 1, "expert_pattern": "grid.[3:3]"}, "not a pattern"),
        ({"num_experts": 1, "expert_cls": "fnn"}, "choose from ffn"),
        ({"num_experts": 1, "scheduler": "linear"}, "num_warmup_steps"),
        ({"num_experts": 1, "client_mode": True}, "client mode"),
        ({"num_experts": 1, "device": "cuda:99"}, "device 'cuda:99' cannot be used"),
        ({"num_experts": 1, "compression": "FLOAT16"}, "must be a CompressionType"),
        ({"num_experts": 1, "optim_cls": "adam"}, "optim_cls must make an optimizer"),
        ({"num_experts": 2, "expert_uids": ["a.0"]}, "conflicts"),
        ({}, "pass num_experts"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            Server.create(**options | bad)


def test_checkpoints_are_restored_at_the_start_and_damage_is_named(tmp_path, caplog):
    schedule = {"scheduler": "linear", "num_warmup_steps": 2, "num_training_steps": 9}
    options = {"hidden_dim": 8, "checkpoint_dir": tmp_path, "start": True, **schedule}
    batch = torch.randn(2, 3, 8)
    with Server.create(1, expert_pattern="ffn.[0:99]", update_period=0.05, expiration=60, **options) as first:
        [(uid, unbroken)] = first.module_backends.items()
        for count in (1, 2):
            with unbroken.lock:
                unbroken.backward(*batch)
            eventually((tmp_path / uid / f"epoch-0000000{count}.safetensors").exists)
    with Server.create(**options) as second:
        resumed = second.module_backends[uid]
        for backend in (unbroken, resumed):
            backend.backward(*batch)
        torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=0)
    older, newest = sorted((tmp_path / uid).iterdir())
    with pytest.raises(CheckpointError, match=r"does not fit .*\[16, 4\] here and \[32, 8\] there"):
        Server.create(**options | {"hidden_dim": 4})

    newest.write_bytes(newest.read_bytes()[:-1])
    with Server.create(**options) as third:
        assert third.module_backends[uid].update_count == 2
    assert f"{newest} is damaged" in caplog.text
    older.write_text("junk")
    with pytest.raises(CheckpointError, match="no undamaged file"):
        load_experts({uid: unbroken}, tmp_path)


def test_another_optimizer_or_schedule_takes_only_the_weights(tmp_path, caplog):
    options = {"hidden_dim": 2, "checkpoint_dir": tmp_path, "start": True}
    Server.create(1, scheduler="linear", num_warmup_steps=2, num_training_steps=9, **options).shutdown()
    for kind in (torch.optim.Adam, torch.optim.SGD):
        with Server.create(optim_cls=functools.partial(kind, lr=0.5), **options) as server:
            backend = server.module_backends["expert.0"]
            backend.backward(*torch.randn(2, 3, 2))
            assert backend.optimizer.param_groups[0]["lr"] == 0.5
        assert f"so its {kind.__name__} starts afresh" in caplog.text
    assert backend.update_count == 2


@pytest.mark.logs_errors
def test_announcements_go_on_after_one_has_failed(serve, monkeypatch, caplog):
    server, declare, turns = serve({"expert.0": Expert()}, update_period=0.05, expiration=60), discovery.declare, []

    async def fail_once(*arguments):
        turns.append(arguments)
        if len(turns) == 1:
            raise OSError("out of luck")
        return await declare(*arguments)

    monkeypatch.setattr(discovery, "declare", fail_once)
    eventually(lambda: len(turns) > 1)
    assert "out of luck" in caplog.text
    assert server.is_alive()


def test_a_server_behind_a_relay(swarm, monkeypatch):
    monkeypatch.setattr(Circuits, "_may_try", lambda *_: False)
    middle, hidden = swarm(), swarm()
    hidden.run_coroutine(lambda _, node: node.host.circuits.reserve(node.host.link_to(middle.peer_id)))
    backend = ModuleBackend("expert.0", torch.nn.Tanh(), args_schema=[BatchTensorDescriptor(512)])
    Server(hidden, {"expert.0": backend}, start=True)
    x = torch.randn(1024, 512, requires_grad=True)
    found, expected = get_experts(swarm(client_mode=True), ["expert.0"])[0](x), x.tanh()
    torch.testing.assert_close(*([y, *gradients_of(y, x)] for y in (found, expected)))
    assert middle.node.host.relay.bytes_forwarded > 5 * x.nbytes


def test_a_checkpoint_of_format_1():
    with Server.create(expert_uids=["ffn.0"], hidden_dim=2, start=False) as server:
        load_experts(server.module_backends, ROOT / "tests/moe/format-1")
        backend = server.module_backends["ffn.0"]
    assert backend.update_count == backend.optimizer.state[backend.module.layer_norm.bias]["step"] == 1


def test_statistics_are_logged(caplog):
    caplog.set_level(logging.INFO, "covey")
    with Server.create(1, expert_cls="nop", hidden_dim=2, stats_report_interval=0.01, start=True) as server:
        get_experts(server.dht, ["expert.0"])[0](torch.ones(5, 2))
        eventually(lambda: "expert.0 forward: 1 batches of 5 rows" in caplog.text)


CUSTOM = """
import torch
import covey

@covey.register_expert_class("times", lambda rows, width: torch.empty(rows, width))
class Times(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, x):
        return self.width * x
"""


def test_the_command_reads_a_config_and_a_class_of_ones_own_and_stops_cleanly(tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM)
    lines = ["expert_cls: times", f"custom_module_path: {tmp_path}/mine.py", "hidden_dim: 9", "no_relay: true"]
    lines += ["expert_uids: [mine.0, mine.1]", "host_maddrs: 127.0.0.1:0", "compression: float16"]
    (tmp_path / "config.yml").write_text("\r\n".join(lines), encoding="utf-16")
    with Child(
        "-m", "covey", "server", "-c", tmp_path / "config.yml", "--hidden_dim", 3, stderr=subprocess.PIPE
    ) as server:
        assert "Serving mine.0 mine.1" in server.stdout.readline()
        with covey.DHT(server.stdout.readline(), start=True) as dht:
            assert get_experts(dht, ["mine.1"])[0](torch.ones(1, 3)).tolist() == [[3, 3, 3]]
            server.terminate()
            assert (server.communicate()[1], server.returncode) == ("", 0)
    with pytest.raises(RuntimeError, match="already registered"):
        covey.register_expert_class("ffn", None)(Expert)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hiden_dim: 3", "unknown key 'hiden_dim'"),
        ("\nhidden_dim: many", "line 2 of config.yml: hidden_dim has an invalid int value: 'many'"),
        ("hidden_dim: 3\nhidden_dim: 4", "sets hidden_dim a second time"),
        ("no_relay: maybe", "must be true or false"),
        ("expert_cls: 1.10\ndevice:\nno_relay: No", "no expert class '1.10'"),
        ("hidden_dim: [3]", "must be a single value"),
        ("a: b\n- c", "not valid YAML at line 2"),
        ("just words", "key: value"),
        ("num_experts: 1\ncompression: zip", "compression must be one of"),
    ],
)
def test_a_bad_default_config(tmp_path, monkeypatch, text, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.yml").write_text(text)
    result = CliRunner().invoke(app, ["server"])
    assert result.exit_code
    assert cause in result.output
