"""Random v2 pipelines on every kind of field. `STOKER_FIELD_PROGRAMS` sets how many there are."""

import os
import random

import numpy as np
import pytest
import torch
from test_fields import boxes, loader_of, mask, samples_of
from test_masks import (
    FILL,
    KINDS,
    TO_FLOATS,
    Files,
    are_equal,
    by_torchvision,
    in_memory,
    share_to_match,
    together,
)
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # from pycocotools

PROGRAMS = int(os.environ.get("STOKER_FIELD_PROGRAMS", 25))
NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ("nearest", "bilinear", "bicubic"))
MORE_KINDS = {
    "boxes": in_memory(lambda size: boxes(size, "XYWH")),
    "bool": in_memory(lambda size: mask(size, 5, dtype=torch.bool)),
    "float64": in_memory(lambda size: mask(size, dtype=torch.float64)),
    "strided": in_memory(lambda size: Mask(mask(size[::-1]).T)),
    "no instances": in_memory(lambda size: mask(size, 0)),
}


def random_step(rng, depth=0):
    pick = rng.choice
    size, smooth = (rng.randint(24, 90), rng.randint(24, 90)), pick([NEAREST, BILINEAR, BICUBIC])
    fill = FILL if depth else pick([0, 7, FILL, {Mask: 3, "others": 0}])
    degrees, centre = pick([30, 180, (180, 180), (0, 0)]), pick([None, None, (9, 20)])
    if depth < 2 and rng.random() < 0.2:
        first, second = random_step(rng, depth + 1), random_step(rng, depth + 1)
        both = v2.Compose([first, second])
        return pick(
            [
                v2.RandomApply([first, second]),
                v2.RandomChoice([first, both]),
                v2.RandomOrder([first, second]),
            ]
        )
    return pick(
        [
            v2.Resize(pick([size, size[0]]), smooth),
            v2.RandomResize(24, 70, smooth),
            v2.RandomShortestSize([24, 50, 61], pick([None, 75]), smooth),
            v2.ScaleJitter((48, 60), (0.5, 2), smooth),
            v2.RandomResizedCrop(size, interpolation=smooth),
            v2.RandomCrop(size, pick([None, 3, (1, 2, 3, 4)]), True, fill),
            v2.CenterCrop(size),
            v2.Pad(pick([2, (1, 4), (2, -1, 0, 4)]), fill),
            v2.RandomZoomOut(fill, (1, 1.6)),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(),
            v2.RandomRotation(degrees, expand=not centre, center=centre, fill=fill),
            v2.RandomAffine(degrees, (0.2, 0.1), (0.6, 1.5), 9, fill=fill, center=centre),
            v2.RandomPerspective(0.5, 0.8, NEAREST, fill),
            v2.RandomPhotometricDistort(),
        ]
    )


def random_steps(rng):
    steps = [random_step(rng) for _ in range(rng.randint(1, 4))]
    for step in (v2.ToImage(), v2.SanitizeBoundingBoxes(), v2.ConvertBoundingBoxFormat("XYXY")):
        if rng.random() < 0.4:
            steps.insert(rng.randint(0, len(steps)), step)
    return steps + rng.choice([[], TO_FLOATS, [*TO_FLOATS, v2.ToPureTensor()]])


def without_canvas(field):
    """After a rotation that expands, v2's boxes may have another canvas than its image."""
    is_coordinates = isinstance(field, BoundingBoxes | KeyPoints)
    return field.as_subclass(torch.Tensor) if is_coordinates else field


@pytest.mark.slow
def test_random_pipelines_equal_v2(tmp_path):
    source, native = Files(tmp_path, together(KINDS | MORE_KINDS), 2), 0
    for seed in range(PROGRAMS):
        steps = random_steps(random.Random(seed))
        loader = loader_of(source, steps, 2, seed=seed, collate_fn=stoker.detection.Collate())
        if ": Python" in loader.explain():
            continue
        native, share = native + 1, share_to_match(steps)
        wanted = by_torchvision(source, loader, steps, 0)
        for (image, ours), (their_image, theirs) in zip(samples_of(loader), wanted, strict=True):
            ours["image"], theirs["image"] = F.to_image(image), F.to_image(their_image)
            for name, field in theirs.items():
                pair = without_canvas(ours[name]), without_canvas(field)
                assert are_equal(*pair, share), (seed, name)
    assert native > 0.6 * PROGRAMS


class Blocks:
    """Each pixel's red level is its label, and the keypoint is in the middle of the label 200."""

    def __len__(self):
        return 8

    def record(self, index):
        labels = np.random.default_rng(index).integers(1, 4, (5, 6), np.uint8) * 50
        labels[2, 3] = 200
        labels = labels.repeat(31, 0).repeat(31, 1)
        target = {
            "mask": Mask(labels),
            "boxes": BoundingBoxes([[93.0, 62, 124, 93]], format="XYXY", canvas_size=labels.shape),
            "point": KeyPoints([[108.0, 77]], canvas_size=labels.shape),
        }
        return stoker.Record(np.dstack([labels] * 3), target)


@pytest.mark.parametrize("start", [[], [v2.ToImage()]], ids=["PIL", "tensor"])
@pytest.mark.parametrize(
    "step",
    [
        v2.RandomIoUCrop(),
        v2.RandomZoomOut(side_range=(1, 1.5)),
        v2.RandomShortestSize([140, 200], interpolation=NEAREST),
        v2.RandomRotation(180, expand=True),
        v2.RandomAffine(40, (0.1, 0.1), (0.8, 1.2), 9),
        v2.RandomPerspective(0.3, 1, NEAREST),
    ],
    ids=lambda step: type(step).__name__,
)
def test_fields_stay_on_the_pixels_that_they_describe(start, step):
    """This needs no trace, so it would notice one that is wrong in the same way as the fields."""
    loader = loader_of(Blocks(), [*start, v2.RandomVerticalFlip(), step], 8)
    for image, target in samples_of(loader):
        assert (image[0] == target["mask"]).double().mean() > 0.95
        (x, y), (left, top, right, bottom) = target["point"][0].long(), target["boxes"][0]
        assert image[0, y, x] == target["mask"][y, x] == 200
        rows, columns = (image[0] == 200).nonzero().T
        assert left - 2 <= columns.min() <= columns.max() <= right + 2
        assert top - 2 <= rows.min() <= rows.max() <= bottom + 2
