"""Train a small classifier with any algorithm, on the files of MNIST or Fashion-MNIST.

apt install dataset-fashion-mnist
covey run --nproc_per_node 2 examples/mnist.py --algorithm bytegrad --experts 2 --checkpoints checkpoints
"""

import argparse
import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from covey import cluster


class Classifier(nn.Module):
    def __init__(self, local_experts):
        super().__init__()
        convolution = nn.Conv2d(1, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU()
        self.features = nn.Sequential(*convolution, nn.Flatten(), nn.Linear(8 * 14 * 14, 64), nn.ReLU())
        self.mixture = cluster.MoE(64, nn.Linear(64, 64), local_experts, capacity_factor=2) if local_experts else None
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        hidden, balancing_loss = self.features(images), 0.0
        if self.mixture:
            change, balancing_loss, _ = self.mixture(hidden)
            hidden = hidden + change
        return self.head(hidden), balancing_loss


def read(folder, part, limit):
    def values(kind, header_bytes):
        data = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header_bytes:]), dtype=torch.uint8)

    return values("images-idx3", 16).view(-1, 1, 28, 28)[:limit] / 255, values("labels-idx1", 8)[:limit].long()


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    names = cluster.GlobalAlgorithmRegistry.available_algorithms()
    parser.add_argument("--algorithm", choices=names, default=names[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--experts", type=int, default=0, help="on each rank")
    parser.add_argument("--checkpoints", type=Path, help="save each epoch there, and resume from it")
    arguments = parser.parse_args(words)

    cluster.init_process_group()
    device = cluster.set_local_device()
    torch.manual_seed(0)
    model = cluster.SyncBatchNorm.convert_sync_batchnorm(Classifier(arguments.experts)).to(device)
    if arguments.algorithm == "qadam":
        optimizer = cluster.QAdamOptimizer(model.parameters(), lr=0.002, warmup_steps=50)
        algorithm = cluster.QAdamAlgorithm(optimizer)
    else:
        optimizer, algorithm = torch.optim.Adam(model.parameters(), lr=0.002), arguments.algorithm
    first_epoch = cluster.load_checkpoint(arguments.checkpoints, model, optimizer) if arguments.checkpoints else 0
    model = cluster.with_bagua(model, [cluster.fuse_optimizer(optimizer)], algorithm)

    training = TensorDataset(*read(arguments.data, "train", arguments.limit))
    test_images, test_labels = (tensor.to(device) for tensor in read(arguments.data, "t10k", arguments.limit))
    loader = DataLoader(training, batch_size=32, sampler=DistributedSampler(training))
    for epoch in range(first_epoch, arguments.epochs):
        loader.sampler.set_epoch(epoch)
        model.train()
        if arguments.algorithm == "async":
            model.bagua_algorithm.resume()
        for images, labels in loader:
            logits, balancing_loss = model(images.to(device))
            optimizer.zero_grad()
            (nn.functional.cross_entropy(logits, labels.to(device)) + 0.01 * balancing_loss).backward()
            optimizer.fuse_step()
        if arguments.algorithm == "async":
            model.bagua_algorithm.abort()

        with torch.no_grad():
            accuracy = (model.eval()(test_images)[0].argmax(1) == test_labels).float().mean()
        if arguments.checkpoints:
            cluster.save_checkpoint(epoch + 1, arguments.checkpoints, model, optimizer)
        if cluster.get_rank() == 0:
            print(f"epoch {epoch + 1} accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
