"""Fine-tune a pretrained DistilBERT to answer questions, on files in the format of SQuAD 1.1 or 2.0.

pip install '.[examples]'
covey run --nproc_per_node 2 examples/squad.py train-v2.0.json dev-v2.0.json --output answerer
"""

import argparse
import collections
import json
import math
import re
import string
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import transformers
from torch.utils.data import DataLoader

from covey import cluster
from covey.data import LoadBalancingDistributedSampler

MOST_ANSWER_TOKENS = 30


class Answer(msgspec.Struct):
    text: str
    answer_start: int


class Question(msgspec.Struct):
    id: str | int
    question: str
    answers: list[Answer] = []
    is_impossible: bool = False


class Paragraph(msgspec.Struct):
    context: str
    qas: list[Question]


class Article(msgspec.Struct):
    paragraphs: list[Paragraph]


class Squad(msgspec.Struct):
    data: list[Article]


class Example(NamedTuple):
    question: str
    context: str
    spans: list[tuple[int, int]]  # The characters of each right answer. An unanswerable question has none.


class Window(NamedTuple):
    """A question with as much of its context as fits the model."""

    example: int
    inputs: dict[str, list[int]]
    offsets: dict[int, tuple[int, int]]  # The characters of each token that is from the context.
    start: int  # The answer's first and last tokens. Both are 0, the [CLS] token, if it is not all in here.
    end: int


def read_examples(path):
    try:
        squad = msgspec.convert(json.loads(path.read_bytes()), Squad, strict=False)  # json detects the encoding.
        paragraphs = [paragraph for article in squad.data for paragraph in article.paragraphs]
        examples = [example_of(asked, paragraph.context) for paragraph in paragraphs for asked in paragraph.qas]
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        sys.exit(f"{path} is not JSON in UTF-8 or UTF-16: {error}")
    except (msgspec.ValidationError, ValueError) as error:
        sys.exit(f"{path} is not in SQuAD's format: {error}")
    return examples or sys.exit(f"{path} has no questions")


def example_of(asked, context):
    if bool(asked.answers) == asked.is_impossible:
        raise ValueError(f'question {asked.id} must have either answers or "is_impossible": true')
    spans = [(answer.answer_start, answer.answer_start + len(answer.text)) for answer in asked.answers]
    for answer, (start, end) in zip(asked.answers, spans, strict=True):
        if not answer.text.strip():
            raise ValueError(f"question {asked.id} has an empty answer")
        if start < 0 or context[start:end] != answer.text:
            place = context.find(answer.text)
            raise ValueError(
                f"question {asked.id} has {context[start:end]!r} at its answer_start, {start}, not {answer.text!r}, "
                + (f"which first comes at {place}" if place >= 0 else "which is not in its context")
            )
    return Example(asked.question, context, spans)


