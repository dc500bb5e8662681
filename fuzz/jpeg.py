"""Whatever the fast decoder accepts, Pillow decodes to the same pixels."""

import collections
import io
import random
import re
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

from fuzz.core import INSTRUCTION_SETS, WHOLE, Declined, empty_shelf, plan_of, render
from fuzz.odd_jpegs import odd_jpeg, segment
from stoker._cli.workloads import photo_like
from stoker._codecs import pillow
from stoker._transforms.native import BLACK_BORDER, ops

MAX_BYTES = 8192
OWN_MUTATIONS = 0.5
# Coverage of Pillow's headers leads the fuzzer to files that it reads in another way.
INSTRUMENTED = ("PIL.JpegImagePlugin", "PIL.MpoImagePlugin", "PIL.TiffImagePlugin")

_SEGMENT = re.compile(rb"\xff[\xc0-\xc4\xda-\xef\xfe]")
# By orientation, as in exif_transpose, which can also fail at writing the tags back.
_TURNS = {number: Image.Transpose(turn) for number, turn in enumerate((0, 3, 1, 5, 4, 6, 2), 2)}
# Most of a corpus is files that are declined, each for a reason of its own.
_accepted = collections.defaultdict(lambda: collections.deque(maxlen=256))


def seeds():
    rng = random.Random(0)
    yield from (odd_jpeg(rng) for _ in range(80))
    for number in range(12):
        options = {"quality": 8 * number + 10, "optimize": number % 2, "subsampling": number % 3}
        image = photo(9 + 5 * number, 60 - 4 * number, "L" if number % 4 == 3 else "RGB")
        yield saved(image, restart_marker_blocks=number % 5, **options)
        yield saved(image, restart_marker_blocks=number % 5, progressive=True, **options)
    yield from _with_metadata(photo(11, 6))


def photo(width, height, mode="RGB"):
    return photo_like(width, height, np.random.default_rng(width)).convert(mode)


def saved(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def _with_metadata(image):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif.update({0x010F: "make", 0x0112: orientation, 0x011A: 72.0, 0x0128: 2})
        exif[ExifTags.IFD.Exif] = {0x9000: b"0230"}
        yield saved(image, optimize=True, exif=exif)
    yield saved(image, optimize=True, icc_profile=b"profile", comment="comment", dpi=(3, 4))
    yield saved(image, optimize=True, xmp=b'<x tiff:Orientation="6"/> hdrgm:Version="')
    yield saved(image, "MPO", optimize=True, save_all=True, append_images=[image])
    plain = saved(image, optimize=True)
    resolution = b"8BIM\x03\xed\0\0" + struct.pack(">L", 16) + bytes(16)
    for marker, payload in [
        (0xED, b"Photoshop 3.0\0" + resolution + b"8BIM\4\4\2ab\0\0\0\0\3xyz\0"),
        (0xEE, b"Adobe\0\x64\0\0\0\0\1"),
        (0xE2, b"FPXR\0data"),
    ]:
        yield plain[:2] + segment(marker, payload) + plain[20:]  # in place of JFIF


def mutate(data, rng):
    """Mostly in ways that leave a file which the fast decoder still takes."""
    if _accepted and rng.random() < 0.8:
        data = rng.choice(rng.choice(list(_accepted.values())))
    starts = [match.start() for match in _SEGMENT.finditer(data)]
    if not starts or rng.random() < 0.1:
        return odd_jpeg(rng)
    start = rng.choice(starts)
    stop = min(start + 2 + int.from_bytes(data[start + 2 : start + 4], "big"), len(data))
    if rng.random() < 0.7:
        at = rng.choice([rng.randrange(start, stop), rng.randrange(len(data))])
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    payload = data[start + 4 : stop]
    cut = rng.randint(0, len(payload))
    payload = rng.choice([payload[:cut], payload + rng.randbytes(rng.randint(1, 12))])
    changed, old = segment(data[start + 1], payload[:60000]), data[start:stop]
    return data[:start] + rng.choice([changed, changed, old + changed, old * 2, b""]) + data[stop:]


def check(data):
    rng = random.Random(zlib.crc32(data))
    upright = b"Exif" in data or b"xap" in data
    upright = upright and rng.random() < 0.7
    shelf = empty_shelf() if rng.random() < 0.2 else None
    # A larger file can afford more checkpoints.
    original, data = data, data + bytes(rng.choice([0, 0, 3000, 30_000]))
    try:
        whole = render(data, WHOLE, rng.choice(INSTRUCTION_SETS), upright, shelf=shelf)
    except Declined as declined:
        # Only this one depends on the window.
        if "out of range" not in str(declined):
            return "declined"
        whole = None
    expected = _pillows(data, upright)
    pillow.header_info(
        io.BytesIO(data), pillow.DecodeOptions(exif_orientation=upright)
    )  # for Python steps
    assert whole is None or np.array_equal(whole, expected), "the image is not Pillow's"

    height, width, _ = expected.shape
    (top, bottom), (left, right) = (sorted(rng.sample(range(n + 1), 2)) for n in (height, width))
    crop = ops.Pad((-left, -top, right - width, bottom - height), BLACK_BORDER)
    try:
        window = render(data, plan_of(crop), rng.choice(INSTRUCTION_SETS), upright, shelf=shelf)
    except Declined:
        assert whole is None, "a window is declined, but not the image"
        return "declined"
    assert np.array_equal(window, expected[top:bottom, left:right]), "a window is not Pillow's"
    outcome = "equal, progressive" if b"\xff\xc2" in data else "equal"
    _accepted[outcome].append(original)
    return outcome


def _pillows(data, upright):
    image = Image.open(io.BytesIO(data))
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation)) if upright else None
    image = image.convert("RGB")
    return np.asarray(image if turn is None else image.transpose(turn))
