"""Decodes mask files with Pillow, and turns the values that they store into labels."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker._codecs import pillow

Colour = tuple[int, int, int]

_INT32 = np.iinfo(np.int32)


class MaskInColour(ValueError):
    """A mask has colours, and no table gives their labels."""


class LabelTable:
    """Maps what a mask file stores to labels. Make one for a dataset, and not for each sample.

    Args:
        labels: The label for each stored number, or else for each colour as (red, green, blue).
            Colours are also looked up for palette and grey files.
        others: The label of everything else. "keep" leaves other numbers as they are, and "refuse"
            makes a mask with one an error.
        hint: What that error ends with, such as the argument that would settle it.
        takes_jpeg: The labels do not depend on exact values, as with a threshold.
    """

    def __init__(
        self,
        labels: Mapping[int, int] | Mapping[Colour, int],
        others: int | Literal["keep", "refuse"] = "keep",
        hint: str = "",
        takes_jpeg: bool = False,
    ) -> None:
        self.has_colours = any(isinstance(key, tuple) for key in labels)
        self.others = "refuse" if self.has_colours and others == "keep" else others
        self.hint = hint
        self.takes_jpeg = takes_jpeg
        pairs = sorted((_as_number(key), label) for key, label in labels.items())
        self.keys = np.array([key for key, _ in pairs], np.int32)  # A colour is 0xRRGGBB.
        self.labels = np.array([label for _, label in pairs], np.int32)
        given = [*labels.values(), others if isinstance(others, int) else 0]
        self.fits_bytes = all(0 <= label < 256 for label in given)

    def __repr__(self) -> str:
        labels = dict(zip(self.keys.tolist(), self.labels.tolist(), strict=True))
        return f"LabelTable({labels}, {self.others!r}, colours={self.has_colours})"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, LabelTable) and repr(self) == repr(other))

    def __hash__(self) -> int:
        return hash(self.keys.tobytes())

    def applied(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns uint8 labels if every possible label fits a byte, and otherwise int32."""
        is_bytes = values.dtype == np.uint8
        stored = np.arange(256, dtype=np.int32) if is_bytes else values
        places = np.searchsorted(self.keys, stored)
        is_known = (np.append(self.keys, 0)[places] == stored) & (places < len(self.keys))
        if self.others == "refuse":
            unknown = values[~(is_known[values] if is_bytes else is_known)]
            if len(unknown):
                raise ValueError(self._refusal(int(unknown[0])))
        others = self.others if isinstance(self.others, int) else stored
        labels = np.where(is_known, np.append(self.labels, 0)[places], others)
        fits = self.fits_bytes and (is_bytes or self.others != "keep")
        labels = labels.astype(np.uint8 if fits else np.int32)
        return labels.take(values) if is_bytes else labels

    def _refusal(self, key: int) -> str:
        what = f"colour {tuple(key.to_bytes(3, 'big'))}" if self.has_colours else f"value {key}"
        return "; ".join(filter(None, [f"the {what} is that of no class", self.hint]))


def decode_mask(encoded: bytes, table: LabelTable | None = None) -> NDArray[Any]:
    """Returns a mask file's labels as H x W: uint8 for a file of up to 8 bits, and else int32.

    Without a table, a label is the palette index or the grey level, and 0 or 1 in a file of one
    bit. A colour file has to be grey, unless the table has colours. A JPEG is refused,
    unless the table takes it. EXIF data is ignored.
    """
    image = pillow.load_image(encoded, pillow.DecodeOptions())
    if image.format in ("JPEG", "MPO") and not (table and table.takes_jpeg):
        raise ValueError("it is a JPEG, which does not keep exact labels")
    values = _colours(image) if table and table.has_colours else _numbers(image)
    return table.applied(values) if table else values


def _as_number(key: int | Colour) -> int:
    return int.from_bytes(bytes(key), "big") if isinstance(key, tuple) else key


def _colours(image: Image.Image) -> NDArray[np.int32]:
    image.info.pop("transparency", None)
    red, green, blue = (np.asarray(band, np.int32) for band in image.convert("RGB").split())
    return red << 16 | green << 8 | blue


def _numbers(image: Image.Image) -> NDArray[Any]:
    values = np.array(image)
    if values.ndim == 3:
        has_alpha = image.mode.endswith(("A", "a"))
        levels = values[..., : -1 if has_alpha else None]
        if (levels != levels[..., :1]).any():
            raise MaskInColour("it is in colour, and nothing says which class each colour is")
        if has_alpha and np.ptp(values[..., -1]) and not np.ptp(levels):
            raise ValueError("only its transparency varies, and labels are not read from that")
        values = np.ascontiguousarray(values[..., 0])
    if values.dtype.itemsize == 1:
        return np.minimum(values.view(np.uint8), 1) if values.dtype == bool else values
    if not (values.min() >= _INT32.min and values.max() <= _INT32.max) or (values % 1).any():
        raise ValueError("its values are not whole numbers of up to 32 bits")
    return values.astype(np.int32)
