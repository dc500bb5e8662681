"""COCO at 800 x 800 with a flip, boxes and RetinaNet's matches, beside torchvision v2.

Usage: python benchmarks/detection.py ANNOTATIONS IMAGES [--workers N] [--rounds N]
"""

import argparse
from functools import partial
from typing import Any

import torch
from compare import HEADER, report
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou
from torchvision.transforms import v2

import stoker
from stoker._base.host import default_workers
from stoker._cli.timing import empty_cache, medians, steady_rate
from stoker.detection import MatchAnchors, retinanet_anchors

SIDE, BATCH_SIZE, EPOCH = 800, 8, 96
MOVES = (v2.Resize((SIDE, SIDE)), v2.RandomHorizontalFlip(), v2.ToImage())
WORK = {"uint8": MOVES, "float32": (*MOVES, v2.ToDtype(torch.float32, scale=True))}
ANCHORS = retinanet_anchors(SIDE, SIDE)


def with_matches(samples: list[Any]) -> Any:
    """As a collate_fn, it runs in the workers."""
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    for _, target in samples:
        if "boxes" in target:
            target["matched_idxs"] = matcher(box_iou(target["boxes"], ANCHORS))
        else:
            target["matched_idxs"] = torch.full((len(ANCHORS),), -1)
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("images")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": arguments.workers}
    source = stoker.open(arguments.annotations, images=arguments.images)
    coco = CocoDetection(arguments.images, arguments.annotations)
    rows = [i % len(source) for i in range(EPOCH)]
    print(HEADER)
    for title, steps in WORK.items():
        coco.transforms = v2.Compose(steps)
        wrapped = Subset(wrap_dataset_for_transforms_v2(coco), rows)
        loaders = {
            "theirs": DataLoader(
                wrapped, collate_fn=with_matches, persistent_workers=True, **options
            ),
            "source": stoker.Loader(
                Subset(source, rows), transform=steps, sample_hook=MatchAnchors(), **options
            ),
            "wrapped": stoker.Loader(wrapped, sample_hook=MatchAnchors(), **options),
        }
        with empty_cache():
            measurements = {name: partial(steady_rate, each) for name, each in loaders.items()}
            rates = medians(measurements, arguments.rounds)
        report(f"{title}, stoker.open", "DataLoader", rates["theirs"], rates["source"])
        report(f"{title}, CocoDetection", "DataLoader", rates["theirs"], rates["wrapped"])


if __name__ == "__main__":
    main()
