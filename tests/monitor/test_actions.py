"""What the owner does from the page, to real peers."""

import contextlib
import itertools
import json
import math
import threading
import urllib.error
import urllib.request

import pytest
import safetensors.torch
from playwright.sync_api import expect

import covey
from covey.checkpoint.format import read
from tests.monitor.support import Blank, site, watched
from tests.optim.helpers import Peer, assert_identical, train, weights_of
from tests.optim.runs import METHODS, Member, net
from tests.pipeline.test_long_runs import make_peers
from tests.support import eventually


def post(server, headers=None, **request):
    headers = {"Authorization": f"Bearer {server.owner.key}"} if headers is None else headers
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(f"{server.url}act", json.dumps(request).encode(), headers)
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def confirm(page, title, consequence, **fields):
    page.get_by_role("button", name=f"{title}…").click()
    expect(dialog := page.get_by_role("dialog")).to_contain_text(consequence)
    for label, value in fields.items():
        dialog.get_by_label(label).fill(value)
    dialog.get_by_role("button", name=title).click()
    return page.get_by_role("log")


@contextlib.contextmanager
def training(peers):
    def work(peer):
        while not (is_over.wait(0.01) or peer.opt.finished):
            peer.step()
        with peer.opt.paused():
            have_ended.wait()

    is_over, have_ended = threading.Event(), threading.Barrier(len(peers))
    threads = [threading.Thread(target=work, args=[peer], daemon=True) for peer in peers]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def test_the_owner_saves_downloads_changes_rolls_back_and_stops(swarm, server, page, tmp_path):
    train(peers := [Peer(swarm()), Peer(swarm())], 2)
    weights = dict(weights_of(peers[0].model))
    with watched(swarm(client_mode=True), server=server):
        page.goto(server.owners_url)
        page.get_by_role("button", name="Stop the run…").click()
        page.get_by_role("button", name="Cancel").click()
        saved = tmp_path / "kept" / "by-hand" / "epoch-00000002.safetensors"
        expect(confirm(page, "Save now", str(saved.parent))).to_have_text(f"Saved epoch 2 to {saved}.")
        assert_identical(read(saved)["model"], weights)
        expect(page.locator("#save-places")).to_contain_text(str(saved))
        with page.expect_download() as download:
            confirm(page, "Download the model", "The run does not change")
        assert download.value.suggested_filename == "run-epoch-2.safetensors"
        assert_identical(safetensors.torch.load_file(download.value.path()), weights)

        with training(peers):
            outcome = confirm(page, "Change the learning rate", "at the same epoch", rate="3e-4", group="0")
            expect(outcome).to_contain_text("lr.0=0.0003")
            eventually(lambda: all(peer.opt.param_groups[0]["lr"] == 3e-4 for peer in peers))
            expect(confirm(page, "Roll back", "is undone")).to_have_text("The run is back at epoch 2.")
            expect(page.locator("#last-epoch")).to_have_text("generation 1")
            expect(confirm(page, "Stop the run", "end their training")).to_contain_text("Stopped the run")
        [final] = set(saved.parent.glob("*.safetensors")) - {saved}
        assert_identical(read(final)["model"], *(dict(weights_of(peer.model)) for peer in peers))
        expect(page.get_by_role("status")).to_contain_text(f":{final}")


@pytest.mark.parametrize("place", ["monitor", "peer"])
def test_a_rollback_restores_the_checkpoint_from_either_folder(swarm, server, tmp_path, place):
    peer = Peer(swarm(), target_batch_size=40)
    if place == "peer":
        peer.opt.resume(tmp_path / "own", every=2)
    peer.train_until(2)
    weights = weights_of(peer.model)
    with watched(swarm(client_mode=True), server=server) as screen:
        screen.until(lambda run: run.epoch == 2)
        if place == "monitor":
            post(server, action="save")
        peer.train_until(3)
        eventually(lambda: [0, 2] in [each[:2] for each in post(server, action="look")[1]["restorable"]])
        assert post(server, action="roll_back", epoch=1)[1] == {
            "error": "That has failed: no checkpoint of epoch 1 is left"
        }
        (asking := threading.Thread(target=post, args=[server], kwargs={"action": "roll_back", "epoch": 2})).start()
        eventually(lambda: peer.opt._peer.service.rollbacks._orders)
        peer.step()
        asking.join()
    assert peer.opt.local_epoch == 2
    assert_identical(weights, weights_of(peer.model))


