"""Lost stages, restarts, rollbacks, exports, and the commands that look after a run."""

import contextlib
import json
import signal

import pytest
import safetensors.torch
import torch
from torch import nn

from benchmarks.process import Child
from covey.checkpoint import export
from covey.checkpoint.folder import Slot
from covey.checkpoint.stages import about
from covey.errors import CheckpointError, NotRunningError, StateError
from covey.net import PeerID
from covey.optim import Left
from covey.pipeline.checkpoints import Checkpoints
from covey.run.version import Version
from tests.cli.test_runs import at, run
from tests.pipeline.kit import (
    Peer,
    assert_equals_one_process,
    batches_of,
    fit_all,
    make_peers,
    whole,
)
from tests.pipeline.process import FOUR_STAGES
from tests.support import eventually, together


def weights_at(peers, epoch):
    own = {peer.pipeline.stage: peer.weights[epoch] for peer in peers if epoch in peer.weights}
    return {f"{stage}.{name}": weight for stage, weights in own.items() for name, weight in weights.items()}


def assert_holds(path, weights):
    torch.testing.assert_close(safetensors.torch.load_file(path), weights, rtol=0, atol=0)


@pytest.mark.posix("SIGSTOP")
def test_four_stages_of_two_replicas_stay_exact_through_a_kill_and_a_freeze(swarm):
    def has_counted(id_):
        return peers[0].pipeline.last_round.get(id_, 0) > 0

    addresses = list(map(str, swarm().get_visible_maddrs()))
    program = "-m", "tests.pipeline.process"
    with Child(*program, 0, 1001, *addresses) as frozen, Child(*program, 1, 0, *addresses) as killed:
        source, _ = PeerID.from_base58(frozen.hear()), killed.hear()
        peers = make_peers(swarm, (0, 1, 2, 2, 3, 3), stages=FOUR_STAGES, target_batch_size=24)
        fits = [peer.start() for peer in peers]
        assert killed.hear() == frozen.hear() == "training"
        eventually(lambda: has_counted(source))
        killed.kill()
        frozen.send_signal(signal.SIGSTOP)
        eventually(lambda: not has_counted(source))
        frozen.send_signal(signal.SIGCONT)
        eventually(lambda: has_counted(source))
        peers[0].finish_soon()
        for fit in fits:
            fit.result()
        weights = frozen.hear()
    assert weights == nn.utils.parameters_to_vector(peers[0].pipeline.module.parameters()).tolist()
    streams = {source: batches_of(1001)}
    assert_equals_one_process(peers, whole(FOUR_STAGES), streams=streams)


def test_a_lost_stage_is_named_and_comes_back_from_the_newest_epoch_that_all_have_saved(swarm, tmp_path, caplog):
    peers = make_peers(swarm, (0, 1, 2), max_epochs=9)
    for peer in peers:
        peer.pipeline.resume(tmp_path / str(peer.pipeline.stage), every=2)

    def die():
        peers[1].pipeline._peer.replica.checkpoints.folder = None
        peers[1].dht.shutdown()

    peers[1].acts[5].append(die)
    fits = [peer.start() for peer in peers]
    with pytest.raises(NotRunningError):
        fits.pop(1).result()
    eventually(lambda: "no peer has stage 1 as of epoch 5" in caplog.text)
    saved = weights_at(peers, 4)
    peers[1] = Peer(swarm(), None, max_epochs=9)
    peers[1].pipeline.resume(tmp_path / "1", every=2)
    peers[1].fit()
    for fit in fits:
        fit.result()
    torch.testing.assert_close(weights_at(peers, 4), saved, rtol=0, atol=0)
    assert "returns from epoch 5 to 4" in caplog.text
    assert {peer.pipeline.local_epoch for peer in peers} == {9}


