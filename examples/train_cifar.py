"""Trains a small network on CIFAR, on a GPU if there is one.

Usage: python examples/train_cifar.py data/cifar10 --download

The data can also be CIFAR-100, or any folder or archive with train/ and test/.
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from stoker.recipes import get_loaders


def make_model(classes: int, width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())

    blocks = [block(3, width), block(width, 2 * width), block(2 * width, 4 * width)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * width * 4 * 4, classes))
    return model.to(memory_format=torch.channels_last)


def train(model: nn.Module, loader, epochs: int):
    """Yields the mean loss of each epoch."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(loader))
    for _ in range(epochs):
        model.train()
        total = 0
        for images, labels in loader:
            loss = cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        yield float(total) / len(loader)


@torch.no_grad()
def accuracy(model: nn.Module, loader) -> float:
    model.eval()
    right = sum((model(images).argmax(1) == labels).sum() for images, labels in loader)
    return int(right) / len(loader.dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--download", action="store_true", help="into a folder cifar10 or cifar100")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--width", type=int, default=16, help="channels in the first layer")
    parser.add_argument("--cutout", type=int, default=0, help="side of the blanked square")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, validation, classes = get_loaders(
        args.data,
        args.batch_size,
        recipe="cifar",
        cutout=args.cutout,
        download=args.download,
        seed=args.seed,
        device=device,
        channels_last=True,
    )
    torch.manual_seed(args.seed)
    model = make_model(classes, args.width).to(device)
    for epoch, loss in enumerate(train(model, training, args.epochs)):
        print(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy(model, validation):.1%}")


if __name__ == "__main__":
    main()
