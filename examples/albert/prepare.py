"""Cut a text file or a Hugging Face data set into the pairs of passages that ALBERT trains on.

python examples/albert/prepare.py --text book.txt
python examples/albert/prepare.py --dataset Salesforce/wikitext --subset wikitext-103-raw-v1
"""

import argparse
import itertools
import random
import re
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from tqdm import tqdm

from covey.utils import detect_encoding

TOKENS, PAIRS = "tokens.bin", "pairs.npy"
SPECIAL_TOKENS = 3  # [CLS] first [SEP] second [SEP]
SHORTEST_TO_HALVE = 16  # A lone sentence with fewer tokens is mostly a heading.
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?][\"'\u201d\u2019)])\s+|(?<=[\u3002\uff01\uff1f])")


class Pairs(torch.utils.data.Dataset):
    """What `write` left in a folder. Each reading swaps the two passages by the toss of a coin."""

    def __init__(self, folder, tokenizer):
        self._pairs = np.load(folder / PAIRS)
        self._tokens = np.memmap(folder / TOKENS, np.int32, mode="r")
        self._cls, self._sep = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.longest = int((self._pairs[:, 2] - self._pairs[:, 0]).max()) + SPECIAL_TOKENS

    def __len__(self):
        return len(self._pairs)

    def __getitem__(self, index):
        start, cut, end = self._pairs[index]
        passages, is_swapped = [self._tokens[start:cut], self._tokens[cut:end]], random.random() < 0.5
        first, second = (passage.tolist() for passage in (passages[::-1] if is_swapped else passages))
        return {
            "input_ids": [self._cls, *first, self._sep, *second, self._sep],
            "token_type_ids": [0] * (len(first) + 2) + [1] * (len(second) + 1),
            "sentence_order_label": int(is_swapped),
        }


def read_text(path):
    """Yield the documents, which blank lines separate."""
    try:
        with path.open("rb") as file:
            encoding = detect_encoding(file.read(1 << 20))
        with path.open(encoding=encoding) as file:
            for is_blank, lines in itertools.groupby(file, str.isspace):
                if "\0" in (document := "".join(lines)):
                    raise UnicodeError("it has NUL characters")
                if not is_blank:
                    yield document
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 or UTF-16 text: {error}")


def read_dataset(name, subset, split, column):
    """Each row is a document."""
    import datasets

    try:
        rows = datasets.load_dataset(name, subset, split=split)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {error}")
    if getattr(rows.features.get(column), "dtype", None) not in ("string", "large_string"):
        sys.exit(f"{name} has no text in a column '{column}'; choose one of {rows.column_names} with --column")
    return rows[column]


def passages_of(sentences, room):
    """Yield runs of whole sentences that have at most `room` tokens. Only a longer sentence is broken."""
    run, length = [], 0
    for sentence in sentences:
        for start in range(0, len(sentence), room):
            piece = sentence[start : start + room]
            if length + len(piece) > room:
                yield run
                run, length = [], 0
            run.append(piece)
            length += len(piece)
    if run:
        yield run


def pairs_of(document, tokenizer, length, rng):
    """Yield tokens, and where their second passage begins."""
    if not (sentences := [text for text in SENTENCE_END.split(" ".join(document.split())) if text]):
        return
    encoded = tokenizer(sentences, add_special_tokens=False, verbose=False).input_ids
    for run in passages_of(encoded, length - SPECIAL_TOKENS):
        tokens = list(itertools.chain.from_iterable(run))
        if len(run) > 1:
            yield tokens, sum(map(len, run[: rng.randrange(1, len(run))]))
        elif len(tokens) >= SHORTEST_TO_HALVE:
            yield tokens, len(tokens) // 2


def write(documents, tokenizer, length, folder):
    """Return the numbers of pairs and of tokens. The index comes last, so a folder that has it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PAIRS).unlink(missing_ok=True)
    pairs, end, rng = [], 0, random.Random(0)
    with (folder / TOKENS).open("wb") as file:
        for document in tqdm(documents, "Tokenising", unit=" documents"):
            for tokens, cut in pairs_of(document or "", tokenizer, length, rng):
                file.write(np.array(tokens, np.int32).tobytes())
                pairs.append((end, end + cut, end + len(tokens)))
                end += len(tokens)
    if not pairs:
        sys.exit("found no pair of passages: a document needs two sentences, and blank lines separate documents")
    tokenizer.save_pretrained(folder)
    np.save(folder / PAIRS, np.array(pairs, np.int64))
    return len(pairs), end


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", type=Path, help="a file in which blank lines separate the documents")
    source.add_argument("--dataset", help="a name on the Hub, or a folder; each row is a document")
    parser.add_argument("--subset", help="of the data set")
    parser.add_argument("--split", default="train")
    parser.add_argument("--column", default="text")
    parser.add_argument("--tokenizer", default="albert/albert-base-v2")
    parser.add_argument("--length", type=int, default=512, help="the most tokens of a pair")
    parser.add_argument("--output", type=Path, default=Path("albert-data"))
    arguments = parser.parse_args(words)
    if arguments.length < SPECIAL_TOKENS + SHORTEST_TO_HALVE:
        parser.error(f"--length must be at least {SPECIAL_TOKENS + SHORTEST_TO_HALVE}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    if arguments.text:
        documents = read_text(arguments.text)
    else:
        documents = read_dataset(arguments.dataset, arguments.subset, arguments.split, arguments.column)
    pairs, tokens = write(documents, tokenizer, arguments.length, arguments.output)
    print(f"Wrote {pairs} pairs with {tokens} tokens to {arguments.output}")


if __name__ == "__main__":
    main()
