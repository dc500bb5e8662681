"""Converts wide images, which have more than 8 bits a sample, to 8-bit RGB.

Pillow's `convert("RGB")` clips wide grey values to 0..255 and keeps the high byte of wide colour.
Either can leave a blank picture, so stoker decides for each image:

- A grey image whose values are all whole numbers from 0 to 255 keeps them, as in Pillow.
- An image that uses the range which its file declares has that range scaled to 0..255. For 16 bits
  this keeps the high byte.
- Anything else, such as floats or 12-bit data in a 16-bit file, is a DataError that shows its
  values and names `value_range`. So is a picture that scaling would leave blank.

A header that states a range settles it: a PGM's `maxval` below 65535, or a TIFF of 12 bits.
Otherwise the range is that of the integer type. An image uses it if some value lies in the upper
three quarters of the positive range, so that the data could not be 10, 12 or 14 bits wide; signed
data must also have a negative value. The type's greatest value does not count, since it often marks
missing data. An 8-bit picture that was multiplied by 257 always comes back exactly.

`value_range` gives the values that mean black and white, in the file's own units. It applies to
every wide image of the dataset, and leaves 8-bit images alone. The range is cut into 256 equal
steps, values outside it are clipped, and NaN becomes black.
"""

import math
import re
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

ValueRange = tuple[float, float]

# Decodes the same file again with other tiles, which are Pillow's instructions to its decoders.
Reload = Callable[[list[Any]], Image.Image]

_SIXTEEN_BITS = (0, 65535)
_WIDE_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]|LA);16([BLN])")  # Pillow's names for the layouts


class _Declared(NamedTuple):
    """The range of values that a file's header allows."""

    range: ValueRange
    is_stated: bool  # False if it is only the range of the integer type


def checked_value_range(value: Any) -> ValueRange | None:
    """Returns a user's `value_range` as a pair of floats, or raises ValueError."""
    if value is None:
        return None
    pair = tuple(value) if isinstance(value, list | tuple | np.ndarray) else ()
    if len(pair) == 2 and all(isinstance(end, Real) for end in pair):
        low, high = float(pair[0]), float(pair[1])
        if -math.inf < low < high < math.inf:
            return low, high
    raise ValueError(f"value_range must be (low, high) with low < high, not {value!r}")


def to_rgb(
    image: ImageFile.ImageFile, tiles: list[Any], reload: Reload, value_range: ValueRange | None
) -> Image.Image:
    """Converts a loaded image of any mode. `tiles` is what `image.tile` was before it was loaded.

    Raises ValueError for a wide image whose range is neither given nor settled by the file.
    """
    pixels: NDArray[np.uint8] | None
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        pixels = _grey_to_bytes(image, tiles, value_range)
    else:
        pixels = _colour_to_bytes(image, tiles, reload, value_range)
    if pixels is None:
        return image if image.mode == "RGB" else image.convert("RGB")
    result = Image.fromarray(pixels).convert("RGB")
    result.info = image.info
    return result


def _grey_to_bytes(
    image: ImageFile.ImageFile, tiles: list[Any], value_range: ValueRange | None
) -> NDArray[np.uint8]:
    values, declared = np.asarray(image), _declared_range(image, tiles)
    if image.mode == "I" and image.format == "TIFF" and _tiff_tag(image, "SampleFormat", 1) == 1:
        values = values.view(np.uint32)  # Pillow has no unsigned 32-bit mode.
    if value_range is None and _fits_bytes(values):
        return values.astype(np.uint8)
    if (largest := _netpbm_maximum(image, tiles)) not in (None, 65535):
        values = np.rint(values * (largest / 65535))  # Pillow has stretched them to 16 bits.
    return _scaled(values, value_range) if value_range else _scaled_as_declared(values, declared)


def _colour_to_bytes(
    image: ImageFile.ImageFile, tiles: list[Any], reload: Reload, value_range: ValueRange | None
) -> NDArray[np.uint8] | None:
    """Returns None if Pillow's own pixels are right, as they are for every 8-bit image."""
    largest = _netpbm_maximum(image, tiles) or 0
    layouts = [_WIDE_COLOUR.fullmatch(_layout(tile)) for tile in tiles]
    if largest <= 255 and not (layouts and all(layouts)):
        return None
    declared = _declared_range(image, tiles)
    high = np.asarray(image)[..., :3]
    if value_range is None and ((high > 64) & (high < 255)).any() and high.min() < high.max():
        return None  # The high bytes alone show that the range is used.
    if largest and tiles[0][0] == "ppm":
        values = _read_raw(reload, tiles, "RGB;16B") << 8 | _read_raw(reload, tiles, "RGB;16L")
    elif largest:  # Pillow keeps nothing more of a PPM file that is written as text.
        values = np.rint(high * (largest / 255))
    else:
        low = np.asarray(reload([_for_low_bytes(tile) for tile in tiles]))
        low = low[..., 1:2] if _layout(tiles[0]).startswith("LA") else low[..., :3]
        values = high.astype(np.uint16) << 8 | low
    if value_range:
        return _scaled(values, value_range)
    _scaled_as_declared(values, declared)  # This raises unless Pillow's scaling is right.
    return None


