"""The fast decoder against Pillow, on sound files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import SUBSAMPLINGS, Records, check_epoch, encode, examples, make_jpeg, noise
from torchvision import transforms as T

import stoker

SMALL_CROPS = [T.RandomResizedCrop((9, 14), scale=(0.001, 1), ratio=(0.1, 10))]


def check_natively(files, steps, epochs=1):
    loader = stoker.Loader(Records(files), transform=steps, seed=0, num_workers=0)
    for _ in range(epochs):
        check_epoch(loader, steps)
    assert not loader.stats().pillow_reasons
    return loader


@examples(60)
@given(
    width=st.integers(5, 300),
    height=st.integers(1, 200),
    subsampling=st.sampled_from(SUBSAMPLINGS),
    quality=st.sampled_from([1, 30, 75, 95, 100]),
    restart=st.sampled_from([0, 0, 1, 2, 3, 7, 16, 50]),
    noisy=st.booleans(),
    optimize=st.booleans(),
)
def test_any_crop_of_any_baseline_file(
    simd, width, height, subsampling, quality, restart, noisy, optimize
):
    # Pillow's encoder has too small a buffer to optimise noise.
    options = {
        "quality": quality,
        "restart_marker_blocks": restart,
        "optimize": optimize and not noisy,
    }
    data = make_jpeg(width, height, subsampling, noisy=noisy, **options)
    check_natively([data], [])
    check_natively([data] * 6, SMALL_CROPS)


@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_every_size_around_an_mcu(subsampling, simd):
    sizes = [
        (width, height) for width in range(5, 35) for height in (1, 2, 7, 8, 9, 15, 16, 17, 18)
    ]
    check_natively([make_jpeg(*size, subsampling, noisy=True, quality=90) for size in sizes], [])


@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_the_narrowest_files(subsampling):
    files = [make_jpeg(width, 9, subsampling, noisy=True) for width in range(1, 5)]
    check_epoch(stoker.Loader(Records(files)), [])


@pytest.mark.parametrize("restart", [0, 1, 5, 64])
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_many_bands_and_checkpoints_through_a_stored_index(subsampling, restart, simd):
    data = make_jpeg(1021, 517, subsampling, quality=96, restart_marker_blocks=restart)
    assert check_natively([data] * 6, SMALL_CROPS).stats().index_hits == 5
    check_natively([data], [])


@pytest.mark.parametrize("size", [(20000, 3), (5, 9000)])
def test_strips(size, simd):
    data = make_jpeg(*size, noisy=True)
    check_natively([data], [])
    check_natively([data], [T.Resize((40, 40))])


def test_every_pair_of_chroma_values(simd):
    cb, cr = np.mgrid[:256, :256].astype(np.uint8).repeat(8, axis=1).repeat(8, axis=2)
    planes = [Image.fromarray(plane) for plane in (noise(2048, 2048)[..., 0], cb, cr)]
    check_natively([encode(Image.merge("YCbCr", planes), quality=100, subsampling=0)], [])


def test_the_harshest_picture_is_in_range(simd):
    black_and_white = (noise(128, 128) > 127).astype(np.uint8) * 255
    check_natively([encode(black_and_white, quality=quality) for quality in (1, 50, 100)], [])


def test_sixteen_bit_quantisers(simd):
    check_natively([encode(noise(40, 40), qtables=[[300] * 64, [260] * 64])], [])


def test_padding_and_trailing_bytes_are_ordinary():
    data = make_jpeg(64, 48)
    padded_marker = data.replace(b"\xff\xda", b"\xff\xff\xff\xda")
    check_natively([padded_marker, data[:-2] + b"\0\0\xff\xff\xd9", data + b"trailer" + data], [])
