import shlex
import signal

from tests.support import Child


def progress(peer):
    words = peer.stdout.readline().split()
    assert words, f"the peer ended with status {peer.wait()}"
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))


def test_quickstart_learns_and_its_printed_command_adds_a_peer():
    with Child("examples/quickstart.py") as first:
        command = shlex.split(first.stdout.readline().partition("run:")[2])
        with Child(*command[1:]) as second:
            assert "To add a peer" in second.stdout.readline()
            while (together := progress(second))["peers"] < 2:
                pass

            first.send_signal(signal.SIGINT)
            assert first.wait() == 0
            # Always answering zero would lose 0.19.
            while (alone := progress(second))["peers"] > 1 or alone["loss"] > 0.02:
                pass
            assert alone["epoch"] > together["epoch"]
