"""Fine-tune a Hugging Face causal language model on a text file, on machines that come and go.

pip install '.[examples]'
python examples/finetune.py book.txt --initial_peers INVITATION --lora 16

Run the same command on every machine, and again after a pre-emption. docs/how-to/long-runs.md walks through it.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
import transformers

import covey

STRATEGIES = {
    "gradients": lambda arguments: {"target_batch_size": arguments.tokens_per_epoch},
    "diloco": lambda arguments: {"strategy": covey.optim.DiLoCo(arguments.inner_steps)},
}
HELD_OUT_SHARE, MOST_HELD_OUT_BLOCKS = 0.05, 64
CHARACTERS_AT_ONCE = 1 << 16


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the same file on every machine")
    parser.add_argument("--initial_peers", nargs="*", help="an invitation from `covey dht`, or addresses")
    parser.add_argument("--run_id", default="finetune")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters of this rank, not the whole model")
    parser.add_argument("--strategy", choices=STRATEGIES, default="gradients", help="diloco suits slow links")
    parser.add_argument("--tokens_per_epoch", type=int, default=16384, help="of the whole swarm, with gradients")
    parser.add_argument("--inner_steps", type=int, default=100, help="with diloco")
    parser.add_argument("--max_epochs", type=int, default=200)
    parser.add_argument("--lr", type=float, help="default: 0.001 with --lora, and otherwise 0.00005")
    parser.add_argument("--length", type=int, default=256, help="the tokens of one sequence")
    parser.add_argument("--batch_size", type=int, default=4, help="sequences; each machine's own choice")
    parser.add_argument("--evaluate_every", type=int, default=10, metavar="EPOCHS")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--roll_back", type=Path, metavar="CHECKPOINT", help="take the whole swarm back to it, once")
    parser.add_argument("--new_lr", type=float, help="with --roll_back")
    return parser.parse_args()


def read_blocks(path, tokenizer, length):
    """Sequences for training, of which the last may be short; and some that are held out."""
    try:
        text = path.read_text(covey.utils.detect_encoding(path.read_bytes()))
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 or UTF-16 text: {error}")
    pieces = (text[start : start + CHARACTERS_AT_ONCE] for start in range(0, len(text), CHARACTERS_AT_ONCE))
    tokens = [torch.tensor(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids) for piece in pieces]
    blocks = [block for block in torch.cat(tokens or [torch.empty(0)]).split(length) if len(block) > 1]
    if len(blocks) < 2:
        sys.exit(f"{path} is too short: it needs more than {length + 1} tokens")
    held_out = min(math.ceil(HELD_OUT_SHARE * len(blocks)), MOST_HELD_OUT_BLOCKS)
    return blocks[held_out:], blocks[:held_out]


def pad(blocks):
    return torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-100)


def loss_and_tokens(model, labels):
    """The mean over the tokens that are predicted, and their number. Padding comes last, so none of them sees it."""
    labels = labels.to(model.device)
    logits = model(input_ids=labels.clamp(min=0)).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten())
    return loss, int((labels[:, 1:] >= 0).sum())


@torch.no_grad()
def held_out_loss(model, blocks):
    model.eval()
    return sum(loss_and_tokens(model, block[None])[0].item() for block in blocks) / len(blocks)


def main():
    arguments = parse()
    blocks, held_out = read_blocks(
        arguments.text, transformers.AutoTokenizer.from_pretrained(arguments.model), arguments.length
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if arguments.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=arguments.lora, task_type="CAUSAL_LM"))
    model.to(torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu")
    rate = arguments.lr or (1e-3 if arguments.lora else 5e-5)
    loader = covey.data.SwarmLoader(blocks, arguments.batch_size, collate_fn=pad)

    with (
        covey.DHT(arguments.initial_peers, start=True) as dht,
        covey.Optimizer(
            dht=dht,
            run_id=arguments.run_id,
            model=model,
            optimizer=lambda params: torch.optim.AdamW(params, lr=rate),
            max_grad_norm=1.0,
            max_epochs=arguments.max_epochs,
            data=loader,
            **STRATEGIES[arguments.strategy](arguments),
        ) as opt,
    ):

        def evaluate(previous, epoch):
            with opt.paused(), opt.shared_weights():
                loss = held_out_loss(model, held_out)
                opt.publish_metrics(held_out_loss=loss)
                print(f"epoch {opt.local_epoch}  pass {loader.passes + 1}  held-out loss {loss:.4f}", flush=True)

        opt.leave_on_signal()
        opt.resume(arguments.checkpoints)
        if arguments.roll_back:
            opt.roll_back(arguments.roll_back, {"lr": arguments.new_lr} if arguments.new_lr else None)
        opt.add_epoch_callback(evaluate, every=arguments.evaluate_every)
        print(f"Starting at epoch {opt.local_epoch}", flush=True)

        for labels in loader:
            opt.zero_grad()
            loss, tokens = loss_and_tokens(model.train(), labels)
            loss.backward()
            opt.step(batch_size=tokens)  # So every token in the swarm counts equally.
            opt.publish_metrics(loss=loss)  # For `covey monitor`.

        print("Wrote", *opt.export(arguments.output))


if __name__ == "__main__":
    try:
        main()
    except covey.CoveyError as error:
        sys.exit(f"error: {error}")
