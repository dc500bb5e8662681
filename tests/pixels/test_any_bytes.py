"""For any bytes, the result is Pillow's, or a DataError where Pillow fails."""

import random
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support import SUBSAMPLINGS, Records, encode, make_jpeg, noise, pillow_image, redo
from torchvision import transforms as T

import stoker

pytestmark = pytest.mark.filterwarnings("ignore")


def check_agreement(files, steps=()):
    """Returns how many the fast decoder took, and how many were errors."""
    loader = stoker.Loader(Records(files), transform=list(steps), num_workers=0)
    batches, errors = iter(loader), 0
    for index, data in enumerate(files):
        try:
            expected = redo(data, steps, [])
        except Exception:
            errors += 1
            with pytest.raises(stoker.DataError, match=f"record {index} "):
                next(batches)
        else:
            assert torch.equal(next(batches)[0][0], expected), index
    return len(files) - errors - sum(loader.stats().pillow_reasons.values()), errors


def mutated(data, rng, start, stop):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(start, min(stop, len(data)))
        data[at : at + 1] = rng.choice(
            [
                bytes([data[at] ^ 1 << rng.randrange(8)]),
                bytes([data[at] ^ 1 << rng.randrange(8)]),
                rng.randbytes(1),
                rng.choice([b"", b"\0", b"\xff", b"\xff\xd0", b"\xff\xd9", b"\xff\xff\0"]),
            ]
        )
    return bytes(data)


