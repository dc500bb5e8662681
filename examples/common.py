"""The data and the small model that the examples share."""

import torch
from torch import nn
from torchvision import transforms as T

import stoker

TRAIN = T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()])
EVALUATE = T.Compose([T.Resize(36), T.CenterCrop(32), T.ToTensor()])
BATCH_SIZE = 4
EPOCHS = 3


def open_parts(folder: str) -> list:
    """The same parts on every rank and in every run, each with its own transform."""
    train, held_out = stoker.split(folder, [0.8, 0.2], seed=0)
    train.transform, held_out.transform = TRAIN, EVALUATE
    return [train, held_out]


def make_model(classes: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 8 * 8, classes)
    )


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
