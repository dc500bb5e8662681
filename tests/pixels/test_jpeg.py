"""The fast decoder against Pillow, on sound files."""

import io
import itertools
import random
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps
from support import (
    SUBSAMPLINGS,
    Records,
    check_epoch,
    encode,
    examples,
    make_jpeg,
    noise,
    pillow_image,
    skip_or_fail_in_ci,
)
from torchvision import transforms as T

import stoker

SMALL_CROPS = [T.RandomResizedCrop((9, 14), scale=(0.001, 1), ratio=(0.1, 10))]


def check_natively(files, steps):
    """From the files, and then from their packed coefficients."""
    for cache in ("coefficients", None):
        loader = stoker.Loader(Records(files), transform=steps, seed=0, num_workers=0, cache=cache)
        check_epoch(loader, steps)
        assert not loader.stats().pillow_reasons
    return loader


@pytest.fixture(autouse=True)
def room_to_encode_noise(monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 22)


@pytest.mark.slow
@examples(50)
@given(
    width=st.integers(5, 300),
    height=st.integers(1, 200),
    subsampling=st.sampled_from(SUBSAMPLINGS),
    quality=st.sampled_from([1, 30, 75, 95, 100]),
    restart=st.sampled_from([0, 0, 1, 2, 3, 7, 16, 50]),
    noisy=st.booleans(),
    coding=st.sampled_from([None, "optimize", "progressive", "progressive"]),
)
def test_any_crop_of_any_file(simd, width, height, subsampling, quality, restart, noisy, coding):
    options = {"quality": quality, "restart_marker_blocks": restart}
    if coding and (coding, subsampling) != ("progressive", "4:4:0"):  # Pillow cannot write that.
        options[coding] = True
    data = make_jpeg(width, height, subsampling, noisy=noisy, **options)
    check_natively([data], [])
    check_natively([data] * 6, SMALL_CROPS)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("restart", [0, 1, 5, 64])
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_many_bands_and_checkpoints_through_a_stored_index(subsampling, restart, simd):
    data = make_jpeg(1021, 517, subsampling, quality=96, restart_marker_blocks=restart)
    assert check_natively([data] * 6, SMALL_CROPS).stats().index_hits == 6
    check_natively([data], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str
)
def test_a_first_read_of_a_picture_that_is_partly_blank(options, simd):
    """It is read a stretch at a time, and the same bits hold far more blocks where it is blank."""
    pixels = np.full((1900, 1100, 3), 255, np.uint8)
    pixels[:150], pixels[-90:] = noise(1100, 150), noise(1100, 90)
    data = encode(pixels, quality=90, subsampling=0, **options)
    steps = [T.RandomResizedCrop(64, scale=(0.001, 1))]
    loader = stoker.Loader(
        Records([data + bytes(i) for i in range(3)] * 2), transform=steps, seed=0, num_workers=0
    )
    check_epoch(loader, steps)
    stats = loader.stats()
    assert (stats.index_misses, stats.index_hits, stats.pillow_reasons) == (3, 3, {})


@pytest.mark.parametrize("size", [(20000, 3), (5, 9000)])
@pytest.mark.parametrize("progressive", [False, True])
def test_strips(size, progressive, simd):
    data = make_jpeg(*size, noisy=True, progressive=progressive)
    check_natively([data], [])
    check_natively([data], [T.Resize((40, 40))])


@pytest.mark.slow
def test_a_scan_of_over_32_mib_stays_native_and_is_turned_in_bands():
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 7
    data = encode(noise(3200, 3600), quality=100, subsampling=0, exif=tags)
    assert len(data) > 40 << 20
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    loader = stoker.Loader(Records([data] * 2), exif_orientation=True, num_workers=0)
    for images, _ in loader:
        assert np.array_equal(images[0].permute(1, 2, 0), upright)
    assert (loader.stats().index_hits, loader.stats().pillow_reasons) == (1, {})


@pytest.mark.slow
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


@pytest.fixture
def cjpeg(tmp_path):
    """libjpeg's own encoder, which takes any subsampling and any script of scans."""
    if not shutil.which("cjpeg"):
        skip_or_fail_in_ci("libjpeg-turbo's cjpeg is not installed")

    def run(image, script, *options):
        (tmp_path / "scans").write_text(script)
        command = ["cjpeg", "-scans", tmp_path / "scans", *options]
        return subprocess.run(
            command, input=encode(image, "PPM"), capture_output=True, check=True
        ).stdout

    return run


def random_script(rng):
    def passes(components, first, last):
        bits = rng.randrange(3)
        refinements = (f"{bit + 1} {bit}" for bit in reversed(range(bits)))
        return [f"{components}: {first} {last} {each};" for each in (f"0 {bits}", *refinements)]

    groups = rng.choice([["0 1 2"], ["0", "1", "2"], ["0", "1 2"], ["1", "0 2"]])
    waiting = [passes(group, 0, 0) for group in groups]
    script = [each.pop(0) for each in waiting]
    for component in "012":
        cuts = [1, *sorted(rng.sample(range(2, 64), rng.randrange(3))), 64]
        waiting += [passes(component, a, b - 1) for a, b in itertools.pairwise(cuts)]
    while waiting := [each for each in waiting if each]:
        script.append(rng.choice(waiting).pop(0))
    return "\n".join(script)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["1x1", "2x1", "1x2", "2x2", "2x2,1x2,1x2"])
def test_any_script_of_progressive_scans(cjpeg, sampling, simd):
    rng = random.Random(sampling)
    for _ in range(8):
        size = rng.randrange(5, 200), rng.randrange(1, 200)
        image = pillow_image(make_jpeg(*size, noisy=rng.random() < 0.3, quality=100))
        options = ["-sample", sampling, "-quality", rng.choice(["30", "90", "100"])]
        data = cjpeg(image, random_script(rng), *options, "-restart", rng.choice(["0", "1", "5B"]))
        check_natively([data], [])
        check_natively([data] * 4, SMALL_CROPS)


@pytest.mark.slow
@pytest.mark.parametrize("restart", [0, 7])
@pytest.mark.parametrize("quality", [60, 100])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0", "grey"])
def test_a_progressive_file_has_a_stored_index_too(subsampling, quality, restart):
    options = {"quality": quality, "restart_marker_blocks": restart, "progressive": True}
    data = make_jpeg(1021, 517, subsampling, **options)
    assert check_natively([data] * 8, SMALL_CROPS).stats().index_hits == 8


@pytest.mark.slow
def test_runs_of_empty_blocks_that_are_longer_than_a_row():
    pixels = np.full((1600, 1500, 3), 90, np.uint8)
    pixels[-300:] = noise(1500, 300)
    check_natively([encode(pixels, progressive=True, subsampling=0)] * 8, SMALL_CROPS)


def test_a_progressive_file_that_lacks_bits_is_left_to_pillow(cjpeg):
    script = "0 1 2: 0 0 0 0; 0: 1 63 0 1; 1: 1 63 0 0; 2: 1 63 0 0;"
    loader = stoker.Loader(Records([cjpeg(pillow_image(make_jpeg(70, 50)), script)]))
    check_epoch(loader, [])
    assert loader.stats().pillow_reasons == {"incomplete progressive JPEG": 1}