def windows_of(examples, tokenizer, length, stride):
    """Windows of at most `length` tokens, each sharing `stride` tokens of the context with the one before."""
    for number, (question, context, spans) in enumerate(examples):
        tokens = tokenizer(question, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        if len(tokens) > length // 4:  # The context needs more room than the stride.
            question = question[: tokens[length // 4][0]]
        options = {"max_length": length, "stride": stride, "truncation": "only_second"}
        rows = tokenizer([question], [context], return_overflowing_tokens=True, return_offsets_mapping=True, **options)
        for row, characters in enumerate(rows.offset_mapping):
            offsets = {token: characters[token] for token, part in enumerate(rows.sequence_ids(row)) if part == 1}
            inputs = {name: rows[name][row] for name in tokenizer.model_input_names}
            yield Window(number, inputs, offsets, *(tokens_of(spans[0], context, offsets) if spans else (0, 0)))


def tokens_of(span, context, offsets):
    start, end = span
    inside = [token for token, (first, last) in offsets.items() if first < end and last > start]
    if not inside or context[start : offsets[inside[0]][0]].strip() or context[offsets[inside[-1]][1] : end].strip():
        return 0, 0
    return inside[0], inside[-1]


def batch_of(windows, tokenizer, device):
    return tokenizer.pad([window.inputs for window in windows], padding_side="right", return_tensors="pt").to(device)


def best_span(window, starts, ends):
    """Return the score and the characters of the likeliest answer in a window."""
    if not window.offsets:
        return -math.inf, (0, 0)
    first, stop = min(window.offsets), max(window.offsets) + 1
    scores = starts[first:stop, None] + ends[None, first:stop]
    is_allowed = torch.ones_like(scores, dtype=torch.bool).triu().tril(MOST_ANSWER_TOKENS - 1)
    start, end = divmod(int(scores.masked_fill(~is_allowed, -math.inf).argmax()), stop - first)
    return float(scores[start, end]), (window.offsets[first + start][0], window.offsets[first + end][1])


@torch.no_grad()
def predict(model, tokenizer, examples, windows, batch_size, may_abstain):
    """Answer each example from its best window, or with "" if even its most hopeful window prefers no answer."""
    best, abstention = [(-math.inf, (0, 0))] * len(examples), [math.inf] * len(examples)
    model.eval()
    for batch in DataLoader(windows, batch_size, collate_fn=list):
        outputs = model(**batch_of(batch, tokenizer, model.device))
        for window, starts, ends in zip(batch, outputs.start_logits.cpu(), outputs.end_logits.cpu(), strict=True):
            best[window.example] = max(best[window.example], best_span(window, starts, ends))
            abstention[window.example] = min(abstention[window.example], float(starts[0] + ends[0]))
    return [
        "" if may_abstain and none > score else example.context[start:end]
        for example, (score, (start, end)), none in zip(examples, best, abstention, strict=True)
    ]


def words_of(text):
    """As SQuAD compares answers: without case, punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def exact_match_and_f1(guess, example):
    """Each against the right answer that suits it best."""
    guessed = words_of(guess)
    truths = [words for start, end in example.spans if (words := words_of(example.context[start:end]))] or [[]]

    def f1(truth):
        shared = (collections.Counter(guessed) & collections.Counter(truth)).total()
        return 2 * shared / (len(guessed) + len(truth)) if guessed or truth else 1.0

    return float(guessed in truths), max(map(f1, truths))


def load_pretrained(name, frozen_layers):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}, as a folder or from the Hugging Face Hub: {error}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers silently makes an empty one.
        sys.exit(f"{name} lacks the tokenizer's files; save them there too")
    for path, parameter in model.named_parameters():
        layer = re.search(r"\.layer\.(\d+)\.", path)
        if frozen_layers and (".embeddings." in path or (layer and int(layer[1]) < frozen_layers)):
            parameter.requires_grad_(False)
    return tokenizer, model


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on the Hub, or a folder")
    parser.add_argument("--algorithm", choices=["gradient_allreduce", "bytegrad"], default="gradient_allreduce")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=12, help="on each rank")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--length", type=int, default=384, help="the most tokens in a window")
    parser.add_argument("--stride", type=int, default=128, help="the tokens that successive windows share")
    parser.add_argument("--freeze", type=int, default=0, metavar="N", help="the lowest N layers, and the embeddings")
    parser.add_argument("--output", type=Path, help="save the model there, as a folder for --model")
    arguments = parser.parse_args()
    if arguments.length < 32 or not 0 <= arguments.stride <= arguments.length // 2:
        parser.error("--length must be at least 32, and --stride from 0 to half of it")
    return arguments


def main():
    arguments = parse_arguments()
    training, validation = read_examples(arguments.training), read_examples(arguments.validation)
    may_abstain = any(not example.spans for example in training + validation)
    torch.manual_seed(0)
    tokenizer, model = load_pretrained(arguments.model, arguments.freeze)
    if arguments.length > tokenizer.model_max_length:
        sys.exit(f"--length must be at most {tokenizer.model_max_length} for {arguments.model}")

    cluster.init_process_group()
    rank, ranks = cluster.get_rank(), cluster.get_world_size()
    device = cluster.set_local_device()
    torch.manual_seed(rank)  # For dropout.
    own = validation[rank::ranks]  # Whole questions, so each counts once.
    windows, own_windows = (list(windows_of(x, tokenizer, arguments.length, arguments.stride)) for x in (training, own))
    # The ranks' batches are then about equally long at each step, so none waits for another.
    sampler = LoadBalancingDistributedSampler(windows, lambda window: len(window.inputs["input_ids"]))
    loader = DataLoader(windows, arguments.batch_size, sampler=sampler, collate_fn=list)

    trained = [parameter for parameter in model.to(device).parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.AdamW(trained, lr=arguments.lr, fused=True), arguments.epochs * len(loader)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    wrapped = cluster.DistributedDataParallel(model, optimizers=[optimizer], algorithm=arguments.algorithm)
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        wrapped.train()
        for batch in loader:
            starts, ends = torch.tensor([(window.start, window.end) for window in batch], device=device).T
            optimizer.zero_grad()
            wrapped(**batch_of(batch, tokenizer, device), start_positions=starts, end_positions=ends).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
        if rank == 0:
            print(f"finished epoch {epoch + 1}, on {len(windows)} windows")

    guesses = predict(model, tokenizer, own, own_windows, arguments.batch_size, may_abstain)
    totals = torch.tensor(list(map(exact_match_and_f1, guesses, own)), dtype=torch.float64).view(-1, 2).sum(0)
    cluster.allreduce_inplace(totals)
    if rank == 0:
        exact_match, f1 = 100 * totals / len(validation)
        print(f"exact match {exact_match:.1f} F1 {f1:.1f} on {len(validation)} questions")
        if arguments.output:
            model.save_pretrained(arguments.output)
            tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
