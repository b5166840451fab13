"""examples/finetune.py, with the real pretrained DistilGPT2."""

import random
import runpy
import signal
import subprocess
import types

import pytest
import torch

from tests.support import ROOT, Child, pretrained

EXAMPLE = ROOT / "examples/finetune.py"


@pytest.fixture(scope="module")
def base():
    return pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def tokenizer(base):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(base)


@pytest.fixture(scope="module")
def example():
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def logbook(lines=200):
    rng, birds = random.Random(0), ["quail", "partridges", "grouse", "plovers"]
    return "".join(f"Log: {rng.randint(2, 9)} {rng.choice(birds)} seen by the café.\n" for _ in range(lines))


def test_a_pre_empted_run_resumes_and_exports_a_better_model(swarm, base, example, tokenizer, tmp_path):
    import peft
    import transformers

    (text := tmp_path / "log.txt").write_text(logbook(), encoding="utf-8")
    words = [EXAMPLE, text, "--model", base, "--initial_peers", swarm().get_visible_maddrs()[0], "--lora", 4]
    words += ["--length", 16, "--batch_size", 2, "--tokens_per_epoch", 30, "--lr", 0.01, "--max_epochs", 12]
    words += ["--evaluate_every", 4, "--checkpoints", tmp_path / "saved", "--output", tmp_path / "model"]
    with Child(*words, stderr=subprocess.DEVNULL) as peer:
        assert peer.stdout.readline() == "Starting at epoch 0\n"
        assert peer.stdout.readline().startswith("epoch 4 ")
        peer.send_signal(signal.SIGTERM)
        assert peer.wait() == 143
    with Child(*words) as peer:
        first, *_, last = peer.stdout.read().splitlines()
        assert peer.wait() == 0
    assert int(first.removeprefix("Starting at epoch ")) >= 4
    assert last.startswith("Wrote")

    held_out = torch.stack(example.read_blocks(text, tokenizer, 16)[1])
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    with torch.no_grad():
        before = model(held_out, labels=held_out).loss
        after = peft.PeftModel.from_pretrained(model, tmp_path / "model")(held_out, labels=held_out).loss
    assert after < 0.8 * before


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_text_is_read_alike_however_it_was_saved(example, tokenizer, tmp_path, encoding, newline):
    (path := tmp_path / "log.txt").write_text(logbook(), encoding=encoding, newline=newline)
    blocks, held_out = example.read_blocks(path, tokenizer, 7)
    assert logbook().startswith(read := tokenizer.decode(torch.cat([*held_out, *blocks])))
    assert len(read) >= len(logbook()) - 1


@pytest.mark.parametrize(("content", "cause"), [(b"", "too short"), (b"caf\xe9 " * 99, "as UTF-8 or UTF-16")])
def test_unusable_text_is_refused(example, tokenizer, tmp_path, content, cause):
    (path := tmp_path / "log.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        example.read_blocks(path, tokenizer, 16)
