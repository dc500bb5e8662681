"""torchvision's VOCSegmentation and Cityscapes, against DataLoader over the same objects."""

import os

import pytest
import torch
from annotated_data import write_cityscapes, write_voc
from PIL import Image
from support import plain
from torch.utils.data import DataLoader
from torchvision import datasets, tv_tensors
from torchvision.datasets import wrap_dataset_for_transforms_v2 as wrapped
from torchvision.transforms import v2

import stoker

STEPS = v2.Compose(
    [
        v2.Resize(24),
        v2.RandomHorizontalFlip(1),
        v2.Pad(3, fill={tv_tensors.Mask: 255, "others": 0}),
        v2.CenterCrop(28),
        v2.ToImage(),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
    ]
)


@pytest.fixture
def root(tmp_path):
    write_voc(tmp_path)
    return write_cityscapes(tmp_path)


def voc(root, kind=datasets.VOCSegmentation, **options):
    return kind(root, image_set="trainval", **options)


def cityscapes(root, target_type="semantic", **options):
    return datasets.Cityscapes(root, target_type=target_type, **options)


@pytest.mark.parametrize("make", [voc, cityscapes])
def test_batches_are_native_and_dataloaders(root, make):
    dataset = wrapped(make(root, transforms=STEPS))
    expected = plain(list(DataLoader(dataset, 2)))
    for loader in (
        stoker.Loader(dataset, 2),
        stoker.Loader(wrapped(make(root)), 2, transform=STEPS),
    ):
        assert "Python" not in loader.explain()
        assert plain(list(loader)) == expected


class Relabelled(datasets.VOCSegmentation):
    def __getitem__(self, index):
        image, mask = super().__getitem__(index)
        return image, mask.point(lambda label: label // 2)


def in_colour(dataset):
    for path in dataset.masks:
        Image.open(path).convert("RGB").save(path)
    return dataset


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda root: voc(root, transforms=STEPS.transforms[0]), "wrap_dataset_for_transforms_v2"),
        (lambda root: wrapped(voc(root, Relabelled, transforms=STEPS)), "its own __getitem__"),
        (lambda root: wrapped(voc(root, transform=STEPS.transforms[0])), "pass it as transforms="),
        (lambda root: wrapped(in_colour(voc(root, transforms=STEPS))), "mode RGB"),
        (lambda root: wrapped(cityscapes(root, ["semantic"] * 2)), "target_type='semantic'"),
    ],
)
def test_any_other_form_runs_as_it_is(root, make, reason):
    dataset = make(root)
    loader = stoker.Loader(dataset, 2, collate_fn=list, num_workers=0)
    assert reason in loader.explain()
    assert plain(list(loader)) == plain(list(DataLoader(dataset, 2, collate_fn=list)))


def test_a_missing_mask_names_both_files(root):
    dataset = wrapped(voc(root, transforms=STEPS))
    os.remove(dataset.masks[0])
    with pytest.raises(stoker.DataError, match=r"JPEGImages/2008_000003.*Class/2008_000003\.png"):
        list(stoker.Loader(dataset, 2))
    with pytest.warns(UserWarning, match="is skipped"):
        assert sum(len(masks) for _, masks in stoker.Loader(dataset, 2, on_error="skip")) == 4