def _layout(tile: Any) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _with_layout(tile: Any, decoder: str, arguments: Any) -> Any:
    fields = (decoder, tile[1], tile[2], arguments)
    return tile._make(fields) if hasattr(tile, "_make") else fields


def _for_low_bytes(tile: Any) -> Any:
    """Swaps the byte order of a tile, so that Pillow keeps the bytes which it would drop."""
    bands, order = _layout(tile).split(";16")
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    # Grey with alpha has one byte order only, but its four bytes can be read as four channels.
    layout = "RGBA" if bands == "LA" else f"{bands};16{'L' if is_big_endian else 'B'}"
    arguments = (layout, *tile[3][1:]) if isinstance(tile[3], tuple) else layout
    return _with_layout(tile, tile[0], arguments)


def _read_raw(reload: Reload, tiles: list[Any], layout: str) -> NDArray[np.uint16]:
    return np.asarray(reload([_with_layout(tiles[0], "raw", (layout, 0, 1))])).astype(np.uint16)


def _declared_range(image: ImageFile.ImageFile, tiles: list[Any]) -> _Declared | None:
    """Returns None where the format sets no range, as for floats."""
    if largest := _netpbm_maximum(image, tiles):
        return _Declared((0, largest), is_stated=largest != 65535)
    if image.format == "TIFF":
        return _tiff_range(image)
    is_open_ended = image.mode == "F" or (image.mode == "I" and image.format != "PNG")
    return None if is_open_ended else _Declared(_SIXTEEN_BITS, is_stated=False)


def _tiff_range(image: ImageFile.ImageFile) -> _Declared | None:
    # The tags for the least and greatest sample are not used: most writers put each image's own
    # extremes there, so equal values would become different levels in different images.
    if image.mode == "F":
        return None
    bits = _tiff_tag(image, "BitsPerSample", 16)
    low = -(1 << bits - 1) if _tiff_tag(image, "SampleFormat", 1) == 2 else 0
    return _Declared((low, low + (1 << bits) - 1), is_stated=bits % 8 != 0)


def _tiff_tag(image: Any, name: str, default: int) -> int:
    value = image.tag_v2.get(ExifTags.Base[name], default)
    return int(value[0] if isinstance(value, tuple) else value)


def _netpbm_maximum(image: ImageFile.ImageFile, tiles: list[Any]) -> Any:
    """Returns the `maxval` of a PGM or PPM file if Pillow rescales by it, and otherwise None."""
    if image.format != "PPM" or image.mode not in ("I", "RGB"):
        return None
    if tiles[0][0] == "raw":
        return 65535 if image.mode == "I" else None
    return tiles[0][3][-1]


def _fits_bytes(values: NDArray[Any]) -> bool:
    in_range = values.min() >= 0 and values.max() <= 255
    return bool(in_range and (values.dtype.kind != "f" or (values == np.floor(values)).all()))


def _fills(values: NDArray[Any], declared: ValueRange) -> bool:
    """Whether the values need their integer type, rather than one that is two bits narrower.

    The greatest value of the type does not count, since it often marks pixels that have no data.
    Signed data must have negative values too, or zero might as well mean black.
    """
    low, high = declared
    return bool(((values > high / 4) & (values < high)).any() and (low == 0 or values.min() < 0))


def _scaled_as_declared(values: NDArray[Any], declared: _Declared | None) -> NDArray[np.uint8]:
    if declared is not None:
        low, high = declared.range
        pixels = _scaled(values, declared.range)
        is_used = declared.is_stated or _fills(values, declared.range)
        goes_blank = pixels.min() == pixels.max() and values.min() < values.max()
        if is_used and not goes_blank:
            return pixels
        # An 8-bit picture that was widened comes back exactly, however dark it is.
        if np.array_equal(low + pixels * ((high - low) / 255), values):
            return pixels
    finite = values[np.isfinite(values)]
    found = f"run from {finite.min():g} to {finite.max():g}" if finite.size else "are not finite"
    reason = "the file declares no range for them"
    if declared is not None:
        reason = "they use little of the file's range of {:.0f} to {:.0f}".format(*declared.range)
    raise ValueError(
        f"its values {found} and {reason}, so it is not clear how to scale them to 8 bits. "
        "Give the values that mean black and white: stoker.open(path, value_range=(low, high))"
    )


def _scaled(values: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    """Cuts the range into 256 equal steps. Values outside it are clipped, and NaN becomes 0."""
    if value_range == _SIXTEEN_BITS and values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return np.asarray(values >> 8, np.uint8)
    low, high = value_range
    levels = values.astype(np.float64)
    levels -= low
    levels *= 256
    levels /= high - low
    levels.clip(0, 255, out=levels)
    np.nan_to_num(levels, copy=False)
    return levels.astype(np.uint8)
