import msgspec
import pytest
from covey.monitor.series import MOST_POINTS, Series
from prometheus_client.parser import text_string_to_metric_families

from covey.monitor import prometheus
from covey.monitor.terminal import Terminal
from covey.run.background.control import Milestone, Milestones
from covey.run.metrics import Mean, MetricsLog
from covey.run.progress import Place, Progress
from covey.run.version import Version
from tests.monitor.support import ScriptedHistory, report

HOSTILE = '\x1b[2J[red]"\\\n'


def test_a_view_is_bounded_though_peers_and_metrics_keep_changing():
    history = ScriptedHistory()
    for epoch in range(1, 1001):
        history.seconds += 600
        history.hear(str(epoch), report(f"spot {epoch}", epoch, {f"metric {epoch}": 1}))
        history.lose(str(epoch - 3), "pre-empted")
        run = history.view()
    assert [len(part) for part in (run.peers, run.metrics, run.rounds, run.events, run.series)] == [
        3,
        32,
        120,
        200,
        250,
    ]


def test_merged_points_keep_the_weighted_mean_of_the_whole_run():
    series, count = Series(), 16 * MOST_POINTS
    for reading in range(count):
        series.add(reading, reading, reading % 2, {"loss": Mean(reading, 1 + 2 * (reading % 2))})
    points = series.points()
    assert [point.epoch for point in points] == list(range(15, count, 16))
    assert [point.samples_per_second for point in points] == pytest.approx([0.5] * MOST_POINTS)
    assert [point.metrics["loss"] for point in points] == pytest.approx([7.75 + n for n in range(0, count, 16)])


def test_rates_delays_and_an_odd_fingerprint():
    history = ScriptedHistory()
    for epoch in range(1, 5):
        history.seconds += 2
        for name in "abc":
            slowest, fingerprint = "a" if name == "c" else "c", b"odd" if name == "b" else b"same"
            history.hear(name, report(name, epoch, late=["a"], slowest=slowest, fingerprint=fingerprint))
        run = history.view()
    assert run.samples_per_second == 3 * 16 / 2
    assert [(peer.held_up_seconds, peer.differs, peer.sent_per_second) for peer in run.peers] == [
        (4 * 2.0, False, 500),
        (0, True, 500),
        (4 * 0.5, False, 500),
    ]
    assert [(own.epoch, own.held_up_by) for own in run.rounds] == [(epoch, ["a", "c"]) for epoch in range(1, 5)]


def test_a_pipelines_stages_and_the_one_that_limits_it(capsys):
    history = ScriptedHistory()
    for name, stage, speed in [("a", 0, 30), ("b", 1, 12), ("c", 1, 0)]:
        history.hear(
            name, report(name, 1, progress=Progress(Version(1), samples_per_second=speed, place=Place(stage, 2)))
        )
    Terminal().show(run := history.view())
    assert [peer.stage for peer in run.peers] == [0, 1, 1]
    assert "Replicas of each stage: 1, 2. Stage 1 limits the run to 24.0 samples/s" in capsys.readouterr().out
    history.lose("a", "killed")
    assert history.view().stages == "Replicas of each stage: 0, 2. The run waits for stage 0"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_peers_text_stays_text(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("COLUMNS", "200")
    history = ScriptedHistory()
    history.hear("id", report(HOSTILE, 7, {HOSTILE: 1e300}))
    run, shown = history.view(), r'\x1b[2J[red]"\\n'
    with Terminal() as terminal:
        terminal.show(run)
    printed = capsys.readouterr().out
    assert f"{shown} joined at epoch 7" in printed
    assert f"{shown} 1e+300" in printed
    assert "\x1b[2J" not in printed
    families = text_string_to_metric_families(prometheus.render(run).decode())
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert (samples["covey_epoch"].value, samples["covey_peers"].value) == (7, 1)
    assert samples["covey_metric"].labels == {"run_id": "run", "name": shown}
    assert msgspec.json.decode(msgspec.json.encode(run))["peers"][0]["name"] == shown


def test_a_finished_run_is_rolled_back_and_finishes_earlier():
    history = ScriptedHistory()
    history.reach(Milestones(Milestone(0, 50)))
    for version in [Version(50, is_final=True), Version(10, generation=1), Version(20, generation=1, is_final=True)]:
        history.hear("id", report("peer", version.epoch, progress=Progress(version)))
        run = history.view()
    assert [event.text for event in run.events[-2:]] == [
        "The run was rolled back, and is at epoch 10",
        "The run has finished, at epoch 20",
    ]


def test_a_peer_that_has_restarted_between_two_readings_is_still_heard():
    log = MetricsLog()
    log.add_metrics({"loss": 1}, None)
    assert [entry.metrics for entry in log.read(after=500)] == [{"loss": Mean(1, 1)}]
