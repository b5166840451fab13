"""What the monitor makes of made-up reports."""

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from covey.monitor import prometheus
from covey.monitor.terminal import Terminal
from covey.run.background.control import Milestone, Milestones
from covey.run.metrics import Mean, MetricsLog
from covey.run.progress import Activity, Place, Progress
from covey.run.saves import Save
from covey.run.vitals import Spent, Vitals
from tests.monitor.support import ScriptedWatch, recent, report, version

HOSTILE = '\x1b[2J[red]"\\\n'


@pytest.fixture
def watch():
    with ScriptedWatch() as watch:
        yield watch


def test_a_view_is_bounded_though_peers_and_metrics_keep_changing(watch):
    for epoch in range(1, 301):
        watch.history.lose(f"spot {epoch - 3}", "pre-empted")
        run = watch.read(report(f"spot {epoch}", epoch, {f"metric {epoch}": 1}), seconds=600)
    assert [len(part) for part in (run.peers, run.metrics, run.rounds, run.events)] == [3, 32, 120, 200]
    assert len(watch.history.memory().held_up) <= 3


def test_the_peer_that_holds_up_is_that_of_the_latest_rounds(watch):
    for epoch, last in enumerate("aaaaaaaaaabbbb", 1):
        run = watch.read(*(report(name, epoch, waited=float(name != last)) for name in "abc"))
    assert (run.holding_up, run.samples_per_second) == ("b", 3 * 8)
    assert [(peer.held_up_seconds, peer.held_up_lately) for peer in run.peers] == [(10, 0), (4, 3), (0, 0)]
    assert "".join(name for each in run.rounds for name in each.held_up_by) == "aaaaaaaaaabbbb"


@pytest.mark.parametrize(
    ("stages", "speeds", "expected"),
    [(None, (10, 10), 16), (None, (10, 1), 11), ((0, 1, 1), (30, 10, 10), 16), ((0, 1, 1), (30, 2, 3), 5)],
)
def test_a_run_is_no_faster_than_its_peers_now_compute(watch, stages, speeds, expected):
    """Its last epochs had 16 samples a second."""
    reports = []
    for number, speed in enumerate(speeds):
        progress = Progress(version(1), samples_per_second=speed, place=stages and Place(stages[number], 2))
        samples = 96 * (number == 0) if stages else 48
        reports.append(report(str(number), 1, progress=progress, recent=recent(speed=speed, samples=samples)))
    assert watch.read(*reports).samples_per_second == expected


def test_a_lone_peer_is_not_blamed_for_its_own_round(watch):
    run = watch.read(report("a", 1, members=1, waited=5.0))
    assert (run.holding_up, run.peers[0].held_up_seconds) == (None, 0)


def test_the_wait_for_a_peer_that_never_came_is_charged_to_it(watch):
    watch.read(*(report(name, 1) for name in "abc"))
    run = watch.read(report("a", 2, members=2, waited=8.0), report("b", 2, members=2, waited=7.5))
    assert {peer.name: peer.held_up_seconds for peer in run.peers} == {"a": 0, "b": 0, "c": 8}


def test_a_late_joiners_event_has_the_runs_epoch(watch):
    watch.read(report("a", 40))
    joiner = report("late", 1, progress=Progress(), recent=recent(uptime=1))
    assert [event.text for event in watch.read(report("a", 41), joiner).events if event.kind == "join"] == [
        "a is in the run at epoch 40",
        "late joined at epoch 41",
    ]


def test_a_pipelines_stages_and_the_one_that_limits_it(watch, capsys):
    run = watch.read(
        *(
            report(name, 1, progress=Progress(version(1), place=Place(stage, 2)), recent=recent(spent=Spent(busy, 1)))
            for name, stage, busy in [("a", 0, 2), ("b", 1, 9), ("c", 1, 0)]
        )
    )
    Terminal().show(run)
    assert [peer.stage for peer in run.peers] == [0, 1, 1]
    assert "Replicas of each stage: 1, 2. Stage 1 limits the run, where b computes 90%" in capsys.readouterr().out
    watch.history.lose("a", "killed")
    assert watch.read().about_stages == "Replicas of each stage: 0, 2. The run waits for stage 0"
    assert watch.view.verdict.text == "The run is stalled: no peer has stage 0. Start one for it."


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_peers_text_stays_text(watch, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("time.time", lambda: 0)
    run, shown = watch.read(report(HOSTILE, 7, {HOSTILE: 1e300})), r'\x1b[2J[red]"\\n'
    with Terminal() as terminal:
        terminal.show(run)
    printed = capsys.readouterr().out
    assert f"{shown} is in the run at epoch 7" in printed
    assert f"{shown} 1e+300" in printed
    assert f"{shown} trains alone" in printed
    assert "\x1b[2J" not in printed
    families = text_string_to_metric_families(prometheus.render([run]).decode())
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert [samples[f"covey_{name}"].value for name in ("epoch", "peers", "trouble")] == [7, 1, 1]
    assert samples["covey_metric"].labels == {"run_id": "run", "name": shown}
    assert msgspec.json.decode(msgspec.json.encode(run))["peers"][0]["name"] == shown


def test_a_finished_run_is_rolled_back_and_finishes_earlier(watch):
    watch.history.reach(Milestones(Milestone(0, 50)))
    for each in [version(50, is_final=True), version(10, generation=1), version(20, generation=1, is_final=True)]:
        run = watch.read(report("peer", each.epoch, progress=Progress(each), saves=[Save(each.generation, 20, "here")]))
    assert run.events[-2].text == "The run was rolled back or extended, and is at epoch 10"
    assert run.events[-1].text.startswith("The run has finished, at epoch 20. The model is in here")


def test_a_peer_that_has_restarted_between_two_readings_is_still_heard():
    log = MetricsLog(Vitals(lambda: 0.0, lambda: (0, 0)))
    log.add_metrics({"loss": 1}, None)
    assert [entry.metrics for entry in log.read(after=500)] == [{"loss": Mean(1, 1)}]


def test_an_earlier_runs_checkpoint_is_not_the_newest_of_one_that_starts_alike(watch):
    watch.read(report("a", 146, saves=[Save(0, 146, "old")]))
    assert [save.place for save in watch.read(report("a", 12, saves=[Save(0, 10, "new")])).saves] == ["new"]


def test_a_pause_makes_nothing_overdue_and_an_old_infinity_is_forgotten():
    times = [0.0]
    vitals = Vitals(lambda: times[-1], lambda: (0, 0))
    vitals.note_numbers((), ["best"])
    for seconds, activity in [(5.0, Activity.PAUSED), (505.0, Activity.TRAINING)]:
        times.append(seconds)
        vitals.note_status(Progress(activity=activity))
    assert (vitals.report().epoch_age, vitals.report().non_finite) == (5, ["best"])
    times.append(700.0)
    assert not vitals.report().non_finite
