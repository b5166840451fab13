"""The history's file."""

import contextlib
import csv
import sqlite3

import pytest

from covey.errors import CoveyError
from covey.monitor import store
from covey.monitor.curves import as_csv
from covey.run.background.control import Milestone, Milestones
from covey.run.progress import Progress
from tests.monitor.support import ORIGIN, ScriptedWatch, report, version


def train(watch, epochs, **fields):
    for epoch in epochs:
        progress = Progress(version(epoch, **fields))
        watch.read(*(report(n, epoch, {"loss": epoch}, waited=float(n != "a"), progress=progress) for n in "abc"))


def losses(watch):
    return watch.store.points("loss", watch.view.origin)


def test_a_restarted_monitor_has_the_same_history_and_nobody_joins_again(tmp_path):
    with ScriptedWatch(tmp_path) as first:
        train(first, range(1, 6))
        points = losses(first)
    with ScriptedWatch(tmp_path, seconds=100) as second:
        train(second, [6])
        assert losses(second)[:-1] == points
    before, after = first.view, second.view
    assert (after.events, after.rounds[:-1]) == (before.events, before.rounds)
    assert after.peers[0].held_up_seconds == 6


def test_it_stays_bounded_and_keeps_the_latest_epochs_and_the_mean_of_the_rest(monkeypatch):
    for name, value in {"FINE_POINTS": 16, "COARSE_POINTS": 8}.items():
        monkeypatch.setattr(store, name, value)
    with ScriptedWatch() as watch:
        train(watch, range(1, 501))
        points = losses(watch)
    assert len(points) <= 16 + 2 * 8
    assert [point.value for point in points[-16:]] == pytest.approx(list(range(485, 501)))
    assert sum(point.value * point.weight for point in points) == pytest.approx(3 * sum(range(501)))


def test_another_run_of_the_same_name_begins_with_empty_curves():
    with ScriptedWatch() as watch:
        train(watch, range(1, 6))
        train(watch, [1], origin=b"two")
        assert len(losses(watch)) == 1
        assert len(watch.store.points("loss", ORIGIN.hex())) == 5


@pytest.mark.parametrize("damage", ["text", "cut", "overwritten", "foreign", "memory"])
def test_a_damaged_file_is_set_aside_whole(tmp_path, damage):
    with ScriptedWatch(tmp_path) as watch:
        train(watch, range(1, 100))
    [path] = tmp_path.glob("*.sqlite")
    whole = path.read_bytes()
    if damage in ("foreign", "memory"):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("DROP TABLE points" if damage == "foreign" else "UPDATE run SET memory = '[1'")
    else:
        path.write_bytes({"text": b"no database" * 99, "cut": whole[:9000]}.get(damage, whole[:4096].ljust(len(whole))))
    damaged = path.read_bytes()
    with ScriptedWatch(tmp_path) as watch:
        train(watch, [100])
        [aside] = tmp_path.glob("*.damaged-1")
        assert f"It is set aside as {aside}" in watch.store.complaint
        assert (aside.read_bytes(), len(losses(watch))) == (damaged, 1)


def test_a_later_version_is_refused_and_left_alone(tmp_path):
    with ScriptedWatch(tmp_path):
        [path] = tmp_path.glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(CoveyError, match="format version 2; upgrade covey"):
        ScriptedWatch(tmp_path)
    assert path.read_bytes() == before


def test_a_second_monitor_and_one_without_a_usable_folder_keep_theirs_in_memory(tmp_path):
    (tmp_path / "file").touch()
    with ScriptedWatch(tmp_path), ScriptedWatch(tmp_path) as second, ScriptedWatch(tmp_path / "file") as third:
        assert "another monitor" in second.store.complaint
        assert "will not outlast this monitor" in third.store.complaint
        train(third, [1])
        assert len(losses(third)) == 1


def test_what_a_full_disk_refuses_is_written_later(tmp_path):
    with ScriptedWatch(tmp_path) as watch:
        train(watch, [1])
        watch.store._database.execute("PRAGMA query_only = ON")
        with pytest.raises(sqlite3.Error):
            train(watch, [2])
        watch.store._database.execute("PRAGMA query_only = OFF")
        train(watch, [3])
        assert [(point.epoch, point.weight) for point in losses(watch)] == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", " =1", 'a",=1', "a;=1", "\uff1d1"])
def test_no_cell_of_the_csv_becomes_a_formula(name):
    with ScriptedWatch() as watch:
        watch.read(report("a", 1, {name: 0.5}))
        text = as_csv({name: watch.store.points(name, watch.view.origin)}).decode("utf-8-sig")
    _, row = csv.reader(text.splitlines())
    assert (row[0].replace("'", ""), row[5]) == (name, "0.5")
    assert all(cell[0].isalnum() or cell[0] == "'" for cell in row[0].split(";"))


def test_the_end_is_remembered_though_only_the_swarm_had_told_of_it(tmp_path):
    with ScriptedWatch(tmp_path) as first:
        train(first, [104])
        first.history.reach(Milestones(Milestone(0, 111)))
        first.read()
    with ScriptedWatch(tmp_path) as second:
        assert second.read().verdict.text.startswith("The run has finished, at epoch 111.")
        train(second, [3])
        assert second.view.state == "training"
