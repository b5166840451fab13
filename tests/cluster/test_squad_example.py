"""examples/squad.py, with the real pretrained DistilBERT."""

import contextlib
import io
import json
import random
import runpy
import sys
import types

import pytest
import transformers

from tests import support
from tests.cluster.ranks import run
from tests.support import ROOT

EXAMPLE, MODEL = ROOT / "examples/squad.py", "distilbert/distilbert-base-uncased"
NAMES = ["Anna", "Peter", "Maria", "John", "Laura", "David", "Emma", "Paul", "Sarah", "Tom", "Alice", "George"]
CITIES = ["Paris", "New York", "Rome", "Berlin", "Tokyo", "Madrid", "London", "Cairo", "Oslo", "Hong Kong", "Vienna"]
FILLER = "It rained all day, and the wind was cold. Nobody went out, for the roads were very bad that year. "


@pytest.fixture(scope="module")
def squad():
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def pretrained():
    return support.pretrained(MODEL)


def paragraph(context, question, answer, **changes):
    answers = [{"text": answer, "answer_start": context.find(answer)}] if answer else []
    asked = {"id": "q1", "question": question, "answers": answers} | ({} if answer else {"is_impossible": True})
    return {"context": context, "qas": [asked | changes]}


def document(*paragraphs):
    return json.dumps({"data": [{"title": "Moves", "paragraphs": paragraphs}]}, ensure_ascii=False, indent=1)


def stories(count, names, cities):
    """Where someone moved. Every fourth story does not say, and every fifth needs two windows."""
    generator = random.Random(0)
    for number in range(count):
        name, city = generator.choice(names), generator.choice(cities)
        story = generator.choice([f"{name} moved to {city}.", f"It was to {city} that {name} moved."])
        if number % 4 == 3:
            story, city = f"{name} sold the house.", None
        yield paragraph(FILLER * (number % 5 == 4) + story, f"Where did {name} move?", city)


def printed_by(words):
    sys.argv[1:] = map(str, words)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue().splitlines()


def test_it_learns_to_answer_about_people_and_places_that_it_has_not_seen(pretrained, tmp_path):
    (tmp_path / "train.json").write_text(document(*stories(40, NAMES[:8], CITIES[:8])))
    (tmp_path / "dev.json").write_text(document(*stories(21, NAMES[8:], CITIES[8:])))
    words = [tmp_path / "train.json", tmp_path / "dev.json", "--model", pretrained, "--length", 32, "--stride", 8]
    words += ["--freeze", 4, "--batch-size", 4, "--lr", 5e-4, "--epochs", 2]
    line = run(2, printed_by, starts=False, words=words)[0][-1]
    _, _, exact_match, _, f1, _, questions, _ = line.split()
    # Never answering scores 24, and always answering 76 at most.
    assert 80 <= float(f1) <= 100
    assert 60 <= float(exact_match) <= float(f1)
    assert questions == "21"


def test_a_folder_without_a_tokenizer_is_refused(squad, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=8, dim=4, hidden_dim=4, n_heads=1, n_layers=1)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="tokenizer"):
        squad.load_pretrained(tmp_path, 0)


@pytest.mark.parametrize("question", ["Where?", "Where, " * 40])
def test_windows_cover_a_long_context_and_mark_only_whole_answers(squad, pretrained, question):
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(pretrained), [str(number) for number in range(100)]
    context = " ".join(words)
    for first in range(98):
        answer = words[first : first + 3]
        start = context.index(" ".join(answer))
        example = squad.Example(question, context, [(start, start + len(" ".join(answer)))])
        windows = list(squad.windows_of([example], tokenizer, 32, 4))
        assert any(window.start for window in windows)
        for window in windows:
            tokens = tokenizer.convert_ids_to_tokens(window.inputs["input_ids"])
            assert len(tokens) <= 32
            assert tokens[window.start : window.end + 1] == (answer if set(answer) <= set(tokens) else ["[CLS]"])


@pytest.mark.parametrize(
    ("guess", "spans", "scores"),
    [
        ("The old Bridge!", [(3, 13)], (1, 1)),
        ("bridge of stone", [(3, 13)], (0, 0.4)),
        ("bridge of stone", [(3, 13), (7, 16)], (0, 0.8)),
        ("", [(3, 13)], (0, 0)),
        ("", [], (1, 1)),
        ("bridge", [], (0, 0)),
    ],
)
def test_scores(squad, guess, spans, scores):
    assert squad.exact_match_and_f1(guess, squad.Example("?", "an old bridge of stone", spans)) == scores


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_from_windows(squad, tmp_path, encoding):
    context = "Zoë 🚲\r\nmoved to Köln."
    (tmp_path / "file").write_text(document(paragraph(context, "Where?", "Köln")), encoding, newline="\r\n")
    assert squad.read_examples(tmp_path / "file") == [("Where?", context, [(16, 20)])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": [\n}', "not JSON.*line 2"),
        (document({"qas": []}), r"`context`.*data\[0\].paragraphs\[0\]"),
        (document(), "has no questions"),
        (document(paragraph("In Rome.", "?", "Rome", answers=[])), "q1 must have either answers"),
        (
            document(paragraph("In Rome.", "?", "Rome", answers=[{"text": "Rome", "answer_start": 4}])),
            "q1 has 'ome.' at its answer_start, 4, not 'Rome', which first comes at 3",
        ),
    ],
    ids=["syntax", "field", "empty", "no answer", "answer_start"],
)
def test_a_bad_file_is_explained(squad, tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit, match=message):
        squad.read_examples(tmp_path / "file")
