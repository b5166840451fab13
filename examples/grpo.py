"""Teach a language model a task by reinforcement learning (GRPO), with trainers and workers anywhere.

    python examples/grpo.py train --initial_peers INVITATION
    python examples/grpo.py work --initial_peers INVITATION

Start any number of each, at any time. Workers sample answers with the newest weights, and trainers learn from those.
"""

import argparse
import random

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey

WORDS = """
apple river stone cloud horse table garden window bottle forest pencil island doctor castle mirror ticket engine
winter market bridge jacket camera planet coffee rabbit button ladder violin desert basket temple candle hammer pocket
dragon silver cotton finger monkey butter shadow rocket anchor carpet helmet lemon tiger piano
"""
PRACTICE, HELD_OUT = WORDS.split()[:32], WORDS.split()[32:]
GROUP, ANSWER_TOKENS, CLIP = 8, 2, 0.2


def new_task(words, rng):
    """A prompt and its right answer. Put your own task here, and its check in `reward`."""
    chosen = rng.sample(words, 3)
    return f"Words: {', '.join(chosen)}. The second word is", chosen[1]


def reward(answer, right):
    return float(right in answer)


def load(name, device):
    model = AutoModelForCausalLM.from_pretrained(name)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    return model.to(device).eval(), AutoTokenizer.from_pretrained(name)  # Dropout would differ between the two sides.


def log_probabilities(model, tokens):
    """Of the answers, which are the last tokens of each row."""
    logits = model(tokens[:, :-1], logits_to_keep=ANSWER_TOKENS).logits.float()
    return logits.log_softmax(-1).gather(-1, tokens[:, -ANSWER_TOKENS:, None]).squeeze(-1)


@torch.no_grad()
def sample_group(model, tokenizer, prompt, right):
    tokens, logs = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device), []
    for _ in range(ANSWER_TOKENS):
        logits = model(tokens, logits_to_keep=1).logits[:, -1].float()
        choice = torch.distributions.Categorical(logits=logits.expand(GROUP, -1))  # At first, all share the prompt.
        tokens = torch.cat([tokens.expand(GROUP, -1), choice.sample()[:, None]], 1)
        logs.append(choice.log_prob(tokens[:, -1]))
    rewards = [reward(answer, right) for answer in tokenizer.batch_decode(tokens[:, -ANSWER_TOKENS:])]
    return {"tokens": tokens, "log_probabilities": torch.stack(logs, 1), "rewards": torch.tensor(rewards)}


def grpo_loss(model, group):
    """The ratio corrects for the worker's weights, which may be a few epochs old."""
    tokens, old, rewards = (group[key].to(model.device) for key in ("tokens", "log_probabilities", "rewards"))
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    ratios = (log_probabilities(model, tokens) - old).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def held_out_reward(model, tokenizer, prompts=24):
    rng = random.Random(0)
    groups = [sample_group(model, tokenizer, *new_task(HELD_OUT, rng)) for _ in range(prompts)]
    return torch.cat([group["rewards"] for group in groups]).mean().item()


def train(dht, model, tokenizer, arguments):
    with covey.Optimizer(
        dht=dht,
        run_id="grpo",
        model=model,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=arguments.lr),
        batch_size_per_step=GROUP,
        target_batch_size=arguments.groups * GROUP,
        max_grad_norm=1.0,
        max_epochs=arguments.epochs,
    ) as opt:
        print(f"epoch {opt.local_epoch}: held-out reward {held_out_reward(model, tokenizer):.2f}", flush=True)
        for rollout in opt.rollouts(max_age=2):
            opt.zero_grad()
            grpo_loss(model, rollout.data).backward()
            opt.publish_metrics(reward=rollout.data["rewards"].mean())
            opt.step()
        print(f"epoch {opt.local_epoch}: held-out reward {held_out_reward(model, tokenizer):.2f}", flush=True)
        opt.export(arguments.output)


def work(dht, model, tokenizer, arguments):
    with covey.Follower(dht, "grpo", model, prefetch=True, max_rollouts=4, wait_for_run=600) as follower:
        follower.sync()
        while not follower.finished:
            group = sample_group(model, tokenizer, *new_task(PRACTICE, random))
            if group["rewards"].std() > 0:  # Equal rewards would teach nothing.
                follower.put(group)
            follower.sync(wait=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["train", "work"])
    parser.add_argument("--initial_peers", nargs="+", required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--groups", type=int, default=4, help="in an epoch")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", default="tuned")
    arguments = parser.parse_args()
    model, tokenizer = load(arguments.model, arguments.device)
    with covey.DHT(arguments.initial_peers, start=True) as dht:
        (train if arguments.role == "train" else work)(dht, model, tokenizer, arguments)


if __name__ == "__main__":
    main()
