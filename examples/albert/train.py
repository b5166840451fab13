"""Pre-train ALBERT together with other peers, on masked tokens and the order of sentences.

python examples/albert/train.py --initial_peers INVITATION

Run the same command on every machine, and again after a pre-emption. docs/how-to/albert.md walks through it.
"""

import dataclasses
import sys
from pathlib import Path

import transformers
from lamb import Lamb
from prepare import PAIRS, Pairs
from transformers.hf_argparser import HfArg

import covey
from covey.integrations.transformers import SwarmTrainer


@dataclasses.dataclass
class PeerArguments:
    initial_peers: list[str] | None = HfArg(default=None, help="the invitation that `covey monitor` prints")  # noqa: RUF009
    run_id: str = "albert"
    data: str = HfArg(default="albert-data", help="the folder that prepare.py wrote")
    config: str = HfArg(default="albert/albert-base-v2", help="the model's shape: a name, a folder or a JSON file")
    target_batch_size: int = HfArg(default=4096, help="the pairs of one step, over all peers")
    client_mode: bool = HfArg(default=False, help="accept no connections, as behind a firewall")
    peer_name: str | None = HfArg(default=None, help="what the monitor calls this peer")
    max_rollbacks: int = HfArg(default=3, help="how often this peer may roll back a run whose weights are not finite")


@dataclasses.dataclass
class TrainingArguments(transformers.TrainingArguments):
    output_dir: str = "albert-run"
    per_device_train_batch_size: int = 4
    learning_rate: float = 0.00176
    warmup_steps: float = 5000
    max_steps: int = 125_000
    weight_decay: float = 0.01
    adam_epsilon: float = 1e-6
    logging_steps: float = 1
    save_steps: float = 10
    save_total_limit: int = 3
    ddp_find_unused_parameters: bool = False


def make_trainer(words=None):
    parser = transformers.HfArgumentParser([PeerArguments, TrainingArguments], description=__doc__)
    peer, args = parser.parse_args_into_dataclasses(words)
    if not Path(peer.data, PAIRS).exists():
        sys.exit(f"{peer.data} has no tokenised text; run prepare.py first, or name its output with --data")
    tokenizer = transformers.AutoTokenizer.from_pretrained(peer.data)
    pairs = Pairs(Path(peer.data), tokenizer)
    config = transformers.AlbertConfig.from_pretrained(peer.config, vocab_size=len(tokenizer))
    if pairs.longest > config.max_position_embeddings:
        sys.exit(f"the model takes {config.max_position_embeddings} tokens; run prepare.py with that --length")

    transformers.set_seed(args.seed)  # Peers that start together then have nothing to download.
    lamb = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return SwarmTrainer(
        model=transformers.AlbertForPreTraining(config),
        args=args,
        train_dataset=pairs,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
        processing_class=tokenizer,
        optimizer_cls_and_kwargs=(Lamb, lamb),
        initial_peers=peer.initial_peers,
        run_id=peer.run_id,
        target_batch_size=peer.target_batch_size,
        weigh_by="samples",
        delay_grad_averaging=True,
        delay_optimizer_step=True,
        grad_compression=covey.Float16Compression(),
        state_averaging_compression=covey.Float16Compression(),
        client_mode=peer.client_mode,
        peer_name=peer.peer_name,
        leave_on_signal=True,
        max_rollbacks=peer.max_rollbacks,
    )


def train(trainer):
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint or trainer.last_checkpoint())
    trainer.save_model()


if __name__ == "__main__":
    try:
        train(make_trainer())
    except covey.CoveyError as error:
        sys.exit(f"error: {error}")
