"""What a monitor costs a run, and its own memory over a week."""

import os
import signal
import statistics
import time

from benchmarks.process import Child, resources
from benchmarks.swarm import Swarm
from covey.monitor import prometheus
from tests.monitor.support import ScriptedHistory, report

WEEK_SECONDS = 7 * 86400


def slowdown(turns=8, seconds=4):
    """The monitor shares the peers' cores. It is frozen at every other turn, and then costs nothing."""
    times = {signal.SIGCONT: [], signal.SIGSTOP: []}
    with Swarm(batch_seconds=0.02) as swarm:
        first, *_ = [swarm.add() for _ in range(3)]
        swarm.train(5)
        with Child(
            "-m", "covey", "monitor", "--initial_peers", first.address, "--run_id", "faults", "--port", 0
        ) as monitor:
            while "3 peers" not in (line := monitor.stdout.readline()):
                assert line, "the monitor ended"
            for turn in range(2 * turns):
                os.kill(monitor.pid, number := list(times)[turn % 2 ^ turn // 2 % 2])
                epoch, started = first.latest["epoch"], time.perf_counter()
                swarm.until(lambda started=started: time.perf_counter() - started > seconds)
                times[number].append((time.perf_counter() - started) / (first.latest["epoch"] - epoch))
            megabytes = resources(monitor.pid)["mb"]
        assert not swarm.disagreements()
    watched, unwatched = map(statistics.median, times.values())
    print(f"An epoch of 3 peers: {unwatched * 1e3:.1f} ms, and {watched * 1e3:.1f} ms when watched")
    print(f"  the monitor adds {watched / unwatched - 1:.1%}, and takes {megabytes:.0f} MB")


def week(peers=100, epoch_seconds=60):
    """Made-up reports, with one peer replaced at every epoch."""
    history, started = ScriptedHistory(), time.perf_counter()
    for epoch in range(1, WEEK_SECONDS // epoch_seconds + 1):
        history.seconds += epoch_seconds
        history.lose(str(epoch - 1), "pre-empted")
        for number in range(epoch, epoch + peers):
            history.hear(str(number), report(f"spot {number}", epoch, {"loss": 1 / epoch}, farewells=[str(epoch)]))
        run = history.view()
        if history.seconds in (86400, WEEK_SECONDS):
            assert f'covey_peers{{run_id="run"}} {peers}.0' in prometheus.render(run).decode()
            milliseconds = (time.perf_counter() - started) / epoch * 1e3
            print(f"Day {history.seconds // 86400}: {resources()['mb']:.1f} MB, {milliseconds:.1f} ms a reading")


if __name__ == "__main__":
    slowdown()
    week()
