import shlex
import signal

from safetensors.torch import load_file

from tests.cli.test_runs import run
from tests.optim.helpers import assert_identical
from tests.support import ROOT, Child


def progress(peer):
    words = peer.stdout.readline().split()
    assert words, f"the peer ended with status {peer.wait()}"
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))


def test_quickstart_learns_and_its_printed_command_adds_a_peer(tmp_path):
    in_the_folder = ["sh", "-c", 'cd "$0" && exec "$@"', tmp_path]
    with Child(ROOT / "examples/quickstart.py", prefix=in_the_folder) as first:
        command = shlex.split(first.stdout.readline().partition("run:")[2])
        with Child(*command[1:], prefix=in_the_folder) as second:
            address = second.stdout.readline().split()[-1]
            while (together := progress(second))["peers"] < 2:
                pass

            first.send_signal(signal.SIGINT)
            assert first.wait() == 0
            # Always answering zero would lose 0.19.
            while (alone := progress(second))["peers"] > 1 or alone["loss"] > 0.02:
                pass
            assert alone["epoch"] > together["epoch"]

            saved = run("stop", "--initial_peers", address, "--run_id", "quickstart", "--output", tmp_path / "final")
            exported = tmp_path / second.communicate()[0].split()[-1]
            assert second.returncode == 0
    run("export", tmp_path / "again.safetensors", "--checkpoint", saved.rpartition(" to ")[2].strip())
    assert_identical(load_file(exported), load_file(tmp_path / "again.safetensors"))
    assert len(list(tmp_path.glob("model-*.safetensors"))) == 2
