"""A small COCO dataset, and transforms for it."""

import json

import numpy as np
import torch
from support import make_jpeg
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

TO_FLOATS = (v2.ToImage(), v2.ToDtype(torch.float32, scale=True))
SQUARE = (v2.Resize((48, 48)), v2.RandomHorizontalFlip())
KEYS = ("boxes", "labels", "image_id")


def annotation(number, image, box):
    x, y, w, h = box
    return {
        "id": number,
        "image_id": image,
        "category_id": (3, 18, 90)[number % 3],
        "bbox": box,
        "area": w * h,
        "iscrowd": int(number % 5 == 4),
        "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
        "keypoints": [x, y, 2, x + w / 2, y + h / 2, 1],
    }


def write_coco(root, count=9, **saving):
    rng, images, notes = np.random.default_rng(0), [], []
    (root / "images").mkdir(exist_ok=True)
    for i in range(count):
        width, height = 64 + 7 * i, 90 - 5 * i
        (root / "images" / f"{i}.jpg").write_bytes(make_jpeg(width, height, seed=i, **saving))
        images.append({"id": 50 - i, "file_name": f"{i}.jpg", "width": width, "height": height})
        for _ in range(i % 4):
            corner = rng.uniform(0, 0.6, 2) * (width, height)
            sides = rng.uniform(0.1, 0.4, 2) * (width, height)
            notes.append(annotation(len(notes), 50 - i, [*corner.round(2), *sides.round(2)]))
    names = [{"id": i, "name": name} for i, name in ((90, "brush"), (3, "car"), (18, "dog"))]
    path = root / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": notes, "categories": names}))
    return path


def wrapped(path, transforms=None, keys=KEYS, images="images"):
    data = CocoDetection(path.parent / images, path, transforms=transforms)
    return wrap_dataset_for_transforms_v2(data, target_keys=keys)
