"""Segmentation on COCO, beside DataLoader with torchvision v2, albumentations and DALI on the CPU.

The jobs are those of torchvision's references: semantic masks in PNG files, which are first painted
from the annotations, and large-scale jitter with instance masks. DALI is left out if it is not
installed, and from the second job, since it cannot make a mask for each object.

Usage: python benchmarks/segmentation.py ANNOTATIONS IMAGES [--workers N] [--rounds N]
"""

import argparse
import copy
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
import torch
from compare import HEADER, report
from detection import rates_of, zipped
from PIL import Image
from recipes import Epochs
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import stoker
from stoker._base.host import default_workers

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHORTEST, LONGEST, CROP, IGNORED = 260, 1040, 480, 255
SEMANTIC = (
    v2.RandomResize(SHORTEST, LONGEST),
    v2.RandomHorizontalFlip(),
    v2.RandomCrop(CROP, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0}),
    v2.ToImage(),
    v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
    v2.Normalize(MEAN, STD),
)
SEMANTIC_BATCH, SEMANTIC_EPOCH = 8, 192

SIDE, SCALES = 1024, (0.1, 2.0)
JITTER = (
    v2.ScaleJitter((SIDE, SIDE), SCALES),
    v2.RandomCrop(SIDE, pad_if_needed=True),
    v2.RandomHorizontalFlip(),
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.SanitizeBoundingBoxes(),
    v2.ToPureTensor(),
)
JITTER_BATCH, JITTER_EPOCH = 2, 48

Pairs = list[tuple[str, str]]


def write_pairs(coco: CocoDetection, rows: list[int], root: Path) -> Pairs:
    """Writes `images` and `masks`. The masks are grey, since the others would apply a palette."""
    (root / "images").mkdir()
    (root / "masks").mkdir()
    pairs = []
    for number, row in enumerate(rows):
        image_id = coco.ids[row]
        objects, about = coco.coco.imgToAnns[image_id], coco.coco.imgs[image_id]
        labels = np.zeros((about["height"], about["width"]), np.uint8)
        for each in objects:
            labels[coco.coco.annToMask(each) > 0] = each["category_id"]
        pairs.append((f"{root}/images/{number}.jpg", f"{root}/masks/{number}.png"))
        shutil.copy(os.path.join(coco.root, about["file_name"]), pairs[-1][0])
        Image.fromarray(labels).save(pairs[-1][1])
    return pairs


class SemanticForV2(Dataset[Any]):
    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.transform = pairs, v2.Compose(SEMANTIC)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Any:
        image, mask = map(Image.open, self.pairs[index])
        return self.transform(image.convert("RGB"), tv_tensors.Mask(np.array(mask)))


class SemanticForAlbumentations(Dataset[Any]):
    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.transform = A.Compose(
            [
                A.SmallestMaxSize(list(range(SHORTEST, LONGEST, 20))),
                A.HorizontalFlip(),
                A.RandomCrop(CROP, CROP, pad_if_needed=True, fill_mask=IGNORED),
                A.Normalize(MEAN, STD),
                A.ToTensorV2(),
            ]
        )

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Any:
        image, mask = self.pairs[index]
        made = self.transform(
            image=cv2.imread(image, cv2.IMREAD_COLOR_RGB),
            mask=cv2.imread(mask, cv2.IMREAD_GRAYSCALE),
        )
        return made["image"], made["mask"].long()


