"""The C interface, through compiled programs that run with an all but empty environment."""

import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from covey.cluster.c import BuildError, build
from tests.cluster.ranks import LOOPBACK, free_port
from tests.support import ROOT

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    try:
        compiler, _ = build.find_compiler(), build.find_libpython()
    except BuildError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("c") / "a folder, née new"
    flags = shlex.split(subprocess.check_output([sys.executable, "-m", "covey.cluster.c", folder], text=True))

    def compile_program(source):
        strict = "-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"
        subprocess.run([*compiler, *strict, source, *flags, "-o", folder / source.stem], check=True)
        return folder / source.stem

    return compile_program


def outcomes(*jobs):
    """Run each (command, variables) at once, and return (status, output, errors) for each."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command, variables in jobs:
            variables = {"GLOO_SOCKET_IFNAME": LOOPBACK["GLOO_SOCKET_IFNAME"], **variables}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": "/"}
            env = {name: str(value) for name, value in variables.items()}
            processes.append(stack.enter_context(subprocess.Popen(list(map(str, command)), env=env, **options)))
            stack.callback(processes[-1].kill)
        texts = [process.communicate() for process in processes]
    return [(process.returncode, *text) for process, text in zip(processes, texts, strict=True)]


def test_the_example_averages_across_two_processes(compiled):
    program, launcher = compiled(ROOT / "examples/average.c"), {**LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    results = outcomes(*[([program], {**launcher, "RANK": rank}) for rank in range(2)])
    for rank, (status, output, errors) in enumerate(results):
        assert status == 0, errors
        assert output.splitlines() == [
            f"rank {rank} of 2, step 1: weight 0.5 1.5 2.5, bias 10.5",
            f"rank {rank} of 2, step 2: weight 1 2 3, bias 20.5",
        ]


def test_each_mistake_gives_a_status_and_a_message(compiled):
    ((status, output, errors),) = outcomes(([compiled(HERE / "misuse.c"), free_port()], {}))
    assert status == 0, errors
    assert output.endswith("the process is exiting\n")


def test_dtypes_compression_threads_and_faults_on_two_ranks(compiled):
    program, port = compiled(HERE / "two_ranks.c"), free_port()
    results = outcomes(*[([program, rank, port], {}) for rank in range(2)])
    assert [status for status, _, _ in results] == [0, 0], results


@pytest.mark.parametrize(
    ("variable", "message"),
    [("PYTHONHOME", "cannot start .*Check PYTHONHOME"), ("PYTHONPATH", "cannot import covey .*OSError: no torch here")],
)
def test_a_broken_python_gives_a_status(compiled, tmp_path, variable, message):
    (tmp_path / "torch.py").write_text("raise OSError('no torch here')")
    ((status, _, errors),) = outcomes(([compiled(ROOT / "examples/average.c")], {variable: tmp_path}))
    assert status == 1
    pytest.LineMatcher(errors.splitlines()).re_match_lines([f"covey_communicator_create: {message}"])