def with_segment(marker, payload, data=None):
    data = data or make_jpeg(24, 16)
    return (
        data[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(payload) + 2) + payload + data[2:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
@pytest.mark.parametrize("part", ["header", "scan"])
def test_mutated_files(subsampling, part, simd, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)  # A mutated size can be gigapixels.
    rng, files = random.Random(f"{subsampling} {part}"), []
    for seed in range(6):
        options = {
            "restart_marker_blocks": seed % 3 * 2,
            "optimize": seed % 2,
            "quality": 20 + 15 * seed,
        }
        data = make_jpeg(45, 37, subsampling, seed, **options)
        scan = data.index(b"\xff\xda") + 14
        bounds = (0, scan) if part == "header" else (scan, len(data))
        files += [mutated(data, rng, *bounds) for _ in range(60)]
    native, _ = check_agreement(files)
    assert 20 < native < len(files)
    check_agreement(files, [T.CenterCrop(9)])


def long_scan(subsampling, restart):
    """Long enough for a first visit to enter it at several places at once."""
    options = {"quality": 97, "optimize": restart != 1, "restart_marker_blocks": restart}
    data = make_jpeg(230, 170, subsampling, **options)
    start = data.index(b"\xff\xda") + 14
    assert len(data) - start > 9000
    return data, start


@pytest.mark.slow
@pytest.mark.parametrize("restart", [0, 1, 11, 200])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0", "grey"])
def test_damage_anywhere_in_a_long_scan(subsampling, restart):
    rng, (data, start) = random.Random(restart), long_scan(subsampling, restart)
    files = [mutated(data, rng, at, at + 50) for at in range(start, len(data), len(data) // 70)]
    native, _ = check_agreement(files)
    assert 5 < native < len(files)


@pytest.mark.slow
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    "step", [T.CenterCrop(9), T.Resize(5, Image.NEAREST), T.Pad((0, 0, 0, -1000))], ids=str
)
def test_damage_below_the_window_of_a_large_picture_is_found(step, progressive):
    """A first read has given the window's rows by the time that it gets there."""
    data = make_jpeg(1000, 1100, "4:4:4", quality=50, progressive=progressive)
    damaged = data[:-60] + b"\xff\0" * 29 + data[-2:]
    loader = stoker.Loader(Records([data, damaged, damaged]), transform=[step], num_workers=0)
    assert len(list(loader)) == 3
    assert loader.stats().pillow_reasons == {"damaged JPEG scan": 2}


@pytest.mark.parametrize("restart", [0, 11])
@pytest.mark.parametrize("junk", [b"\0", b"\xff\0", bytes(range(255))], ids=["0", "1", "mixed"])
def test_a_scan_that_is_mostly_junk(junk, restart, simd):
    data, start = long_scan("4:2:0", restart)
    junk *= 60_000 // len(junk)
    assert check_agreement([data[:-2] + junk + data[-2:]]) == (1, 0)
    check_agreement([data[:at] + junk + data[-2:] for at in (start, len(data) // 2)])


@pytest.mark.slow
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0", "grey"])
def test_mutated_progressive_files(subsampling, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    rng, files = random.Random(subsampling), []
    for seed in range(6):
        options = {"restart_marker_blocks": seed % 3 * 2, "quality": 20 + 15 * seed}
        data = make_jpeg(45, 37, subsampling, seed, progressive=True, **options)
        files += [mutated(data, rng, data.index(b"\xff\xc2"), len(data)) for _ in range(150)]
    native, _ = check_agreement(files)
    assert 50 < native < len(files)
    check_agreement(files, [T.CenterCrop(9)])


@pytest.mark.slow
@pytest.mark.parametrize("coding", ["optimize", "progressive"])
def test_every_truncation(coding):
    data = make_jpeg(20, 20, **{coding: True})
    native, errors = check_agreement([data[:length] for length in range(len(data) + 1)])
    assert native == 1
    assert errors > len(data) - 10


def test_pillows_switch_for_truncated_files_is_honoured(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert check_agreement([make_jpeg(64, 64)[:-50]]) == (0, 0)


def test_coefficients_that_overflow_libjpeg(simd):
    data = make_jpeg(48, 48, "4:4:4", noisy=True, quality=100)
    table = data.index(b"\xff\xdb") + 5
    files = [data[:table] + bytes([step] * 64) + data[table + 64 :] for step in range(1, 256, 2)]
    native, _ = check_agreement(files)
    assert 0 < native < len(files)


@pytest.mark.slow
def test_malformed_metadata():
    def exif(kind, count):
        tags = struct.pack("<HHL4s", 0x011A, kind, count, b"\1") + struct.pack(
            "<HHLL", 0x0128, 3, 1, 2
        )
        return b"Exif\0\0II*\0" + struct.pack("<LH", 8, 2) + tags + bytes(4)

    segments = [
        (0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0"),
        (0xE2, b"ICC_PROFILE\0\1\1data"),
        (0xE2, b"MPF\0II*\0\x08\0\0\0\1\0\1\xb0\4\0\1\0\0\0\2\0\0\0"),
        (0xED, b"Photoshop 3.0\0" + b"8BIM\4\4\2ab\0\0\0\0\3xyz\0" * 2),
        (0xEE, b"Adobe\0\x64\0\0\0\0\1"),
        *((0xE1, exif(kind, count)) for kind in range(14) for count in (1, 2)),
    ]
    files = [
        with_segment(marker, payload[:n])
        for marker, payload in segments
        for n in range(len(payload) + 1)
    ]
    native, errors = check_agreement(files)
    assert native > 50
    assert errors > 5


def test_the_colour_space_is_guessed_as_libjpeg_does():
    files = []
    for ids in (b"\1\2\3", b"RGB", b"\0\1\2", b"\1\1\1"):
        data = bytearray(make_jpeg(24, 16, "4:4:4"))
        frame, scan = data.index(b"\xff\xc0") + 10, data.index(b"\xff\xda") + 5
        data[frame : frame + 9 : 3] = data[scan : scan + 6 : 2] = ids
        for base in (bytes(data), bytes(data[:2] + data[20:])):  # with and without JFIF
            adobe = [b"Adobe\0\x64\0\0\0\0" + bytes([transform]) for transform in range(3)]
            files += [base, *(with_segment(0xEE, payload, base) for payload in adobe)]
    assert check_agreement(files)[0] > 10


def test_pillows_pixel_limit_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert check_agreement([make_jpeg(30, 30), make_jpeg(40, 40), make_jpeg(50, 50)]) == (2, 1)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_other_modes_become_rgb(mode):
    image = Image.fromarray(noise(21, 13)).convert(mode)
    options = {"transparency": 3} if mode == "P" else {}
    file = encode(image, "JPEG" if mode == "CMYK" else "PNG", **options)
    assert check_agreement([file]) == (mode != "CMYK", 0)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_not_clipped(format):
    ramp = np.arange(256, dtype=np.uint16)[None] * 257
    images, _ = next(iter(stoker.Loader(Records([encode(ramp, format)]))))
    assert images[0, :, 0].tolist() == [list(range(256))] * 3


def test_postscript_is_never_run():
    with pytest.raises(stoker.DataError, match="PostScript"):
        list(stoker.Loader(Records([encode(pillow_image(noise(8, 8)), "EPS")])))
