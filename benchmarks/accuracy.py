"""The accuracy of the CIFAR example's model under stoker and under DataLoader, over several seeds.

Both get the same files, ops and first weights. Only the order and the random draws differ.

Usage: python benchmarks/accuracy.py CIFAR.zip [--seeds N] [--epochs N]

The archive has train/ and test/, each with class folders.
"""

import argparse
import runpy
import statistics
import tempfile
import zipfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose

from stoker.recipes import get_loaders, preset

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/train_cifar.py"))
BATCH_SIZE = 64
WIDTH = 16


def with_stoker(root: str, seed: int) -> tuple:
    return get_loaders(root, BATCH_SIZE, recipe="cifar", seed=seed, num_workers=0)


def with_dataloader(root: str, seed: int) -> tuple:
    """It draws from torch's global generator, which `final_accuracy` seeds."""
    train = ImageFolder(f"{root}/train", Compose(preset("cifar")))
    test = ImageFolder(f"{root}/test", Compose(preset("cifar", training=False)))
    loaders = DataLoader(train, BATCH_SIZE, shuffle=True), DataLoader(test, BATCH_SIZE)
    return *loaders, len(train.classes)


def final_accuracy(loaders: tuple, seed: int, epochs: int) -> float:
    train, test, classes = loaders
    torch.manual_seed(seed)
    model = EXAMPLE["make_model"](classes, WIDTH)
    for _ in EXAMPLE["train"](model, train, epochs):
        pass
    return 100 * EXAMPLE["accuracy"](model, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive")
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 100), metavar="N")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    print(f"{'loader':<12}{'mean':>6}{'std':>6}  accuracy for each seed, in percent")
    with tempfile.TemporaryDirectory() as root, zipfile.ZipFile(args.archive) as archive:
        archive.extractall(root)
        for name, make in {"stoker": with_stoker, "DataLoader": with_dataloader}.items():
            scores = [final_accuracy(make(root, s), s, args.epochs) for s in range(args.seeds)]
            mean, spread = statistics.mean(scores), statistics.stdev(scores)
            each = " ".join(f"{score:.1f}" for score in scores)
            print(f"{name:<12}{mean:6.1f}{spread:6.1f}  {each}", flush=True)


if __name__ == "__main__":
    main()
