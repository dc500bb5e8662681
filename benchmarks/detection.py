"""Detection on COCO, beside DataLoader with torchvision v2, albumentations and DALI on the CPU.

The job "ssd" is torchvision's SSD recipe, and "matches" is 800 x 800 with a flip and RetinaNet's
matches. DALI does the first, and is left out if it is not installed.

Usage: python benchmarks/detection.py ANNOTATIONS IMAGES [--job NAME] [--workers N] [--rounds N]
"""

import argparse
import copy
import importlib.util
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import albumentations as A
import cv2
import numpy as np
import torch
from compare import HEADER, report
from recipes import Epochs
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import tv_tensors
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

MEAN_COLOUR = (123, 117, 104)
SSD = {
    "SSD as in the v2 tutorial, after ToImage()": (
        v2.ToImage(),
        v2.RandomPhotometricDistort(p=1),
        v2.RandomZoomOut(fill={tv_tensors.Image: MEAN_COLOUR, "others": 0}),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(p=1),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
    ),
    "SSD as in the references, on PIL images": (
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill=MEAN_COLOUR),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.ConvertBoundingBoxFormat("XYXY"),
        v2.SanitizeBoundingBoxes(),
        v2.ToPureTensor(),
    ),
}


def like_ssd() -> list[Any]:
    """albumentations has no crop by overlap, so its crop only keeps part of every box."""
    return [
        A.ColorJitter(0.125, 0.5, 0.5, 0.05, p=0.5),
        A.ChannelShuffle(),
        A.CropAndPad(percent=(0, 1.5), keep_size=False, fill=MEAN_COLOUR, p=0.5),
        A.BBoxSafeRandomCrop(erosion_rate=0.2, p=6 / 7),
        A.HorizontalFlip(),
        A.ToFloat(),
    ]


