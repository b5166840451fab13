"""examples/image_folder.py, on an untidy folder of dark and light pictures."""

import contextlib
import io
import runpy
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import ExifTags, Image

from covey import cluster
from tests.cluster.ranks import run
from tests.support import ROOT

EXAMPLE = ROOT / "examples/image_folder.py"
KINDS = [("RGB", "jpg"), ("L", "JPEG"), ("P", "png"), ("RGBA", "PNG"), ("CMYK", "JPG")]


def printed_by(runs):
    """The lines of each run, and all warnings."""
    outputs, warnings = [], io.StringIO()
    for words in runs:
        sys.argv[1:] = map(str, ["--size", 16, "--batch-size", 4, "--workers", 0, *words])
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(warnings):
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        outputs.append(output.getvalue().splitlines())
        cluster.barrier()
        dist.destroy_process_group()
    return outputs, warnings.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """val has 11 files, of which one is broken, and the first is in the wrong class: padding would repeat it."""
    root, generator = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)

    def draw(name, brightness, mode="RGB"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(brightness, brightness + 80, (20, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(root / name)

    for part, name, count in [("train", "dark", 15), ("train", "light", 15), ("val", "dark", 4), ("val", "light", 5)]:
        for number in range(count):
            mode, suffix = KINDS[number % len(KINDS)]
            draw(f"{part}/{name}/{number + 1}.{suffix}", 0 if name == "dark" else 170, mode)
    draw("val/dark/0.png", 170)
    draw("val/.thumbnails/1.png", 0)
    for stray in ["train/labels.csv", "train/dark/Thumbs.db", "val/dark/._1.jpg", "train/light/empty.jpg"]:
        (root / stray).touch()
    (root / "val/light/cut.png").write_bytes((root / "val/dark/0.png").read_bytes()[:200])
    return root


@pytest.mark.parametrize("algorithm", cluster.GlobalAlgorithmRegistry.available_algorithms())
def test_it_learns_and_counts_each_readable_image_once(root, algorithm):
    runs = [[root, "--epochs", 4, "--algorithm", algorithm]]
    ([lines], warnings), (_, more) = run(2, printed_by, starts=False, runs=runs)
    assert lines[-1].endswith("correct 9 of 10")
    assert f"not images in a class's folder: 2, such as {root / 'train/dark/Thumbs.db'}" in warnings
    skipped = {line.split(":")[0] for line in (warnings + more).splitlines() if line.startswith("skipping")}
    assert skipped == {f"skipping {root / name}" for name in ["train/light/empty.jpg", "val/light/cut.png"]}


def test_a_resumed_run_equals_an_unbroken_one(root, tmp_path):
    saving = [root, "--checkpoints", tmp_path, "--epochs"]
    runs = [[root, "--epochs", 2], [*saving, 1], [*saving, 2]]
    (unbroken, first, resumed), _ = run(2, printed_by, starts=False, runs=runs)[0]
    assert [first, resumed] == [unbroken[:1], unbroken[1:]]


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("I;16", (5, 3), 0x4000), (64, 64, 64)),
        (Image.new("LA", (5, 3), (0, 0)), (255, 255, 255)),
        (Image.new("RGBA", (5, 3), (255, 0, 0, 128)), (255, 127, 127)),
        (Image.new("RGB", (5, 3), (0, 102, 204)).convert("P"), (0, 102, 204)),
    ],
    ids=["16 bits", "transparent", "translucent", "palette"],
)
def test_colours(tmp_path, image, expected):
    image.save(tmp_path / "image.png")
    pixels = (runpy.run_path(str(EXAMPLE))["read_image"](tmp_path / "image.png", 2) + 1) * 127.5
    torch.testing.assert_close(pixels, torch.tensor(expected).float().view(3, 1, 1).expand(3, 2, 2), atol=1, rtol=0)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # Upside down.
    Image.fromarray(np.array([[255, 255], [0, 0]], np.uint8)).save(tmp_path / "image.png", exif=exif)
    assert runpy.run_path(str(EXAMPLE))["read_image"](tmp_path / "image.png", 2)[0].tolist() == [[-1, -1], [1, 1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [(["train/a/1.jpg", "val/1.jpg"], "no images like .*val/CLASS"), (["train/a/1.jpg", "val/b/1.jpg"], "in val: b")],
)
def test_a_wrong_layout_is_named(tmp_path, monkeypatch, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(sys, "argv", ["image_folder.py", str(tmp_path)])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
