"""Reads the datasets of Hugging Face's `datasets`, which is never imported here."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from stoker._base.errors import DataError
from stoker._base.names import full_name
from stoker._sources.source import replaced_method
from stoker._sources.tables.features import is_image_feature, is_plain
from stoker._sources.tables.frame_images import ImageColumn, TableSource
from stoker._sources.tables.frames import Frame, of_arrow
from stoker._sources.targets import Dicts
from stoker._storage.location import Location

_DATASET = "datasets.arrow_dataset.Dataset"
_STREAMS = (
    "datasets.iterable_dataset.IterableDataset",
    "datasets.dataset_dict.IterableDatasetDict",
)

# Each dataset's source, with what it was made from. The loader asks for it in every epoch.
_sources: "weakref.WeakKeyDictionary[Any, tuple[object, TableSource | str]]" = (
    weakref.WeakKeyDictionary()
)


def is_dataset(data: object) -> bool:
    return _DATASET in map(full_name, type(data).__mro__)


def is_stream(data: object) -> bool:
    return full_name(type(data)) in _STREAMS


def frame_of_dataset(dataset: Any) -> Frame:
    """Returns its stored rows, as `select`, `shuffle` and `filter` have left them."""
    frame = of_arrow("the Hugging Face dataset", dataset.data.table)
    indices = dataset._indices  # Nothing public gives them without gathering the rows.
    rows = None if indices is None else np.array(indices.column(0).to_numpy(), np.int64)
    return replace(frame, features=dataset.features.to_dict(), rows=rows)


@dataclass(frozen=True)
class RowKeys:
    """The keys of a dataset's rows, of which the loader sees the image and a dict of the rest."""

    image: str
    order: tuple[str, ...]
    has_mode: bool  # If the dataset asks for none, the transform gets RGB.

    @classmethod
    def of(cls, dataset: object) -> "RowKeys | None":
        """Returns None unless a Hugging Face dataset gives dicts that hold exactly one image."""
        if not is_dataset(dataset) or replaced_method(dataset, "datasets", "_getitem"):
            return None
        own: Any = dataset
        form, features = own.format, own.features
        names = [n for n in own.column_names if n in form["columns"] or form["output_all_columns"]]
        images = [name for name in names if type(features[name]).__name__ == "Image"]
        if form["type"] not in (None, "torch", "numpy") or len(images) != 1:
            return None
        feature = features[images[0]]
        has_mode = feature.mode not in (None, "RGB")
        return cls(images[0], tuple(names), has_mode) if feature.decode else None

    @property
    def advice(self) -> str:
        return (
            f"The loader's transform gets only the image in the column {self.image!r}. Give a "
            "function of whole rows to the dataset's with_transform, which passes them in batches."
        )

    def split(self, row: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        image = row[self.image]
        if isinstance(image, Image.Image) and image.mode != "RGB" and not self.has_mode:
            image = image.convert("RGB")
        return image, {key: value for key, value in row.items() if key != self.image}

    def joined(self, image: Any, others: Any) -> dict[str, Any]:
        """Makes a row or a batch. A `target_transform` may have added or removed keys."""
        if not isinstance(others, Mapping):
            raise TypeError(
                "the target of a Hugging Face dataset is a dict of its other columns, and has to "
                f"stay one; for batches of ({self.image}, target), use stoker.open(dataset)"
            )
        row = {self.image: image, **others}
        return {key: row[key] for key in self.order if key in row} | row


def source_of_rows(dataset: Any) -> TableSource | str:
    """Returns a source of each image and its other columns, or the reason why there is none."""
    version = (dataset._fingerprint, id(dataset.data), repr(dataset.format), RowKeys.of(dataset))
    if (known := _sources.get(dataset)) is None or known[0] != version:
        known = _sources[dataset] = version, _source_of_rows(dataset)
    return known[1]


def _source_of_rows(dataset: Any) -> TableSource | str:
    if kind := dataset.format["type"]:
        return f"this Hugging Face dataset has the format {kind!r}; one with none is native"
    if (keys := RowKeys.of(dataset)) is None or not len(dataset):
        return "this Hugging Face dataset has no images"
    features = (frame := frame_of_dataset(dataset)).features
    if keys.has_mode:
        return f"its column {keys.image!r} has the mode {features[keys.image]['mode']!r}"
    others = [name for name in keys.order if not is_image_feature(features[name])]
    if decoded := [name for name in others if not is_plain(features[name])]:
        return f"`datasets` decodes its column {decoded[0]!r}"
    each = {
        name: frame.selected(frame.column(frame.names.index(name)).compact()) for name in others
    }
    images = ImageColumn(frame, frame.names.index(keys.image))
    try:
        source = images.encoded(Location.of(""), Dicts(each), [], allow_nulls=True)
    except DataError as error:
        return str(error)
    if source.is_remote:
        return "`datasets` fetches its images, with its own credentials"
    source.sizes = frame.sizes()
    return source
