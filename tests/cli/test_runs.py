"""`covey status`, `covey stop` and `covey export`, and what Transformers and PEFT make of an export."""

import copy
import json
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.errors import CheckpointError, StateError, UnknownRunError
from tests.optim.helpers import Odd, Peer, assert_identical, has_heard_of_the_end, train, weights_of
from tests.optim.runs import METHODS, Member
from tests.support import Child, eventually, together


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code in ((0, 3, 4) if words[0] == "status" else (0,)), result.output  # Those are verdicts.
    return result.stdout


def at(dht, run_id="run"):
    return "--initial_peers", dht.get_visible_maddrs()[0], "--run_id", run_id


def test_status_and_stop(swarm, tmp_path):
    bootstrap = swarm()
    peers = [Peer(swarm(), max_epochs=99), Peer(swarm(client_mode=True), max_epochs=99)]
    train(peers, 2)
    peers[1].step()
    eventually(lambda: peers[0].opt.tracker.global_progress.samples_accumulated)
    found = json.loads(run("status", *at(bootstrap), "--json"))
    assert (found["epoch"], found["max_epochs"], found["finished"]) == (2, 99, False)
    assert {peer["peer_id"]: (peer["client_mode"], peer["samples"]) for peer in found["peers"]} == {
        str(peer.opt.peer_id): (bool(number), 4 * number) for number, peer in enumerate(peers)
    }
    assert found["samples_per_second"] <= sum(peer["samples_per_second"] for peer in found["peers"])
    with Child("-X", "importtime", "-m", "covey", "status", *at(bootstrap), stderr=subprocess.PIPE) as command:
        table, imports = command.communicate()
    assert table.splitlines()[1].startswith("run: epoch 2 of 99")
    assert all(str(peer.opt.peer_id) in table for peer in peers)
    assert " torch" not in imports

    stopping = ThreadPoolExecutor().submit(run, "stop", *at(bootstrap), "--output", tmp_path)
    eventually(lambda: has_heard_of_the_end(peers[0]))
    together(lambda peer: eventually(lambda: peer.step() or peer.opt.finished), peers)
    assert "Stopped the run at epoch 2" in stopping.result()
    assert_identical(*(weights_of(peer.model) for peer in peers))
    for peer in peers:
        peer.opt.dht.shutdown()
    verdict, summary = run("status", *at(bootstrap)).splitlines()
    assert verdict.startswith("The run has finished, at epoch 2. The model is in ")
    assert f":{next(tmp_path.glob('*.safetensors'))}" in verdict
    assert summary == "run: epoch 2, finished, 0 peers"
    assert "already finished" in run("stop", *at(bootstrap))
    with pytest.raises(StateError, match="export a checkpoint"):
        run("export", "nowhere", *at(bootstrap))


def test_the_exit_status_is_that_of_the_worst_verdict_and_the_name_may_be_left_out(swarm, monkeypatch):
    for name in ("_STUCK_SECONDS", "_LEAST_WINDOW"):  # However long this test takes, nobody is stuck or slow.
        monkeypatch.setattr(f"covey.monitor.verdict.{name}", math.inf)

    def status(*words):
        result = CliRunner().invoke(app, ["status", *map(str, at(bootstrap)[:2]), *words])
        return result.exit_code, [part.splitlines()[0] for part in result.stdout.split("\n\n")]

    bootstrap, alone = swarm(), Peer(swarm(), run_id="small", peer_name="home")
    train([Peer(swarm()), Peer(swarm())], 1)
    assert status("--run_id", "run") == (0, [healthy := "The run is healthy, with 2 peers."])
    assert status() == (3, [healthy, "home trains alone. Check the others' run_id and initial_peers."])
    alone.opt.publish_metrics(loss=float("nan"))
    assert status()[0] == 4
    alone.opt.dht.shutdown()
    code, (first, second) = status()
    assert (code, first) == (4, healthy)
    assert second.startswith("No peer answers")


@pytest.mark.parametrize("command", [["status"], ["stop"], ["export", "nowhere"]])
def test_an_unknown_run_is_named_and_left_free(swarm, command):
    dht = swarm()
    with pytest.raises(UnknownRunError, match="no live run named 'run': check run_id"):
        run(*command, *at(dht))
    assert not Peer(dht).opt.finished


@pytest.mark.parametrize("name", ["default", "delayed averaging", "DiLoCo, offloaded", "streaming"])
def test_a_live_run_its_checkpoint_and_its_peer_export_the_shared_weights(swarm, tmp_path, name):
    member = Member(swarm(), METHODS[name])
    member.train_until(2)
    member.step()
    with member.opt.shared_weights():
        expected = weights_of(member.model)
    member.opt.save_checkpoint(tmp_path / "checkpoint")
    assert "6 tensors of epoch 2" in run("export", tmp_path / "0.safetensors", *at(member.dht))
    run("export", tmp_path / "1.safetensors", "--checkpoint", tmp_path / "checkpoint")
    member.opt.export(tmp_path / "2.safetensors")
    assert_identical(expected, *(safetensors.torch.load_file(tmp_path / f"{n}.safetensors") for n in range(3)))


def test_frozen_weights_come_only_when_asked_for(swarm, tmp_path, caplog):
    peer = Peer(swarm(), Odd())
    peer.opt.save_checkpoint(tmp_path / "small")
    peer.opt.save_checkpoint(tmp_path / "whole", frozen=True)
    for number, source in enumerate([at(peer.opt.dht), ("--checkpoint", tmp_path / "whole")]):
        run("export", path := tmp_path / f"whole{number}.safetensors", "--frozen", *source)
        safetensors.torch.load_model(Odd(), path)
        run("export", path := tmp_path / f"part{number}.safetensors", *source)
        assert "frozen.weight" not in safetensors.torch.load_file(path)
    assert caplog.text.count("lacks the model's 2 frozen tensors") == 2
    with pytest.raises(CheckpointError, match="saved without its frozen weights"):
        run("export", tmp_path / "none", "--frozen", "--checkpoint", tmp_path / "small")


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_transformers_and_peft_load_an_export(swarm, tmp_path, kind, monkeypatch):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.GPT2Config(vocab_size=4096, n_positions=8, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    base, tokens = copy.deepcopy(model), torch.randint(4096, (2, 8))
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, modules_to_save=["ln_f"], fan_in_fan_out=True), "mine")
    adam = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1)
    opt = covey.Optimizer(dht=swarm(), run_id="run", model=model, optimizer=adam, target_batch_size=1)
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        opt.step(batch_size=1)
    opt.save_checkpoint(tmp_path / "checkpoint")

    for folder, source in [("live", at(opt.dht)), ("saved", ("--checkpoint", tmp_path / "checkpoint"))]:
        run("export", tmp_path / folder, *source)
        if kind == "lora":
            loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / folder)
        else:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(loaded(tokens).logits, model.eval()(tokens).logits)
        assert not torch.allclose(loaded(tokens).logits, base.eval()(tokens).logits)

    before = {path: path.read_bytes() for path in (tmp_path / "live").iterdir()}
    assert set(opt.export(tmp_path / "live")) == set(before)
    opt.step(batch_size=1)
    with pytest.raises(CheckpointError, match=r"model\.safetensors exists"):
        opt.export(tmp_path / "live")
    assert before == {path: path.read_bytes() for path in (tmp_path / "live").iterdir()}

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(CheckpointError, match="No space left on device"):
        opt.export(tmp_path / "full")
    assert not os.listdir(tmp_path / "full")
