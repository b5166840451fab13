"""`covey monitor` as a process, with the real TensorBoard, W&B offline, and a stand-in for the Hub."""

import json
import signal
import socket
import struct
import urllib.request

import pytest
import safetensors.torch
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.errors import CheckpointError, ListenError
from tests.monitor.hub import hub_stand_in
from tests.optim.helpers import Peer, assert_identical, weights_of
from tests.support import Child, eventually


@pytest.fixture
def hub():
    with hub_stand_in() as server:
        yield server


def records_of(path):
    """What an offline run of W&B has logged: its own records, in LevelDB's log format after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record, histories = path.read_bytes(), 7, b"", []
    while place < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + 7 : (place := place + 7 + length)]
        place += rest if (rest := -place % 32768) < 7 else 0
        if kind in (1, 4):  # A whole record, or its last part.
            histories.append(Record.FromString(record).history)
            record = b""
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item} for row in histories]


def read_until(process, words):
    while words not in (line := process.stdout.readline()):
        assert line, f"it ended with status {process.wait()}"
    return line


@pytest.mark.posix("signals between processes")
def test_as_a_bootstrap_node_it_logs_saves_and_uploads_a_run(hub, tmp_path, history):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_made_up", "HF_HUB_DISABLE_XET": "1"}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(tmp_path)}
    env |= {"HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    words = ["--run_id", "run", "--port", 0, "--refresh_period", 0.05, "--private", "--host_maddrs", "127.0.0.1:0"]
    words += ["--tensorboard", tmp_path / "board", "--wandb_project", "flock", "--hub_repo", "flock/model"]
    with Child("-m", "covey", "monitor", *words, "--checkpoints", tmp_path / "saved", env=env) as monitor:
        read_until(monitor, "To join this swarm")
        invitation, url = monitor.stdout.readline().strip(), read_until(monitor, "Watch the run").split()[-1]
        assert url.startswith("http://127.0.0.1:")
        read_until(monitor, "No peer is in a run named 'run'")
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
    rows = [row for row in records_of(log) if "held_out_loss" in row]
    assert [(row["swarm/epoch"], row["held_out_loss"], row["swarm/peers"]) for row in rows] == [(2, 0.5, 1)]
    assert len(list(history.glob("run-*.sqlite"))) == 1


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
    assert "--run_id" in start("--tensorboard", tmp_path).output
    assert "must be a URL" in str(start("--port", 0, "--webhook", "file:///hook").exception)
