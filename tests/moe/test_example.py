import subprocess

from tests.cluster.test_examples import images
from tests.support import Child

__all__ = ["images"]


def test_the_classifier_goes_on_learning_without_one_server(images):
    with Child(
        "examples/experts.py", "--data", images, "--kill_at", 2, "--steps", 40, stderr=subprocess.PIPE
    ) as example:
        output, log = example.communicate()
    assert example.returncode == 0, log
    *_, before, killed, after = output.splitlines()
    assert "Killed" in killed
    assert "Left an expert out" in log
    assert float(before.split()[-1]) < 0.6 < 0.9 < float(after.split()[-1])
