"""What `covey demo` makes of its options and files, before it starts any process."""

import codecs
import errno
import os
import shlex
import signal
import socket
import subprocess
import sys
import unicodedata

import pytest

import covey
from covey.cli import main
from covey.cli.demo import corpus, dht_records
from covey.cli.demo.corpus import load_corpus
from covey.cli.demo.supervisor import invitation

TEXT = "".join(f"Line {number} of the café's menu: crème brûlée.\n" for number in range(400))


@pytest.fixture
def refusal(monkeypatch):
    """Run `covey demo` here, and return the error with which it exits."""
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process was started"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["covey", "demo", *map(str, arguments)])
        with pytest.raises(SystemExit, match=r"^error: ") as exit_info:
            main()
        return exit_info.value.code

    return run


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "text").write_bytes(content)
        return load_corpus(tmp_path / "text")

    return from_bytes


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.encode("utf-8-sig"), id="bom"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT.replace("\n", "\r").encode(), id="cr"),
        pytest.param(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), id="utf-16-be-bom"),
        pytest.param(unicodedata.normalize("NFD", TEXT).encode(), id="decomposed"),
        *(pytest.param(TEXT.encode(name), id=name) for name in ("utf-16", "utf-16-le", "utf-32", "latin-1")),
    ],
)
def test_every_spelling_of_a_text_gives_the_same_corpus(load, content):
    assert load(content) == load(TEXT.encode())


def test_utf8_that_was_cut_inside_a_character_stays_utf8(load):
    assert "crème brûlée".encode() in load(TEXT.encode() + "é".encode()[:1]).training


def test_a_tenth_is_held_out_and_never_trained_on(load):
    loaded = load(b"".join(b"%04d\n" % number for number in range(4000)))
    training, held_out = set(loaded.training.split()), set(loaded.held_out.split())
    assert (len(training), len(held_out), training & held_out) == (3600, 400, set())


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (codecs.BOM_UTF8 + b" \r\n", "is empty"), (b"hi", "too small"), (bytes(20_000), "not plain")],
    ids=["empty", "blank", "small", "binary"],
)
def test_useless_data_is_refused(refusal, tmp_path, content, cause):
    (tmp_path / "notes.txt").write_bytes(content)
    error = refusal("--data", tmp_path / "notes.txt")
    assert cause in error
    assert "notes.txt" in error


def test_huge_data_is_refused(refusal, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(corpus.MAX_BYTES + 1)
    assert "larger than" in refusal("--data", tmp_path / "huge")


def test_missing_data_is_named_without_acting_on_the_terminal(refusal, tmp_path):
    assert "\\x1b[2Jgone: No such file" in refusal("--data", tmp_path / "\x1b[2Jgone")


def test_a_directory_is_refused(refusal, tmp_path):
    assert "Is a directory" in refusal("--data", tmp_path)


def test_unreadable_data_is_refused(refusal, tmp_path):
    (tmp_path / "loop").symlink_to("loop")  # Unlike a file without permissions, this stops root too.
    assert os.strerror(errno.ELOOP) in refusal("--data", tmp_path / "loop")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--seconds 0", "positive"),
        ("--seconds nan", "positive"),
        ("--save no/such/directory", "cannot write"),
        ("--join 127.0.0.1:1 --listen", "leave them out"),
        ("--join 127.0.0.1:1 --strategy diloco", "leave them out"),
        ("--strategy DiLoCo", "choose from gradients, delayed, local, powersgd, diloco, streaming, sparse"),
        ("--strategy ''", "choose from"),
        ("--join 127.0.0.1", "malformed address"),
        ("--join ''", "malformed address"),
    ],
)
def test_bad_options_are_refused(refusal, arguments, cause):
    assert cause in refusal(*shlex.split(arguments))


def test_an_unreachable_demo_is_named(refusal):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        error = refusal("--join", f"127.0.0.1:{port}")
    assert "could not reach" in error
    assert str(port) in error


def test_only_a_running_demo_of_this_version_can_be_joined(refusal, swarm, monkeypatch):
    dht = swarm()
    address = dht.get_visible_maddrs()[0]
    assert "not running a demo" in refusal("--join", address)
    dht_records.announce_demo(dht, "digest", "telepathy")
    assert "strategy that this covey lacks" in refusal("--join", address)
    dht_records.announce_demo(dht, "digest", "sparse")
    assert dht_records.ask_about_demo(str(address)) == ("digest", "sparse")
    dht_records.publish_hash(dht, "peer", "hash")
    assert "just ended" in refusal("--join", address)
    monkeypatch.setattr(covey, "__version__", "99")
    assert "not 99" in refusal("--join", address)


def test_the_invitation_survives_a_shell_and_leaves_out_loopback():
    outward, loopback = covey.Multiaddr("192.0.2.7:9"), covey.Multiaddr("127.0.0.1:9")
    heading, command = invitation([outward, loopback], "it's $mine.txt")
    assert "another machine" in heading
    assert shlex.split(command) == ["covey", "demo", "--join", str(outward), "--data=it's $mine.txt"]


def test_the_supervisor_loads_without_torch():
    program = "import sys, covey.cli.demo.supervisor; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
