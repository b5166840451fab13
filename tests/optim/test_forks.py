"""States that meet in one run: which wins, which raises, and where the other is kept."""

import pytest
import torch

import covey
from covey.checkpoint import format as checkpoint_format
from covey.checkpoint.folder import save_abandoned
from covey.errors import OriginError
from covey.run.version import Version
from tests.optim.helpers import Peer, assert_identical, mlp, train, weights_of
from tests.optim.runs import METHODS, Member, net
from tests.optim.runs import train as train_members
from tests.support import eventually


def checkpoint(swarm, path, epoch, model, *, is_released=False, **options):
    peer = Peer(swarm(), model, **options)
    peer.train_until(epoch)
    peer.opt.save_checkpoint(path)
    peer.opt.shutdown()
    if is_released:
        content = checkpoint_format.read(path)
        del content["optimizer"]["covey_run"]
        checkpoint_format.write(path, content)
    return weights_of(peer.model)


def apart(swarm, seed, **options):
    """A lone peer with 7 epochs, and three with 5 each, in swarms that have yet to meet."""
    own_swarm = covey.DHT(start=True)
    lone = Member(own_swarm, METHODS["DiLoCo"], net(seed), **options)
    members = [Member(swarm(), METHODS["DiLoCo"], seed=index, **options) for index in range(3)]
    lone.train_until(7)
    train_members(members, 5)
    return lone, members


def introduce(lone, members):
    roster = lone.opt.tracker._roster

    async def greet():
        for member in members:
            await lone.dht.node.host.connect(member.dht.peer_id, list(map(str, member.dht.get_visible_maddrs())))
            roster._greet(member.opt.tracker._roster.me)

    lone.opt._peer.service.call(greet)
    eventually(lambda: len(roster.members) == len(members))


def test_the_side_with_more_samples_wins_and_the_other_is_saved(swarm, abandoned, caplog):
    lone, members = apart(swarm, seed=0)
    with lone.dht:
        own, theirs = weights_of(lone.model), weights_of(members[0].model)
        introduce(lone, members)
        for member in (*members, lone):
            member.opt.load_state_from_peers()
            assert_identical(theirs, weights_of(member.model))
    [path] = abandoned.iterdir()
    assert str(path) in caplog.text
    later = Member(swarm(), METHODS["DiLoCo"], net(1), run_id="later")
    later.opt.load_checkpoint(path)
    assert later.opt.local_epoch == 7
    assert_identical(own, weights_of(later.model))


def test_a_lone_peer_of_another_start_raises_and_can_impose_its_state(swarm, abandoned):
    lone, members = apart(swarm, seed=1)
    with lone.dht:
        own, theirs = weights_of(lone.model), weights_of(members[0].model)
        introduce(lone, members)
        with pytest.raises(OriginError, match=r"has 3 peers at epoch 5 .* has 1 peer at epoch 7 .*roll_back") as error:
            lone.opt.load_state_from_peers()
        [path] = abandoned.iterdir()
        assert str(path) in str(error.value)
        members[0].opt.load_state_from_peers()
        assert_identical(theirs, weights_of(members[0].model))

        lone.opt.roll_back(path)
        eventually(lambda: not members[0].opt.is_synchronized_with_peers())
        members[0].opt.load_state_from_peers()
        assert_identical(own, weights_of(members[0].model))
    assert sorted(path.name.split(".")[1] for path in abandoned.iterdir()) == ["epoch-5", "epoch-7"]


@pytest.mark.parametrize(
    ("seed", "options"),
    [(1, {}), (0, {"run_id": "another"}), (0, {"is_released": True})],
    ids=["another start", "another run", "released"],
)
def test_a_checkpoint_from_elsewhere_replaces_fresh_peers_only(swarm, tmp_path, seed, options):
    weights = checkpoint(swarm, tmp_path / "other", 30, mlp(seed), **options)
    trained = Peer(swarm())
    trained.train_until(10)
    bringer = Peer(swarm())
    bringer.opt.load_checkpoint(tmp_path / "other")
    with pytest.raises(OriginError, match="another run, or another start"):
        bringer.step()
    fresh = Peer(swarm(), mlp(2))
    fresh.opt.load_state_from_peers()
    assert_identical(trained.weights[10], weights_of(fresh.model))
    train([trained, fresh], 12)
    for peer in (trained, fresh):
        peer.opt.shutdown()

    newcomer = Peer(swarm(), mlp(3))
    eventually(lambda: not newcomer.opt.is_synchronized_with_peers())
    newcomer.opt.load_state_from_peers()
    assert_identical(weights, weights_of(newcomer.model))


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("order", [(4, 8), (8, 4)])
def test_checkpoints_of_one_run_resume_in_any_order(swarm, tmp_path, abandoned, order, is_released):
    peer = Peer(swarm())
    for epoch in (4, 8):
        peer.train_until(epoch)
        torch.save((peer.model.state_dict(), peer.opt.state_dict()), tmp_path / str(epoch))
    peer.opt.shutdown()
    peers = []
    for epoch in order:
        weights, state = torch.load(tmp_path / str(epoch))
        peers.append(Peer(swarm(), mlp(epoch)))
        peers[-1].model.load_state_dict(weights)
        peers[-1].opt.load_state_dict({k: v for k, v in state.items() if not (is_released and k == "covey_run")})
    older = peers[order.index(4)]
    eventually(lambda: older.opt.tracker.global_epoch == 8)
    older.opt.load_state_from_peers()
    assert_identical(peer.weights[8], *(weights_of(each.model) for each in peers))
    assert not abandoned.exists()


