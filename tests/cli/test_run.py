"""`covey run`, on this machine and through a real SSH server on loopback."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from covey.cli.run.launch import launch
from covey.cli.run.ssh import Host, parse_hosts
from covey.errors import ClusterError
from tests.cluster.ranks import LOOPBACK, free_port
from tests.support import ROOT, Child, eventually

SSHD = Path("/usr/sbin/sshd")
AWKWARD = ["--", "two words", "", "$$ ${local_rank} $(id) `id`", "'\"\\;*", "é\n", "--nproc", "--hosts=x", "-h"]

# Each line is written at once, since the ranks share a pipe.
REPORT = """
import json, os, sys
report = {"arguments": sys.argv[1:], "folder": os.getcwd(), "pid": os.getpid(), **os.environ}
os.write(1, (json.dumps(report) + "\\n").encode())
if os.environ.get("FAILS") == os.environ["RANK"]:
    sys.exit(3)
if "FAILS" in os.environ:
    import signal
    signal.pause()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "a $$ script.py").write_text(REPORT)
    return tmp_path / "a $$ script.py"


def covey_run(*words, env=None):
    return Child("-m", "covey", "run", *words, env=LOOPBACK | (env or {}), stderr=subprocess.PIPE)


def output_of(launcher, status=0):
    with launcher:
        output, errors = launcher.communicate()
        assert launcher.returncode == status, errors
    return errors if status else output


def reports_of(launcher):
    return sorted(map(json.loads, output_of(launcher).splitlines()), key=lambda report: report["RANK"])


def test_flags_become_variables_and_each_rank_has_its_log(script, tmp_path, monkeypatch):
    monkeypatch.delenv("COVEY_ABANDONED")
    monkeypatch.delenv("COVEY_HISTORY")
    logs = tmp_path / "$HOME logs"
    flags = shlex.split("--nproc_per_node 2 --streams 4 --timeout 9 --default_bucket_size 99 --autotune -x A=b=c")
    assert output_of(covey_run(*flags, "--logdir", logs, script, *AWKWARD)) == ""
    for rank in "01":
        report = json.loads((logs / f"rank_{rank}.log").read_text())
        ours = {name[6:]: value for name, value in report.items() if name.startswith("COVEY_")}
        assert ours == {"STREAMS": "4", "TIMEOUT": "9", "DEFAULT_BUCKET_SIZE": "99", "AUTOTUNE": "1"}
        assert (report["RANK"], report["A"], report["arguments"]) == (rank, "b=c", AWKWARD)


def test_node_rank_comes_from_the_environment(script):
    flags = "--nnodes", 2, "--master_port", free_port(), script
    launchers = [covey_run(*flags, env={"NODE_RANK": node}) for node in "10"]
    assert [reports_of(launcher)[0]["RANK"] for launcher in launchers] == ["1", "0"]


def test_a_failed_rank_is_named_and_stops_the_others(script):
    errors = output_of(covey_run("--nproc_per_node", 2, "-x", "FAILS=1", script), status=1)
    assert errors.splitlines()[-1] == "error: rank 1 ended with status 3; see its output above"


