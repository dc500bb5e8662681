"""Ops whose parameters are given, as lazy images record them, against Pillow and torch."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from support import noise
from torchvision.transforms import functional as F

from stoker import _core
from stoker._codecs.pillow import RESAMPLING
from stoker._transforms.native import BLACK_BORDER, Normalising, View, ops, params

SIZES = [(1, 1), (2, 5), (15, 3), (16, 16), (17, 33), (63, 7), (64, 2), (65, 40), (131, 19)]
PILLOW = params.Reference("v1", False, False)
OUTPUTS = {
    channels: View((), channels, torch.uint8, None, Normalising(), True).output()
    for channels in (1, 3)
}


def picture(width, height, mode="RGB"):
    return Image.fromarray(noise(width, height)).convert(mode)


def rendered(simd, pixels, steps, size, channels):
    result = np.empty((size[1], size[0], channels), np.uint8)
    renderer = _core.Renderer(simd, None, 0)
    assert renderer.render_into(pixels, steps, OUTPUTS[channels], result.ctypes.data, result.nbytes)
    return result


def check(simd, image, steps, expected):
    wanted = np.atleast_3d(expected)
    result = rendered(simd, np.atleast_3d(image), steps, expected.size, wanted.shape[2])
    np.testing.assert_array_equal(result, wanted, str((image.size, steps)))


def crop(left, top, right, bottom):
    return ops.Crop(top, left, (bottom - top, right - left), BLACK_BORDER)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_box_blur_is_pillows_at_any_radius(simd, mode):
    # The boxes grow by a pixel at the square roots of 2, 6 and 12.
    radii = [0, 0.01, 0.1, 0.77, 1, 2**0.5, 1.42, 2, 6**0.5, 3.3, 12**0.5, 3.5, 9, 70]
    for size in SIZES:
        image = picture(*size, mode)
        for radius in [*radii, *np.random.default_rng(size).uniform(0, 3.5, 10).tolist()]:
            blur = ops.Adjust("", None, "GaussianBlur", radius, PILLOW)
            check(simd, image, [blur], image.filter(ImageFilter.GaussianBlur(radius)))


def test_a_box_blur_of_black_and_white_does_not_overflow(simd):
    image = picture(70, 40).resize((140, 160), Image.NEAREST).point(lambda x: 255 * (x > 60))
    for radius in np.linspace(0, 3.6, 37).tolist():
        blur = ops.Adjust("", None, "GaussianBlur", radius, PILLOW)
        check(simd, image, [blur], image.filter(ImageFilter.GaussianBlur(radius)))


@pytest.mark.parametrize("method", Image.Transpose)
def test_a_transpose_is_pillows_whole_or_under_a_crop(simd, method):
    for size in SIZES:
        for mode in "RGB", "L":
            image = picture(*size, mode)
            turned, turn = image.transpose(method), ops.Transpose(method.value)
            check(simd, image, [turn], turned)
            assert turn.output_size(size[::-1]) == turned.size[::-1]
            box = (turned.width // 3, turned.height // 4, turned.width, turned.height // 2 + 1)
            check(simd, image, [turn, crop(*box), turn], turned.crop(box).transpose(method))


def test_a_point_table_is_pillows(simd):
    table = np.random.default_rng(0).integers(0, 256, 768).tolist()
    one, three = ops.PointTable(bytes(table[:256])), ops.PointTable(bytes(table))
    for size in SIZES:
        colour, grey = picture(*size), picture(*size, "L")
        check(simd, grey, [one], grey.point(table[:256]))
        check(simd, colour, [one, three], colour.point(table[:256] * 3).point(table))
        check(simd, grey, [one, three], grey.point(table[:256]).convert("RGB").point(table))


@pytest.mark.parametrize("name", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"])
def test_resizing_a_box_is_pillows(simd, name):
    random, resample = np.random.default_rng(0), Image.Resampling[name.upper()]
    for width, height in [*SIZES, (2, 300)] * 12:
        image = picture(width, height, random.choice(["RGB", "L"]))
        # Edges are anywhere, or on whole or half pixels, or those of the image.
        edges = np.sort(random.uniform(0, (width, height), (2, 2)), axis=0)
        step = random.choice([1e-9, 0.5, 1, 1000], (2, 2))
        low, high = np.floor(edges / step) * step, np.ceil(edges / step) * step
        box = (*low[0].tolist(), *np.minimum(high[1], (width, height)).tolist())
        size = tuple(int(random.choice([side, *random.integers(1, 70, 3)])) for side in image.size)
        op = ops.ResizeBox(size[::-1], box, name, RESAMPLING)
        expected = image.resize(size, resample, box)
        check(simd, image, [op], expected)
        corner = (size[0] // 2, size[1] // 3, *size)
        check(simd, image, [op, crop(*corner)], expected.crop(corner))


def test_estimated_lanczos_weights_round_as_pillows_do(simd):
    """Among this many weights, several are too close to a rounding boundary for the estimate."""
    image = picture(4001, 16)
    for width in range(1500, 9000, 301):
        op = ops.Resize((16, width), "lanczos", RESAMPLING)
        check(simd, image, [op], image.resize((width, 16), Image.LANCZOS))


def gaussian(taps, sigma):
    density = torch.exp(-0.5 * (torch.arange(taps) - taps // 2).div(sigma).square())
    return (density / density.sum()).numpy()


def summed_in_order(pixels, across, down):
    """Doubles hold each product exactly, and nearly always each sum, so this rounds as an FMA."""
    height, width, _ = pixels.shape
    margins = [(len(down) // 2,) * 2, (len(across) // 2,) * 2, (0, 0)]
    padded, total = np.pad(pixels, margins, "reflect"), np.zeros(pixels.shape, np.float32)
    for (y, x), weight in np.ndenumerate(np.outer(down, across)):
        taps = padded[y : y + height, x : x + width].astype(np.float64)
        total = (taps * float(weight) + total).astype(np.float32)
    return total.round().astype(np.uint8)


@pytest.mark.parametrize("taps", [(1, 1), (3, 3), (9, 9), (5, 13), (23, 23)])
def test_a_convolution_adds_its_taps_row_by_row(simd, taps):
    # Two neighbouring levels in a chequerboard blur to values right between them.
    board = (np.indices((40, 70, 1)).sum(0) % 2 + 200).astype(np.uint8)
    for pixels in board, *(np.asarray(picture(*size)) for size in [(12, 12), (65, 13), (131, 40)]):
        height, width, channels = pixels.shape
        for sigma in 0.1, 0.4, 1.3, 2, 7:
            across, down = gaussian(taps[0], sigma), gaussian(taps[1], sigma * 1.1)
            blur = ops.Convolve(across.tolist(), down.tolist())
            result = rendered(simd, pixels, [blur], (width, height), channels)
            np.testing.assert_array_equal(result, summed_in_order(pixels, across, down))


@pytest.mark.skipif("avx2" not in _core.instruction_sets(), reason="torch's order is unknown")
def test_a_convolution_is_torchvisions_blur_on_x86(simd):
    image = picture(224, 200)
    for sigma in 0.3, 1.1, 2.0:
        weights = gaussian(9, sigma).tolist()
        check(simd, image, [ops.Convolve(weights, weights)], F.gaussian_blur(image, 9, sigma))


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (ops.ResizeBox((4, 4), (0, 0, 4.5, 4), "box", RESAMPLING), "reaches outside"),
        (ops.ResizeBox((4, 4), (0, 0, float("nan"), 4), "box", RESAMPLING), "is empty"),
        (ops.ResizeBox((4, 4), (0, 0, 3, 3), "bilinear", "torch"), "only Pillow"),
        (ops.Transpose(7), "from 0 to 6"),
        (ops.PointTable(bytes(255)), "256 or 768"),
        (ops.Convolve([0.5, 0.5], [1]), "odd number"),
        (ops.Convolve([1], [1, 1, 1]), "summing to one"),
        (ops.Convolve([1], [0.5, 0.3, 0.2]), "symmetric"),
        (ops.Convolve([1], [float("nan")]), "can blur"),
        (ops.Convolve([1 / 9] * 9, [1]), "too large"),
    ],
)
def test_parameters_that_make_no_sense_are_refused(op, reason):
    with pytest.raises(ValueError, match=reason):
        rendered("plain", np.zeros((4, 4, 3), np.uint8), [op], (4, 4), 3)


def test_pixels_are_read_in_any_layout(simd):
    for size in SIZES:
        pixels = np.asarray(picture(*size))
        planar = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        padded = np.dstack([pixels, pixels[..., :1]])
        for source in planar, padded[..., :3], padded[..., 1:], pixels[..., ::-1], pixels[::-1]:
            np.testing.assert_array_equal(rendered(simd, source, [], size, 3), source)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_normalising_floats_is_torchs(simd, channels, channels_last):
    mean, std = [0.485, 0.456, 0.406, 0.1][:channels], [0.229, 0.224, 0.225, 3][:channels]
    for width, height in SIZES:
        values = torch.rand(height, width, channels).permute(2, 0, 1)
        values = values if channels_last else values.contiguous()
        expected = F.normalize(values, mean, std)
        for result in torch.empty_like(values), values:
            addresses = values.data_ptr(), result.data_ptr()
            _core.normalize(simd, *addresses, width * height, channels, channels_last, mean, std)
            assert torch.equal(result, expected)
