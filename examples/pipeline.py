"""Fine-tune distilgpt2 on your text, with each peer holding one part of it.

    python examples/pipeline.py book.txt --initial_peers INVITATION

Run that on at least as many machines as there are stages. Each writes the whole model to --output at the end.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import covey
from covey.integrations.transformers import causal_lm_loss, count_labels, split_causal_lm
from covey.utils.text import decode_text

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("--initial_peers", nargs="+", required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--stages", type=int, default=2)
parser.add_argument("--stage", type=int, help="by default, wherever the run needs this peer")
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--length", type=int, default=128, help="of a sequence, in tokens")
parser.add_argument("--sequences", type=int, default=16, help="in an epoch")
parser.add_argument("--device", default="cpu")
parser.add_argument("--checkpoints", default="checkpoints")
parser.add_argument("--output", default="tuned")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
lines = decode_text(arguments.text.read_bytes()).splitlines()
tokens = torch.tensor(tokenizer("\n".join(lines), verbose=False).input_ids, dtype=torch.long)
if len(tokens) < 10 * arguments.length:
    parser.error(f"{arguments.text} has {len(tokens)} tokens, and needs {10 * arguments.length}")
sequences = tokens.unfold(0, arguments.length, arguments.length)
held_out, training = sequences[: min(len(sequences) // 10, 8)], sequences[min(len(sequences) // 10, 8) :]
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(training, training), batch_size=2, shuffle=True)

with covey.DHT(arguments.initial_peers, start=True) as dht:
    pipeline = covey.Pipeline(
        dht=dht,
        run_id="pipeline-example",
        stages=split_causal_lm(arguments.model, arguments.stages, device=arguments.device),
        stage=arguments.stage,
        loss=causal_lm_loss,
        batch_size=count_labels,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=5e-5),
        target_batch_size=arguments.sequences * (arguments.length - 1),
        max_grad_norm=1.0,
        max_epochs=arguments.epochs,
    )

    def report(previous, epoch):
        if pipeline.stage == 0:
            loss = pipeline.evaluate((batch, batch) for batch in held_out.split(2))
            print(f"epoch {epoch}: held-out loss {loss:.3f}", flush=True)

    with pipeline:
        pipeline.resume(arguments.checkpoints, every=25)
        pipeline.leave_on_signal()
        pipeline.add_epoch_callback(report, every=max(arguments.epochs // 10, 1))
        pipeline.fit(loader)
        pipeline.export(arguments.output)
tokenizer.save_pretrained(arguments.output)