def test_the_elastic_example_loses_a_worker_and_ends_as_an_unbroken_run_does(tmp_path):
    def lines(name, *options):
        words = "--nproc_per_node", 2, "--max_restarts", 1, "examples/elastic.py", "--steps", 40, *options
        output = output_of(covey_run(*words, "--checkpoint", tmp_path / name))
        return re.findall(r"step \d+ loss [\d.]+|resumed at .* ranks", output)  # Some builds of gloo print too.

    unbroken = lines("unbroken")
    assert lines("broken", "--lose_worker_at", 25) == [*unbroken[:2], "resumed at step 20 on 2 ranks", *unbroken[2:]]
    assert float(unbroken[-1].split()[-1]) < 1  # Always answering zero would lose 3.5.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.py", "no script 'absent.py'"),
        ("--streams 0 a.py", "'0' is not a positive whole number"),
        ("-x NOT_SET_ANYWHERE a.py", "NOT_SET_ANYWHERE is not set"),
        ("-x a;b=c a.py", "not the name of a variable"),
        ("--hosts=-oProxyCommand=x a.py", "not of the form"),
        ("--hosts=localhost;id a.py", "not of the form"),
        ("--autotune --deterministic a.py", "excludes"),
    ],
)
def test_bad_flags(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        launch(words.split())
    assert message in capsys.readouterr().err


def test_hosts():
    assert parse_hosts(" a.b, me@c:22\r\n[::1]:7,") == [
        Host("a.b", None, None),
        Host("c", "me", 22),
        Host("::1", None, 7),
    ]
    with pytest.raises(ClusterError, match="does not fit 2 hosts"):
        launch(["--hosts", "localhost,localhost", "--nnodes", "3", "a.py"])
    with pytest.raises(ClusterError, match="cannot run /absent/ssh"):
        launch(["--hosts", "localhost", "--ssh", "/absent/ssh", "a.py"])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def over_ssh(tmp_path):
    """Start a server that admits only a key of this test's, and yield the flags for two nodes on it."""
    if not (SSHD.exists() and shutil.which("ssh")):
        pytest.skip("needs the openssh-server and openssh-client packages")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # Its service would make this.
    host_key, key, port = tmp_path / "host_key", tmp_path / "key", free_port()
    for path in (host_key, key):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {host_key.with_suffix('.pub').read_text()}")
    settings = f"ListenAddress=127.0.0.1:{port} AuthorizedKeysFile={key}.pub AuthenticationMethods=publickey"
    settings += " StrictModes=no PidFile=none LogLevel=QUIET"
    command = [SSHD, "-D", "-f", os.devnull, "-h", host_key, *(f"-o{setting}" for setting in settings.split())]
    ssh = shlex.join(["ssh", "-F", os.devnull, "-i", str(key), f"-oUserKnownHostsFile={tmp_path / 'known'}"])
    with subprocess.Popen(command) as server:
        try:
            eventually(lambda: is_listening(port))
            yield [
                "--hosts",
                f"127.0.0.1:{port},127.0.0.1",
                "--ssh_port",
                port,
                "--ssh",
                ssh,
                "--master_port",
                free_port(),
            ]
        finally:
            server.terminate()


def test_ssh_passes_arguments_and_chosen_variables_unchanged(over_ssh, script):
    secret = " ".join(AWKWARD)
    flags = *over_ssh, "--nproc_per_node", 2, "--streams", 2, "-x", "CHOSEN", "-x", f"GIVEN={secret}"
    reports = reports_of(covey_run(*flags, script, *AWKWARD, env={"CHOSEN": secret, "PRIVATE": "1"}))
    assert [(report["RANK"], report["GROUP_RANK"]) for report in reports] == list(zip("0123", "0011", strict=True))
    for report in reports:
        assert (report["arguments"], report["CHOSEN"], report["GIVEN"]) == (AWKWARD, secret, secret)
        assert (report["folder"], report["COVEY_STREAMS"]) == (str(ROOT), "2")
        assert "SSH_CONNECTION" in report
        assert "PRIVATE" not in report


def test_an_elastic_range_of_nodes(over_ssh, script):
    reports = reports_of(
        covey_run(
            *over_ssh,
            "--nnodes",
            "2:3",
            "--rdzv-backend",
            "c10d",
            "--rdzv-conf",
            "last_call_timeout=1",
            "--local-addr",
            "127.0.0.1",
            script,
        )
    )
    assert [(report["RANK"], report["WORLD_SIZE"]) for report in reports] == [("0", "2"), ("1", "2")]


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_nodes_end_with_the_launcher(over_ssh, script, stop):
    with covey_run(*over_ssh, "-x", "FAILS=nobody", script) as launcher:
        pids = [launcher.hear()["pid"] for _ in range(2)]
        os.killpg(launcher.pid, stop)
        if stop == signal.SIGINT:
            assert launcher.wait() == 130
            assert all(map(is_gone, pids))
        eventually(lambda: all(map(is_gone, pids)))


def test_a_failed_node_is_named_and_stops_the_others(over_ssh, script):
    errors = output_of(covey_run(*over_ssh, "-x", "FAILS=1", script), status=1)
    assert errors.splitlines()[-1] == "error: node 1 on 127.0.0.1 ended with status 1; see its output above"
