"""Writes PNG files that Pillow cannot: of any depth, interlaced, with any filters and chunks."""

import struct
import zlib
from itertools import pairwise

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
# Each colour type with each depth that it may have.
LAYOUTS = [
    *((0, depth) for depth in (1, 2, 4, 8, 16)),
    *((3, depth) for depth in (1, 2, 4, 8)),
    *((colour, depth) for colour in (2, 4, 6) for depth in (8, 16)),
]
_PASSES = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
_PASSES += [(0, 1, 1, 2)]


def joined(chunks):
    """Returns the file that has these pairs of a type and data."""
    return SIGNATURE + b"".join(
        struct.pack(">L", len(data)) + kind + data + struct.pack(">L", zlib.crc32(kind + data))
        for kind, data in chunks
    )


def chunks_of(file):
    chunks, at = [], len(SIGNATURE)
    while at + 12 <= len(file):
        stop = at + 8 + int.from_bytes(file[at : at + 4], "big")
        chunks.append((file[at + 4 : at + 8], file[at + 8 : stop]))
        at = stop + 4
    return chunks


def png_chunks(samples, colour, depth, rng, interlaced=False, filters=range(5), level=6):
    """Returns the chunks of a file of H x W x C samples. `rng` picks each row's filter."""
    height, width, _ = samples.shape
    passes = _PASSES if interlaced else [(0, 0, 1, 1)]
    pictures = [samples[top::down, left::across] for left, top, across, down in passes]
    rows = b"".join(_filtered(each, depth, rng, filters) for each in pictures if each.size)
    header = struct.pack(">LLBBBBB", width, height, depth, colour, 0, 0, interlaced)
    palette = [(b"PLTE", rng.randbytes(3 << depth))] if colour == 3 else []
    return [(b"IHDR", header), *palette, (b"IDAT", zlib.compress(rows, level)), (b"IEND", b"")]


def _filtered(samples, depth, rng, filters):
    height, _, channels = samples.shape
    if depth < 8:
        bits = np.unpackbits(samples.astype(np.uint8), axis=2)[:, :, -depth:]
        rows = np.packbits(bits.reshape(height, -1), axis=1)
    else:
        rows = samples.astype(f">u{depth // 8}").reshape(height, -1).view(np.uint8)
    pixel = max(1, channels * depth // 8)
    padded = np.pad(rows.astype(int), [(1, 0), (pixel, 0)])
    left, above, corner = padded[1:, :-pixel], padded[:-1, pixel:], padded[:-1, :-pixel]
    neighbours = np.stack([left, above, corner])
    paeth = np.choose(abs(left + above - corner - neighbours).argmin(0), neighbours)
    chosen = np.array(rng.choices(filters, k=height))[:, None]
    predicted = np.choose(chosen, [0 * left, left, above, (left + above) // 2, paeth])
    return np.hstack([chosen, rows - predicted]).astype(np.uint8).tobytes()


def random_samples(rng, width, height, colour, depth):
    """Close values make ties in Paeth's rule, and distant ones overflow a byte."""
    levels = rng.choice([min(5, 1 << depth), 1 << depth])
    generator = np.random.default_rng(rng.randrange(1 << 32))
    return generator.integers(0, levels, (height, width, SAMPLES[colour]))


def odd_png(rng):
    colour, depth = rng.choice(LAYOUTS)
    width, height = (rng.randint(1, rng.choice([4, 20, 70])) for _ in range(2))
    filters = rng.choice([range(5), range(5), [rng.randrange(5)], [0, 0, 2, 2, 4]])
    samples = random_samples(rng, width, height, colour, depth)
    level = rng.choice([0, 1, 6, 9])
    *start, (_, stream), end = png_chunks(
        samples, colour, depth, rng, rng.random() < 0.3, filters, level
    )
    if colour == 3:
        start[1] = b"PLTE", start[1][1][: 3 * rng.choice([256, rng.randint(1, 1 << depth)])]
    if colour < 4 and rng.random() < 0.3:
        count = rng.randint(1, len(start[1][1]) // 3) if colour == 3 else 2 * SAMPLES[colour]
        start.append((b"tRNS", bytes(rng.choices([0, 1, 255, 255], k=count))))
    cuts = [0, *sorted(rng.choices(range(len(stream)), k=rng.choice([0, 0, 1, 4]))), len(stream)]
    parts = [(b"IDAT", stream[begin:stop]) for begin, stop in pairwise(cuts)]
    before, after = ([odd_chunk(rng) for _ in range(rng.choice([0, 0, 1, 2]))] for _ in range(2))
    return joined([*start, *before, *parts, *after, end])


def odd_chunk(rng):
    """Returns a sound chunk that holds no pixels."""
    turn = rng.randint(1, 8)
    exif = b"MM\0*" + struct.pack(">LHHHLHHL", 8, 1, 0x0112, 3, 1, turn, 0, 0)
    key = rng.choice(
        [b"Title"] * 8
        + [b"XML:com.adobe.xmp", b"exif", b"xmp", b"Raw profile type exif", b"icc_profile"]
        + [b"interlace", b"bbox", b"transparency", b"default_image", b"dpi", b""]
    )
    text = rng.choice([b"words", b"", b"\xff", b'<x tiff:Orientation="%d"/>' % turn, exif])
    return rng.choice(
        [
            (b"eXIf", exif),
            (b"tEXt", key + b"\0" + text),
            (b"zTXt", key + b"\0\0" + zlib.compress(text)),
            (b"iTXt", key + b"\0\0\0en\0\0" + text),
            (b"iTXt", key + b"\0\1\0\0\0" + zlib.compress(text)),
            (b"iCCP", b"profile\0\0" + zlib.compress(text)),
            (b"gAMA", rng.randbytes(4)),
            (b"cHRM", rng.randbytes(32)),
            (b"sRGB", b"\0"),
            (b"pHYs", rng.randbytes(8) + b"\1"),
            (b"tIME", rng.randbytes(7)),
            (b"prVt", text),
        ]
    )