def test_a_stage_that_is_lost_with_its_disk_comes_back_from_a_spare_copy_that_one_peer_has(swarm, tmp_path, caplog):
    bootstrap, peers = swarm(), make_peers(swarm, (0, 1, 2))
    fits = [peer.start() for peer in peers]
    eventually(lambda: all(peer.pipeline.local_epoch > 1 for peer in peers))
    content = bootstrap.run_coroutine(
        lambda _, node: export.fetch(node, "run", export.CHECKPOINT)
    )  # As a monitor does.
    _, epoch, _ = position = export.position_of(content)
    with contextlib.closing(Slot(tmp_path, "run")) as slot:
        slot.write(content, *position, 1)
    eventually(lambda: all(peer.pipeline.local_epoch > epoch + 1 for peer in peers))
    peers[1].dht.shutdown()
    with pytest.raises(NotRunningError):
        fits.pop(1).result()
    eventually(lambda: "no peer has stage 1" in caplog.text)
    saved, peers[1] = weights_at(peers, epoch), Peer(swarm(), 1)
    for peer in peers:
        peer.weights.clear()
    peers[1].pipeline.resume(tmp_path)
    peers[1].acts[epoch + 2].append(peers[1].pipeline.finish)
    peers[1].fit()
    for fit in fits:
        fit.result()
    torch.testing.assert_close(weights_at(peers, epoch), saved, rtol=0, atol=0)
    assert {peer.pipeline.local_epoch for peer in peers} == {epoch + 2}


def test_a_keeper_reads_a_spare_copy_without_taking_it_into_memory(tmp_path, monkeypatch):
    version, checkpoints, given = Version(1, b"history", 8), Checkpoints("run", b"origin"), []
    stage = {"tensors": ["weight"], "moments": torch.ones(3)}
    content = about(version, 2) | {"model": {"weight": torch.zeros(3)}, "stages": {1: stage}}
    with contextlib.closing(checkpoints):
        checkpoints.use(tmp_path, 1, 2)
        checkpoints.save(1, version, lambda: content)
        monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: pytest.fail("it has copied a tensor"))
        assert checkpoints.load(1, version.history, given.append)
    assert given[0]["stages"][1]["moments"].tolist() == [1, 1, 1]


def test_a_run_that_is_pre_empted_resumes_where_it_left(swarm, tmp_path):
    def fit(peer):
        with pytest.raises(Left):
            peer.fit()

    peers = make_peers(swarm, (0, 1, 2), max_epochs=8)
    for peer in peers:
        peer.pipeline.resume(tmp_path, every=100)
    peers[2].acts[3].append(lambda: [peer.pipeline.request_leave() for peer in peers])
    together(fit, peers)
    assert {peer.pipeline.local_epoch for peer in peers} == {4}
    restarted = make_peers(swarm, (0, 1, 1, 2), max_epochs=8)
    for peer in restarted:
        peer.pipeline.resume(tmp_path)
    fit_all(restarted)
    assert_equals_one_process(peers + restarted)


def test_a_finished_run_is_extended_and_is_not_begun_again_by_fresh_peers(swarm, tmp_path, caplog):
    def session(*, resumes=True):
        peers = make_peers(swarm, (0, 1, 2), max_epochs=2)
        for peer in peers if resumes else ():
            peer.pipeline.resume(tmp_path / "run")
        fit_all(peers)
        return peers

    bootstrap, peers = swarm(), session()
    peers[1].pipeline.change(max_epochs=3)
    fit_all(peers)
    assert {peer.pipeline.local_epoch for peer in peers} == {3}
    together(lambda peer: peer.pipeline.shutdown(), peers)

    fresh = session(resumes=False)
    assert "finished at epoch 3, but not all of its stages remain" in caplog.text
    with pytest.raises(CheckpointError, match="finished at epoch 3, and this peer has epoch 0"):
        fresh[0].pipeline.export(tmp_path / "untrained")
    together(lambda peer: peer.pipeline.shutdown(), fresh)
    run("change", *at(bootstrap), "max_epochs=5")
    assert {peer.pipeline.local_epoch for peer in session()} == {5}


