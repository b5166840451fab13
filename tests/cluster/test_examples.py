"""The cluster examples, run small."""

import contextlib
import gzip
import io
import runpy
import sys

import pytest
import torch

from covey import cluster
from tests.cluster.ranks import run
from tests.support import ROOT


def printed_by(example, words):
    sys.argv[1:] = map(str, words)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return output.getvalue().splitlines()


def test_collectives():
    assert run(3, printed_by, starts=False, example="collectives.py", words=[])[-1] == [
        "allreduce [30, 33, 36]",
        "reduce_scatter [36]",
        "allgather [0, 10, 20]",
        "alltoall [2, 12, 22]",
        "scatter [2]",
        "broadcast_object {'from': 0}",
        "allreduce_inplace [0, 1, 2]",
        "gradient 12.0",
    ]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """In MNIST's format: noise, with a stripe whose height is the label."""
    folder, generator = tmp_path_factory.mktemp("images"), torch.Generator().manual_seed(0)
    for part, count in [("train", 1920), ("t10k", 200)]:
        labels = torch.randint(10, (count,), generator=generator)
        pixels = torch.randint(128, (count, 28, 28), generator=generator)
        pixels[torch.arange(count), 4 + 2 * labels] = 255
        for kind, header_bytes, values in [("images-idx3", 16, pixels), ("labels-idx1", 8, labels)]:
            data = bytes(header_bytes) + values.byte().numpy().tobytes()
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(data, 1))
    return folder


def mnist(*words):
    return run(2, printed_by, starts=False, example="mnist.py", words=words)[0]


@pytest.mark.parametrize("algorithm", cluster.GlobalAlgorithmRegistry.available_algorithms())
def test_mnist_with_each_algorithm(images, algorithm):
    assert float(mnist("--data", images, "--algorithm", algorithm)[-1].split()[-1]) > 0.9


def test_mnist_with_experts_resumes(images, tmp_path):
    words = "--data", images, "--experts", 2, "--checkpoints", tmp_path
    mnist(*words, "--epochs", 1)
    ((_, epoch, _, accuracy),) = map(str.split, mnist(*words))
    assert (epoch, float(accuracy) > 0.9) == ("2", True)
