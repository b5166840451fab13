"""Exporters that fail, and the webhook. `test_command.py` reads back what those that work have written."""

import json
import queue

import pytest
import safetensors.torch

from covey.monitor.checkpoint_saver import CheckpointSaver, Hub
from covey.monitor.exporters import TensorBoard, Webhook
from tests.monitor.hub import hub_stand_in
from tests.monitor.support import Blank, site, watched
from tests.optim.helpers import PATIENCE, Peer, assert_identical, weights_of
from tests.support import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ["watcher._REREAD_SECONDS", "exporters._FIRST_RETRY_SECONDS", "exporters._LONGEST_RETRY_SECONDS"]:
        monkeypatch.setattr(f"covey.monitor.{name}", 0.02)
    for name in ["checkpoint_saver._RETRY_SECONDS", "history._LASTING_SECONDS"]:
        monkeypatch.setattr(f"covey.monitor.{name}", 0)


def test_a_hub_that_fails_and_limits_the_rate_gets_the_model_after_its_peers_have_gone(swarm, tmp_path, monkeypatch):
    for name, value in {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    (peer := Peer(swarm(), max_epochs=1)).train_until(1)
    with hub_stand_in([500] * 999) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        with watched(swarm(), saver=CheckpointSaver(tmp_path, 10, 3, Hub("flock/model"))) as screen:
            assert "500" in screen.until_event("Could not upload the model of epoch 1").text
            peer.opt.dht.shutdown()
            hub.refusals = [429]
            screen.until_event("Uploaded the model of epoch 1")
    assert not hub.refusals
    assert_identical(safetensors.torch.load(hub.files["model.safetensors"]), dict(weights_of(peer.model)))


def test_tensorboard_gets_what_it_missed_while_its_folder_was_unusable(swarm, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def logged():
        events = EventAccumulator(str(folder)).Reload()
        return (
            [(each.step, each.value) for each in events.Scalars("loss")] if "loss" in events.Tags()["scalars"] else []
        )

    peer = Peer(swarm())
    with TensorBoard(folder := tmp_path / "board") as board, watched(swarm(), loggers=[board]) as screen:
        board._writer.close()
        board._writer = None
        folder.rename(tmp_path / "earlier")
        folder.touch()
        for epoch in (1, 2, 3):
            peer.train_until(epoch)
            peer.opt.publish_metrics(loss=epoch)
            screen.until(lambda run, epoch=epoch: run.metrics.get("loss") == epoch)
        screen.until_event("TensorBoard failed, and is tried again")
        watch = screen.monitor.runs["run"]
        assert [point.value for point in watch.store.points("loss", watch.view.origin)] == [1, 2, 3]
        folder.unlink()
        eventually(lambda: folder.exists() and logged() == [(1, 1), (2, 2), (3, 3)])


def test_a_webhook_hears_each_new_verdict_once_though_it_is_down_at_first(swarm):
    class Hook(Blank):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (status := next(statuses, 200)) == 200:
                heard.put(body)
            self.answer(status)

    heard, statuses, peer = queue.SimpleQueue(), iter([503, 429]), Peer(swarm(), peer_name="<!channel>")
    with site(Hook) as hook, watched(swarm(), webhook=Webhook(f"{hook.url}/token")) as screen:
        first = heard.get(timeout=PATIENCE)
        assert (first["run_id"], first["level"], first["peers"]) == ("run", "warning", ["<!channel>"])
        assert first["text"].startswith("run: &lt;!channel&gt; trains alone.")
        peer.train_until(3)
        screen.until(lambda run: run.epoch == 3)
        peer.opt.publish_metrics(loss=float("inf"))
        assert heard.get(timeout=PATIENCE)["cause"] == "not finite"
        assert "status 503" in screen.until_event("The webhook failed").text
    assert not any("/token" in event.text for event in screen.seen[-1].events)
