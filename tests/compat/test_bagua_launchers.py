"""Bagua's launchers: with real ranks, here and through an SSH server on loopback, and as translations."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

import covey
from covey.cli.run.arguments import parse
from covey.compat import notices
from covey.compat.bagua import launchers
from tests.cli.test_run import AWKWARD, output_of, over_ssh  # noqa: F401
from tests.cluster.ranks import LOOPBACK, free_port
from tests.support import ROOT, Child

PROGRAM = str(ROOT / "tests/compat/programs/bagua_train.py")


def compat(*words, **variables):
    return output_of(Child("-m", "covey.compat", *words, env=LOOPBACK | variables, stderr=subprocess.PIPE))


def test_launch(tmp_path):
    flags = "--nproc_per_node=2 --set_additional_flag --default_bucket_size 1 --enable_bagua_net --report_metrics"
    words = *flags.split(), "--master_port", free_port(), "--logdir", tmp_path, PROGRAM, *AWKWARD
    compat("-m", "bagua.distributed.launch", *words)
    for rank in range(2):
        lines = (tmp_path / f"rank_{rank}.log").read_text().splitlines()
        (report,) = (json.loads(line) for line in lines if line.startswith("{"))
        assert report["error"] < 1e-6
        assert (report["place"], report["arguments"]) == ([rank, 0, rank, 2], [f"--local_rank={rank}", *AWKWARD])
        assert (report["buckets"], report["streams"]) == (4, 2)


def test_baguarun(over_ssh, tmp_path):  # noqa: F811
    given = dict(zip(over_ssh[::2], map(str, over_ssh[1::2]), strict=True))
    _, *options = shlex.split(given["--ssh"])
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shlex.join([shutil.which("ssh"), *options])} "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    (script := tmp_path / "worker.py").write_text(
        "import bagua, json, os, sys; print(json.dumps([bagua.__version__, sys.argv[1:], dict(os.environ)]))"
    )
    flags = "--nproc_per_node 1 --enable_bagua_net -x CHOSEN -x BAGUA_NET_NSTREAMS=3 -x ABSENT"
    output = compat(
        *["baguarun", *flags.split(), "--master_port", given["--master_port"], script, *AWKWARD],
        CHOSEN="a b",
        BAGUA_NODE_DOMAIN_NAMES="127.0.0.1",
        BAGUA_SSH_PORT=given["--ssh_port"],
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    )
    version, arguments, variables = json.loads(output)
    assert (version, arguments) == (covey.__version__, AWKWARD)
    assert [variables[name] for name in ("CHOSEN", "ABSENT", "COVEY_STREAMS", "NODE_RANK")] == ["a b", "", "3", "0"]
    assert "SSH_CONNECTION" in variables


def test_run_restarts_a_failed_worker_unasked(tmp_path):
    worker = 'echo "$TORCHELASTIC_RESTART_COUNT $BAGUA_AUTOTUNE"; test "$TORCHELASTIC_RESTART_COUNT" = 1'
    flags = f"--nproc_per_node 1 --master_port {free_port()} --autotune_level 1 --use_env --no_python sh -c".split()
    assert compat("-m", "bagua.distributed.run", *flags, worker).splitlines() == ["0 1", "1 1"]


@pytest.fixture
def translated(monkeypatch):
    """Return what `covey run` makes of a launcher's words."""
    results = []
    monkeypatch.setattr(launchers, "covey_run", lambda words: results.append(parse(words)))
    return lambda launcher, line: launcher(shlex.split(line)) or results.pop()


def test_flags_and_their_defaults(translated, monkeypatch, caplog):
    notices.notice.cache_clear()
    monkeypatch.setenv("PYTHONPATH", "mine")
    tuning = "--autotune_level 1 --autotune_max_samples 9 --autotune_sampling_confidence_time .5 --bagua_service_port 1"
    arguments = translated(launchers.launch, f"--nnodes 2 --node_rank 1 {tuning} --is_output_autotune_log -m a.b -m")
    assert (arguments.nnodes, arguments.node_rank, arguments.max_restarts) == ("2", 1, 0)
    assert (arguments.module, arguments.training_script, arguments.training_script_args) == (True, "a.b", ["-m"])
    variables = dict(arguments.variables)
    shims, *others = variables.pop("PYTHONPATH").split(os.pathsep)
    assert (os.path.isfile(f"{shims}/bagua.py"), others) == (True, ["mine"])
    assert variables == {
        "BAGUA_AUTOTUNE": "1",
        "BAGUA_AUTOTUNE_MAX_SAMPLES": "9",
        "BAGUA_AUTOTUNE_SAMPLING_CONFIDENCE_TIME_S": "0.5",
        "BAGUA_IS_OUTPUT_AUTOTUNE_LOG": "1",
    }

    arguments = translated(launchers.run, f"--nnodes 1:4 {tuning} --rdzv_backend c10d -m a -- --autotune_level 2")
    assert (arguments.nnodes, arguments.rdzv_backend, arguments.nproc_per_node) == ("1:4", "c10d", "auto")
    assert (arguments.max_restarts, arguments.training_script_args) == (3, ["--", "--autotune_level", "2"])
    assert translated(launchers.run, "--max_restarts 0 -m a").max_restarts == 0

    arguments = translated(launchers.baguarun, "--host_list a:2,b --ssh_port 3 --nproc_per_node 4 --no_python c")
    assert [(host.name, host.port) for host in arguments.hosts] == [("a", 2), ("b", None)]
    assert (arguments.ssh_port, arguments.nproc_per_node, arguments.no_python) == (3, "4", True)
    assert caplog.messages == ["--bagua_service_port has no effect in covey: autotune needs no server"]


@pytest.mark.parametrize(
    ("launcher", "line", "message"),
    [
        (launchers.launch, "absent.py", "no script 'absent.py'"),
        (launchers.launch, "-m --no_python a", "not allowed with"),
        (launchers.baguarun, "--nproc_per_node 1 a.py", "BAGUA_NODE_DOMAIN_NAMES"),
    ],
)
def test_bad_flags(launcher, line, message, translated, capsys):
    with pytest.raises(SystemExit, match="2"):
        translated(launcher, line)
    assert message in capsys.readouterr().err
