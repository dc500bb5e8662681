"""A second image is never left behind, or on another scale than the first."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import MEAN, STD
from test_fields import Noise, as_dataset, loader_of, mask, samples_of
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

import stoker

MOVES = [v2.RandomCrop(30), v2.RandomHorizontalFlip()]
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
OF_V1 = [v1.ToTensor(), v1.Normalize(MEAN, STD)]

either_way = pytest.mark.parametrize("hold", [lambda own: own, as_dataset], ids=["source", "set"])


def copies(make=Image.fromarray):
    """Each target is made from its own image's pixels."""
    images = Noise(lambda *_: None)
    return Noise(lambda index, _: make(images.record(index).image))


def red_as(mode):
    def make(pixels):
        picture = Image.fromarray(np.ascontiguousarray(pixels[:, :, 0]))
        if mode == "P":
            picture.putpalette(bytes(range(256)) * 3)
        return picture

    return make


def in_python(image, target):
    return image, target


@either_way
@pytest.mark.parametrize(
    "steps",
    [
        MOVES,
        [v2.RandomResizedCrop(20), v2.ColorJitter(0.5), *TO_FLOATS],
        [v2.Resize((20, 20)), v2.ElasticTransform(sigma=1.0)],
        [*MOVES, *OF_V1],
    ],
)
def test_a_pil_image_alone_goes_through_steps_that_move_pixels(hold, steps):
    for images, targets in loader_of(hold(copies()), steps):
        assert images.dtype == targets.dtype
        assert torch.equal(images, targets)


@either_way
@pytest.mark.parametrize("mode", ["L", "P"])
def test_a_pil_mask_alone_stays_on_its_image(hold, mode):
    steps = [v2.Resize(50, InterpolationMode.NEAREST), *MOVES, v1.ToTensor()]
    for images, masks in loader_of(hold(copies(red_as(mode))), steps):
        assert torch.equal((images[:, :1] * 255).round().byte(), masks)


@either_way
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([v1.Resize((9, 9)), *OF_V1], {}),
        ([v1.Resize((9, 9)), v2.ColorJitter(0.5), *TO_FLOATS], {}),
        (MOVES, {"target_transform": v1.PILToTensor()}),
    ],
)
def test_a_pil_image_passes_steps_that_may_be_for_the_first_alone(hold, steps, options):
    source = copies()
    _, (target,) = loader_of(hold(source), steps, 1, **options).batch_at(0, 0)
    assert torch.equal(target, F.pil_to_tensor(source.record(0).target))


@either_way
@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([v1.RandomCrop(9)], "RandomCrop would leave behind"),
        ([v1.Resize(9), v2.CenterCrop(9)], "Resize would leave behind"),
        ([v2.RandomResizedCrop(9)], "values RandomResizedCrop would change"),
        ([*MOVES, v2.RandomApply([v2.ColorJitter(0.5)])], "values ColorJitter would change"),
    ],
)
def test_a_pil_image_that_may_be_a_mask_is_not_guessed_at(hold, steps, problem):
    with pytest.raises(ValueError, match=f"{problem}.*tv_tensors.Mask.*target_transform"):
        list(loader_of(hold(copies(red_as("L"))), steps))


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomCrop(30), *OF_V1],
        [*MOVES, v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.CenterCrop(9)],
        [*OF_V1, *MOVES],
        [*MOVES, v1.ToTensor(), in_python, OF_V1[1], v2.RandomVerticalFlip()],
    ],
)
@pytest.mark.parametrize("make", [Image.fromarray, F.to_image])
def test_the_conversions_of_v1_apply_to_a_second_image(steps, make):
    source = copies(lambda pixels: [make(pixels), mask(pixels.shape[:2])])
    if make is F.to_image and isinstance(steps[-1], v1.CenterCrop):
        steps = steps[:-1]  # A tensor sends the conversions to Python, where v1 moves no field.
    for image, (second, _) in samples_of(loader_of(source, steps)):
        assert image.dtype is torch.float32
        assert torch.equal(image, second)


def test_pairs_of_files_stay_native_under_v1(tmp_path):
    for folder in ("noisy", "clean"):
        (tmp_path / folder).mkdir()
        for index in range(3):
            picture = copies().record(index).target
            picture.save(tmp_path / folder / f"{index}.png")
    source = stoker.open(tmp_path, images="noisy", targets="clean")
    loader = loader_of(source, [v1.RandomCrop(30), *OF_V1])
    assert ": Python" not in loader.explain()
    ((images, targets),) = loader
    assert torch.equal(images, targets)


def test_a_grey_tensor_follows_v2_after_a_conversion_of_v1():
    source = copies(lambda pixels: tv_tensors.Image(pixels[:, :, 0]))
    for images, targets in loader_of(source, [v1.ToTensor(), *MOVES]):
        assert torch.equal(images[:, :1], targets)
