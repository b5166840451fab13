"""Times here are virtual, so they are properties of the protocol and not of this machine."""

import pytest

from covey.averaging.grouping.quorum import Quorum
from covey.averaging.membership.roster import Roster
from tests.simulation import silences
from tests.simulation.world import simulate


@pytest.mark.parametrize(("kind", "silent"), [("collection", 1), ("wifi", 1), ("wifi", 2)])
def test_the_others_go_on_in_a_second_and_the_silent_return_without_a_download(kind, silent):
    figures = simulate(silences.hiccup, 0, kind=kind, silent=silent)
    assert figures["dropped"]
    assert figures["lost"] < 1.5
    assert figures["missed"] <= 1
    assert figures["downloads"] == figures["forks"] == 0


@pytest.mark.parametrize(
    "case", [{"seconds": 0.6}, {"size": 2}, {"seconds": 2, "delay": 0.15}], ids=["short", "no majority", "distant"]
)
def test_a_silence_is_waited_out(case):
    figures = simulate(silences.hiccup, 0, **case)
    assert not figures["dropped"]
    assert figures["forks"] == 0


def test_a_dropped_peer_would_fork_if_it_did_not_call_back(monkeypatch):
    assert not simulate(silences.hiccup, 0, in_round=True)["forks"]
    monkeypatch.setattr(Roster, "is_in_doubt", False)
    assert simulate(silences.hiccup, 0, in_round=True, may_fork=True)["forks"]


def test_a_dropped_peer_would_fork_if_it_finished_its_round_on_old_messages(monkeypatch):
    assert not simulate(silences.hiccup, 2, in_round=True)["forks"]
    monkeypatch.setattr(Quorum, "has_seen_silence", False)
    assert simulate(silences.hiccup, 2, in_round=True, may_fork=True)["forks"]


def test_a_peer_that_stalls_in_every_epoch_is_soon_waited_for():
    assert simulate(silences.habitual_hiccups, 0) <= 3


def test_occasional_outages_do_not_make_the_others_wait_longer():
    assert simulate(silences.occasional_outages, 0) < 1.5


def test_nobody_is_dropped_on_saturated_links():
    assert simulate(silences.saturated, 0, minutes=1) > 5
