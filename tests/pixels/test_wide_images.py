"""Images of more than 8 bits a sample: kept, scaled, or refused with the name of the option."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import Records, encode
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._codecs import pillow, wide

RAMP = np.arange(256).reshape(16, 16)
COLOURS = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=2)


def png(values):
    """Writes 16-bit grey, grey with alpha, RGB or RGBA. Pillow can write only the first."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def tiff(values, dtype="<u2", deflate=False, bits=None, data=None):
    values = np.atleast_3d(values).astype(dtype)
    (height, width, channels), order = values.shape, dtype[0]
    data = data or values.tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: bits or 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: height, 279: len(data)}
    tags |= {339: "uif".index(values.dtype.kind) + 1}
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return start + data + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def netpbm(values, largest=65535):
    header = f"P{5 if values.ndim == 2 else 6} 16 16 {largest}\n"
    return header.encode() + values.astype(">u2").tobytes()


def with_alpha(values):
    return np.dstack([values, np.full((16, 16), 65535)])


GREY = {
    "png": png,
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, ">u2"),
    "deflated tiff": lambda values: tiff(values, deflate=True),
    "pgm": netpbm,
    "jpeg 2000": lambda values: encode(values.astype(np.uint16), "JPEG2000"),
}
OTHER_GREY = {
    "int16": lambda values: tiff(values, "<i2"),
    "int32": lambda values: tiff(values, "<i4"),
    "uint32": lambda values: tiff(values, "<u4"),
    "float32": lambda values: tiff(values, "<f4"),
}
COLOUR = {name: write for name, write in GREY.items() if name != "jpeg 2000"} | {
    "png with alpha": lambda values: png(with_alpha(values)),
}
SIXTEEN_BITS = [
    *(pytest.param(write, RAMP, id=f"grey {name}") for name, write in GREY.items()),
    *(pytest.param(write, COLOURS, id=f"colour {name}") for name, write in COLOUR.items()),
    pytest.param(lambda values: png(with_alpha(values)), RAMP, id="grey png with alpha"),
]


def check(data, expected, value_range=None):
    pixels = np.asarray(pillow.decode_rgb(data, pillow.DecodeOptions(value_range=value_range)))
    np.testing.assert_array_equal(pixels, np.broadcast_to(np.atleast_3d(expected), pixels.shape))


def check_refused(data, found=""):
    with pytest.raises(ValueError, match=f"{found}.*value_range="):
        pillow.decode_rgb(data)


@pytest.mark.parametrize("kind", GREY | OTHER_GREY)
def test_values_that_fit_a_byte_are_kept_as_pillow_keeps_them(kind):
    check((GREY | OTHER_GREY)[kind](RAMP), RAMP)


@pytest.mark.parametrize(("write", "levels"), SIXTEEN_BITS)
def test_data_that_uses_sixteen_bits_is_scaled(write, levels):
    check(write(levels * 257), levels)


