"""The PNG decoder against Pillow, and deflated zip files, which use the same inflater."""

import io
import random
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin
from support import Records, encode, make_jpeg, noise

sys.path.append(str(Path(__file__).parents[2]))

import stoker
from fuzz.core import Declined, plan_of, render
from fuzz.odd_pngs import LAYOUTS, chunks_of, joined, png_chunks, random_samples
from stoker import _core
from stoker._transforms.native import BLACK_BORDER, ops

pytestmark = pytest.mark.filterwarnings("ignore:Palette images with Transparency")


def pillows(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def crop(left, top, width, height):
    return plan_of(ops.Crop(top, left, (height, width), BLACK_BORDER))


def reasons(data):
    loader = stoker.Loader(Records([data]), num_workers=0)
    return next(iter(loader))[0][0].permute(1, 2, 0), list(loader.stats().pillow_reasons)


def with_rows(change, data):
    """Returns the file with other inflated bytes, and with right checksums."""
    header, (_, stream), end = chunks_of(data)
    return joined([header, (b"IDAT", zlib.compress(change(zlib.decompress(stream)))), end])


def with_chunk(data, kind, body, at=1):
    chunks = chunks_of(data)
    return joined([*chunks[:at], (kind, body), *chunks[at:]])


@pytest.fixture
def store(tmp_path):
    return _core.IndexStore("plain", str(tmp_path / "index"), 64, 1 << 24)


PHOTO = encode(noise(60, 70), "PNG")


@pytest.mark.parametrize("interlaced", [False, True])
def test_every_layout_and_filter_equals_pillow(simd, interlaced):
    rng, renderer = random.Random(0), _core.Renderer(simd, None, 0)
    for colour, depth in LAYOUTS:
        for width, height in (1, 1), (3, 19), (6, 18), (17, 2), (18, 17), (67, 35), (141, 20):
            samples = random_samples(rng, width, height, colour, depth)
            data = joined(png_chunks(samples, colour, depth, rng, interlaced))
            values = renderer.stored_values(data, 1 << 20)
            if depth == 16 and colour:
                assert values is None
                continue
            stored = np.asarray(Image.open(io.BytesIO(data)))
            assert np.array_equal(values.reshape(stored.shape), stored), (colour, depth, width)
            if depth < 16:
                assert np.array_equal(render(data, simd=simd), pillows(data))


def test_paeth_is_right_for_any_three_neighbours():
    """Each 2 x 2 square of the picture has another corner, above and left."""
    levels = np.r_[0:12, 80:90, 124:132, 166:174, 244:256]
    corner, above, left = (each.reshape(50, -1) for each in np.meshgrid(levels, levels, levels))
    samples = np.zeros((100, 5000, 1), int)
    samples[::2, ::2, 0], samples[::2, 1::2, 0], samples[1::2, ::2, 0] = corner, above, left
    data = joined(png_chunks(samples, 0, 8, random.Random(0), filters=[4], level=0))
    assert np.array_equal(_core.Renderer("plain", None, 0).stored_values(data, 1 << 20), samples)


def test_real_files_are_native_unless_they_have_16_bits(shared_data):
    files = sorted((shared_data / "odd").glob("*.png"))
    assert len(files) > 15
    for path in files:
        if "16" in path.name:
            with pytest.raises(Declined, match="16-bit PNG"):
                render(path.read_bytes())
        else:
            assert np.array_equal(render(path.read_bytes()), pillows(path.read_bytes())), path.name


def test_indices_beyond_a_short_palette_are_black():
    header, (_, palette), *rest = png_chunks(noise(9, 9)[..., :1], 3, 8, random.Random(0))
    data = joined([header, (b"PLTE", palette[:300]), (b"tRNS", b"\0\x80"), *rest])
    assert np.array_equal(render(data), pillows(data))


@pytest.mark.parametrize("level", [0, 6])
def test_a_file_with_an_index_gives_the_same_windows(store, level):
    data = encode(noise(60, 700) // 16, "PNG", compress_level=level)
    for top in 650, 0, 20, 21, 333, 690:
        window = render(data, crop(5, top, 40, 10), store=store)
        assert np.array_equal(window, pillows(data)[top : top + 10, 5:45])


def test_a_file_is_read_whole_once_and_then_found_by_its_index(store):
    renderer = _core.Renderer("plain", store, 0)
    for _ in range(3):
        assert renderer.check(renderer.open_file(PHOTO, 1 << 20))
    counters = renderer.take_counters()
    assert (counters.index_misses, counters.index_hits) == (1, 2)


@pytest.mark.parametrize(
    "damaged",
    [
        with_rows(lambda rows: rows[:-1], PHOTO),
        with_rows(lambda rows: rows[:-181] + b"\5" + rows[-180:], PHOTO),
        PHOTO[:-30] + bytes([PHOTO[-30] ^ 1]) + PHOTO[-29:],
        PHOTO[:-40],
    ],
    ids=["a short stream", "an unknown filter", "a changed bit", "a truncated file"],
)
def test_damage_in_the_last_row_is_declined_under_a_crop_of_the_first(store, damaged):
    render(PHOTO, store=store)
    for _ in range(2):
        with pytest.raises(Declined):
            render(damaged, crop(0, 0, 8, 1), store=store)


def test_checksums_count_where_they_do_for_pillow():
    pixels, why = reasons(PHOTO[:-13] + bytes([PHOTO[-13] ^ 1]) + PHOTO[-12:])
    assert np.array_equal(pixels, pillows(PHOTO))
    assert not why
    with pytest.raises(stoker.DataError, match="not an image"):
        reasons(PHOTO[:29] + bytes([PHOTO[29] ^ 1]) + PHOTO[30:])


def test_a_small_file_cannot_ask_for_much_memory():
    header, *rest = chunks_of(encode(noise(4, 4), "PNG"))
    vast = joined([(b"IHDR", struct.pack(">LL", 9000, 9000) + header[1][8:]), *rest])
    with pytest.raises(Declined, match="too short for its size"):
        render(vast)
    with pytest.raises(stoker.DataError, match="far too few"):
        reasons(vast)
    with pytest.raises(Declined, match="damaged PNG image data"):
        render(with_rows(lambda rows: rows + bytes(1 << 22), PHOTO))


@pytest.mark.parametrize("at", [1, 2], ids=["before the pixels", "after them"])
def test_text_is_held_to_pillows_limits(at, monkeypatch):
    def with_text(length):
        return with_chunk(PHOTO, b"zTXt", b"note\0\0" + zlib.compress(bytes(length)), at)

    assert stoker.decode(with_text(5000)).shape == (3, 70, 60)
    assert not reasons(with_text(5000))[1]
    for limit, length in (PngImagePlugin.MAX_TEXT_CHUNK, 2 << 20), (1000, 5000):
        monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", limit)
        with pytest.raises(stoker.DataError, match="too large"):
            reasons(with_text(length))
        with pytest.raises(stoker.DataError, match="too large"):
            stoker.decode(with_text(length))
    monkeypatch.undo()
    stoker.decode(PHOTO)  # This gives the core the usual limit back.


def test_an_animation_is_left_to_pillow():
    frames = [Image.fromarray(noise(9, 7, seed)) for seed in range(2)]
    pixels, why = reasons(encode(frames[0], "PNG", save_all=True, append_images=frames[1:]))
    assert np.array_equal(pixels, frames[0])
    assert why == ["animated PNG"]


@pytest.mark.parametrize("at", [1, 2], ids=["before the pixels", "after them"])
def test_every_orientation_is_applied_natively(at):
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = turn
        data = with_chunk(PHOTO, b"eXIf", exif.tobytes()[6:], at)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(render(data, upright=True), expected)
        assert np.array_equal(render(data), pillows(PHOTO))


@pytest.mark.parametrize("level", ["encoded", "coefficients", "decoded"])
def test_caches_keep_png_files(tmp_path, level):
    (folder := tmp_path / "a").mkdir()
    for mode in "RGB", "P", "LA":
        Image.fromarray(noise(60, 70)).convert(mode).save(folder / f"{mode}.png")
    loader = stoker.Loader(tmp_path, 3, cache=level, num_workers=0)
    first, second = (next(iter(list(loader)))[0] for _ in range(2))
    expected = np.stack([pillows(path.read_bytes()) for path in sorted(folder.iterdir())])
    assert torch.equal(first, second)
    assert np.array_equal(first.permute(0, 2, 3, 1), expected)
    assert (loader.stats().cache_hits, loader.stats().pillow_reasons) == (3, {})


def zipped(path, method):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("a/0.jpg", make_jpeg(60, 70))
        archive.writestr("a/1.png", PHOTO)
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_the_core_reads_deflated_members_and_python_the_others(tmp_path, method):
    loader = stoker.Loader(zipped(tmp_path / "x.zip", method), 2, num_workers=0)
    ((images, _),) = loader
    assert np.array_equal(images.permute(0, 2, 3, 1), [pillows(make_jpeg(60, 70)), pillows(PHOTO)])
    assert (loader.stats().stage_seconds["source"] == 0) == (method == zipfile.ZIP_DEFLATED)


def test_a_deflated_member_is_checked_against_its_checksum(tmp_path):
    path = zipped(tmp_path / "x.zip", zipfile.ZIP_DEFLATED)
    path.write_bytes(path.read_bytes().replace(struct.pack("<L", zlib.crc32(PHOTO)), bytes(4)))
    with pytest.raises(stoker.DataError, match=r"1\.png.*checksum is wrong"):
        list(stoker.Loader(path, 2, num_workers=0))


@pytest.mark.parametrize("extension", ["None", "_struct"], ids=["moved", "no symbols"])
def test_files_are_declined_if_the_deflate_package_hides_libdeflate(extension):
    program = f"""
import _struct, sys, types
sys.modules["deflate"] = types.SimpleNamespace(_deflate={extension})
from stoker import _core
renderer = _core.Renderer("plain", None, 0)
print(renderer.stored_values(sys.stdin.buffer.read(), 1 << 20), renderer.declined)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], input=PHOTO)
    assert printed == b"None the deflate package does not export libdeflate\n"
