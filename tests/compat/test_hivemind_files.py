"""Files that Hivemind 1.1.12 wrote, its experts, and its commands."""

import functools
import shutil
import subprocess
import sys

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import covey
from covey.errors import CheckpointError, IdentityError, UnreachableError
from tests.support import ROOT, Child

FILES = ROOT / "tests/compat/hivemind-1.1.12"
EXPECTED = torch.load(FILES / "expected.pt")


def test_an_identity_file_stays_as_it_is_and_its_old_address_still_works(hivemind):
    path, old_id = FILES / "identity.key", EXPECTED["peer_id"]
    content = path.read_bytes()
    with hivemind.DHT(identity_path=path, start=True) as first, hivemind.DHT(start=True) as other:
        assert first.peer_id == hivemind.PeerID.from_identity(content)
        with hivemind.DHT([f"/ip4/127.0.0.1/tcp/{first.port}/p2p/{old_id}"], start=True) as second:
            assert second.node.host.link_to(first.peer_id)
        for port, peer in [(other.port, old_id), (first.port, other.peer_id.derive(1))]:
            with pytest.raises(UnreachableError, match=str(peer)):
                hivemind.DHT([f"/ip4/127.0.0.1/tcp/{port}/p2p/{peer}"], start=True)
    assert path.read_bytes() == content


def test_an_ed25519_file_keeps_its_id_and_a_damaged_one_is_named(hivemind, tmp_path):
    key, path = Ed25519PrivateKey.generate(), tmp_path / "key"
    path.write_bytes(b"\x08\x01\x12\x40" + key.private_bytes_raw() + key.public_key().public_bytes_raw())
    with hivemind.DHT(identity_path=path, start=True) as dht:
        assert dht.peer_id.to_bytes().endswith(key.public_key().public_bytes_raw())
    for content in (path.read_bytes()[:-1], (FILES / "identity.key").read_bytes()[:-1]):
        path.write_bytes(content)
        with pytest.raises(IdentityError, match="Hivemind's identity file"):
            hivemind.DHT(identity_path=path, start=True)


def test_an_optimizer_resumes_where_hivemind_s_stopped(hivemind, old_swarm):
    saved, models = torch.load(FILES / "optimizer.pt"), [torch.nn.Linear(3, 1) for _ in range(2)]
    optimizer = hivemind.Optimizer(
        dht=old_swarm(),
        run_id="old",
        params=models[0].parameters(),
        optimizer=functools.partial(torch.optim.Adam, lr=0.1),
        scheduler=lambda inner: torch.optim.lr_scheduler.ExponentialLR(inner, 0.5),
        target_batch_size=1,
        batch_size_per_step=1,
    )
    plain, plain_state = torch.optim.Adam(models[1].parameters()), torch.load(FILES / "optimizer.pt")["optimizer"]
    del plain_state["state"]["local_epoch"]
    for model, each, state in zip(models, (optimizer, plain), (saved["optimizer"], plain_state), strict=True):
        model.load_state_dict(saved["model"])
        each.load_state_dict(state)
        model(torch.ones(3)).square().backward()
        each.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert (optimizer.local_epoch, optimizer.param_groups[0]["lr"]) == (4, pytest.approx(0.1 / 16))


@pytest.mark.parametrize("kind", ["ffn", "det_dropout", "nop", "transformer"])
def test_an_expert_takes_the_step_that_hivemind_s_would_have(hivemind, tmp_path, kind):
    folder, expected = shutil.copytree(FILES / "experts" / kind, tmp_path / "experts"), EXPECTED[kind]
    options = {"expert_cls": kind, "scheduler": "linear", "num_warmup_steps": 2, "num_total_steps": 9}
    options |= {"hidden_dim": 16, "optim_cls": torch.optim.SGD} if kind == "transformer" else {"hidden_dim": 2}
    for has_stepped in (False, True):  # The second start finds covey's own checkpoint.
        with hivemind.moe.background_server(checkpoint_dir=folder, num_handlers=1, **options) as (endpoint, _):
            expert = hivemind.RemoteExpert(f"{kind}.0", endpoint)
            if not has_stepped:
                expert(*expected["inputs"]).backward(expected["gradient"])
            torch.testing.assert_close(
                expert(*expected["inputs"]), expected["output_after_next_step"], atol=1e-4, rtol=0
            )
            expert.dht.shutdown()
    name = f"{kind}.0/checkpoint_last.pt"
    assert (folder / name).read_bytes() == (FILES / "experts" / kind / name).read_bytes()


