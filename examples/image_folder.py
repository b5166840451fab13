"""Train a small residual network on ROOT/train/CLASS/*.jpg, and evaluate it on ROOT/val/CLASS/*.jpg.

pip install '.[examples]'
covey run --nproc_per_node 2 examples/image_folder.py ROOT --algorithm bytegrad --checkpoints checkpoints
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from covey import cluster

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
UNREADABLE = -100  # As a label. cross_entropy ignores it.


class Block(nn.Module):
    """It halves the image. GroupNorm, unlike BatchNorm, does not depend on how a batch is split among ranks."""

    def __init__(self, inputs, outputs):
        super().__init__()
        first = nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GroupNorm(4, outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, 2)

    def forward(self, images):
        return (self.body(images) + self.shortcut(images)).relu()


def network(classes):
    blocks = Block(3, 16), Block(16, 32), Block(32, 64), Block(64, 128)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


def find_images(folder):
    """Return the image files of each class that has any. Hidden files and folders do not count."""
    classes, strays = {}, []
    for entry in sorted(folder.glob("[!.]*")):
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if path.is_dir() or any(part.startswith(".") for part in path.relative_to(folder).parts):
                continue
            if path != entry and path.suffix.lower() in SUFFIXES:
                classes.setdefault(entry.name, []).append(path)
            else:
                strays.append(path)
    if not classes:
        sys.exit(f"found no images like {folder / 'CLASS' / 'NAME.jpg'}")
    if strays and cluster.get_rank() == 0:
        print(f"files that are not images in a class's folder: {len(strays)}, such as {strays[0]}", file=sys.stderr)
    return classes


def read_image(path, size):
    """The middle square, upright, in RGB from -1 to 1. What is transparent becomes white."""
    with Image.open(path) as stored:
        stored.draft("RGB", (size, size))  # A JPEG decodes faster at a smaller scale.
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Grey in 16 bits, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = ImageOps.fit(image.convert("RGBA"), (size, size))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


class Images(Dataset):
    def __init__(self, files, classes, size):
        self.samples = [(path, label) for label, name in enumerate(classes) for path in files.get(name, [])]
        self.size = size

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        try:
            return read_image(path, self.size), label
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            print(f"skipping {path}: {error}", file=sys.stderr)
            return torch.zeros(3, self.size, self.size), UNREADABLE  # All ranks must still take as many steps.


def train(model, optimizer, loader, device):
    """Return the sum of this rank's losses, and the number of images in it."""
    totals = torch.zeros(2, device=device)
    model.train()
    for images, labels in loader:
        images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images, images.flip(3))
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device), reduction="sum")
        optimizer.zero_grad()
        (loss / len(labels)).backward()
        optimizer.step()
        totals += torch.stack([loss.detach(), (labels != UNREADABLE).sum().to(loss)])
    return totals


@torch.no_grad()
def evaluate(model, loader, device):
    """Return how many of this rank's images were classified correctly, and how many could be read."""
    counts = torch.zeros(2, dtype=torch.int64)
    model.eval()
    for images, labels in loader:
        guesses = model(images.to(device)).argmax(1).cpu()
        counts += torch.stack([(guesses == labels).sum(), (labels != UNREADABLE).sum()])
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    names = cluster.GlobalAlgorithmRegistry.available_algorithms()
    parser.add_argument("--algorithm", choices=names, default=names[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--size", type=int, default=64, help="the side to which images are scaled")
    parser.add_argument("--workers", type=int, default=2, help="processes that read images, on each rank")
    parser.add_argument("--checkpoints", type=Path, help="save each epoch there, and resume from it")
    arguments = parser.parse_args()

    training_files, validation_files = (find_images(arguments.root / part) for part in ("train", "val"))
    classes = list(training_files)
    if unknown := sorted(validation_files.keys() - classes):
        sys.exit(f"{arguments.root / 'train'} has no images of these classes in val: {', '.join(unknown)}")
    training, validation = (Images(files, classes, arguments.size) for files in (training_files, validation_files))

    cluster.init_process_group()
    rank, ranks = cluster.get_rank(), cluster.get_world_size()
    device = cluster.set_local_device()
    torch.manual_seed(0)
    model = network(len(classes)).to(device)
    if arguments.algorithm == "qadam":
        optimizer = cluster.QAdamOptimizer(model.parameters(), lr=arguments.lr)
        algorithm = cluster.QAdamAlgorithm(optimizer)
    else:
        optimizer, algorithm = torch.optim.Adam(model.parameters(), lr=arguments.lr), arguments.algorithm
    first_epoch = cluster.load_checkpoint(arguments.checkpoints, model, optimizer) if arguments.checkpoints else 0
    model = cluster.DistributedDataParallel(model, optimizers=[optimizer], algorithm=algorithm)

    loading = {"batch_size": arguments.batch_size, "num_workers": arguments.workers}
    training_loader = DataLoader(training, sampler=DistributedSampler(training), **loading)
    # DistributedSampler would repeat some images to give all ranks as many.
    validation_loader = DataLoader(validation, sampler=range(rank, len(validation), ranks), **loading)
    for epoch in range(first_epoch, arguments.epochs):
        torch.manual_seed(epoch * ranks + rank)  # So that a resumed run flips the same images.
        training_loader.sampler.set_epoch(epoch)
        if arguments.algorithm == "async":
            model.bagua_algorithm.resume()
        losses = train(model, optimizer, training_loader, device)
        if arguments.algorithm == "async":
            model.bagua_algorithm.abort()

        counts = evaluate(model, validation_loader, device)
        cluster.allreduce_inplace(losses)
        cluster.allreduce_inplace(counts)
        if arguments.checkpoints:
            cluster.save_checkpoint(epoch + 1, arguments.checkpoints, model, optimizer)
        if rank == 0:
            print(f"epoch {epoch + 1} loss {losses[0] / losses[1]:.5f} correct {counts[0]} of {counts[1]}")
    if arguments.algorithm == "async":
        model.bagua_algorithm.abort()  # In case no epoch was left to run.


if __name__ == "__main__":
    main()
