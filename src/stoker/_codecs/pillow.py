"""Every image that the fast decoder declines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"

_RELEASE = tuple(int(part) for part in PIL.__version__.split(".")[:2])

# The core's name for the installed Pillow's resize. The order of its passes changed in 12.2 and 13.
RESAMPLING = (
    "pillow-13" if _RELEASE >= (13, 0) else "pillow-12.2" if _RELEASE >= (12, 2) else "pillow-10"
)


class DecodeOptions(NamedTuple):
    allow_truncated: bool = False
    exif_orientation: bool = False


_STRICT = DecodeOptions()


def open_image(encoded: bytes) -> ImageFile.ImageFile:
    """Reads the headers only."""
    if not encoded:
        raise ValueError("the file is empty")
    try:
        image = Image.open(io.BytesIO(encoded))
    except UnidentifiedImageError:
        raise ValueError("not an image that Pillow can read") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} PIL.Image.MAX_IMAGE_PIXELS is half that limit") from None
    if image.format == "EPS":
        raise ValueError("it is a PostScript program, which would have to be run")
    return image


def decode_rgb(encoded: bytes, decoding: DecodeOptions = _STRICT) -> Image.Image:
    """Pillow's `convert("RGB")`, except that 16-bit grey is scaled where Pillow would clip it."""
    image: Image.Image = load_image(encoded, decoding)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # The high byte, which is also what Pillow keeps of 16-bit colour.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def rgb_image(image: bytes | np.ndarray) -> Image.Image:
    """Of a record's image."""
    return Image.fromarray(image) if isinstance(image, np.ndarray) else decode_rgb(image)


def load_image(encoded: bytes, decoding: DecodeOptions) -> ImageFile.ImageFile:
    # Pillow's own switch for truncated files would reach every other loader and thread too.
    cut_jpeg = decoding.allow_truncated and encoded.startswith(JPEG_START)
    image = open_image(encoded + _JPEG_END if cut_jpeg else encoded)
    try:
        image.load()
    except OSError as error:
        if not (decoding.allow_truncated and "truncated" in str(error).lower()):
            raise
        image.tile = []  # What has been decoded so far stays.
    if decoding.exif_orientation:
        _turn_upright(image)
    return image


def jpeg_info(file: str | bytes | IO[bytes], decoding: DecodeOptions) -> dict[Any, Any]:
    """What `Image.info` would be after `load_image`, from the headers alone."""
    with Image.open(file, formats=["JPEG"]) as image:
        if not decoding.exif_orientation:
            return image.info
        blank = Image.new("L", (1, 1))
        blank.info = image.info
        _turn_upright(blank)
        return blank.info


def _turn_upright(image: Image.Image) -> None:
    """Pillow turns it and then writes the other tags back, which fails at one of the wrong type."""
    tags = image.getexif()
    had_orientation = ExifTags.Base.Orientation in tags
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:
        if not had_orientation or ExifTags.Base.Orientation in tags:
            raise
        image.info.pop("exif", None)  # It would have the image turned again.


def orientation(image: bytes | np.ndarray) -> int:
    """EXIF's number for how a record's image is stored; 1 if it is upright."""
    tags = open_image(image).getexif() if isinstance(image, bytes) else {}
    found = tags.get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1


@contextmanager
def truncated_files_allowed(allowed: bool) -> Iterator[None]:
    """For a dataset that calls Pillow itself."""
    if not allowed or ImageFile.LOAD_TRUNCATED_IMAGES:
        yield
        return
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False


def switches() -> tuple[int | None, bool]:
    """What scripts set at their top, which a spawned worker does not run."""
    return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES


def set_switches(values: tuple[int | None, bool]) -> None:
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = values


def pixel_limit() -> int:
    """The size above which Pillow warns of a decompression bomb."""
    limit = Image.MAX_IMAGE_PIXELS
    return int(min(limit, 1 << 62)) if limit is not None else 1 << 62
