"""examples/grpo.py, with the real pretrained DistilGPT2. `python -m benchmarks.grpo` shows that the reward rises."""

import importlib.util
import types

import pytest
import safetensors.torch
import torch

from tests.support import ROOT, pretrained, together


@pytest.fixture
def example():
    spec = importlib.util.spec_from_file_location("grpo", ROOT / "examples/grpo.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.GROUP, module.reward = 4, lambda answer, right: float(len(answer))  # So that every group teaches something.
    return module


def test_a_worker_and_a_trainer_take_a_policy_gradient_step_and_end_together(swarm, example, tmp_path, capsys):
    (model, tokenizer), (twin, _) = (example.load(pretrained("distilbert/distilgpt2"), "cpu") for _ in range(2))
    torch.manual_seed(0)
    group = example.sample_group(model, tokenizer, "Words: one, two. The second word is", "two")
    tokens, rewards, weights = group["tokens"], group["rewards"], [p for p in model.parameters() if p.requires_grad]
    logs = -torch.nn.functional.cross_entropy(model(tokens).logits[:, -3:-1].mT, tokens[:, -2:], reduction="none")
    reinforce = -(logs * ((rewards - rewards.mean()) / rewards.std())[:, None]).mean()
    gradients = [torch.autograd.grad(loss, weights) for loss in (example.grpo_loss(model, group), reinforce)]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)

    arguments = types.SimpleNamespace(lr=1e-3, groups=1, epochs=1, output=tmp_path)
    example.held_out_reward = lambda *_: 0.5
    roles = [(example.train, swarm(), model), (example.work, swarm(), twin)]
    together(lambda role: role[0](*role[1:], tokenizer, arguments), roles)
    assert "epoch 1: held-out reward" in capsys.readouterr().out
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    exported = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert all(weight.any() for weight in exported.values())
