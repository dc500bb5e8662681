"""Masks and second images that are files of their own, and stand in a target until they are read.

A stored source puts these values anywhere in the targets of its `RecordBatch`, and declares them
in its `fields` as `MaskFiles` or `ImageFiles`. The core reads and decodes them beside the image.
Everything else calls `loaded` or `fitted`, which put a `tv_tensors.Mask` or a PIL image there.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from stoker._base.errors import cause_of, printable, transient_error
from stoker._base.fields import Kind, Masks, PilImages, first_of, map_fields, on_canvas
from stoker._base.fields.kinds import Size
from stoker._codecs import pillow
from stoker._codecs.masks import LabelTable, decode_mask
from stoker._sources.shapes import Shapes
from stoker._sources.source import Record
from stoker._storage.local import read_file

if TYPE_CHECKING:
    from stoker._sources.stored import RecordBatch


class FileInBatch(NamedTuple):
    """A sample of another source's batch, such as a member of an archive or a remote file."""

    records: "RecordBatch"
    row: int


@dataclass(frozen=True)
class FieldFile:
    """A field in a file: a local path, a sample of a batch, or a `Record` of bytes and a name."""

    file: str | bytes | FileInBatch | Record

    @property
    def name(self) -> str:
        if isinstance(self.file, FileInBatch):
            return self.file.records.name(self.file.row)
        return self.file.name if isinstance(self.file, Record) else os.fsdecode(self.file)

    @property
    def local_path(self) -> str | bytes:
        """The path of a file of its own on this host. It is empty for any other."""
        if not isinstance(self.file, FileInBatch):
            return "" if isinstance(self.file, Record) else self.file
        path = self.file.records.paths[self.file.row]
        return path if os.fsdecode(path) == self.name else ""

    def read(self) -> bytes:
        if isinstance(self.file, FileInBatch):
            return bytes(self.file.records.record(self.file.row).image)
        return bytes(self.file.image) if isinstance(self.file, Record) else read_file(self.file)

    def load(self, decoding: pillow.DecodeOptions) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class MaskFile(FieldFile):
    """A semantic mask of H x W, with the labels that `decode_mask` gives."""

    labels: LabelTable | None = None
    has_channel: bool = False  # It is 1 x H x W, as `tv_tensors.Mask` makes of a PIL image.

    def load(self, decoding: pillow.DecodeOptions) -> tv_tensors.Mask:
        labels = torch.from_numpy(decode_mask(self.read(), self.labels))
        return (labels[None] if self.has_channel else labels).as_subclass(tv_tensors.Mask)


@dataclass(frozen=True)
class ImageFile(FieldFile):
    """A second image, which is decoded as the first one is."""

    def load(self, decoding: pillow.DecodeOptions) -> Image.Image:
        return pillow.decode_rgb(self.read(), decoding)


@dataclass(frozen=True)
class UnconvertedFile(FieldFile):
    """A second image in the mode that its file has, such as a palette's indices."""

    mode: str  # The transform is planned for this one.

    def load(self, decoding: pillow.DecodeOptions) -> Image.Image:
        return pillow.load_image(self.read(), decoding)


@dataclass(frozen=True)
class InstanceFile(FieldFile):
    """Cityscapes' instance ids, which become a dict as torchvision's wrapper for v2 makes it.

    It has `masks` of N x 1 x H x W in bool, one for each id in rising order, and their `labels`.
    """

    def load(self, decoding: pillow.DecodeOptions) -> dict[str, Any]:
        pixels, ids = self.pixels_and_ids()
        return {"masks": masks_of(pixels, ids), "labels": self.labels_of(ids)}

    def pixels_and_ids(self) -> tuple[NDArray[Any], NDArray[Any]]:
        image = pillow.load_image(self.read(), pillow.DecodeOptions())
        pixels = np.asarray(image)
        if pixels.ndim != 2 or pixels.dtype.kind not in "iu":
            raise ValueError(f"it has Pillow's mode {image.mode}, which holds no ids")
        flat = pixels.ravel()
        return pixels, np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))

    @staticmethod
    def labels_of(ids: NDArray[Any]) -> torch.Tensor:
        """An id from 1,000 on is a label followed by three digits that number its instances."""
        wide = ids.astype(np.int32)
        labels = np.where(wide >= 1000, wide // 1000, wide)
        return torch.from_numpy(labels.astype(np.uint8) if ids.dtype == np.uint8 else labels)


def masks_of(pixels: NDArray[Any], ids: NDArray[Any]) -> tv_tensors.Mask:
    """Returns, for each id, a mask of 1 x H x W that is true where the pixels have it."""
    return torch.from_numpy(pixels == ids[:, None, None, None]).as_subclass(tv_tensors.Mask)


class InstanceFiles(Masks):
    types = (InstanceFile,)


class MaskFiles(Masks):
    types = (MaskFile,)
    is_stacked = True


class ImageFiles(PilImages):
    types = (ImageFile,)
    counts_alone = True

    @classmethod
    def form(cls, value: Any) -> str:
        return "RGB"


class UnconvertedFiles(PilImages):
    types = (UnconvertedFile,)
    counts_alone = True


Unread = FieldFile | Shapes


def unread_in(target: Any) -> list[Unread]:
    """Returns a target's files and shapes, in the order in which `map_fields` meets them."""
    if isinstance(target, Unread):
        return [target]
    found: list[Any] = []
    map_fields(target, lambda _, value: found.append(value))
    return [value for value in found if isinstance(value, Unread)]


def local_paths(target: Any) -> list[bytes]:
    """Returns the paths of a target's masks and second images, where those are local files."""
    paths = (own.local_path for own in unread_in(target) if isinstance(own, FieldFile))
    return [os.fsencode(path) for path in paths if path]


def loaded(target: Any, decoding: pillow.DecodeOptions) -> Any:
    """Returns the target with its files read and decoded, and its shapes painted."""

    def load(_: type[Kind], value: Any) -> Any:
        if isinstance(value, Shapes):
            return value.painted(value.size)
        if not isinstance(value, FieldFile):
            return value
        with naming(value):
            return value.load(decoding)

    return map_fields(target, load)


def fitted(target: Any, size: Size, orientation: int, decoding: pillow.DecodeOptions) -> Any:
    """Loads a target, and fits it to an image that has this size once it has been turned upright.

    Raises ValueError if a field is for an image of another size.
    """

    def fit(kind: type[Kind], value: Any) -> Any:
        if not isinstance(value, FieldFile):
            return kind.on_canvas(value, size, orientation)
        field = loaded(value, decoding)
        masks = first_of(Masks, field)
        own = field.size[::-1] if masks is None else Masks.canvas(masks)
        is_turned = masks is not None and orientation >= 5 and own == size[::-1]
        if own != size and not is_turned:
            hint = "; if one is stored on its side, pass exif_orientation=True"
            raise ValueError(
                f"it is {size[1]} x {size[0]}, but {_described(value)} is {own[1]} x {own[0]}"
                + hint * (own == size[::-1] and not decoding.exif_orientation)
            )
        return on_canvas(field, size, orientation)

    return map_fields(target, fit)


@contextmanager
def naming(file: FieldFile) -> Iterator[None]:
    """Makes an error name the field's file. The sample's error then adds the image's name."""
    try:
        yield
    except Exception as error:
        if transient_error(error):
            raise
        raise ValueError(f"{_described(file)}: {cause_of(error)}") from error


def _described(file: FieldFile) -> str:
    return f"its {'second image' if isinstance(file, ImageFile) else 'mask'} {printable(file.name)}"
