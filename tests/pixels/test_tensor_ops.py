"""The ops of v2's recipes, on PIL images and after ToImage(), in colour and in grey."""

import numpy as np
import pytest
import torch
from support import Records, check_native, make_jpeg, native_loader, redone_epoch, varied_images
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F1

import stoker

NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ("nearest", "bilinear", "bicubic"))
OPENING = [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True)]  # as in torchvision's docs
GREY_FILES = Records(make_jpeg(50, 40, "grey", seed) for seed in range(12))


def errors_of(images, steps):
    pairs = redone_epoch(native_loader(images, steps), steps)
    return torch.cat([(ours.int() - theirs.int()).abs().flatten() for ours, theirs, _ in pairs])


@pytest.mark.parametrize("before", [[], OPENING, [v2.Grayscale()], [*OPENING, v2.Grayscale()]])
def test_the_steps_of_detection_recipes(before):
    steps = [
        v2.RandomPhotometricDistort(p=0.7),
        v2.RandomZoomOut(fill=99, side_range=(1.0, 1.5)),
        v2.RandomChannelPermutation(),
        v2.RandomChoice(
            [
                v2.RandomResize(9, 40),
                v2.RandomShortestSize([9, 31], 99),
                v2.ScaleJitter((99, 60), (0.5, 1)),
            ]
        ),
    ]
    check_native(varied_images(21), [*before, *steps])


@pytest.mark.parametrize("before", [[], OPENING, [T.PILToTensor()]])
@pytest.mark.parametrize("version", [T, v2])
def test_colour_steps_on_grey_files(before, version):
    steps = [version.ColorJitter(0.4, 0.4, 0.9, 0.3), version.RandomGrayscale(0.5)]
    check_native(GREY_FILES, [*before, *steps, v2.RandomChannelPermutation()])


@pytest.mark.parametrize("fill", [(9, 9, 9), (1, 2, 3)])
@pytest.mark.parametrize("config", ["augmix-m9", "augmix-m9-b1"])
def test_augmix_on_grey_files(config, fill):
    check_native(GREY_FILES, [stoker.ops.AugMix(config, fill=fill)])


@pytest.mark.parametrize("radius", [0, 0.3, (0.1, 2.0), 30])
def test_pillows_blur(radius):
    check_native(varied_images(7), [stoker.ops.GaussianBlur(radius, p=0.8)])


@pytest.mark.parametrize("filter", [NEAREST, BILINEAR, BICUBIC])
def test_the_perspective_of_a_pil_image(filter, simd):
    for distortion in (0.001, 0.5, 1):  # The first moves no corner of these images.
        check_native(
            varied_images(14), [v2.RandomPerspective(distortion, 0.9, filter, (9, 8, 250))]
        )


def test_a_perspective_without_distortion_is_left_to_torchvision():
    """Its coefficients are then nothing but the solver's rounding errors, which change levels."""
    source, step = varied_images(3), v2.RandomPerspective(0, p=1)
    loader = stoker.Loader(source, transform=[step, v2.PILToTensor()], num_workers=0)
    for index, (images, _) in enumerate(loader):
        expected = step(F1.to_pil_image(source.record(index).image))
        assert torch.equal(images[0], F1.pil_to_tensor(expected))


def test_a_perspective_has_the_coefficients_that_torchvision_solves_for():
    images = stoker.sources.Arrays(np.broadcast_to(np.uint8(0), (99, 375, 500, 3)), layout="NHWC")
    for trace in native_loader(images, [T.RandomPerspective(0.9, p=1)], 99).trace(0, 0):
        ((_, drawn),) = trace.draws
        solved = F1._get_perspective_coeffs(drawn["startpoints"], drawn["endpoints"])
        assert drawn["coefficients"] == pytest.approx(solved, rel=2e-7, abs=1e-10)


@pytest.mark.parametrize("version", [T, v2])
@pytest.mark.parametrize("filter", [NEAREST, BILINEAR])
def test_the_warps_of_a_tensor(version, filter, simd):
    """torch's own result depends on the CPU."""
    warps = [
        version.RandomRotation(180, filter, fill=(1, 2, 250)),
        version.RandomRotation(50, filter, expand=True),
        version.RandomRotation(50, filter, center=(3, 7.5), fill=None if version is v2 else 0),
        version.RandomAffine(30, (0.2, 0.3), (0.6, 1.5), (-20, 20, -9, 9), filter, fill=99),
        version.RandomAffine(9, interpolation=filter, center=(0, 5)),
        version.RandomPerspective(0.6, 1, filter, fill=7),
    ]
    errors = errors_of(varied_images(42), [*OPENING, version.RandomChoice(warps)])
    assert (errors == 0).double().mean() > 0.999
    assert filter is NEAREST or errors.max() <= 1


@pytest.mark.parametrize("angle", [0, 90, 180, -90])
def test_quarter_turns_of_a_tensor(angle):
    for expand in (False, True):
        turn = v2.RandomRotation((angle, angle), BILINEAR, expand)
        assert errors_of(varied_images(4), [*OPENING, turn]).max() <= (angle % 180 and not expand)


def test_contrast_takes_torchs_mean_of_a_large_tensor():
    """With a factor this large, the last bit of the mean shows in a level."""
    threads, rng = torch.get_num_threads(), np.random.default_rng(0)
    sizes = [(rng.integers(400, 900), rng.integers(400, 900)) for _ in range(7)] + [(1601, 1603)]
    images = Records(np.dstack([rng.integers(200, 203, size, np.uint8)] * 3) for size in sizes)
    steps = [v2.ToImage(), T.Grayscale(), T.ColorJitter(contrast=(1e5, 1e5))]
    torch.set_num_threads(1)
    try:
        check_native(images, steps)
    finally:
        torch.set_num_threads(threads)
