"""Whatever the PNG decoder accepts, Pillow decodes to the same pixels, values and `info`."""

import collections
import contextlib
import functools
import io
import itertools
import random
import zlib

import numpy as np
from PIL import Image

from fuzz.core import (
    INSTRUCTION_SETS,
    MAX_PIXELS,
    WHOLE,
    Declined,
    plan_of,
    render,
    scratch_folder,
)
from fuzz.jpeg import photo, saved
from fuzz.mutations import mutated
from fuzz.odd_pngs import SIGNATURE, chunks_of, joined, odd_chunk, odd_png
from stoker import _core
from stoker._codecs import pillow
from stoker._transforms.native import BLACK_BORDER, ops

MAX_BYTES = 16384
OWN_MUTATIONS = 0.7
INSTRUMENTED = ("PIL.PngImagePlugin",)

_FIRST_PIXEL = plan_of(ops.Crop(0, 0, (1, 1), BLACK_BORDER))
_accepted = collections.deque(maxlen=512)
_checks = itertools.count()


def seeds():
    rng = random.Random(0)
    yield from (odd_png(rng) for _ in range(120))
    for number, mode in enumerate(["RGB", "RGBA", "L", "LA", "P", "1"]):
        yield saved(photo(20 + 7 * number, 60 - 4 * number, mode), "PNG", optimize=number % 2)
    yield saved(photo(9, 7), "PNG", save_all=True, append_images=[photo(9, 7).rotate(90)])


def mutate(data, rng):
    """Changes one chunk and mends the checksums, which would hide most changes otherwise."""
    if _accepted and rng.random() < 0.8:
        data = rng.choice(_accepted)
    if not (chunks := chunks_of(data)) or rng.random() < 0.15:
        return odd_png(rng)
    kind, body = chunks[at := rng.randrange(len(chunks))]
    changes = [[(kind, mutated(body, rng))]] * 4 + [[], [(kind, body)] * 2]
    changes += [[odd_chunk(rng), (kind, body)], [rng.choice(chunks), (kind, body)]]
    if kind == b"IDAT":
        with contextlib.suppress(zlib.error):
            changes += [[(kind, zlib.compress(mutated(zlib.decompress(body), rng)))]] * 6
    chunks[at : at + 1] = rng.choice(changes)
    return joined(chunks)


@functools.lru_cache(1)
def _index_store(generation):
    stem = scratch_folder() / f"png {generation}"
    for old in scratch_folder().glob("png *"):
        old.unlink()
    return _core.IndexStore(INSTRUCTION_SETS[0], str(stem), 4096, 1 << 30)


def check(data):
    if not data.startswith(SIGNATURE):
        return "declined"
    rng = random.Random(zlib.crc32(data))
    upright, simd = rng.random() < 0.5, rng.choice(INSTRUCTION_SETS)
    # Only a larger file is indexed, and only with an index does the decoder stop early.
    original, data = data, data + bytes(rng.choice([0, 5000]))
    store = _index_store(next(_checks) // 4096)
    values = _core.Renderer(simd, None, 0).stored_values(data, MAX_PIXELS)
    if values is not None:
        stored = np.asarray(Image.open(io.BytesIO(data)))
        assert np.array_equal(values.reshape(stored.shape), stored), "the values are not Pillow's"
    try:
        whole = render(data, WHOLE, simd, upright, store)
    except Declined:
        with contextlib.suppress(Declined):
            render(data, _FIRST_PIXEL, simd, upright, store)
            raise AssertionError("the image is declined, but not a window") from None
        return "declined" if values is None else "equal values"
    decoding = pillow.DecodeOptions(exif_orientation=upright)
    image = pillow.decode_rgb(data, decoding)
    expected = np.asarray(image)
    assert np.array_equal(whole, expected), "the image is not Pillow's"
    assert pillow.header_info(io.BytesIO(data), decoding) == image.info, "`info` is not Pillow's"

    height, width, _ = expected.shape
    (top, bottom), (left, right) = (sorted(rng.sample(range(n + 1), 2)) for n in (height, width))
    crop = ops.Pad((-left, -top, right - width, bottom - height), BLACK_BORDER)
    window = render(data, plan_of(crop), rng.choice(INSTRUCTION_SETS), upright, store)
    assert np.array_equal(window, expected[top:bottom, left:right]), "a window is not Pillow's"
    _accepted.append(original)
    return "equal, interlaced" if "interlace" in image.info else "equal"
