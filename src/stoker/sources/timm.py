"""timm's ImageDataset, seen as a source. It is known by name, so timm is never imported."""

from typing import Any

from stoker.sources.source import SampleList, Source


def is_image_dataset(dataset: Any) -> bool:
    return _name(dataset) == "timm.data.dataset.ImageDataset"


def is_aug_mix_dataset(dataset: Any) -> bool:
    return _name(dataset) == "timm.data.dataset.AugMixDataset"


def view_of(dataset: Any) -> Source | str:
    """A source with the data set's samples, or the reason why there is none."""
    if _name(dataset.reader) != "timm.data.readers.reader_image_folder.ReaderImageFolder":
        return f"this ImageDataset has a {type(dataset.reader).__name__}, not a folder's reader"
    features = getattr(dataset, "additional_features", None)
    if dataset.load_bytes or dataset.input_img_mode != "RGB" or features is not None:
        return "this ImageDataset gives something other than an RGB image and its target"
    return SampleList(dataset.reader, dataset.reader.root)


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
