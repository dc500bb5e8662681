"""Every image that the fast decoder declines."""

import io
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError


def open_image(encoded: bytes) -> Image.Image:
    """Reads the headers only."""
    if not encoded:
        raise ValueError("the file is empty")
    try:
        image = Image.open(io.BytesIO(encoded))
    except UnidentifiedImageError:
        raise ValueError("not an image that Pillow can read") from None
    if image.format == "EPS":
        raise ValueError("it is a PostScript program, which would have to be run")
    return image


def decode_rgb(encoded: bytes) -> Image.Image:
    """Pillow's `convert("RGB")`, except that 16-bit grey is scaled where Pillow would clip it."""
    image = open_image(encoded)
    image.load()
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # The high byte, which is also what Pillow keeps of 16-bit colour.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def jpeg_info(path: str | bytes) -> dict[Any, Any]:
    with open(path, "rb") as file:
        return Image.open(file, formats=["JPEG"]).info


def pixel_limit() -> int:
    """The size above which Pillow warns of a decompression bomb."""
    limit = Image.MAX_IMAGE_PIXELS
    return int(min(limit, 1 << 62)) if limit is not None else 1 << 62