@pytest.mark.parametrize(("write", "levels"), SIXTEEN_BITS)
def test_a_dark_picture_that_was_widened_from_eight_bits_comes_back(write, levels):
    check(write(levels // 8 * 257), levels // 8)
    check(write(levels // 128 * 65535), levels // 128 * 255)
    check(write(levels * 0), 0)


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize(("write", "levels"), SIXTEEN_BITS)
def test_fewer_bits_in_a_sixteen_bit_file_need_a_range(write, levels, bits):
    data = write(levels << bits - 8)
    check_refused(data, f"from 0 to {255 << bits - 8}")
    check(data, levels, (0, (1 << bits) - 1))


@pytest.mark.parametrize("kind", COLOUR)
def test_colour_that_pillow_would_turn_black_needs_a_range(kind):
    check_refused(COLOUR[kind](COLOURS))
    check(COLOUR[kind](COLOURS), COLOURS, (0, 255))


@pytest.mark.parametrize(("write", "levels"), SIXTEEN_BITS)
def test_a_bright_picture_that_would_go_blank_needs_a_range(write, levels):
    check_refused(write(levels // 4 + 32768))


@pytest.mark.parametrize(("write", "levels"), SIXTEEN_BITS)
def test_a_marker_for_missing_data_does_not_decide_the_range(write, levels):
    check_refused(write(np.where(levels == 7, 65535, levels * 4)))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [(RAMP * 257 - 32768, "<i2"), (RAMP << 24, "<u4"), ((RAMP << 24) - (1 << 31), "<i4")],
)
def test_other_integer_types_are_scaled_if_they_are_used(values, dtype):
    check(tiff(values, dtype), RAMP)


@pytest.mark.parametrize(
    ("values", "dtype", "value_range"),
    [
        (RAMP * 16 - 1024, "<i2", (-1024, 3071)),
        (RAMP * 128, "<i2", (0, 32767)),
        (RAMP - 128, "<i2", (-128, 127)),
        (RAMP * 257, "<i4", (0, 65535)),
        (RAMP / 255, "<f4", (0, 1)),
        (RAMP + 0.5, "<f4", (0, 256)),
        (np.where(RAMP == 0, np.nan, RAMP), "<f4", (0, 255)),
    ],
)
def test_other_data_needs_a_range(values, dtype, value_range):
    check_refused(tiff(values, dtype))
    check(tiff(values, dtype), RAMP, value_range)


def test_a_range_that_the_header_states_is_used_however_dark_the_picture():
    check(netpbm(RAMP // 8 * 4, largest=1023), RAMP // 8)
    check(netpbm(RAMP, largest=1023), RAMP, (0, 255))
    twelve_bits = bytes.fromhex("".join(f"{value:03x}" for value in (RAMP // 8 * 16).flat))
    check(tiff(RAMP, bits=12, data=twelve_bits), RAMP // 8)
    data = netpbm(COLOURS // 8 * 4, largest=1023)
    check(data, np.asarray(Image.open(io.BytesIO(data))))


def test_a_range_clips_wide_images_and_leaves_others_alone():
    check(png(RAMP * 4), (RAMP * 4 - 100).clip(0, 255), (100, 355))
    check(encode(RAMP.astype(np.uint8), "PNG"), RAMP, (100, 355))


@pytest.mark.parametrize("value", [255, (1,), (1, 1), (2, 1), (0, np.inf), ("0", "1"), "01"])
def test_a_range_must_be_two_rising_numbers(value):
    with pytest.raises(ValueError, match="value_range"):
        wide.checked_value_range(value)


def test_a_loader_follows_the_same_rule_for_an_image_folder(tmp_path):
    (tmp_path / "a").mkdir()
    for name, values in [("0", RAMP), ("1", RAMP * 257), ("2", RAMP * 16)]:
        (tmp_path / "a" / f"{name}.png").write_bytes(png(values))
    batches = iter(stoker.Loader(ImageFolder(tmp_path, T.PILToTensor()), num_workers=0))
    for _ in range(2):
        assert next(batches)[0][0].tolist() == [RAMP.tolist()] * 3
    with pytest.raises(stoker.DataError, match=r"2\.png.*stoker.open\(path, value_range="):
        next(batches)


def test_python_steps_see_the_metadata_of_a_wide_image():
    data = encode((RAMP * 257).astype(np.uint16), "PNG", dpi=(300, 300))
    loader = stoker.Loader(Records([data]), transform=lambda x: x.info["dpi"][0], num_workers=0)
    assert next(iter(loader))[0].round().tolist() == [300]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_source_keeps_its_own_range_through_a_loader_and_its_cache(tmp_path, workers):
    (tmp_path / "data/a").mkdir(parents=True)
    (tmp_path / "data/a/0.png").write_bytes(png(RAMP * 16))
    sources = [stoker.open(tmp_path / "data", value_range=(0, high)) for high in (4095, 8191)]
    expected = [RAMP.tolist(), (RAMP // 2).tolist()]
    assert [np.asarray(source[0][0])[..., 0].tolist() for source in sources] == expected
    both = stoker.Loader(sources[0] + sources[1], num_workers=workers)
    assert [images[0, 0].tolist() for images, _ in both] == expected
    for source, levels in zip(sources, expected, strict=True):
        cache = stoker.Cache("decoded", size="1MB", directory=tmp_path / "kept")
        cached = stoker.Loader(source, cache=cache, num_workers=workers)
        for _ in range(2):
            assert next(iter(cached))[0][0, 0].tolist() == levels
