"""Trains a small network for semantic segmentation, on a GPU if there is one.

Usage: python examples/train_segmentation.py data --classes 3

The data has a train and a val split, each with images beside masks. Label 255 is ignored.
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker

IGNORED = 255
TO_TENSORS = [
    v2.ToImage(),
    v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


def make_loaders(data: str, size: int, batch_size: int, device: str) -> list[stoker.Loader]:
    augment = [
        v2.RandomResize(size * 3 // 4, size * 2),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(size, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0}),
    ]
    steps = {"train": augment, "val": [v2.Resize((size, size))]}
    return [
        stoker.Loader(
            stoker.open(data, split=split),
            batch_size,
            shuffle=split == "train",
            transform=steps[split] + TO_TENSORS,
            device=device,
        )
        for split in steps
    ]


def make_model(classes: int, width: int) -> nn.Module:
    def block(inputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, width, 3, stride, dilation, dilation, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())

    blocks = [block(3, 2), block(width, 2), block(width, dilation=2), block(width, dilation=4)]
    enlarge = nn.Upsample(scale_factor=4, mode="bilinear")
    return nn.Sequential(*blocks, nn.Conv2d(width, classes, 1), enlarge)


@torch.no_grad()
def mean_iou(model: nn.Module, loader: stoker.Loader, classes: int) -> float:
    model.eval()
    counts = 0
    for images, masks in loader:
        pairs = (masks * classes + model(images).argmax(1))[masks != IGNORED]
        counts += pairs.bincount(minlength=classes**2).view(classes, classes)
    return float((counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).nanmean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--classes", type=int, required=True, help="with the background")
    parser.add_argument("--size", type=int, default=128, help="side of a crop; a multiple of 4")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--width", type=int, default=32, help="channels in each layer")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, validation = make_loaders(args.data, args.size, args.batch_size, device)
    model = make_model(args.classes, args.width).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, args.epochs * len(training))
    for epoch in range(args.epochs):
        model.train()
        for images, masks in training:
            loss = cross_entropy(model(images), masks, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch}: mean IoU {mean_iou(model, validation, args.classes):.1%}")


if __name__ == "__main__":
    main()
