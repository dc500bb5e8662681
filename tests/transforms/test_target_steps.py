"""The shortcuts for v2's steps on a target, against those steps themselves."""

import pytest
import torch
from PIL import Image
from support import plain
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

from stoker._base.paired import PairedStep
from stoker._transforms.target_steps import TargetStep

STEPS = [
    v2.SanitizeBoundingBoxes(),
    v2.SanitizeBoundingBoxes(2.5, 11.3),
    v2.SanitizeBoundingBoxes(labels_getter=None),
    v2.ConvertBoundingBoxFormat("XYXY"),
    v2.ConvertBoundingBoxFormat("CXCYWH"),
    v2.ToPureTensor(),
]
EXTRAS = [
    lambda count: {"image_id": 7, "area": torch.rand(count)},
    lambda count: {"iscrowd": torch.arange(count), "area": torch.rand(count)},
    lambda count: {"masks": Mask(torch.rand(count, 2, 3)), "semantic": Mask(torch.rand(9, 12))},
    lambda count: {"iscrowd": torch.arange(count), "keypoints": points(count)},
    lambda count: {"nested": [Mask(torch.rand(count, 2, 3))]},
]


def points(count):
    return KeyPoints(torch.rand(count, 3, 2), canvas_size=(9, 12))


def described(target):
    return [
        (name, type(own), getattr(own, "__dict__", None), plain(own))
        for name, own in target.items()
    ]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float64])
def test_a_shortcut_gives_what_v2_gives(step, dtype):
    torch.manual_seed(0)
    image = Image.new("L", (1, 1))
    for extras in EXTRAS:
        for count in 0, 1, 300:
            corners = (torch.randint(-1, 27, (count, 4)) / 2).to(dtype)
            boxes = BoundingBoxes(corners, format="XYXY", canvas_size=(9, 12))
            target = {"boxes": boxes, "labels": torch.arange(count), **extras(count)}
            ours, theirs = (kind(step)((image, target))[1] for kind in (TargetStep, PairedStep))
            assert described(ours) == described(theirs)


def test_labels_of_another_length_are_refused_as_in_v2():
    boxes = BoundingBoxes(torch.zeros(2, 4), format="XYXY", canvas_size=(9, 12))
    with pytest.raises(ValueError, match="must match the number of labels"):
        TargetStep(v2.SanitizeBoundingBoxes())((None, {"boxes": boxes, "labels": torch.ones(3)}))
