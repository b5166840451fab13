"""The verdicts that made-up reports get. `tests/simulation/monitors.py` has those of real protocols."""

import pytest

from covey.run.audience import QueueStatus
from covey.run.progress import Activity, Fault, Progress
from covey.run.saves import Save
from covey.run.vitals import Spent, Weights
from tests.monitor.support import ScriptedWatch, recent, report, version

WAITS, SENDS = recent(spent=Spent(2, 4)), recent(spent=Spent(1, 0, 5))
HUNG = {"epoch_age": 600, "idle_seconds": 600}
PAUSED = Progress(version(9), activity=Activity.PAUSED)
APART = {"progress": Progress(version(7, history=b"else")), "heard": 0}
CASES = {  # What differs in c's report, and in the others'. Then the verdict's level, cause, peers and words.
    "healthy": ({}, {}, "ok", "healthy", "", "healthy, with 3 peers."),
    "unlike hardware": ({"recent": recent(weights=Weights.ODD)}, {}, "ok", "healthy", "", "of c differ slightly"),
    "damaged": ({"recent": recent(weights=Weights.DAMAGED)}, {}, "warning", "damaged", "c", "weights of c differ"),
    "left out": ({"recent": recent(fault=Fault.UPDATE)}, {}, "warning", "left out", "c", "absurdly large"),
    "NaN": ({"recent": recent(non_finite=["loss"])}, {}, "alarm", "not finite", "c", "in loss, on c. Check the data"),
    "all NaN": (*2 * [{"recent": recent(non_finite=["loss"])}], "alarm", "not finite", "abc", "Roll back"),
    "infinite score": ({"recent": recent(non_finite=["best"])}, {}, "warning", "not finite", "c", "in best, on c"),
    "missing": ({"missing": {"d": ""}}, {}, "warning", "silent", "d", "No answer from d."),
    "all paused": (*2 * [{"recent": recent(**HUNG), "progress": PAUSED}], "ok", "healthy", "", "All are paused"),
    "forked": (
        APART,
        {"heard": 1, "recent": recent(histories=[version(9).history])},
        "alarm",
        "forked",
        "c",
        "with c apart from",
    ),
    "lagging": (APART, {"recent": recent(histories=[b"else", version(9).history])}, "ok", "healthy", "", ""),
    "stalled": (*2 * [{"recent": recent(**HUNG)}], "alarm", "stalled", "", "no epoch has ended for 10 minutes"),
    "starved": (*2 * [{"recent": recent(**HUNG), "queue": QueueStatus()}], "alarm", "stalled", "", "Start workers"),
    "long epochs": (*2 * [{"recent": recent(**HUNG, epoch_seconds=900)}], "ok", "healthy", "", ""),
    "stuck": ({"recent": recent(batch_age=30)}, {}, "warning", "stuck", "c", "No step from c for 30 s"),
    "all evaluate": (*2 * [{"recent": recent(batch_age=30)}], "ok", "healthy", "", ""),
    "awaited": ({"recent": recent(speed=2, usual_speed=2)}, {"recent": WAITS}, "warning", "slow", "c", "wait 67%"),
    "an odd batch": ({}, {"recent": WAITS}, "ok", "healthy", "", ""),
    "slowed": ({"recent": recent(speed=2)}, {}, "warning", "slow", "c", "at 20% of its usual speed"),
    "always slower": ({"recent": recent(speed=2, usual_speed=2)}, {}, "ok", "healthy", "", ""),
    "sending": (*2 * [{"recent": SENDS, "congested": dict.fromkeys("abc", 0.8)}], "warning", "sending", "", "83%"),
    "thin upload": ({"congested": {"a": 0.8, "b": 0.7}}, {"recent": SENDS}, "warning", "thin link", "c", "83%"),
    "thin download": ({}, {"recent": SENDS, "congested": {"c": 0.8}}, "warning", "thin link", "c", "link of c"),
    "unsaved": ({"recent": recent(uptime=9000)}, {}, "warning", "unsaved", "", "saved for 2 hours"),
    "saved": ({"recent": recent(uptime=9000), "saves": [Save(0, 5, "c:/file", age=60)]}, {}, "ok", "healthy", "", ""),
}


@pytest.mark.parametrize("case", CASES)
def test_one_reading_gives_the_verdict(case):
    odd, usual, level, cause, peers, words = CASES[case]
    with ScriptedWatch() as watch:
        verdict = watch.read(report("a", 9, **usual), report("b", 9, **usual), report("c", 9, **odd)).verdict
    assert (verdict.level, verdict.cause, verdict.peers) == (level, cause, tuple(peers))
    assert words in verdict.text


def test_a_run_that_loses_its_peers_one_by_one():
    with ScriptedWatch() as watch:
        causes = [watch.read().verdict.cause]
        causes.append(watch.read(report("a", 9, saves=[Save(0, 5, "a:/file")]), report("b", 9)).verdict.cause)
        for name in "ba":
            watch.history.miss(name)
            causes.append(watch.read().verdict.cause)
            watch.history.lose(name, "it does not answer")
            causes.append(watch.read().verdict.cause)
    assert causes == ["waiting", "healthy", "silent", "alone", "unreachable", "abandoned"]
    assert watch.view.verdict.text == "All peers have gone, at epoch 9. Start them again. Epoch 5 is saved in a:/file."
