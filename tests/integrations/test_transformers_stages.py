"""A split language model equals the whole one, and its export loads."""

import copy
import functools
import runpy

import pytest
import torch

import covey
from tests.support import ROOT, pretrained, together
from tests.test_finetune_example import logbook

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
FAMILIES = {
    "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) | {"bos_token_id": 0, "eos_token_id": 0},
    "llama": {"intermediate_size": 24},
    "mistral": {"intermediate_size": 24, "num_key_value_heads": 1},
    "qwen2": {"intermediate_size": 24, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {"intermediate_size": 24, "num_key_value_heads": 1},
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def saved(transformers, family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder, max_shard_size="8KB")
    return model


def padded_batches():
    generator = torch.Generator().manual_seed(1)
    for length in (3, 7, 5, 6):
        ids = torch.randint(50, (2, 7), generator=generator)
        mask = (torch.arange(7) >= torch.tensor([[0], [7 - length]])).long()
        yield {"input_ids": ids, "attention_mask": mask}, ids.masked_fill(mask.roll(1, 1).mul(mask) == 0, -100)


def train(swarm, split, count, output):
    from covey.integrations.transformers import causal_lm_loss, count_labels

    options = {"loss": causal_lm_loss, "batch_size": count_labels, "target_batch_size": 1000, "shutdown_timeout": 0}
    options |= {"optimizer": functools.partial(torch.optim.SGD, lr=0.5), "run_id": "run", "stages": split}
    pipelines = [covey.Pipeline(dht=swarm(), stage=stage, **options) for stage in range(count)]
    start = {name: weight.clone() for own in pipelines for name, weight in own.module.state_dict().items()}
    together(lambda pipeline: pipeline.fit(padded_batches()), pipelines)
    pipelines[-1].export(output)
    return start


def step_plainly(model):
    inputs, labels = zip(*padded_batches(), strict=True)
    model(
        **{key: torch.cat([own[key] for own in inputs]) for key in inputs[0]}, labels=torch.cat(labels)
    ).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


@pytest.mark.parametrize(
    ("family", "count"), [("gpt2", 3), ("gpt2", 1), ("llama", 5), ("mistral", 2), ("qwen2", 2), ("qwen3", 2)]
)
def test_a_step_equals_the_whole_models_and_the_export_loads(swarm, tmp_path, transformers, family, count):
    from covey.integrations.transformers import split_causal_lm

    model = saved(transformers, family, tmp_path / "base")
    train(swarm, split_causal_lm(tmp_path / "base", count), count, tmp_path / "tuned")
    before = copy.deepcopy(model.state_dict())
    step_plainly(model)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(tuned.state_dict(), model.state_dict())
    assert not torch.allclose(before["lm_head.weight"], model.lm_head.weight)


def test_adapters_alone_train_and_export(swarm, tmp_path, transformers):
    from covey.integrations.transformers import split_causal_lm

    peft = pytest.importorskip("peft")
    model, lora = saved(transformers, "qwen2", tmp_path / "base"), peft.LoraConfig(r=2, init_lora_weights=False)
    start = train(swarm, split_causal_lm(tmp_path / "base", 5, lora=lora), 5, tmp_path / "adapter")
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "adapter")
    (model := peft.get_peft_model(model, lora)).load_state_dict(start)
    step_plainly(model)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict())


def test_a_stage_reads_only_its_own_files_and_mistakes_are_named(tmp_path, transformers):
    from covey.integrations.transformers import split_causal_lm

    model = saved(transformers, "llama", tmp_path)
    split = split_causal_lm(tmp_path, 2, dtype=torch.bfloat16)
    sizes = [sum(weight.numel() for weight in make().parameters()) for make in split.factories]
    assert sum(sizes) == model.num_parameters()
    assert abs(sizes[0] - sizes[1]) < model.num_parameters() / 8
    max(tmp_path.glob("model-*.safetensors")).unlink()
    assert {weight.dtype for weight in split.factories[0]().parameters()} == {torch.bfloat16}
    with pytest.raises(ValueError, match="at most 5 stages"):
        split_causal_lm(tmp_path, 6)
    transformers.BertConfig().save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="is a bert model"):
        split_causal_lm(tmp_path / "other", 2)


def test_the_example_trains_on_a_users_text(swarm, tmp_path, transformers, monkeypatch, capsys):
    """With distilgpt2's tokenizer and a smaller model, since the real one would write gigabytes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained("distilbert/distilgpt2"))
    tokenizer.save_pretrained(base := tmp_path / "base")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained(base)
    (text := tmp_path / "log.txt").write_text(logbook(), encoding="utf-8-sig", newline="\r\n")
    words = [
        "",
        text,
        "--model",
        base,
        "--initial_peers",
        swarm().get_visible_maddrs()[0],
        "--stages",
        1,
        "--length",
        16,
    ]
    words += ["--sequences", 2, "--epochs", 2, "--checkpoints", tmp_path / "saved", "--output", tmp_path / "tuned"]
    monkeypatch.setattr("sys.argv", list(map(str, words)))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    runpy.run_path(str(ROOT / "examples/pipeline.py"))
    held_out = tokenizer(logbook(), return_tensors="pt").input_ids[0, :128].view(8, 16)
    loss = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(held_out, labels=held_out).loss
    assert capsys.readouterr().out.splitlines()[-1] == f"epoch 2: held-out loss {loss:.3f}"
