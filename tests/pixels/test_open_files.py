"""A file that is opened once, and then checked or rendered any number of times."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import encode, make_jpeg, noise

from stoker import _core
from stoker._transforms.native import BLACK_BORDER, Normalising, View, ops

RGB = View((), 3, torch.uint8, None, Normalising(), True).output()
LIMIT = 1 << 30


def window(renderer, source, left, top, width, height):
    result = np.empty((height, width, 3), np.uint8)
    crop = [ops.Crop(top, left, (height, width), BLACK_BORDER)]
    done = renderer.render_into(source, crop, RGB, result.ctypes.data, result.nbytes)
    return result if done else None


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def counts(renderer):
    taken = renderer.take_counters()
    return taken.index_hits, taken.index_misses, taken.cache_hits, taken.cache_misses


def test_the_headers_say_what_pillow_would():
    renderer, exif = _core.Renderer("plain", None, 0), Image.Exif()
    exif[0x0112] = 6
    xmp = b'<x tiff:Orientation="3"/>'
    for data, expected in [
        (make_jpeg(40, 30), (3, False, 1)),
        (make_jpeg(40, 30, "grey"), (1, False, 1)),
        (make_jpeg(40, 30, exif=exif), (3, True, 6)),
        (make_jpeg(40, 30, xmp=xmp), (3, True, 0)),
    ][: 4 if b"tiff:" in make_jpeg(8, 8, xmp=xmp) else 3]:  # Pillow writes XMP from 11.0 on.
        file = renderer.open_file(data, 1200)
        assert (file.width, file.height, file.data) == (40, 30, data)
        assert (file.channels, file.has_metadata, file.orientation) == expected
    assert counts(renderer) == (0, 0, 0, 0)


def test_other_files_are_left_to_pillow():
    renderer, image = _core.Renderer("plain", None, 0), Image.fromarray(noise(40, 30))
    for data, limit, reason in [
        (encode(image, "BMP"), LIMIT, "not a JPEG or PNG"),
        (encode(image, "MPO", save_all=True, append_images=[image]), LIMIT, "several pictures"),
        (encode(image.convert("CMYK")), LIMIT, "CMYK"),
        (encode(image), 1199, "limit"),
    ]:
        assert renderer.open_file(data, limit) is None
        assert reason in renderer.declined


def test_a_damaged_file_fails_every_check_and_every_window():
    renderer, data = _core.Renderer("plain", None, 0), make_jpeg(200, 200, noisy=True)
    file = renderer.open_file(data[:-500], LIMIT)
    for _ in range(2):
        assert not renderer.check(file)
        assert window(renderer, file, 0, 0, 8, 8) is None


@pytest.mark.parametrize("level", [None, 0, 1, 2])
def test_files_may_be_rendered_in_any_order_and_are_counted_once(simd, level, tmp_path):
    index = _core.IndexStore(simd, str(tmp_path / "index"), 8, 1 << 20)
    (tmp_path / "cache").touch()
    cache = _core.CacheStore.open(simd, str(tmp_path / "cache"), False, 1, 4, 1 << 22, 4)
    renderer = _core.Renderer(simd, index, 0, None if level is None else cache, level or 0)
    kinds = [("4:2:0", False), ("grey", False), ("4:4:4", True)]
    datas = [make_jpeg(300, 200, kind, 0, True, progressive=scans) for kind, scans in kinds]
    pixels = [decoded(data) for data in datas]
    plan, random = _core.Plan((), [((), RGB)]), np.random.default_rng(0)
    for epoch in range(2):
        files = [renderer.open_file(data, LIMIT, (i, 7)) for i, data in enumerate(datas)]
        for i in [0, 1, 2, *random.integers(3, size=20)]:
            x, y, other = random.integers(0, (250, 150, 5)).tolist()
            if other == 0:
                assert renderer.check(files[i])
            elif other == 1:
                assert (window(renderer, pixels[i - 1], 0, 0, 9, 9) == pixels[i - 1][:9, :9]).all()
            elif other == 2:
                ((whole, _, _),) = renderer.render_open(plan, 0, files[i])
                assert whole.tobytes() == pixels[i].tobytes()
            result = window(renderer, files[i], x, y, 50, 33)
            np.testing.assert_array_equal(result, pixels[i][y : y + 33, x : x + 50])
        cached = 0 if level is None else 3
        later = (0 if level in (1, 2) else 3, 0, cached, 0)
        assert counts(renderer) == (later if epoch else (0, 3, 0, cached))


def test_another_use_of_the_decoder_does_not_disturb_an_open_file():
    renderer, (data, other) = _core.Renderer("plain", None, 0), (make_jpeg(40, 30), make_jpeg(9, 9))
    file, plan = renderer.open_file(data, LIMIT), _core.Plan((), [((), RGB)])
    for disturb in (
        lambda: renderer.render_file(plan, 0, other, LIMIT, False, None),
        lambda: renderer.index_to_store(other),
        lambda: renderer.open_file(other[:30], LIMIT),
    ):
        assert renderer.check(file)
        disturb()
        np.testing.assert_array_equal(window(renderer, file, 0, 0, 40, 30), decoded(data))


def test_a_buffer_of_the_wrong_size_is_refused_untouched():
    renderer, buffer = _core.Renderer("plain", None, 0), np.zeros(100, np.uint8)
    for source in renderer.open_file(make_jpeg(40, 30), LIMIT), noise(40, 30):
        with pytest.raises(ValueError, match="3600 bytes, and the buffer 100"):
            renderer.render_into(source, [], RGB, buffer.ctypes.data, buffer.nbytes)
    assert not buffer.any()
