"""The program behind `make gpu-check`, which must work the first time that it meets a GPU."""

import sys

from benchmarks import device_speed, gpu_check
from tests.accelerator.devices import on_standin

pytestmark = on_standin


def test_the_report_tells_passes_failures_and_hangs_apart(tmp_path):
    parts = [
        ("Sound", ["-c", "import os; print(os.getcwd() + '/é')"], 60),
        ("Broken", ["-c", "raise ValueError('wrong mean')"], 60),
        ("Stuck", ["-c", "import threading; threading.Event().wait()"], 0.1),
    ]
    assert gpu_check.write_report(tmp_path / "report.md", parts[:1])
    assert not gpu_check.write_report(tmp_path / "report.md", parts)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    for text in ("Stand-in accelerator", "It passed", "\n./é\n", "exit code 1", "wrong mean", "stopped after 0.1 s"):
        assert text in report


def test_the_benchmarks_run_and_check_their_results(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["device_speed", "--width=16"])
    monkeypatch.setattr(device_speed, "LAYERS", 1)
    device_speed.main()
    assert capsys.readouterr().out.count(" ms") == 1 + len(device_speed.MODES) + len(device_speed.CODECS)
