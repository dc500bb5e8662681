"""The table in docs/ops.md is complete, and each of its cells is true."""

import re

import pytest
import torch
from oracle import as_tensors
from support import MEAN, ROOT, STD, Records, make_jpeg, native_loader, redone_epoch
from timm.data import auto_augment, naflex_transforms, random_erasing
from timm.data import transforms as timm_transforms
from torchvision import transforms as T
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

import stoker
from stoker import ops
from stoker._transforms.plan.steps import is_known

LIBRARIES = {
    "torchvision": [[T], [v2]],
    "v2": [[v2]],
    "v1": [[T]],
    "timm": [[timm_transforms, auto_augment, naflex_transforms, random_erasing]],
    "stoker.ops": [[ops]],
}
CROP = T.CenterCrop((40, 52))
INPUTS = [[CROP], [CROP, T.PILToTensor()], [CROP, T.ToTensor()]]  # the table's three columns
PHOTOS = Records(make_jpeg(64, 48, seed=seed) for seed in range(16))


class WithBoxes(Records):
    def record(self, index):
        boxes = BoundingBoxes([[9.0, 8, 50, 40]], format="XYXY", canvas_size=(48, 64))
        return super().record(index)._replace(target={"boxes": boxes})


FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]

ARGUMENTS = {
    **dict.fromkeys(["RandomResizedCrop", "RandomResizedCropAndInterpolation", "Resize"], (31,)),
    **dict.fromkeys(["CenterCrop", "FiveCrop", "TenCrop", "ResizeKeepRatio"], (30,)),
    **dict.fromkeys(["CenterCropOrPad", "RandomCropOrPad"], (45,)),
    **dict.fromkeys(["ResizeToSequence", "RandomResizedCropToSequence"], (8, 9)),
    **dict.fromkeys(["Pad", "TrimBorder", "GaussianBlur", "RandomPosterize", "Cutout"], (5,)),
    **dict.fromkeys(["RandomRotation", "RandomAffine", "RandomSolarize"], (100,)),
    **dict.fromkeys(["RandomApply", "RandomChoice", "RandomOrder"], (FLIPS,)),
    **dict.fromkeys(["ConvertImageDtype", "ToDtype"], (torch.float16,)),
    "RandomCrop": (36, 4),
    "RandomResize": (20, 70),
    "RandomShortestSize": ([20, 33, 70], 80),
    "ScaleJitter": ((60, 30),),
    "ColorJitter": (0.4, 0.4, 0.4, 0.2),
    "RandomAdjustSharpness": (2,),
    "Normalize": (MEAN, STD),
    "Views": FLIPS,
    "Splits": (2, FLIPS),
    auto_augment.RandAugment: (auto_augment.rand_augment_ops(),),
    auto_augment.AutoAugment: (auto_augment.auto_augment_policy(),),
    auto_augment.AugMixAugment: (auto_augment.augmix_ops(),),
}


def table():
    """Each class, with its three cells."""
    section = (ROOT / "docs/ops.md").read_text().split("\n## ")[1]
    for line in re.findall(r"^\|.*`.*", section, re.MULTILINE):
        library, names, *cells, _ = (cell.strip() for cell in line[1:-1].split("|"))
        for name in re.findall(r"`(\w+)`", names):
            for modules in LIBRARIES[library]:
                yield next(getattr(m, name) for m in modules if hasattr(m, name)), cells


TABLE = dict(table())
EACH_CLASS = pytest.mark.parametrize("kind", TABLE, ids=lambda k: f"{k.__module__}.{k.__name__}")


def example(kind, subclass=None):
    options = {"device": "cpu"} if kind is random_erasing.RandomErasing else {}
    return (subclass or kind)(*ARGUMENTS.get(kind, ARGUMENTS.get(kind.__name__, ())), **options)


def test_every_native_class_is_listed():
    modules = [module for groups in LIBRARIES.values() for group in groups for module in group]
    classes = {kind for m in modules for kind in vars(m).values() if isinstance(kind, type)}
    # The size of ResizeToBucket comes from the batch, so the tests of aspect buckets cover it.
    assert {
        kind for kind in classes if is_known(kind) and kind.__name__ != "ResizeToBucket"
    } == set(TABLE)


@EACH_CLASS
def test_each_cell_is_true(kind):
    for before, cell in zip(INPUTS, TABLE[kind], strict=True):
        steps = [*before, example(kind)]
        if cell == "Python":
            assert f"{kind.__name__}: Python" in stoker.Loader(PHOTOS, transform=steps).explain()
        elif cell:
            check_bound(cell, steps)


def stack_images(samples):
    return torch.stack([as_tensors(image) for image, _ in samples]), None


def check_bound(cell, steps):
    if isinstance(steps[-1], ops.Splits):  # Its batches are joined, which test_views covers.
        loader = native_loader(PHOTOS, steps)
        steps = [*steps[:-1], ops.Views(None, FLIPS)]
        pairs = zip(loader, native_loader(PHOTOS, steps), strict=True)
        assert all(torch.equal(joined, torch.cat(views)) for (joined, _), (views, _) in pairs)
    if isinstance(steps[-1], v2.RandomIoUCrop):
        loader = native_loader(WithBoxes(PHOTOS.images), steps, collate_fn=stack_images)
    else:
        loader = native_loader(PHOTOS, steps)
    pairs = redone_epoch(loader, steps)
    errors = torch.cat([(ours.double() - theirs.double()).flatten() for ours, theirs, _ in pairs])
    if cell == "99% equal":
        assert (errors == 0).double().mean() >= 0.99
    else:
        assert errors.abs().max() <= (0 if cell == "equal" else int(cell.removeprefix("within ")))


@EACH_CLASS
@pytest.mark.parametrize("overridden", [None, "__call__", "forward", "get_params", "transform"])
def test_a_subclass_is_never_translated(kind, overridden):
    members = {overridden: lambda *arguments: arguments[-1]} if overridden else {}
    before = next(steps for steps, cell in zip(INPUTS, TABLE[kind], strict=True) if cell)
    steps = [*before, example(kind, type("Mine", (kind,), members))]
    assert "Mine: Python (a subclass" in stoker.Loader(PHOTOS, transform=steps).explain()
