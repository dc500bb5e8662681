"""Truncated files, files that claim too many pixels, and Pillow's process-wide settings."""

import io
import pickle
import struct
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin
from support import Records, encode, make_jpeg, noise

import stoker
from stoker._codecs import pillow, settings

ALLOW = pillow.DecodeOptions(allow_truncated=True)
KINDS = {
    "jpeg": ("JPEG", {}),
    "progressive": ("JPEG", {"progressive": True}),
    "png": ("PNG", {}),
    "gif": ("GIF", {}),
    "bmp": ("BMP", {}),
    "ppm": ("PPM", {}),
    "tga": ("TGA", {"rle": True}),
    "pcx": ("PCX", {}),
    "tiff": ("TIFF", {}),
    "lzw": ("TIFF", {"compression": "tiff_lzw"}),
    "deflate": ("TIFF", {"compression": "tiff_adobe_deflate"}),
    "packbits": ("TIFF", {"compression": "packbits"}),
    "webp": ("WEBP", {"lossless": True}),
    "jpeg 2000": ("JPEG2000", {}),
}

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(kind, image):
    return encode(image, KINDS[kind][0], **KINDS[kind][1])


def outcome(decode, data):
    try:
        return decode(data).tobytes()
    except Exception:
        return None


@pytest.mark.parametrize("kind", KINDS)
def test_allow_truncated_equals_pillows_switch(kind, monkeypatch):
    data = saved(kind, noise(12, 10))
    cuts = [data[:length] for length in range(len(data) + 1)]
    files = cuts + [cut + bytes(len(data) - len(cut)) for cut in cuts[::7]]
    ours = [outcome(lambda file: pillow.decode_rgb(file, ALLOW), file) for file in files]
    assert ImageFile.LOAD_TRUNCATED_IMAGES is False
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert ours == [outcome(lambda f: Image.open(io.BytesIO(f)).convert("RGB"), f) for f in files]


def test_allow_truncated_does_not_reach_the_decoding_of_another_loader():
    cut = make_jpeg(64, 64)[:-50]
    with ThreadPoolExecutor(1) as other:

        def accepted_by_other_thread(decode):
            return other.submit(outcome, decode, cut).result() is not None

        def own_code(data):
            return Image.open(io.BytesIO(data)).convert("RGB")

        with settings.truncated_files_allowed(True):
            assert pillow.decode_rgb(cut).size == (64, 64)
            assert accepted_by_other_thread(own_code)
            assert not accepted_by_other_thread(pillow.decode_rgb)
        with settings.truncated_files_allowed_in_thread(True):
            assert not accepted_by_other_thread(own_code)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is False


def claiming(kind, side):
    """A tiny file whose header claims a square of another size."""
    data = bytearray(saved(kind, noise(23, 23)))
    if kind == "ppm":
        return bytes(data.replace(b"23 23", b"%d %d" % (side, side)))
    if KINDS[kind][0] == "TIFF":
        for tag in (256, 257, 278):
            for width in (3, 4):
                entry = struct.pack("<HHI", tag, width, 1)
                data = data.replace(entry + b"\x17\0", entry + struct.pack("<H", side))
        return bytes(data)
    layout = {"png": ">II", "jpeg 2000": ">II", "bmp": "<II", "gif": "<HH", "tga": "<HH"}
    pair = struct.Struct(layout.get(kind, ">HH"))
    data = data.replace(pair.pack(23, 23), pair.pack(side, side))
    if kind == "png":
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("allow_truncated", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("pcx", "webp")])
def test_a_file_far_too_short_for_its_size_is_refused_unread(kind, allow_truncated, monkeypatch):
    loader = stoker.Loader(
        Records([claiming(kind, 13000)]), allow_truncated=allow_truncated, num_workers=0
    )
    monkeypatch.setattr(Image.core, "new", lambda *_: pytest.fail("memory was taken"))
    with pytest.raises(stoker.DataError, match=r"far too few for the 13,000 x 13,000"):
        list(loader)


@pytest.mark.parametrize("kind", KINDS)
def test_a_blank_picture_is_never_too_short(kind):
    for mode in ("1", "L", "RGB"):
        if mode != "1" or kind not in ("jpeg 2000", "tga"):
            data = encode(
                Image.new(mode, (1100, 1000)), KINDS[kind][0], optimize=True, **KINDS[kind][1]
            )
            assert pillow.open_image(data).size == (1100, 1000)


def test_an_ordinary_photo_may_be_cut_anywhere_if_that_is_allowed():
    data = encode(Image.new("RGB", (1100, 1000)))[:700] + b"\xff\xd9"
    with pytest.raises(ValueError, match="far too few"):
        pillow.decode_rgb(data)
    assert pillow.decode_rgb(data, ALLOW).size == (1100, 1000)


def test_the_core_decodes_all_that_pillow_would_only_warn_about(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    photo = Records([make_jpeg(50, 40)])
    list(loader := stoker.Loader(photo))
    assert not loader.stats().pillow_reasons
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    with pytest.raises(stoker.DataError, match="decompression bomb"):
        list(stoker.Loader(photo))


def test_settings_carry_variables_filters_and_plugins(monkeypatch):
    class Plain(ImageFile.ImageFile):
        format = "PLAIN"

        def _open(self):
            self._size, self._mode = (2, 1), "L"
            self.tile = [ImageFile._Tile("raw", (0, 0, 2, 1), 5, "L")]

    def restorable(patch):
        patch.setattr(Image, "OPEN", dict(Image.OPEN))
        patch.setattr(Image, "ID", list(Image.ID))
        patch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_CHUNK)

    Image.init()
    before = settings.PillowSettings.current()
    with monkeypatch.context() as patch, warnings.catch_warnings():
        restorable(patch)
        PngImagePlugin.MAX_TEXT_CHUNK = 100 << 20
        Image.register_open("PLAIN", Plain, lambda start: start.startswith(b"plain"))
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        changed = settings.PillowSettings.current()
        assert changed == settings.PillowSettings.current() != before
    assert settings.PillowSettings.current() == before

    restorable(monkeypatch)
    pickle.loads(pickle.dumps(changed)).apply()
    assert np.asarray(pillow.decode_rgb(b"plain\3\4"))[0, :, 0].tolist() == [3, 4]
    assert pillow.decode_rgb(encode(noise(4, 4), "PNG", icc_profile=bytes(2 << 20))).size == (4, 4)
    assert settings.pixel_limit() == Image.MAX_IMAGE_PIXELS


def test_settings_leave_out_what_a_running_loader_allows():
    before = settings.PillowSettings.current()
    with settings.truncated_files_allowed(True):
        assert settings.PillowSettings.current() == before


def test_a_plugin_that_cannot_be_pickled_is_left_out(monkeypatch):
    before, lock = settings.PillowSettings.current(), threading.Lock()
    monkeypatch.setitem(Image.OPEN, "LOCKED", (lambda *_: lock, None))
    assert settings.PillowSettings.current() == before
