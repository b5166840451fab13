import gc
import logging
import os
import signal
import sys
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import covey

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Many peers share this process and its few cores.
torch.set_num_threads(1)


_PATHS = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


def pytest_collection_finish():
    gc.freeze()  # All that the tests import stays, so later collections need not walk it.
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    """These have runs of their own, as `.ci/windows` shows."""
    absent = {"windows": sys.platform != "win32", "wine": "WINDOWS_PYTHON" not in os.environ}
    others = [item for item in items if any(absent.get(marker.name) for marker in item.iter_markers())]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


def pytest_runtest_setup(item):
    if sys.platform == "win32" and (marker := item.get_closest_marker("posix")):
        pytest.skip(f"needs {marker.args[0]}")


@pytest.fixture
def swarm(monkeypatch):
    """Make DHTs of one swarm on loopback. They shut down after the test, with everything that uses them."""
    # On a busy machine they would seem distant, and count on batches that a test has not let the others take.
    monkeypatch.setattr("covey.run.timing._DISTANT_SECONDS", float("inf"))
    dhts = []

    def join(**options):
        addresses = next((dht.get_visible_maddrs() for dht in dhts if dht.is_alive() and not dht.client_mode), None)
        dhts.append(covey.DHT(addresses, start=True, **options))
        return dhts[-1]

    yield join
    for dht in reversed(dhts):
        dht.shutdown()


@pytest.fixture
def bulk_workers(monkeypatch):
    """Hosts hand large frames to workers, whatever the cores and the speed."""
    monkeypatch.setenv("COVEY_IO_THREADS", "4")
    monkeypatch.setattr("covey.net.tcp.bulk.FAST_BYTES_PER_SECOND", 0)


@pytest.fixture(autouse=True)
def abandoned(tmp_path_factory, monkeypatch):
    """Where peers, also in other processes, save the states that they give up."""
    folder = tmp_path_factory.getbasetemp() / "abandoned" / uuid.uuid4().hex
    monkeypatch.setenv("COVEY_ABANDONED", str(folder))
    return folder


@pytest.fixture(autouse=True)
def history(tmp_path_factory, monkeypatch):
    """Where monitors, also in other processes, keep theirs."""
    folder = tmp_path_factory.getbasetemp() / "history" / uuid.uuid4().hex
    monkeypatch.setenv("COVEY_HISTORY", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_background_errors(request, caplog):
    """Background work cannot raise into a test, so whatever it logs as an error fails the test here."""
    yield
    if not request.node.get_closest_marker("logs_errors"):
        errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
        assert not errors, logging.Formatter().format(errors[0])