class Trap:
    def __reduce__(self):
        return print, ("this must not run",)


def test_a_backend_of_1_0_loads_a_checkpoint_and_refuses_bad_ones(hivemind, old_swarm, tmp_path, capsys):
    from hivemind.moe.server.checkpoints import load_experts

    module = covey.moe.server.layers.FeedForward(2)
    schema = (hivemind.BatchTensorDescriptor(2, requires_grad=True),)
    backends = {
        "ffn.0": hivemind.ExpertBackend("ffn.0", module, torch.optim.Adam(module.parameters()), args_schema=schema)
    }
    load_experts(backends, FILES / "experts/ffn")
    torch.testing.assert_close(
        module.state_dict(), torch.load(FILES / "experts/ffn/ffn.0/checkpoint_last.pt")["module"]
    )
    client, server = (
        old_swarm(),
        hivemind.Server(old_swarm(), backends, num_connection_handlers=2, device="cpu", start=True),
    )
    info = hivemind.moe.expert_uid.ExpertInfo("ffn.0", server.dht.peer_id)
    [expert] = hivemind.moe.client.expert.create_remote_experts([info], client)
    torch.testing.assert_close(expert(x := torch.randn(3, 2)), module(x))

    (path := tmp_path / "ffn.0/checkpoint_last.pt").parent.mkdir()
    for content, cause in [
        ({"module": Trap()}, "more than tensors"),
        ({"module": {}}, "does not fit"),
        ([], "cannot read"),
    ]:
        torch.save(content, path)
        with pytest.raises(CheckpointError, match=cause):
            load_experts(backends, tmp_path)
    assert not capsys.readouterr().out


CUSTOM = """
import torch
from hivemind.moe import register_expert_class

@register_expert_class("negative", lambda rows, width: torch.empty(rows, width))
class Negative(torch.nn.Identity):
    def forward(self, x):
        return -x
"""

SCRIPT = """
import multiprocessing, subprocess, sys
import hivemind

def report(results):
    results.put(hivemind.DHT.__module__)

if __name__ == "__main__":
    node = ["hivemind-dht", "--host_maddrs", "/ip4/127.0.0.1/tcp/0", "--no_relay", "--identity_path", sys.argv[1]]
    with subprocess.Popen(node, stderr=subprocess.PIPE, text=True) as bootstrap:
        address = next(line for line in bootstrap.stderr if "--initial_peers" in line).split()[-1]
        words = ["--initial_peers", address, "--host_maddrs", "/ip4/127.0.0.1/tcp/0", "--num_handlers", "1"]
        words += ["--custom_module_path", sys.argv[2], "--num_experts=1", "--expert_cls", "negative", "--hidden_dim=2"]
        with subprocess.Popen(["hivemind-server", *words], stdout=subprocess.PIPE) as server:
            context = multiprocessing.get_context("spawn")
            context.Process(target=report, args=[results := context.SimpleQueue()]).start()
            import torch
            server.stdout.readline()
            [expert] = hivemind.moe.get_experts(hivemind.DHT([address], start=True), ["expert.0"])
            print(expert(torch.ones(1, 2)).tolist(), results.get(), hivemind.get_logger("covey").level)
            server.terminate()
        bootstrap.terminate()
    print(server.returncode, bootstrap.returncode)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="the commands of the old names are shell scripts")
def test_an_unchanged_script_its_workers_and_the_commands_that_it_starts(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "custom.py").write_text(CUSTOM)
    words = tmp_path / "script.py", FILES / "identity.key", tmp_path / "custom.py"
    with Child("-m", "covey.compat", *words, env={"HIVEMIND_LOGLEVEL": "DEBUG"}, stderr=subprocess.PIPE) as script:
        output, log = script.communicate()
    assert output.splitlines() == ["[[-1.0, -1.0]] covey.compat.hivemind.dht 10", "0 0"], log
