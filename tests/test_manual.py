"""Runs every Python sample in the README and the manual, each in a new process."""

import contextlib
import importlib
import io
import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import typer
from torch.utils.data import DataLoader

import covey
from covey import cluster
from covey.cli import app
from covey.net.auth.authority import Authority
from covey.net.identity import Identity
from tests.cluster.ranks import run
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SAMPLES = {
    f"{page.relative_to(ROOT).as_posix()} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")), 1)
}
QUICK_START = "docs/tutorial/first-swarm.md 2"


class Stage(dict):
    """The names that a fragment takes for granted. Each is made when the fragment first uses it."""

    def __missing__(self, name):
        if not hasattr(self, f"_{name}"):
            raise KeyError(name)
        return self.setdefault(name, getattr(self, f"_{name}")())

    def __init__(self):
        model, x = torch.nn.Linear(8, 1), torch.randn(32, 8)
        super().__init__(covey=covey, torch=torch, math=math, DataLoader=DataLoader, epochs=2, iteration=1)
        self.update({name: getattr(covey.data, name) for name in covey.data.__all__})
        self.update(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), scheduler=None, tensor=x)
        self.update(dataset=list(x), loader=[(x, x[:, :1])] * 2, loss_function=torch.nn.functional.mse_loss)
        self.update(loss=model(x).mean(), accuracy=0.5, inputs=torch.randn(4, 256))
        self.update(feed_forward=torch.nn.Linear(512, 512), hidden_states=torch.randn(2, 4, 512), mask=torch.ones(8))
        self.update(DistributedDataParallel=torch.nn.parallel.DistributedDataParallel)

    def _validation_loss(self):
        return lambda model: model(self["tensor"]).square().mean().item()

    def _cluster(self):
        cluster.init_process_group()
        return cluster

    def _lightning(self):
        return importlib.import_module("lightning")

    def _ClusterStrategy(self):
        return importlib.import_module("covey.integrations.lightning").ClusterStrategy

    def _dht(self):
        return covey.DHT(start=True)

    def _initial_peers(self):
        return self["dht"].get_visible_maddrs()

    def _invitation(self):
        self["node"] = node = covey.DHT(secret=(secret := "a secret for this test"), start=True)
        return str(covey.net.Invitation.to(node.get_visible_maddrs(), secret))

    def _address(self):
        authority = Authority.create("authority")
        for key, token in [("node.key", "node.token"), ("peer.key", "lab.token")]:
            Path(token).write_text(str(authority.issue(Identity.load_or_create(key).peer_id, 600)))
        self["node"] = node = covey.DHT(identity_path="node.key", token_path="node.token", start=True)
        return str(node.get_visible_maddrs()[0])

    def _opt(self):
        options = {"target_batch_size": 64, "batch_size_per_step": 32}
        return covey.Optimizer(
            dht=self["dht"], run_id="run", model=self["model"], optimizer=self["optimizer"], **options
        )


def printed_by(name, folder):
    os.chdir(folder)
    sys.argv[1:], code = [], SAMPLES[name]
    names = {"__name__": "__main__"} if code.startswith("import") else Stage()
    if "Distributed" in code and "init_process_group" not in code:
        cluster.init_process_group()
    if "model.encoder" in code:
        names["model"].encoder = torch.nn.Linear(8, 8).requires_grad_(False)
    if "get_experts" in code:
        options = {"expert_uids": ["ffn.3.7", "ffn.0.0"], "hidden_dim": 256, "initial_peers": names["initial_peers"]}
        names["server"] = covey.Server.create(**options, host_maddrs="127.0.0.1:0", device="cpu", start=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(code, name, "exec"), names)
    return output.getvalue()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs_and_prints_what_its_comments_say(name, tmp_path):
    [output] = run(1, printed_by, starts=False, name=name, folder=tmp_path)
    for expected in re.findall(r"print\(.*\)  # (.*)", SAMPLES[name]):
        assert expected in output.splitlines()


def test_the_quick_start_runs_again_in_its_folder_and_keeps_its_model(tmp_path):
    outputs = [run(1, printed_by, starts=False, name=QUICK_START, folder=tmp_path) for _ in range(2)]
    [model] = tmp_path.glob("*.safetensors")
    assert outputs == 2 * [[f"500 True\nWrote {model.name}\n"]]


def test_every_command_and_flag_that_the_manual_shows_exists():
    root = typer.main.get_command(app)
    for page in PAGES:
        for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text("utf-8")):
            for name, rest in re.findall(r"(?m)^covey (\w+)([^#\n]*)", block):
                command = root.commands[name]
                if name == "auth":
                    command = command.commands[rest.split()[0]]
                known = {flag for parameter in command.params for flag in parameter.opts}
                assert name in ("run", "server") or known.issuperset(re.findall(r"--[\w-]+", rest)), (page, name, rest)