def test_an_earlier_run_of_the_name_is_no_past_to_go_back_to(swarm, server, tmp_path):
    with covey.DHT(start=True) as dht:
        earlier = Member(dht, METHODS["default"], net(1))
        earlier.opt.resume(tmp_path / "kept", every=1)
        earlier.train_until(3)
    Member(swarm(), METHODS["default"], net(2)).train_until(2)
    with watched(swarm(client_mode=True), server=server) as screen:
        screen.until(lambda run: run.epoch == 2)
        assert [epoch for _, epoch, _ in post(server, action="look")[1]["restorable"]] == [2, 1]
        assert "is of an earlier run with this name" in post(server, action="roll_back", epoch=1)[1]["error"]


def test_neither_a_viewer_nor_another_site_can_act(swarm, server, page, caplog):
    (peer := Peer(swarm(secret="a secret of this swarm"))).train_until(1)
    with watched(swarm(secret="a secret of this swarm"), server=server) as screen, site(Blank) as other:
        screen.until(lambda run: run.peers)
        invitation, key = post(server, action="look")[1]["invitation"], {"Authorization": f"Bearer {server.owner.key}"}
        for headers in [{}, {"Authorization": "Bearer guess"}, key | {"Origin": other.url}]:
            assert post(server, headers, action="stop")[0] == post(server, headers, action="look")[0] == 403
        for path in ("", "runs.json", "run.json", "history.csv", "metrics"):
            text = urllib.request.urlopen(server.url + path).read().decode()
            assert not any(secret in text for secret in (invitation, server.owner.key, "a secret of"))

        page.goto(f"{server.url}#key=outdated")
        expect(page.get_by_text("Only the monitor's owner can act")).to_be_visible()
        page.goto(server.owners_url)
        expect(page.get_by_role("button", name="Stop the run…")).to_be_visible()
        page.goto(other.url)
        caplog.set_level("DEBUG", "covey.monitor.web")
        options = {"method": "POST", "mode": "no-cors", "credentials": "include", "body": '{"action": "stop"}'}
        page.evaluate("([url, options]) => fetch(url, options).catch(() => 0)", [f"{server.url}act?forged", options])
        assert '"POST /act?forged HTTP/1.1" 403' in caplog.text
    peer.train_until(3)
    assert not peer.opt.finished


def test_a_pipeline_is_saved_changed_and_rolled_back_and_its_nan_is_an_alarm(swarm, server, tmp_path):
    peers = make_peers(swarm)
    for number, peer in enumerate(peers):
        peer.pipeline.resume(tmp_path / str(number), every=1, keep=1000)
    fits = [peer.start() for peer in peers]
    with watched(swarm(client_mode=True), server=server) as screen:
        screen.until(lambda run: len(run.peers) == len(peers) and run.epoch > 3 and run.restorable)
        assert "Saved epoch" in post(server, action="save")[1]["message"]
        assert "lr=0.001" in post(server, action="change_rate", rate=1e-3)[1]["message"]
        generation, epoch, _ = post(server, action="look")[1]["restorable"][2]
        assert post(server, action="roll_back", generation=generation, epoch=epoch)[0] == 200
        screen.until(lambda run: run.generation == 1)
        calls = itertools.count()
        peers[-1].pipeline.module.register_forward_hook(lambda *args: args[2] * (1 if next(calls) % 4 else math.nan))
        assert screen.until(lambda run: run.verdict.cause == "not finite").non_finite == ["loss"]
        assert "Stopped the run" in post(server, action="stop")[1]["message"]
    for fit in fits:
        fit.result()
