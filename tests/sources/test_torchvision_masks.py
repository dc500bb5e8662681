"""torchvision's VOCSegmentation and Cityscapes, against DataLoader over the same objects."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from annotated_data import write_cityscapes, write_voc
from PIL import Image
from support import Calling, plain
from torch.utils.data import DataLoader
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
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
        stoker.Loader(make(root), 2, transform=STEPS),
    ):
        assert "Python" not in loader.explain()
        assert plain(list(loader)) == expected


def as_in_older_pillow(dataset):
    """torchvision's wrapper cannot compare the uint16 that Pillow now makes of 16-bit ids."""

    def sample(index):
        image, masks = dataset._dataset[index]
        widened = [own.convert("I") if own.mode == "I;16" else own for own in as_tuple(masks)]
        target = tuple(widened) if len(widened) > 1 else widened[0]
        return dataset.transforms(*dataset._wrapper(index, (image, target)))

    return Calling(len(dataset), sample)


def as_tuple(target):
    return target if isinstance(target, tuple) else (target,)


ZERO_FILL = [v2.Resize(24), v2.Pad(2), v2.CenterCrop((26, 9)), v2.ToImage()]
IN_PYTHON = [v2.Lambda(lambda mask: mask, tv_tensors.Mask)]


@pytest.mark.parametrize("types", ["instance", ["semantic", "instance"]])
@pytest.mark.parametrize(
    "steps", [ZERO_FILL, [*ZERO_FILL, STEPS.transforms[-1]], STEPS.transforms, IN_PYTHON]
)
def test_instances_are_those_of_the_wrapper(root, types, steps):
    dataset = wrapped(cityscapes(root, types, transforms=v2.Compose(steps)))
    loader = stoker.Loader(dataset, 2, collate_fn=list)
    assert ("Python" in loader.explain()) == (steps is IN_PYTHON)
    expected = list(DataLoader(as_in_older_pillow(dataset), 2, collate_fn=list))
    assert plain(list(loader)) == plain(expected)
    assert as_tuple(expected[0][0][1])[-1]["labels"].tolist() == [0, 7, 8, 24, 26, 33]


def test_instances_are_batched_as_a_list(root):
    dataset = wrapped(datasets.Cityscapes(root, transforms=v2.Compose(ZERO_FILL)))
    images, targets = next(iter(stoker.Loader(dataset, 2)))
    assert images.shape == (2, 3, 26, 9)
    expected = as_in_older_pillow(dataset)
    assert plain(targets) == plain([expected[0][1], expected[1][1]])


def with_one_grey_mask(root, **options):
    dataset = voc(root, **options)
    Image.open(dataset.masks[1]).convert("L").save(dataset.masks[1])
    return dataset


def with_two_masks(root, **options):
    return cityscapes(root, ["semantic", "color"], **options)


GEOMETRY = [
    v2.Resize((37, 41), v2.InterpolationMode.BICUBIC),
    v2.RandomHorizontalFlip(1),
    v2.Pad(3, fill=255),
    v2.RandomRotation((20, 20), v2.InterpolationMode.BILINEAR, fill=7),
    v2.Pad(2, padding_mode="reflect"),
    v2.CenterCrop(50),
]


@pytest.mark.parametrize("make", [voc, cityscapes, with_one_grey_mask, with_two_masks])
@pytest.mark.parametrize("last", [v2.ToImage(), v2.PILToTensor(), v2.Identity()])
def test_joint_steps_treat_unwrapped_masks_as_images(root, make, last):
    dataset = make(root, transforms=v2.Compose([*GEOMETRY, last]))
    collate = list if isinstance(last, v2.Identity) else None
    loader = stoker.Loader(dataset, 2, collate_fn=collate)
    assert "Python" not in loader.explain()
    batches, expected = list(loader), list(DataLoader(dataset, 2, collate_fn=collate))
    assert plain(batches) == plain(expected)
    if collate and make is voc:
        assert batches[0][0][1].getpalette() == expected[0][0][1].getpalette()


def test_an_unwrapped_mask_gets_the_draws_of_its_image(root):
    steps = [v2.RandomResizedCrop(20, interpolation=0), v2.RandomHorizontalFlip(), v2.ToImage()]
    dataset = voc(root, transforms=v2.Compose(steps))
    for image, mask in zip(dataset.images, dataset.masks, strict=True):
        Image.fromarray(np.asarray(Image.open(mask))).save(image, "PNG")
    images, masks = next(iter(stoker.Loader(dataset, 5)))
    assert torch.equal(images[:, :1], masks)


