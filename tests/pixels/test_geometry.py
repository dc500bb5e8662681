"""Crops, resizes and flips against torchvision, on PIL images and on uint8 tensors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Records, check_epoch, examples, make_jpeg, noise
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker

TAKES_FILTER_NAMES = isinstance(v2.Resize(9).interpolation, str)  # Older releases do not.
NEAREST = T.InterpolationMode.NEAREST
FILTERS = [T.InterpolationMode.BILINEAR, T.InterpolationMode.BICUBIC, NEAREST]

sides = st.integers(1, 150)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(FILTERS)
versions = st.sampled_from([T, v2])
any_step = st.one_of(
    st.builds(
        lambda v, size, mode: v.Resize(size, mode), versions, sizes | st.integers(1, 40), filters
    ),
    st.builds(
        lambda v, size, mode: v.RandomResizedCrop(size, interpolation=mode),
        versions,
        sizes,
        filters,
    ),
    st.builds(lambda v, size: v.CenterCrop(size), versions, sizes),
    st.builds(lambda v: v.RandomHorizontalFlip(), versions),
    st.builds(lambda v: v.RandomVerticalFlip(), versions),
)


def check(images, steps):
    loader = stoker.Loader(Records(images), transform=steps, seed=0, num_workers=0)
    assert "Python" not in loader.explain()
    check_epoch(loader, steps)


@pytest.mark.slow
@examples(200)
@given(source=sizes, target=sizes, mode=filters)
def test_resize(simd, source, target, mode):
    check([noise(*source)], [T.Resize(target, mode)])


@pytest.mark.slow
@examples(200)
@given(source=st.tuples(st.integers(5, 150), sides), steps=st.lists(any_step, max_size=4))
def test_any_chain(simd, source, steps):
    check([noise(*source), make_jpeg(*source, noisy=True, quality=90)], steps)


@pytest.mark.slow
@pytest.mark.parametrize("mode", FILTERS)
def test_every_length_to_224(mode, simd):
    check([noise(width, 3, width) for width in range(1, 700)], [T.Resize((3, 224), mode)])


@pytest.mark.parametrize("mode", FILTERS)
@pytest.mark.parametrize("target", [(1, 1), (7, 5), (40, 33)])
def test_extreme_shrinking(target, mode, simd):
    white = noise(1500, 1300) | 255
    check([noise(1500, 1300), white], [T.Resize(target, mode)])


@pytest.mark.parametrize("mode", FILTERS)
@pytest.mark.parametrize("width", [9, 511, 513, 1030, 2500])
def test_wide_images_which_are_resized_and_flipped_in_pieces(width, mode, simd):
    images = [noise(source, 3) for source in (17, 512, 529, 3001)]
    flip = v2.RandomHorizontalFlip(1)
    check(images, [T.Resize((3, width), mode), flip])
    check(images, [v2.ToImage(), v2.Resize((3, width), mode, antialias=False), flip])


@pytest.mark.parametrize("rows_saved", [-1, 0, 1, 19, 20, 21, 22])
@pytest.mark.parametrize("columns_saved", [-5, 0, 10])
def test_the_order_of_the_passes_is_the_installed_pillows(rows_saved, columns_saved):
    check([noise(30 + columns_saved, 30 + rows_saved)], [T.Resize((30, 30)), T.CenterCrop(11)])


@pytest.mark.parametrize("target", [(30, 3), (30, 9), (501, 3), (600, 3)])
def test_the_order_of_the_passes_for_very_tall_images(target):
    """Pillow 12.2 changes the order where the height is over 100 times the width."""
    check([noise(5, height) for height in (499, 500, 501, 502)], [T.Resize(target)])


@pytest.mark.slow
@examples(200)
@given(source=sizes, target=sizes, mode=filters, antialias=st.booleans(), window=sides)
def test_resize_of_a_tensor(simd, source, target, mode, antialias, window):
    resize = v2.Resize(target, mode, antialias=antialias)
    check([noise(*source)], [v2.ToImage(), resize, v2.CenterCrop(window)])


@pytest.mark.slow
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", FILTERS)
def test_every_length_of_a_tensor_to_224(mode, antialias):
    steps = [v2.ToImage(), v2.Resize((9, 224), mode, antialias=antialias)]
    check([noise(width, 9, width) for width in range(1, 520)], steps)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", FILTERS)
def test_resized_crops_of_a_tensor(mode, antialias):
    crop = v2.RandomResizedCrop((48, 64), interpolation=mode, antialias=antialias)
    files = [make_jpeg(150, 170, noisy=True)] * 8
    check(files, [v2.ToImage(), crop])
    check(files, [v2.Grayscale(), v2.PILToTensor(), crop])


def test_v1_resizes_a_tensor_natively_with_nearest():
    check([noise(53, 31), noise(200, 7)], [T.PILToTensor(), T.Resize((40, 90), NEAREST)])


@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize((70, 50), T.InterpolationMode.LANCZOS), T.CenterCrop((60, 48))],
        [T.Resize((70, 50), NEAREST)],
        [v2.ToImage(), v2.Resize((70, 700), antialias=False)],
    ],
    ids=["overlapping", "nearest", "skipping"],
)
def test_a_tall_image_is_resized_in_bands(steps):
    check([noise(700, 5000)], steps)


@pytest.mark.parametrize(
    "step",
    [
        T.Resize(20, max_size=31),
        T.Resize([20]),
        v2.Resize(None, max_size=37),
        *([v2.Resize(9, "bicubic")] if TAKES_FILTER_NAMES else []),
        T.Resize(9, 3),
    ],
    ids=str,
)
def test_ways_to_give_a_size_and_filter(step):
    check([noise(*size) for size in [(50, 50), (91, 33), (33, 91), (20, 21)]], [step])


def test_centre_crop_rounds_and_pads_as_torchvision():
    check([noise(side, 20 - side) for side in range(1, 20)], [T.CenterCrop(8)])


def test_a_resize_that_leaves_no_pixels_names_the_sample():
    loader = stoker.Loader(Records([noise(500, 2)]), transform=T.Resize(8, max_size=10))
    with pytest.raises(stoker.DataError, match=r"record 0.*no pixels"):
        list(loader)


def test_resize_then_centre_crop_makes_only_the_window():
    # The whole resized picture would take 120 GB.
    steps = [T.Resize(2000), T.CenterCrop(16)]
    images, _ = next(iter(stoker.Loader(Records([noise(10000, 1) * 0 + 77]), transform=steps)))
    assert images.unique().tolist() == [77]