def ssd_by_dali(annotations: str, images: str, workers: int) -> Iterable[Any]:
    """Its colour changes are one matrix, and it is spared the copy into torch."""
    from nvidia.dali import fn, pipeline_def, types

    def graph() -> tuple[Any, Any, Any]:
        encoded, boxes, labels = fn.readers.coco(
            file_root=images,
            annotations_file=annotations,
            **dict.fromkeys(("ratio", "ltrb", "skip_empty", "shuffle_after_epoch"), True),
        )
        zoom = 1 + fn.random.coin_flip() * fn.random.uniform(range=[0, 3])
        x, y = fn.random.uniform(range=[0, 1]), fn.random.uniform(range=[0, 1])
        boxes = fn.bbox_paste(boxes, ltrb=True, ratio=zoom, paste_x=x, paste_y=y)
        start, extent, boxes, labels = fn.random_bbox_crop(
            *(boxes, labels),
            aspect_ratio=[0.5, 2],
            thresholds=[0, 0.1, 0.3, 0.5, 0.7, 0.9],
            scaling=[0.3, 1],
            bbox_layout="xyXY",
            num_attempts=40,
        )
        pixels = fn.decoders.image(encoded, adjust_orientation=False)
        spreads = {"brightness": 0.125, "contrast": 0.5, "saturation": 0.5}
        factors = {name: fn.random.uniform(range=[1 - by, 1 + by]) for name, by in spreads.items()}
        pixels = fn.color_twist(pixels, hue=fn.random.uniform(range=[-18, 18]), **factors)
        pixels = fn.slice(
            pixels,
            rel_start=start * zoom - fn.stack(x, y) * (zoom - 1),
            rel_shape=extent * zoom,
            out_of_bounds_policy="pad",
            fill_values=MEAN_COLOUR,
        )
        flips = fn.random.coin_flip()
        pixels = fn.crop_mirror_normalize(pixels, mirror=flips, std=255, dtype=types.FLOAT)
        return pixels, fn.bb_flip(boxes, ltrb=True, horizontal=flips), labels

    pipeline = pipeline_def(graph, batch_size=BATCH_SIZE, num_threads=workers, device_id=None)()

    def epoch() -> Iterator[Any]:
        for _ in range(EPOCH // BATCH_SIZE):
            pixels, *targets = pipeline.run()
            yield pixels, targets

    return Epochs(epoch)


class ForAlbumentations(Dataset[Any]):
    """Reads COCO with OpenCV, as albumentations' docs do."""

    def __init__(self, coco: CocoDetection, steps: list[Any]) -> None:
        self.coco = coco
        boxes = A.BboxParams("pascal_voc", label_fields=["labels"], clip=True)
        self.transform = A.Compose([*steps, A.ToTensorV2()], bbox_params=boxes)

    def __getitem__(self, index: int) -> Any:
        annotations, image_id = self.coco.coco, self.coco.ids[index]
        path = os.path.join(self.coco.root, annotations.imgs[image_id]["file_name"])
        objects = annotations.imgToAnns[image_id]
        corners = np.array([each["bbox"] for each in objects], np.float32)
        corners[:, 2:] += corners[:, :2]
        made = self.transform(
            image=cv2.imread(path, cv2.IMREAD_COLOR_RGB),
            bboxes=corners,
            labels=[each["category_id"] for each in objects],
        )
        boxes = torch.as_tensor(made["bboxes"], dtype=torch.float32)
        return made["image"], {"boxes": boxes, "labels": torch.tensor(made["labels"])}


def zipped(batch: list[Any]) -> Any:
    return tuple(zip(*batch))  # noqa: B905  # This is how torchvision spells it.


def with_matches(samples: list[Any]) -> Any:
    """As a collate_fn, it runs in the workers."""
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    for _, target in samples:
        if "boxes" in target:
            target["matched_idxs"] = matcher(box_iou(target["boxes"], ANCHORS))
        else:
            target["matched_idxs"] = torch.full((len(ANCHORS),), -1)
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def for_v2(coco: CocoDetection, steps: Any, rows: list[int]) -> Any:
    own = copy.copy(coco)
    own.transforms = v2.Compose(steps)
    return Subset(wrap_dataset_for_transforms_v2(own), rows)


def rates_of(loaders: dict[str, Any], rounds: int) -> dict[str, float]:
    with empty_cache():
        return medians({name: partial(steady_rate, each) for name, each in loaders.items()}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("images")
    parser.add_argument("--job", choices=["ssd", "matches"], default="ssd")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": arguments.workers}
    theirs = partial(DataLoader, persistent_workers=True, **options)
    ours = partial(stoker.Loader, **options)
    source = stoker.open(arguments.annotations, images=arguments.images)
    coco = CocoDetection(arguments.images, arguments.annotations)
    # v2's RandomIoUCrop refuses an image without boxes, so torchvision's references drop those.
    usable = [row for row, image_id in enumerate(coco.ids) if coco.coco.imgToAnns[image_id]]
    rows = [usable[i % len(usable)] for i in range(EPOCH)]
    print(HEADER)
    for title, steps in SSD.items() if arguments.job == "ssd" else ():
        wrapped = for_v2(coco, steps, rows)
        loaders = {
            "DataLoader": theirs(wrapped, collate_fn=zipped),
            "ours": ours(wrapped, collate_fn=zipped),
        }
        if not isinstance(steps[0], v2.ToImage):
            loaders["albumentations, with another crop"] = theirs(
                Subset(ForAlbumentations(coco, like_ssd()), rows), collate_fn=zipped
            )
            if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
                loaders["DALI on the CPU, with other colours"] = ssd_by_dali(
                    arguments.annotations, arguments.images, arguments.workers
                )
        rates = rates_of(loaders, arguments.rounds)
        own = rates.pop("ours")
        for peer, rate in rates.items():
            report(title, peer, rate, own)
    for title, steps in WORK.items() if arguments.job == "matches" else ():
        wrapped = for_v2(coco, steps, rows)
        same = [A.Resize(SIDE, SIDE), A.HorizontalFlip(), *[A.ToFloat()] * (title == "float32")]
        loaders = {
            "theirs": theirs(wrapped, collate_fn=with_matches),
            "A": theirs(Subset(ForAlbumentations(coco, same), rows), collate_fn=with_matches),
            "source": ours(Subset(source, rows), transform=steps, sample_hook=MatchAnchors()),
            "wrapped": ours(wrapped, sample_hook=MatchAnchors()),
        }
        rates = rates_of(loaders, arguments.rounds)
        report(f"{title}, stoker.open", "DataLoader", rates["theirs"], rates["source"])
        report(f"{title}, CocoDetection", "DataLoader", rates["theirs"], rates["wrapped"])
        report(f"{title}, CocoDetection", "albumentations", rates["A"], rates["wrapped"])


if __name__ == "__main__":
    main()