ON_IMAGE = v1.Compose([v1.Resize((20, 24)), v1.ToTensor(), v1.Normalize([0.5], [0.25])])
ON_MASK = v1.Compose([v1.Resize((20, 24), v1.InterpolationMode.NEAREST), v1.PILToTensor()])


def on_each(target):
    return [own if isinstance(own, dict) else np.asarray(own, np.int32) for own in target]


@pytest.mark.parametrize(
    ("make", "on_mask"),
    [
        (voc, ON_MASK),
        (cityscapes, ON_MASK),
        (datasets.Cityscapes, lambda mask: np.asarray(mask, np.int32)),
        (partial(cityscapes, target_type=["instance", "color", "polygon"]), on_each),
    ],
)
def test_separate_steps_leave_the_masks_to_target_transform(root, make, on_mask):
    steps = {"transform": ON_IMAGE, "target_transform": on_mask}
    expected = plain(list(DataLoader(make(root, **steps), 2)))
    for loader in (stoker.Loader(make(root, **steps), 2), stoker.Loader(make(root), 2, **steps)):
        assert "Resize: native" in loader.explain()
        assert plain(list(loader)) == expected


def test_a_target_transform_may_leave_a_pil_image(root):
    dataset = voc(root, transform=ON_IMAGE, target_transform=ON_MASK.transforms[0])
    expected = DataLoader(voc(root, transform=ON_IMAGE, target_transform=ON_MASK), 2)
    assert plain(list(stoker.Loader(dataset, 2))) == plain(list(expected))


def test_the_loaders_steps_leave_masks_that_the_dataset_has_moved(root):
    dataset, scale = voc(root, transforms=v2.CenterCrop(20)), v2.ToDtype(torch.float32, True)
    _, masks = next(iter(stoker.Loader(dataset, 2, transform=[v2.ToImage(), scale])))
    assert masks.unique().tolist() == [0, 12, 15, 255]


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
        (lambda root: voc(root, transforms=lambda *pair: pair), "none of v2's own steps"),
        (lambda root: voc(root, transform=lambda image: image), "tied to its target_transform"),
        (lambda root: cityscapes(root, "instance", transforms=v2.CenterCrop(9)), "no 8-bit"),
        (lambda root: wrapped(voc(root, Relabelled, transforms=STEPS)), "its own __getitem__"),
        (lambda root: wrapped(voc(root, transform=STEPS.transforms[0])), "pass it as transforms="),
        (lambda root: wrapped(in_colour(voc(root, transforms=STEPS))), "mode RGB"),
    ],
)
def test_any_other_form_runs_as_it_is(root, make, reason):
    dataset = make(root)
    loader = stoker.Loader(dataset, 2, collate_fn=list, num_workers=0)
    assert reason in loader.explain()
    assert plain(list(loader)) == plain(list(DataLoader(dataset, 2, collate_fn=list)))


@pytest.mark.parametrize(
    "make",
    [
        lambda root: wrapped(voc(root, transforms=STEPS)),
        lambda root: voc(root, transforms=v2.CenterCrop(20)),
        lambda root: voc(root, transform=ON_IMAGE, target_transform=ON_MASK),
    ],
)
def test_a_missing_mask_names_both_files(root, make):
    dataset = make(root)
    os.remove(dataset.masks[0])
    with pytest.raises(stoker.DataError) as caught:
        list(stoker.Loader(dataset, 2))
    assert dataset.images[0] in str(caught.value)
    assert dataset.masks[0] in str(caught.value)
    with pytest.warns(UserWarning, match="is skipped"):
        assert sum(len(masks) for _, masks in stoker.Loader(dataset, 2, on_error="skip")) == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda root: wrapped(datasets.Cityscapes(root, transforms=v2.Compose(ZERO_FILL))),
        lambda root: cityscapes(root, transforms=v2.CenterCrop(20)),
    ],
)
def test_a_mask_of_another_size_names_both_files(root, make):
    dataset = make(root)
    Image.new("L", (30, 25)).save(dataset.targets[0][0])
    with pytest.raises(stoker.DataError, match=r"leftImg8bit\.png.*64 x 32.*Ids\.png is 30 x 25"):
        list(stoker.Loader(dataset, 2))


@pytest.mark.parametrize(
    "make",
    [
        voc,
        lambda root: wrapped(voc(root)),
        lambda root: stoker.open(root / "VOCdevkit", split="val", task="segmentation"),
        lambda root: stoker.open(root / "VOCdevkit", split="val", task="detection"),
    ],
)
def test_packing_masks_or_boxes_is_refused_with_the_remedy(root, make):
    with pytest.raises(stoker.DataError, match=r"cannot hold .*(masks|boxes).* zip or tar"):
        stoker.pack(make(root), root / "out/packed")
    assert not (root / "out").exists()