def semantic_by_dali(pairs: Pairs, workers: int) -> Iterable[Any]:
    """It resizes only the window of the crop, and is spared the copy into torch tensors."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali import math as dali_math

    def graph() -> tuple[Any, Any]:
        images, masks = (
            fn.readers.file(files=list(files), shuffle_after_epoch=True)[0]
            for files in zip(*pairs, strict=True)
        )
        shape = fn.peek_image_shape(images, dtype=types.FLOAT)[:2]
        scale = fn.random.uniform(range=[SHORTEST, LONGEST]) / dali_math.min(shape[0], shape[1])
        size = dali_math.min(dali_math.floor(shape * scale), CROP)
        start = fn.random.uniform(range=[0, 1], shape=[2]) * dali_math.max(shape - size / scale, 0)
        window = {"size": size, "roi_start": start, "roi_end": start + size / scale}
        finish = {"crop": [CROP, CROP], "out_of_bounds_policy": "pad"}
        finish["mirror"] = fn.random.coin_flip()
        images = fn.resize(fn.decoders.image(images), **window)
        masks = fn.decoders.image(masks, output_type=types.GRAY)
        masks = fn.resize(masks, interp_type=types.INTERP_NN, antialias=False, **window)
        masks = fn.crop_mirror_normalize(masks, fill_values=IGNORED, dtype=types.UINT8, **finish)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        images = fn.crop_mirror_normalize(images, mean=mean, std=std, **finish)
        return images, fn.cast(masks, dtype=types.INT64)

    pipeline = pipeline_def(graph, batch_size=SEMANTIC_BATCH, num_threads=workers, device_id=None)()

    def epoch() -> Iterator[Any]:
        for _ in range(len(pairs) // SEMANTIC_BATCH):
            yield pipeline.run()

    return Epochs(epoch)


class JitterForAlbumentations(Dataset[Any]):
    def __init__(self, coco: CocoDetection) -> None:
        self.coco = coco
        steps = [
            A.LongestMaxSize([round(SIDE * scale) for scale in np.linspace(*SCALES, 39)]),
            A.RandomCrop(SIDE, SIDE, pad_if_needed=True),
            A.HorizontalFlip(),
            A.ToFloat(),
            A.ToTensorV2(),
        ]
        boxes = A.BboxParams("coco", label_fields=["rows"], clip=True)
        self.transform = A.Compose(steps, bbox_params=boxes)

    def __getitem__(self, index: int) -> Any:
        annotations, image_id = self.coco.coco, self.coco.ids[index]
        path = os.path.join(self.coco.root, annotations.imgs[image_id]["file_name"])
        objects = annotations.imgToAnns[image_id]
        made = self.transform(
            image=cv2.imread(path, cv2.IMREAD_COLOR_RGB),
            masks=np.stack([annotations.annToMask(each) for each in objects]),
            bboxes=np.array([each["bbox"] for each in objects], np.float32),
            rows=list(range(len(objects))),
        )
        kept = list(map(int, made["rows"]))
        return made["image"], {
            "boxes": torch.as_tensor(made["bboxes"], dtype=torch.float32),
            "masks": made["masks"][kept],
            "labels": torch.tensor([objects[row]["category_id"] for row in kept]),
        }


def usable_rows(coco: CocoDetection, count: int) -> list[int]:
    """torchvision's references drop the images that have no objects."""
    usable = [row for row, image_id in enumerate(coco.ids) if coco.coco.imgToAnns[image_id]]
    return [usable[i % len(usable)] for i in range(count)]


def compare_semantic(coco: CocoDetection, workers: int, rounds: int) -> None:
    options = {"batch_size": SEMANTIC_BATCH, "shuffle": True, "num_workers": workers}
    theirs = partial(DataLoader, persistent_workers=True, **options)
    with tempfile.TemporaryDirectory() as folder:
        pairs = write_pairs(coco, usable_rows(coco, SEMANTIC_EPOCH), Path(folder))
        loaders = {
            "DataLoader": theirs(SemanticForV2(pairs)),
            "albumentations": theirs(SemanticForAlbumentations(pairs)),
            "ours": stoker.Loader(stoker.open(folder), transform=SEMANTIC, **options),
        }
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
            loaders["DALI on the CPU"] = semantic_by_dali(pairs, workers)
        rates = rates_of(loaders, rounds)
    ours = rates.pop("ours")
    title = "JPEG with PNG mask: random resize, flip, padded crop to 480, normalise"
    for peer, rate in rates.items():
        report(title, peer, rate, ours)


def compare_jitter(coco: CocoDetection, source: Any, workers: int, rounds: int) -> None:
    options = {"batch_size": JITTER_BATCH, "shuffle": True, "num_workers": workers}
    theirs = partial(DataLoader, persistent_workers=True, collate_fn=zipped, **options)
    own, rows = copy.copy(coco), usable_rows(coco, JITTER_EPOCH)
    own.transforms = v2.Compose(JITTER)
    wrapped = Subset(wrap_dataset_for_transforms_v2(own, ("boxes", "masks", "labels")), rows)
    loaders = {
        "theirs": theirs(wrapped),
        "A": theirs(Subset(JitterForAlbumentations(coco), rows)),
        "wrapped": stoker.Loader(wrapped, collate_fn=zipped, **options),
        "source": stoker.Loader(Subset(source, rows), transform=JITTER, **options),
    }
    rates, title = rates_of(loaders, rounds), "Large-scale jitter with instance masks"
    report(f"{title}, stoker.open", "DataLoader", rates["theirs"], rates["source"])
    report(f"{title}, CocoDetection", "DataLoader", rates["theirs"], rates["wrapped"])
    report(f"{title}, CocoDetection", "albumentations", rates["A"], rates["wrapped"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("images")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    coco = CocoDetection(arguments.images, arguments.annotations)
    source = stoker.open(arguments.annotations, images=arguments.images, masks=True)
    print(HEADER)
    compare_semantic(coco, arguments.workers, arguments.rounds)
    compare_jitter(coco, source, arguments.workers, arguments.rounds)


if __name__ == "__main__":
    main()
