"""Opens and decodes image files with Pillow, which takes every file that the core declines."""

import io
from typing import IO, Any, NamedTuple

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from stoker._codecs import settings, wide
from stoker._codecs.file_length import check_length

_RELEASE = tuple(int(part) for part in PIL.__version__.split(".")[:2])

# The core's name for the installed Pillow's resize. The order of its passes changed in 12.2 and 13.
RESAMPLING = (
    "pillow-13" if _RELEASE >= (13, 0) else "pillow-12.2" if _RELEASE >= (12, 2) else "pillow-10"
)


class DecodeOptions(NamedTuple):
    """The user's choices that decide which pixels a file gives."""

    allow_truncated: bool = False
    exif_orientation: bool = False
    value_range: wide.ValueRange | None = None  # black and white, for images of over 8 bits


_DEFAULTS = DecodeOptions()


def open_image(encoded: bytes, decoding: DecodeOptions = _DEFAULTS) -> ImageFile.ImageFile:
    """Reads the headers of a file. Raises ValueError if it is no image, or unsafe to decode."""
    if not encoded:
        raise ValueError("the file is empty")
    with settings.truncated_files_allowed_in_thread(decoding.allow_truncated):
        try:
            image = Image.open(io.BytesIO(encoded))
        except UnidentifiedImageError:
            raise ValueError("not an image that Pillow can read") from None
        except Image.DecompressionBombError as error:
            raise ValueError(f"{error} PIL.Image.MAX_IMAGE_PIXELS is half that limit") from None
        if image.format == "EPS":
            raise ValueError("it is a PostScript program, which would have to be run")
        check_length(image, encoded)
    return image


def load_image(encoded: bytes, decoding: DecodeOptions) -> ImageFile.ImageFile:
    """Decodes a file, and leaves it in its own mode."""
    return _load(open_image(encoded, decoding), decoding)


def decode_rgb(encoded: bytes, decoding: DecodeOptions = _DEFAULTS) -> Image.Image:
    """Decodes a file to RGB: as Pillow converts it, or as `wide` does if it has over 8 bits."""

    def reload(tiles: list[Any]) -> Image.Image:
        again = open_image(encoded, decoding)
        again.tile = tiles
        return _load(again, decoding)

    image = open_image(encoded, decoding)
    tiles = list(image.tile or ())
    return wide.to_rgb(_load(image, decoding), tiles, reload, decoding.value_range)


def rgb_image(image: bytes | np.ndarray, decoding: DecodeOptions = _DEFAULTS) -> Image.Image:
    """Returns a record's image, which is a file's bytes or RGB pixels, as a PIL image."""
    return Image.fromarray(image) if isinstance(image, np.ndarray) else decode_rgb(image, decoding)


def _load(image: ImageFile.ImageFile, decoding: DecodeOptions) -> ImageFile.ImageFile:
    with settings.truncated_files_allowed_in_thread(decoding.allow_truncated):
        image.load()
    if decoding.exif_orientation:
        _turn_upright(image)
    return image


def header_info(file: str | bytes | IO[bytes], decoding: DecodeOptions) -> dict[Any, Any]:
    """Returns what `Image.info` would be after `decode_rgb`, but decodes no pixels."""
    with Image.open(file) as image:
        if isinstance(image, PngImageFile) and not image.is_animated:
            skip_png_pixels(image)
        if not (decoding.exif_orientation or "transparency" in image.info):
            return image.info
        blank = Image.new(image.mode, (1, 1))
        blank.info = image.info
        if image.mode == "P" and image.palette:
            blank.putpalette(image.palette)
        if decoding.exif_orientation:
            _turn_upright(blank)
        return blank.convert("RGB").info


def skip_png_pixels(image: PngImageFile, has_trailer: bool = True) -> None:
    """Has Pillow read the chunks that follow the pixels, as it does when it has loaded them."""
    assert image.fp is not None
    if has_trailer:
        image.fp.seek(image.tile[0][2])
    else:
        image.fp.seek(0, io.SEEK_END)
    fields = vars(image)
    fields["_PngImageFile__idat"] = fields["_PngImageFile__prepare_idat"] if has_trailer else 0
    image.load_end()


def _turn_upright(image: Image.Image) -> None:
    """Applies the EXIF orientation in place, even if other EXIF tags are malformed.

    Pillow turns the image and then rewrites the other tags, which fails if one has the wrong type.
    """
    tags = image.getexif()
    had_orientation = ExifTags.Base.Orientation in tags
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:
        if not had_orientation or ExifTags.Base.Orientation in tags:
            raise
        image.info.pop("exif", None)  # It still has the orientation, which must not apply twice.


def orientation(image: bytes | np.ndarray, decoding: DecodeOptions = _DEFAULTS) -> int:
    """Returns the EXIF orientation of a record's image, from 1 (upright) to 8."""
    if not isinstance(image, bytes):
        return 1
    # To find a PNG file's tags, Pillow may have to decode it.
    with settings.truncated_files_allowed_in_thread(decoding.allow_truncated):
        found = open_image(image, decoding).getexif().get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1
