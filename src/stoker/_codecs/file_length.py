"""Refuses a file that is too short to hold the image that its header describes.

Some decoders make up the pixels that a file lacks, so a few hundred bytes can take gigabytes. The
bound is the best compression that the format can reach, so it never refuses a complete file. It
applies above one megapixel, or above 33 megapixels if truncated files are allowed.

WebP, AVIF, JPEG 2000 and a few other codings have no such bound. They are refused if they claim
more than `MAX_IMAGE_PIXELS` and have under one byte for every 4,096 pixels. Raise that limit if
such a file is sound.
"""

import re

from PIL import Image, ImageFile, JpegImagePlugin

# Smaller images cost little memory, so Pillow decides about them. Where truncated files are
# allowed that also goes for any ordinary photo, however little is left of it.
_SMALL_PIXELS = 1 << 20
_SMALL_PIXELS_IF_TRUNCATED = 1 << 25

# The best ratio that each method can reach, by Pillow's name for its decoder or TIFF compression.
_BEST_COMPRESSION = {
    "raw": 1,
    "ppm": 1,
    "ppm_plain": 1,
    "bcn": 2,
    "pcx": 32,
    "qoi": 62,
    "packbits": 64,
    "tga_rle": 128,
    "jpeg": 1024,
    "zip": 1032,
    "tiff_deflate": 1032,
    "tiff_adobe_deflate": 1032,
    "gif": 2731,
    "tiff_lzw": 2731,
}

# Other methods can store a blank image of any size in a few bytes. They are held to this bound only
# above MAX_IMAGE_PIXELS, where Pillow already suspects a decompression bomb.
_SUSPECT_PIXELS_PER_BYTE = 4096

_ARITHMETIC_FRAME = re.compile(rb"\xff[\xc9\xca]\x00.\x08", re.DOTALL)


def check_length(image: ImageFile.ImageFile, encoded: bytes) -> None:
    """Raises ValueError if `encoded` cannot hold `image`, which is opened but not yet loaded."""
    pixels = image.width * image.height
    if pixels <= (_SMALL_PIXELS_IF_TRUNCATED if ImageFile.LOAD_TRUNCATED_IMAGES else _SMALL_PIXELS):
        return
    problem = (
        f"the file has {len(encoded):,} bytes, far too few for the "
        f"{image.width:,} x {image.height:,} pixels that its header claims"
    )
    if (bits := _fewest_bits_per_pixel(image, encoded)) is not None:
        if 8 * len(encoded) < bits * pixels:
            raise ValueError(problem)
    elif pixels > max(Image.MAX_IMAGE_PIXELS or pixels, _SUSPECT_PIXELS_PER_BYTE * len(encoded)):
        raise ValueError(f"{problem}; if it is sound, raise PIL.Image.MAX_IMAGE_PIXELS")


def _fewest_bits_per_pixel(image: ImageFile.ImageFile, encoded: bytes) -> float | None:
    """Returns the least that a complete file can spend, or None if its format has no such bound."""
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        return None if _ARITHMETIC_FRAME.search(encoded) else _fewest_jpeg_bits(image)
    method = image.tile[0][0] if image.tile and image.format not in ("WEBP", "AVIF") else None
    if method == "libtiff":
        method = image.info.get("compression")
    if method not in _BEST_COMPRESSION:
        return None
    may_be_packed = image.mode in ("1", "L", "P") and method != "gif"
    return (1 if may_be_packed else 8) / _BEST_COMPRESSION[method]


def _fewest_jpeg_bits(image: JpegImagePlugin.JpegImageFile) -> float:
    """Each block of 8 x 8 samples has a code for its mean and, unless progressive, an end code."""
    factors = [(max(across, 1), max(down, 1)) for _, across, down, _ in image.layer] or [(1, 1)]
    blocks = sum(across * down for across, down in factors)
    pixels = 64 * max(across for across, _ in factors) * max(down for _, down in factors)
    return (1 if image.info.get("progressive") else 2) * blocks / pixels
