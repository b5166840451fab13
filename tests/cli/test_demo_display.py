import re
import sys
from types import SimpleNamespace

import pytest

from covey.cli.demo.display import Display
from covey.cli.demo.errors import DemoError
from covey.cli.demo.messages import Result, Status
from covey.cli.demo.verdict import give_verdict


@pytest.fixture(params=["terminal", "pipe"])
def screen(request, capsys, monkeypatch):
    """Make a display of 80 columns."""

    def make():
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: request.param == "terminal")
        return Display()

    return make


def finished(name, weights_hash, swarm_hashes=(), sample="text"):
    result = Result(name, weights_hash, dict(swarm_hashes), 1.0, sample)
    return SimpleNamespace(name=name, result=result, joined=None, samples_counted=8, log=[])


def test_foreign_text_stays_text(screen, capsys):
    peer = finished("peer 2", "aa", {"guest": "\x1b[2J[/x]"}, sample="[red]a[/b] :smile: \x1b]0;title\x07")
    give_verdict(screen(), peer, [peer])
    output = capsys.readouterr().out
    assert "[red]a[/b] :smile: \\x1b]0;title\\x07" in output
    assert "\\x1b[2J[/x]" in output


def test_large_figures_are_shown_whole(screen, capsys):
    status = Status(123456, 10.25, 98765.0, 8, 123 * 10**9, 999 * 10**6, "0123456789abcdef", 0)
    display = screen()
    with display.watching():
        display.show([SimpleNamespace(name="peer 1", state="training", status=status, was_killed=False)], 9.0, 50.0)
    assert re.search(r"peer 1.*training.*123456.*10.25.*98765.*123.00 GB.*999 MB.*01234567", capsys.readouterr().out)


@pytest.mark.parametrize(("local", "remote", "expected"), [("aa", "aa", True), ("bb", "aa", False), ("aa", "b", False)])
def test_the_verdict_covers_local_and_remote_peers(local, remote, expected):
    peers = [finished("peer 2", "aa"), finished("peer 3", local, {"peer 2": "aa", "guest": remote})]
    assert give_verdict(Display(), peers[0], peers) is expected


def test_a_peer_that_agrees_only_with_itself_proves_nothing():
    guest = finished("guest", "aa", {"guest": "aa"})
    with pytest.raises(DemoError, match="nothing to compare"):
        give_verdict(Display(), guest, [guest])
