"""Colour ops and blurs against torchvision, on PIL images and on uint8 tensors."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import MEAN, STD, Records, check_native, native_loader, redone_epoch, varied_images
from torchvision import transforms as T
from torchvision.transforms import v2

from stoker.sources import Arrays

OPS = {
    "jitter": lambda V: V.ColorJitter(0.4, 0.4, 0.4, 0.2),
    "strong jitter": lambda V: V.ColorJitter(3, 3, 3, 0.5),
    "partial jitter": lambda V: V.ColorJitter(saturation=0.8),
    "grey": lambda V: V.Grayscale(),
    "grey in three": lambda V: V.Grayscale(3),
    "sometimes grey": lambda V: V.RandomGrayscale(0.7),
    "invert": lambda V: V.RandomInvert(0.7),
    "posterize": lambda V: V.RandomPosterize(3, 0.7),
    "solarize": lambda V: V.RandomSolarize(100.5, 0.7),
    "autocontrast": lambda V: V.RandomAutocontrast(1),
    "equalize": lambda V: V.RandomEqualize(1),
    "sharpen": lambda V: V.RandomAdjustSharpness(2.3, 1),
    "soften": lambda V: V.RandomAdjustSharpness(0.3, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_on_pil_images(op, simd):
    check_native(varied_images(35), [OPS[op](T)])


@pytest.mark.parametrize("version", [T, v2])
@pytest.mark.parametrize("op", OPS)
def test_on_byte_tensors(op, version, simd):
    steps = [version.CenterCrop((40, 67)), version.PILToTensor(), OPS[op](version)]
    check_native(varied_images(20), steps, batch_size=7)


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], [T.PILToTensor()], [v2.ToImage()]])
@pytest.mark.parametrize("version", [T, v2])
def test_on_one_channel(version, start):
    images = Arrays(np.random.default_rng(0).integers(20, 200, (6, 28, 28), np.uint8))
    for op in OPS.values():
        check_native(images, [*start, op(version)])


@pytest.mark.slow
def test_a_recipe_on_real_photos(real_photos, simd):
    steps = [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.2)], 0.8),
        T.RandomGrayscale(0.2),
        T.RandomOrder([OPS[name](T) for name in ("solarize", "equalize", "sharpen", "posterize")]),
        T.RandomChoice([OPS[name](T) for name in ("invert", "autocontrast")], [1, 2]),
        T.ToTensor(),
        T.Normalize(MEAN, STD),
    ]
    check_native(real_photos, steps, batch_size=8)


@pytest.fixture(scope="module")
def all_colours():
    return np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [T.ColorJitter(hue=(0.1, 0.1)), T.ColorJitter(saturation=(1.37, 1.37))]
)
def test_every_colour(all_colours, step, simd):
    check_native(Records([all_colours]), [step])


@pytest.mark.slow
def test_every_hue_shift():
    """Between them, these reach every hue at every saturation and many values."""
    grid = np.meshgrid(np.arange(0, 256, 51), np.arange(256), np.arange(0, 256, 17), indexing="ij")
    hsv = np.stack(grid, -1).reshape(96, 256, 3).astype(np.uint8)
    pixels = np.asarray(Image.frombytes("HSV", (256, 96), hsv.tobytes()).convert("RGB"))
    check_native(Records([pixels] * 600), [T.ColorJitter(hue=0.5)])


@pytest.mark.parametrize("version", [T, v2])
def test_the_hue_of_tensors_with_equal_and_extreme_channels(version, simd):
    levels = np.array([0, 1, 2, 77, 127, 128, 253, 254, 255], np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(9, -1, 3)
    every_level = np.arange(256, dtype=np.uint8).reshape(1, -1, 1) // np.uint8([1, 2, 3])
    images = Records([colours, every_level] * 5)
    check_native(images, [T.PILToTensor(), version.ColorJitter(hue=0.5)])


def test_ops_that_need_the_whole_image_see_it_before_a_crop():
    for name in ("jitter", "autocontrast", "equalize", "sharpen", "invert"):
        check_native(varied_images(), [OPS[name](T), T.CenterCrop((9, 20)), OPS["solarize"](T)])


def test_fused_level_maps_change_no_byte():
    maps = [T.ColorJitter(0.9), OPS["solarize"](T), OPS["autocontrast"](T), OPS["posterize"](T)]
    check_native(varied_images(40), [T.RandomOrder(maps), T.Resize((20, 20)), T.RandomOrder(maps)])


@pytest.mark.parametrize("step", [T.GaussianBlur(23), v2.GaussianBlur((3, 9), (0.5, 4))])
def test_blur_is_within_one_level_and_nearly_always_equal(real_photos, step, simd):
    steps = [T.RandomResizedCrop((60, 100)), step]
    pairs = redone_epoch(native_loader(real_photos, steps), steps)
    errors = torch.stack([(ours.int() - theirs).abs() for ours, theirs, _ in pairs])
    assert errors.max() <= 1
    assert errors.float().mean() < 1e-4


def test_grey_can_become_colour_again():
    for ending in (
        [v2.RGB(), T.ColorJitter(1, 1, 1, 0.5)],
        [v2.ToTensor(), v2.Normalize(MEAN, STD)],
    ):
        check_native(varied_images(), [T.Grayscale(), *ending])
