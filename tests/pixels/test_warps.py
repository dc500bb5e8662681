"""Pads, random crops, the other resize filters, rotation and affine transforms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MEAN, STD, Records, check_native, examples, noise, varied_images
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2

import stoker

MODES = ("constant", "edge", "reflect", "symmetric")
WARP_FILTERS = [InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic")]
VERSIONS = pytest.mark.parametrize("version", [T, v2])


@VERSIONS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [4, (3, 0), (1, 2, 70, 9), (-1, 5, 2, -2)])
def test_pad(version, mode, padding, simd):
    pad = version.Pad(padding, (9, 200, 77), mode)
    check_native(varied_images(), [pad])
    check_native(varied_images(), [pad, T.RandomResizedCrop(11, scale=(0.01, 0.3))])


@VERSIONS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [None, 4, (1, 2, 3, 7)])
def test_random_crop(version, mode, padding, simd):
    crop = version.RandomCrop((32, 40), padding, pad_if_needed=True, fill=5, padding_mode=mode)
    check_native(varied_images(28), [crop, T.RandomHorizontalFlip()], batch_size=5)


@VERSIONS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("start", [T.PILToTensor(), T.ToTensor()])
def test_pixels_move_natively_in_tensors_too(version, mode, start):
    steps = [
        T.Resize((20, 24)),
        start,
        version.RandomCrop(22, 3, padding_mode=mode),
        T.CenterCrop(25),
    ]
    check_native(varied_images(), steps)


def test_mirrored_padding_may_follow_normalising():
    steps = [T.ToTensor(), T.Normalize(MEAN, STD), T.RandomCrop(3, 2, padding_mode="reflect")]
    check_native(varied_images(), steps)


def test_too_large_a_crop_names_the_sample():
    with pytest.raises(stoker.DataError, match=r"record 0.*50 x 50 does not fit in .* 70 x 45"):
        list(stoker.Loader(varied_images(), transform=T.RandomCrop(50)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nearest", "nearest-exact", "box", "hamming", "lanczos"])
def test_the_other_resize_filters(real_photos, name, simd):
    filter = InterpolationMode(name)
    check_native(real_photos, [T.RandomResizedCrop((97, 64), interpolation=filter)])
    for size in ((1, 1), (7, 200), (64, 33), 40):
        check_native(varied_images(), [T.Resize(size, filter), T.CenterCrop((30, 50))])


@pytest.mark.slow
@VERSIONS
@pytest.mark.parametrize("filter", WARP_FILTERS)
def test_warps_on_real_photos(real_photos, version, filter, simd):
    warps = [
        version.RandomRotation(180, filter, fill=(1, 2, 250)),
        version.RandomAffine(30, (0.2, 0.3), (0.6, 1.5), (-20, 20, -9, 9), filter, fill=99),
    ]
    check_native(real_photos, [T.RandomResizedCrop((120, 270)), T.RandomChoice(warps)])


@pytest.mark.slow
@pytest.mark.parametrize("filter", WARP_FILTERS)
@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("center", [None, (3, 7.5)])
def test_rotation_at_special_angles(filter, expand, center):
    for angle in (0, 90, 180, 270, -90, 360, 45, 30, -1e-20):
        rotation = T.RandomRotation((angle, angle), filter, expand, center)
        check_native(varied_images(7), [T.RandomVerticalFlip(), rotation])


@VERSIONS
@pytest.mark.parametrize("filter", WARP_FILTERS)
@pytest.mark.parametrize(
    "options",
    [{"translate": (0.6, 0.6)}, {"scale": (0.3, 3)}, {"shear": 45}, {"shear": (0, 0, -45, 45)}],
)
def test_affine_transforms_that_have_paths_of_their_own(version, filter, options, simd):
    step = version.RandomAffine(0, interpolation=filter, **options)
    check_native(varied_images(21), [T.RandomVerticalFlip(), step, T.CenterCrop((40, 90))])


@pytest.mark.parametrize("filter", WARP_FILTERS[1:])
@pytest.mark.parametrize(
    "step",
    [
        lambda filter: T.RandomRotation(40, filter),
        lambda filter: T.RandomAffine(0, shear=20, interpolation=filter),
        lambda filter: T.RandomAffine(0, shear=(45, 45), interpolation=filter),
        lambda filter: T.RandomAffine(0, scale=(2, 2), interpolation=filter),
        lambda filter: T.RandomPerspective(0.5, 1, filter),
    ],
)
def test_warps_where_many_samples_are_whole_numbers_or_close(step, filter, simd):
    """Flat and nearly flat parts, and round fractions, are where an estimate in floats can err."""
    pixels = noise(300, 40)
    images = [pixels | 254, (pixels > 250) + np.uint8(127), pixels // 128 * 255, pixels | 255]
    check_native(Records(images), [step(filter)])


def test_nearest_beyond_fixed_point():
    check_native(Records([noise(40000, 3)] * 3), [T.RandomRotation(0.01)])


@pytest.mark.slow
@examples(60)
@given(st.integers(1, 70), st.integers(1, 70), st.data())
def test_any_mixture_of_ops(width, height, data):
    ops = st.sampled_from(
        [
            *(T.Pad((2, 0, 1, 20), 7, mode) for mode in MODES),
            *(T.RandomRotation(90, filter, expand=True) for filter in WARP_FILTERS),
            T.RandomAffine(0, shear=(0, 0, -30, 30), interpolation=InterpolationMode.BICUBIC),
            T.RandomCrop((9, 33), pad_if_needed=True, padding_mode="reflect"),
            T.RandomResizedCrop((17, 48), (0.5, 1), (0.01, 100)),
            T.Resize((5, 3), InterpolationMode.NEAREST),
            T.RandomHorizontalFlip(),
            T.RandomVerticalFlip(),
            T.ColorJitter(0.5, 0.5, 0.5, 0.5),
            T.RandomAdjustSharpness(3),
            T.RandomEqualize(),
            T.TrivialAugmentWide(),
            v2.RandomErasing(1, value=(1, 2, 3)),
            stoker.ops.AutoAugment("3a"),
            stoker.ops.AugMix("augmix-m9"),
        ]
    )
    check_native(Records([noise(width, height)] * 3), data.draw(st.lists(ops, max_size=6)))


def test_pixels_of_any_strides():
    whole = noise(90, 60)
    views = [
        whole[::-1],
        whole[:, ::-1],
        whole[::2, ::3],
        whole[..., ::-1],
        np.asfortranarray(whole),
    ]
    for view in views:
        ((images, _),) = stoker.Loader(stoker.sources.Arrays(view[None]))
        assert torch.equal(images[0], torch.from_numpy(view.copy()).permute(2, 0, 1))
