import re
import sys

import pytest

from tests.optim.helpers import Peer, mlp


@pytest.fixture
def download(swarm, monkeypatch):
    for name in ("_QUIET_SECONDS", "_REDRAW_SECONDS", "_LOG_SECONDS"):
        monkeypatch.setattr(f"covey.utils.progress_bar.{name}", 0)
    Peer(swarm()).train_until(3)
    return Peer(swarm(), mlp(1)).opt.load_state_from_peers


@pytest.mark.parametrize("is_wanted", [True, False])
def test_on_a_terminal_a_download_fills_a_bar(download, capsys, monkeypatch, is_wanted):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COVEY_PROGRESS", str(int(is_wanted)))
    download()
    assert bool(re.search(r"Downloading the state.*?([1-9][\d.]*)/\1 (kB|bytes)", capsys.readouterr().err)) == is_wanted


def test_elsewhere_it_is_logged(download, capsys, caplog):
    download()
    assert "Downloading the state: 0 of 0 MB" in caplog.text
    assert not capsys.readouterr().err
