"""What `covey doctor` and `covey bench` do with the machine's device."""

import gc
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from covey.cli import app
from covey.cli.bench.plan import Settings
from covey.cli.bench.trials import Benchmark, check_device
from covey.compression import BlockwiseQuantization
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_accelerator, on_standin, without_float64
from tests.support import together


def doctor(*arguments):
    """Return each step's outcome and words."""
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    steps = {line[10:21].strip(): (line[2:8].strip(), line[23:]) for line in result.stdout.splitlines()[1:]}
    assert result.exit_code == any(outcome == "FAILED" for outcome, _ in steps.values())
    return steps


@pytest.mark.parametrize(
    ("built_for", "reason"), [(None, "is a build for CPUs only"), (torch.device("xpu"), "built for xpu, but finds no")]
)
def test_without_an_accelerator_the_doctor_says_why_and_tries_the_cpu(monkeypatch, built_for, reason):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: built_for)
    monkeypatch.setenv("COVEY_TOKEN_PATH", "that of the user's own swarm")
    steps = doctor()
    assert [outcome for outcome, _ in steps.values()] == ["note", "ok", "ok"]
    assert reason in steps["accelerator"][1]
    assert "on cpu" in steps["round"][1]


def test_the_doctor_reports_a_device_that_is_not_there():
    outcome, words = doctor("--device", "abacus")["device"]
    assert (outcome, "abacus" in words) == ("FAILED", True)


def test_the_doctor_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from covey.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "doctor"], capture_output=True, text=True, check=True)
    assert "note    torch        it is not installed" in result.stdout


@on_accelerator
def test_the_doctor_names_the_accelerator_and_runs_a_round_on_it():
    device = without_float64(accelerator())
    steps = doctor()
    assert {step: outcome for step, (outcome, _) in steps.items()} == {"device": "ok", "round": "ok"}
    assert steps["device"][1].startswith(f"{device} (Stand-in accelerator)" if standin.is_installed() else str(device))
    assert f"on {device}" in steps["round"][1]


@on_standin
@pytest.mark.parametrize(("capacity", "step"), [(1, "device"), (100_000, "round"), (830_000, "round")])
def test_the_doctor_reports_a_full_device(capacity, step):
    gc.collect()
    state = standin.state(accelerator(3))
    state.capacity = state.bytes + capacity
    outcome, words = doctor("--device", str(accelerator(3)))[step]
    assert (outcome, "out of memory" in words) == ("FAILED", True)


@on_standin
def test_the_doctor_notices_a_wrong_mean(monkeypatch):
    unpack = BlockwiseQuantization._unpack_span
    monkeypatch.setattr(BlockwiseQuantization, "_unpack_span", lambda *arguments: unpack(*arguments) * 2)
    outcome, words = doctor()["round"]
    assert (outcome, "with BlockwiseQuantization(), the mean is off by" in words) == ("FAILED", True)


@on_accelerator
def test_the_benchmark_runs_on_the_accelerator_by_default(swarm):
    device = check_device(None)
    assert device == without_float64(accelerator())

    def trials_of(dht):
        return list(Benchmark(dht, device, Settings(40_000, 1), 2, 60).run_trials())

    for exact, _, blockwise, _ in together(trials_of, [swarm(), swarm()]):
        assert exact.error < 1e-6 < blockwise.error < 0.05