def test_a_damaged_checkpoint_gives_way_to_an_older_one(swarm, tmp_path, caplog):
    for last in (4, 6):
        peers = make_peers(swarm, (0, 1, 2), max_epochs=last)
        for peer in peers:
            peer.pipeline.resume(tmp_path, every=2)
        fit_all(peers)
        together(lambda peer: peer.pipeline.shutdown(), peers)
        path = tmp_path / "stage-1" / f"epoch-{last:08d}.safetensors"
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "Skipped the checkpoint" in caplog.text
    assert list(peers[1].weights) == [2, 3, 4, 5, 6]


def test_a_rollback_takes_all_stages_back_with_a_new_rate(swarm, tmp_path):
    peers, seen = make_peers(swarm, max_epochs=7), {}
    for number, peer in enumerate(peers):
        peer.pipeline.resume(tmp_path / str(number), every=2)

    def roll_back():
        with pytest.raises(CheckpointError, match=r"no checkpoint of epoch 3, only of \[2, 4\]"):
            peers[2].pipeline.roll_back(3)
        seen.update(weights_at(peers, 2))
        peers[2].pipeline.roll_back(2, {"lr": 1e-30})

    peers[2].acts[5].append(roll_back)
    fit_all(peers)
    assert {(peer.pipeline.generation, peer.pipeline.local_epoch) for peer in peers} == {(1, 7)}
    torch.testing.assert_close(weights_at(peers, 2), seen, rtol=0, atol=0)
    torch.testing.assert_close(weights_at(peers, 7), seen)


def test_exports_join_the_stages_from_peers_and_from_folders(swarm, tmp_path):
    peers = make_peers(swarm, max_epochs=3)
    for peer in peers[1:]:
        peer.pipeline.resume(tmp_path / "run")
    fit_all(peers)
    weights = weights_at(peers, 3)
    whole().load_state_dict(weights)
    for number, peer in enumerate(peers[:2]):
        assert_holds(*peer.pipeline.export(tmp_path / f"{number}.safetensors"), weights)
    run("export", tmp_path / "folder.safetensors", "--checkpoint", tmp_path / "run")
    assert_holds(tmp_path / "folder.safetensors", weights)
    with pytest.raises(CheckpointError, match="holds one stage of a pipeline"):
        run("export", tmp_path / "part", "--checkpoint", next((tmp_path / "run" / "stage-2").glob("epoch*")))
    peers[4].pipeline.shutdown()
    eventually(lambda: len(peers[0].pipeline._peer.service.membership.others()) == 3)
    with pytest.raises(StateError, match="no peer has stage 2"):
        peers[0].pipeline.export(tmp_path / "late")


def test_the_commands_show_change_export_and_stop_a_live_run(swarm, tmp_path):
    bootstrap, peers = swarm(), make_peers(swarm)
    fits = [peer.start() for peer in peers]
    eventually(lambda: all(peer.pipeline.local_epoch > 1 for peer in peers))
    status = json.loads(run("status", *at(bootstrap), "--json"))
    assert [stage["replicas"] for stage in status["stages"]] == [2, 2, 1]
    assert status["samples_per_second"] <= min(stage["samples_per_second"] for stage in status["stages"])
    assert "Replicas of each stage: 2, 2, 1. Stage " in run("status", *at(bootstrap))
    assert "has target_batch_size=30 from epoch" in run("change", *at(bootstrap), "target_batch_size=30")
    epoch = int(run("export", tmp_path / "live.safetensors", *at(bootstrap)).split("epoch ")[1].split(":")[0])
    run("stop", *at(bootstrap), "--output", tmp_path / "stopped")
    for fit in fits:
        fit.result()
    assert_holds(tmp_path / "live.safetensors", weights_at(peers, epoch))
    last = peers[0].pipeline.local_epoch
    run("export", tmp_path / "final.safetensors", "--checkpoint", tmp_path / "stopped")
    assert_holds(tmp_path / "final.safetensors", weights_at(peers, last))

    for peer in peers:
        peer.pipeline.shutdown()
    restarted = make_peers(swarm, (0, 1, 2))
    for peer in restarted:
        peer.pipeline.resume(tmp_path / "stopped")
    fit_all(restarted)
    torch.testing.assert_close(weights_at(restarted, last), weights_at(peers, last), rtol=0, atol=0)
    assert restarted[0].pipeline.config.target_batch_size == 30
