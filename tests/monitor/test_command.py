"""`covey monitor` as a process, with the real TensorBoard, W&B offline, and a stand-in for the Hub."""

import base64
import http.server
import json
import signal
import socket
import threading
import urllib.request

import pytest
import safetensors.torch
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.errors import CheckpointError, ListenError
from tests.optim.helpers import Peer, assert_identical, weights_of
from tests.support import Child, eventually


class HubStandIn(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/flock/model"
        answer = {"url": url, "commitUrl": f"{url}/commit/{40 * '0'}", "commitOid": 40 * "0"}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path:
            files = [item["value"] for item in map(json.loads, body.splitlines()) if item["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        else:
            self.server.created = json.loads(body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubStandIn) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def read_until(process, words):
    while words not in (line := process.stdout.readline()):
        assert line, f"it ended with status {process.wait()}"
    return line


@pytest.mark.posix("signals between processes")
def test_as_a_bootstrap_node_it_logs_saves_and_uploads_a_run(hub, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "hf_made_up", "HF_HUB_DISABLE_XET": "1"}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(tmp_path)}
    env |= {"HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    words = ["--run_id", "run", "--port", 0, "--refresh_period", 0.05, "--private", "--host_maddrs", "127.0.0.1:0"]
    words += ["--tensorboard", tmp_path / "board", "--wandb_project", "flock", "--hub_repo", "flock/model"]
    with Child("-m", "covey", "monitor", *words, "--checkpoints", tmp_path / "saved", env=env) as monitor:
        read_until(monitor, "To join this swarm")
        invitation, url = monitor.stdout.readline().strip(), read_until(monitor, "Watch the run").split()[-1]
        assert url.startswith("http://127.0.0.1:")
        read_until(monitor, "No run is named 'run'")
        with covey.DHT(invitation, start=True) as dht:
            peer = Peer(dht, peer_name="home", max_epochs=3)
            read_until(monitor, "home joined")
            peer.train_until(2)
            peer.opt.publish_metrics(held_out_loss=0.5)
            wanted = [
                'covey_epoch{run_id="run"} 2.0',
                'covey_peers{run_id="run"} 1.0',
                '"held_out_loss",run_id="run"} 0.5',
            ]
            eventually(lambda: all(map(urllib.request.urlopen(f"{url}metrics").read().decode().__contains__, wanted)))
            peer.train_until(3)
        read_until(monitor, "Uploaded the model of epoch 3 to flock/model")
        monitor.send_signal(signal.SIGTERM)
        assert monitor.wait() == 0

    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["epoch-00000003.safetensors"]
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert_identical(safetensors.torch.load(hub.files["model.safetensors"]), dict(weights_of(peer.model)))
    scalars = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("held_out_loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(2, 0.5)]
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"held_out_loss" in log.read_bytes()


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    def start(*words):
        return CliRunner().invoke(app, ["monitor", "--host_maddrs", "127.0.0.1:0", *map(str, words)])

    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = start("--run_id", "run", "--port", port := taken.getsockname()[1]).exception
    assert isinstance(error, ListenError)
    assert f"port {port}: Address already in use" in str(error)
    (tmp_path / "file").touch()
    assert isinstance(
        start("--run_id", "run", "--port", 0, "--checkpoints", tmp_path / "file").exception, CheckpointError
    )
    assert "--run_id must be" in start("--run_id", "v1.2").output
