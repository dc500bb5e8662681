"""timm's ImageDataset, seen as a source. It is known by name, so timm is never imported."""

from typing import Any

from stoker._base.names import full_name
from stoker._sources.source import Source
from stoker._sources.stored import SampleList

_FOLDER_READER = "timm.data.readers.reader_image_folder.ReaderImageFolder"


def is_image_dataset(dataset: Any) -> bool:
    return full_name(type(dataset)) == "timm.data.dataset.ImageDataset"


def is_aug_mix_dataset(dataset: Any) -> bool:
    return full_name(type(dataset)) == "timm.data.dataset.AugMixDataset"


def view_of(dataset: Any) -> Source | str:
    """A source with the dataset's samples, or the reason why there is none."""
    if full_name(type(dataset.reader)) != _FOLDER_READER:
        return f"this ImageDataset has a {type(dataset.reader).__name__}, not a folder's reader"
    features = getattr(dataset, "additional_features", None)
    if dataset.load_bytes or dataset.input_img_mode != "RGB" or features is not None:
        return "this ImageDataset gives something other than an RGB image and its target"
    return SampleList(dataset.reader, dataset.reader.root)
