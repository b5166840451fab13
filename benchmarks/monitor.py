"""What a monitor costs a run, and its own memory and page after a month."""

import math
import os
import shutil
import signal
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.process import Child, resources
from benchmarks.swarm import Swarm
from covey.monitor.web import WebServer
from tests.monitor.support import ScriptedWatch, report

DAY_SECONDS = 86400


def slowdown(turns=24, seconds=4):
    """The monitor shares the peers' cores. It is frozen at every other turn, and then costs nothing."""
    times = {signal.SIGCONT: [], signal.SIGSTOP: []}
    with Swarm(batch_seconds=0.02) as swarm, tempfile.TemporaryDirectory() as history:
        first, *_ = [swarm.add() for _ in range(3)]
        swarm.train(5)
        words = "--initial_peers", first.address, "--run_id", "faults", "--port", 0, "--history", history
        with Child("-m", "covey", "monitor", *words) as monitor:
            while "3 peers" not in (line := monitor.stdout.readline()):
                assert line, "the monitor ended"
            for turn in range(2 * turns):
                os.kill(monitor.pid, number := list(times)[turn % 2 ^ turn // 2 % 2])
                epoch, started = first.latest["epoch"], time.perf_counter()
                swarm.until(lambda started=started: time.perf_counter() - started > seconds)
                times[number].append((time.perf_counter() - started) / (first.latest["epoch"] - epoch))
            megabytes = resources(monitor.pid)["mb"]
        assert not swarm.disagreements()
    watched, unwatched = map(statistics.mean, times.values())
    error = math.hypot(*map(statistics.stdev, times.values())) / math.sqrt(turns) / unwatched
    print(f"An epoch of 3 peers: {unwatched * 1e3:.1f} ms, and {watched * 1e3:.1f} ms when watched")
    print(f"  the monitor adds {watched / unwatched - 1:.2%} ± {error:.2%}, and takes {megabytes:.0f} MB")


def month(folder, peers=100, epoch_seconds=120):
    """Made-up reports of four metrics, with one peer replaced at every epoch. Return the last epoch."""
    started = time.perf_counter()
    with ScriptedWatch(folder) as watch:
        for epoch in range(1, 30 * DAY_SECONDS // epoch_seconds + 1):
            watch.history.lose(f"spot {epoch - 1}", "pre-empted")
            watch.read(*_reports(epoch, peers), seconds=epoch_seconds)
            if (day := watch.seconds / DAY_SECONDS) in (1, 7, 14, 30):
                milliseconds = (time.perf_counter() - started) / epoch * 1e3
                on_disk = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
                memory = resources()["mb"]
                print(f"Day {day:.0f}: {memory:.1f} MB, {on_disk:.1f} MB on disk, {milliseconds:.1f} ms a reading")
    return epoch


def page_load(folder, epoch, peers=100, loads=7):
    """After a restart, each time in a new browser context, until the charts and all peers are drawn."""
    from playwright.sync_api import sync_playwright

    is_drawn = f"""() => document.querySelectorAll('#peers tr').length == {peers}
        && document.querySelectorAll('polyline').length >= 2 && performance.now()"""
    with (
        ScriptedWatch(folder, seconds=30 * DAY_SECONDS) as watch,
        WebServer("127.0.0.1", 0) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        watch.read(*_reports(epoch, peers))
        server.monitor.runs, seconds = {"run": watch}, []
        for _ in range(loads):
            with browser.new_context() as context:
                (page := context.new_page()).goto(server.url)
                seconds.append(page.wait_for_function(is_drawn).json_value() / 1000)
                assert f"Epoch {epoch:,}: loss" in page.locator(".readout").first.text_content()
    print(f"The page loads in {statistics.median(seconds):.2f} s, and at worst in {max(seconds):.2f} s")


def _reports(epoch, peers):
    metrics = {"loss": 1 / epoch, "accuracy": 0.5, "norm": 1.0, "rate": 1e-4}
    return [report(f"spot {number}", epoch, metrics, peers, number % 7 / 10) for number in range(epoch, epoch + peers)]


if __name__ == "__main__":
    slowdown()
    with tempfile.TemporaryDirectory() as name:
        page_load(Path(name), month(Path(name)))
