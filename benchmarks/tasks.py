"""The two models that the training benchmark teaches, with their data."""

import gzip
from pathlib import Path

import torch
from torch import nn

from covey.cli.demo.corpus import load_corpus
from covey.cli.demo.model import ByteTransformer, windows_of

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # From Debian's dataset-fashion-mnist.


class Language:
    """The demo's transformer, on Python's help topics."""

    batch_size = 64  # Of all peers together.

    def __init__(self):
        self._corpus = load_corpus(None)
        self._windows = windows_of(self._corpus.training)

    def new_model(self):
        return ByteTransformer()

    def loss(self, model, size, generator):
        return model.loss(self._windows[torch.randint(len(self._windows), (size,), generator=generator)])

    def held_out_loss(self, model):
        return model.held_out_loss(self._corpus.held_out)

    def is_hidden_matrix(self, name, weight):
        return name.startswith("blocks.") and weight.dim() == 2


class Images:
    """A small convolutional net, on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

    batch_size = 64

    def __init__(self, hidden=128):
        self._training, self._held_out, self._hidden = read_images("train"), read_images("t10k"), hidden

    def new_model(self):
        convolutions = nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
        head = nn.Linear(784, self._hidden), nn.ReLU(), nn.Linear(self._hidden, 10)
        return nn.Sequential(*convolutions, nn.Flatten(), *head)

    def loss(self, model, size, generator):
        images, labels = self._training
        chosen = torch.randint(len(images), (size,), generator=generator)
        return _cross_entropy(model, images[chosen], labels[chosen])

    @torch.no_grad()
    def held_out_loss(self, model):
        return _cross_entropy(model, *self._held_out).item()

    @torch.no_grad()
    def held_out_accuracy(self, model):
        images, labels = self._held_out
        return (_logits(model, images).argmax(1) == labels).float().mean().item()

    def is_hidden_matrix(self, name, weight):
        return name == "5.weight"


TASKS = {"language": Language, "images": Images}


def read_images(part):
    def values(kind, header_bytes):
        data = gzip.decompress((FASHION_MNIST / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header_bytes:]), dtype=torch.uint8)

    return values("images-idx3", 16).view(-1, 1, 28, 28), values("labels-idx1", 8).long()


def _logits(model, images):
    return model((images - 73.0) / 90)


def _cross_entropy(model, images, labels):
    return nn.functional.cross_entropy(_logits(model, images), labels)