def test_a_released_checkpoint_beats_a_fresh_peer_though_its_samples_are_unknown(swarm, tmp_path):
    options = METHODS["DiLoCo"].options | {"target_batch_size": None}
    weights = checkpoint(swarm, tmp_path / "released", 5, mlp(1), is_released=True, **options)
    fresh = Peer(swarm(), batch_size=64, **options)
    fresh.train_until(2)
    resumed = Peer(swarm(), mlp(2), **options)
    resumed.opt.load_checkpoint(tmp_path / "released")
    resumed.opt.load_state_from_peers()
    eventually(lambda: not fresh.opt.is_synchronized_with_peers())
    fresh.opt.load_state_from_peers()
    assert_identical(weights, weights_of(fresh.model), weights_of(resumed.model))


def test_a_joiner_gets_weights_that_were_loaded_after_the_optimizers_state(swarm):
    old = Peer(swarm())
    old.train_until(4)
    old.opt.shutdown()
    resumed = Peer(swarm(), mlp(1))
    resumed.opt.load_state_dict(old.opt.state_dict())
    resumed.model.load_state_dict(old.weights[4])
    joiner = Peer(swarm(), mlp(2))
    joiner.opt.load_state_from_peers()
    assert_identical(old.weights[4], weights_of(joiner.model))


def test_weights_that_are_overwritten_just_after_resuming_do_not_become_the_runs(swarm, tmp_path):
    weights = checkpoint(swarm, tmp_path / "saved", 4, mlp())
    healthy, broken = peers = [Peer(swarm(), mlp(seed)) for seed in (1, 2)]
    for peer in peers:
        peer.opt.load_checkpoint(tmp_path / "saved")
    broken.model.load_state_dict(weights_of(mlp(3)))
    train(peers, 5)
    assert healthy.rounds[5][broken.opt.peer_id] == 0
    torch.testing.assert_close(weights_of(broken.model), weights, rtol=0, atol=0.05)


def test_an_epoch_set_by_hand_gains_a_trained_peer_nothing(swarm):
    peers = [Peer(swarm()) for _ in range(2)]
    train(peers, 3)
    peers[1].opt.state_averager.local_epoch = 1000
    peers[1].opt.load_state_from_peers()
    assert [peer.opt.local_epoch for peer in peers] == [3, 3]


def test_a_rollback_saves_what_it_undoes_beside_the_checkpoints(swarm, tmp_path):
    peers = [Peer(swarm()) for _ in range(2)]
    for index, peer in enumerate(peers):
        peer.opt.save_periodically(tmp_path / str(index), every=2)
    train(peers, 5)
    peers[0].opt.roll_back(tmp_path / "0" / "epoch-00000002.safetensors")
    eventually(lambda: not peers[1].opt.is_synchronized_with_peers())
    peers[1].opt.load_state_from_peers()
    for index in range(2):
        [path] = (tmp_path / str(index) / "abandoned").iterdir()
        assert_identical(peers[0].weights[5], checkpoint_format.read(path)["model"])


def test_a_peer_that_merely_lags_saves_nothing(swarm, abandoned):
    runner, laggard = peers = [Peer(swarm()) for _ in range(2)]
    train(peers, 5)
    with laggard.opt.paused():
        runner.train_until(40)
        eventually(lambda: laggard.opt.tracker.global_epoch == 40)
    assert laggard.opt.local_epoch == 40
    assert not abandoned.exists()


def test_only_the_newest_states_and_the_furthest_are_kept(abandoned):
    def content():
        return {"model": {"weight": torch.ones(1)}}

    save_abandoned(content, "other", Version(1), None)
    for epoch in (500, 3, 4, 5, 6, 7):
        save_abandoned(content, "../run", Version(epoch), None)
    assert sorted(int(path.name.split("epoch-")[1].split(".")[0]) for path in abandoned.iterdir()) == [1, 5, 6, 7, 500]


def test_a_donor_whose_state_has_become_a_rivals_since_it_was_chosen_is_not_followed(swarm):
    ours, donor = Peer(swarm()), Peer(swarm(), mlp(1), run_id="other")
    ours.train_until(6)
    donor.train_until(12)
    learner, before = ours.opt._peer.learner, weights_of(ours.model)
    assert donor.opt._peer.learner.version.outranks(learner.version)
    assert learner.load(donor.opt._peer.learner.snapshot(), learner.version, 1 << 20) is None
    assert_identical(before, weights_of(ours.model))
