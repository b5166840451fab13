import contextlib
import subprocess
import sys

import pytest
import typer

from covey.cli.bench.command import parse_size
from covey.cli.bench.plan import Trial, recommend

LOOPBACK = ["--host_maddrs", "127.0.0.1:0"]


@contextlib.contextmanager
def covey_bench(*arguments):
    command = [sys.executable, "-m", "covey", "bench", *LOOPBACK, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, errors = process.stdout.read(), process.stderr.read()
    assert process.wait() == 0, errors
    return output


def row(output, codec):
    seconds, _, _, megabytes, _, error = next(line for line in output.splitlines() if line.startswith(codec)).split()[
        1:
    ]
    return float(seconds), float(megabytes), float(error)


def test_the_printed_command_joins_and_both_machines_reach_one_verdict():
    with covey_bench("--size", "400kB", "--rounds", 1) as first:
        first.stdout.readline()
        with covey_bench(*first.stdout.readline().split()[2:], "--client_mode") as second:
            outputs = [output_of(process) for process in (first, second)]
    for output in outputs:
        assert "2 machines average 0.4 MB" in output
        assert row(output, "NoCompression")[1] == 0.4
        assert row(output, "NoCompression")[2] < 1e-6 < row(output, "BlockwiseQuantization")[2] < 0.05
        assert row(output, "BlockwiseQuantization")[1] == 0.1
    assert len({output[output.index("Recommended") :] for output in outputs}) == 1


def test_machines_may_meet_at_a_bootstrap_node_and_choose_a_size(swarm):
    (address,) = swarm().get_visible_maddrs()
    with covey_bench("--join", address, "--rounds", 1) as first, covey_bench("--join", address) as second:
        outputs = [output_of(process) for process in (first, second)]
    assert row(outputs[0], "NoCompression") == row(outputs[1], "NoCompression")
    assert 2 <= row(outputs[0], "NoCompression")[1] <= 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--timeout", 0.2], "fewer than 2 machines came"),
        (["--device", "abacus"], "cannot use --device abacus"),
        (["--client_mode"], "pass --join too"),
        (["--join", "nonsense"], "nonsense"),
    ],
)
def test_errors_name_their_cause(arguments, cause):
    with covey_bench(*arguments) as process:
        _, errors = process.communicate()
    assert process.returncode
    assert cause in errors
    assert "Traceback" not in errors


def test_sizes_as_people_type_them():
    assert [parse_size(text) for text in ("20MB", " 1.5 mb ", "4k", "1GiB", "8000")] == [2e7, 1.5e6, 4e3, 2**30, 8e3]
    for text in ("", "20 MBit", "-1MB", "3GB", "12", "1e9"):
        with pytest.raises(typer.BadParameter, match="such as 20MB"):
            parse_size(text)


@pytest.mark.parametrize(
    ("seconds", "chosen"), [([1, 0.9, 1.4, 2], 0), ([1, 0.6, 0.55, 0.1], 1), ([1, 0.5, 0.26, 0.1], 2)]
)
def test_a_coarser_codec_is_recommended_only_when_clearly_faster(seconds, chosen):
    trials = [Trial(str(index), time, 0.0, None, index < 3) for index, time in enumerate(seconds)]
    assert recommend(trials) is trials[chosen]
