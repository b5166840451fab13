"""`covey demo` as a user runs it, with real processes."""

import contextlib
import hashlib
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
import safetensors.torch

import covey
from covey.cli.demo.model import ByteTransformer
from covey.errors import AdmissionError
from covey.net.auth.invitation import read_initial_peers
from tests.support import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Keeps the connections of a demo with --listen on loopback.
HIDE_OTHER_INTERFACES = "from covey.net.tcp import transport; transport.local_hosts = lambda family: ['127.0.0.1']"

NUDGE_ONE_WEIGHT = """
import torch
from covey.cli.demo.training import Trainer

train = Trainer._train

def train_and_nudge(self, *arguments):
    train(self, *arguments)
    weight = self._model.embedding.weight.data[0, :1]
    weight.copy_(torch.nextafter(weight, weight + 1))

Trainer._train = train_and_nudge
"""


class Demo(subprocess.Popen):
    """The command, with all that it has printed so far in `output`."""

    def __init__(self, *arguments, env=None):
        super().__init__(
            [sys.executable, "-m", "covey", "demo", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=env,
        )
        self.output = ""

    def expect(self, pattern):
        while not (match := re.search(pattern, self.output)):
            line = self.stdout.readline()
            assert line, f"the demo ended without printing {pattern!r}:\n{self.output}"
            self.output += line
        return match

    def first_pids(self):
        return list(map(int, self.expect(r"process IDs: (.*)")[1].split()))

    def address(self):
        return self.expect(r"--join (/ip4/127\.0\.0\.1/\S+|covey-invitation-\S+)")[1]

    def plain_address(self):
        return read_initial_peers(self.address())[0][0]

    def listens_on_all_interfaces(self):
        """On Linux, 127.0.0.2 is loopback too, but a socket bound to 127.0.0.1 does not answer there."""
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.2", self.plain_address().port)) == 0

    def finish(self):
        self.output += self.stdout.read()
        return self.wait()

    def hashes(self):
        return dict(re.findall(r"^  (\w+(?: \d)?) +([0-9a-f]{16})\b", self.output, re.MULTILINE))

    def __exit__(self, *exc_info):
        self.kill()
        super().__exit__(*exc_info)


@pytest.fixture
def inject(tmp_path):
    """Return an environment in which the peers whose names start with `prefix` run `code` as they start."""

    def environment(prefix, code):
        program = f"import sys\nif sys.orig_argv[-1].startswith({prefix!r}): exec({code!r}, {{}})"
        (tmp_path / "sitecustomize.py").write_text(program)
        return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))}

    return environment


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def is_running(pid):
    """An orphan that nobody has reaped yet does not count."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


def metrics_of(page):
    """Until its first reading, the monitor answers with an error."""
    with contextlib.suppress(urllib.error.HTTPError), urllib.request.urlopen(page + "metrics") as response:
        return response.read().decode()
    return ""


def test_peers_a_newcomer_and_a_guest_learn_and_end_with_the_same_weights(tmp_path, inject):
    env = inject("peer", HIDE_OTHER_INTERFACES)
    words = ["--listen", "--monitor", "--strategy", "streaming", "--seconds", 1, "--save", tmp_path / "weights"]
    with Demo(*words, env=env) as host:
        newcomer = int(host.expect(r"Started peer 5 \(process (\d+)\)")[1])
        first, *others = host.first_pids()
        assert [is_running(pid) for pid in (first, *others)] == [False, True, True, True]
        assert host.listens_on_all_interfaces()
        with pytest.raises(AdmissionError):
            covey.DHT(host.plain_address(), start=True, client_mode=True)
        with Demo("--join", host.address()) as guest:
            with frozen(newcomer):  # The demo lasts until its newcomer has trained.
                guest.expect("counts the samples of the guest")
                page = host.expect(r"Watch the run at (\S+)")[1]
                eventually(lambda: re.search('(?s)name="loss".*name="guest"', metrics_of(page)))
            assert guest.finish() == 0, guest.output
        assert host.finish() == 0, host.output

    saved = safetensors.torch.load_file(tmp_path / "weights")
    in_order = [saved[name].numpy().tobytes() for name, _ in ByteTransformer().named_parameters()]
    saved_hash = hashlib.sha256(b"".join(in_order)).hexdigest()[:16]
    for demo in (host, guest):
        assert list(demo.hashes().values()) == [saved_hash] * 5
        assert "all 5 peers are identical" in demo.output
        before, after = map(float, demo.expect(r"loss: (\S+) before, (\S+) after").groups())
        assert after < before - 2
        assert "Strategy streaming" in demo.output
        assert float(demo.expect(r"(\S+) times as much")[1]) > 2
        assert "\x1b" not in demo.output
    assert len(set(re.findall(r"done +epoch (\d+)", host.output + guest.output))) == 1
    assert host.expect(r"peer 5 .*\((\S+) of its samples counted")[1] != "0"
    assert not any(map(is_running, [*others, newcomer]))


def test_one_bit_of_difference_fails_the_demo(inject):
    with Demo("--seconds", 1, env=inject("peer 3", NUDGE_ONE_WEIGHT)) as demo:
        assert not demo.listens_on_all_interfaces()
        assert demo.finish() == 1
    hashes = demo.hashes()
    assert hashes["peer 2"] == hashes["peer 4"] == hashes["peer 5"] != hashes["peer 3"]
    assert "NOT identical" in demo.output


def test_a_failing_peer_ends_the_demo_with_its_error(inject):
    with Demo(env=inject("peer 3", "import sys; sys.modules['torch'] = None")) as demo:
        assert demo.finish() == 1
    assert re.search(r"error: peer 3 failed: ModuleNotFoundError.*torch", demo.output)
    assert not any(map(is_running, demo.first_pids()))


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_no_peer_outlives_the_command(number, status):
    with Demo() as demo:
        pids = demo.first_pids()
        assert list(map(is_running, pids)) == [True] * 4
        demo.send_signal(number)
        assert demo.finish() == status
    eventually(lambda: not any(map(is_running, pids)))
    assert "Traceback" not in demo.output
