"""What benchmarks time: the transforms, torchvision's version of each, and synthetic photos."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F

import stoker

Samples = list[tuple[str, int]]

NORMALISE = (T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))

_JITTERS = {
    "brightness": F.adjust_brightness,
    "contrast": F.adjust_contrast,
    "saturation": F.adjust_saturation,
    "hue": F.adjust_hue,
}
# Shapes, qualities and subsampling (0 is 4:4:4, 2 is 4:2:0) that are common on the web.
_SIZES = [(500, 375), (500, 375), (500, 333), (375, 500), (333, 500), (640, 480)]
_ENCODINGS = [(95, 0), (95, 0), (90, 2), (75, 2)]
_CLASSES = 10


@dataclass(frozen=True)
class SourcePart:
    """Some samples of a source whose images are not files of their own."""

    source: Any
    indices: list[int]
    has_labels: bool  # Other targets may differ in shape, and are left in a list.

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class Workload:
    title: str
    steps: Sequence[Callable[[Any], Any]]
    shuffle: bool = True

    def dataset(self, samples: Samples | SourcePart) -> Any:
        """Makes a dataset of just these samples. For files, it is torchvision's ImageFolder."""
        if isinstance(samples, SourcePart):
            part = stoker.repeat(Subset(_indexable(samples.source), samples.indices), len(samples))
            part.transform = T.Compose(self.steps)
            return part
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "class").mkdir()
            dataset = ImageFolder(empty, T.Compose(self.steps), allow_empty=True)
        dataset.samples = samples
        return dataset

    def stoker(
        self, samples: Samples | SourcePart, batch_size: int, workers: int
    ) -> stoker.Loader[Any]:
        return stoker.Loader(
            self.dataset(samples),
            batch_size,
            self.shuffle,
            num_workers=workers,
            collate_fn=_collate_fn(samples),
            seed=0,
        )

    def dataloader(
        self, samples: Samples | SourcePart, batch_size: int, workers: int
    ) -> DataLoader[Any]:
        return DataLoader(
            self.dataset(samples),
            batch_size,
            self.shuffle,
            num_workers=workers,
            collate_fn=_collate_fn(samples),
            persistent_workers=True,
        )

    @property
    def can_be_redone(self) -> bool:
        return all(type(step).__module__.startswith("torchvision.") for step in self.steps)

    def redo(self, image: Any, draws: list[tuple[str, dict[str, Any]]]) -> torch.Tensor:
        """Transforms a PIL image with torchvision, using stoker's random parameters."""
        drawn = dict(draws)
        for step in self.steps:
            image = _redone(step, image, drawn.get(type(step).__name__, {}))
        assert isinstance(image, torch.Tensor)
        return image


def plain_workloads(side: int = 224) -> tuple[Workload, Workload, Workload]:
    crop_and_flip = (T.RandomResizedCrop(side), T.RandomHorizontalFlip())
    centre = (T.Resize(side * 8 // 7), T.CenterCrop(side), T.PILToTensor())
    return (
        Workload("crop and flip, uint8", (*crop_and_flip, T.PILToTensor())),
        Workload("crop and flip, normalised float32", (*crop_and_flip, *NORMALISE)),
        Workload("resize and centre crop, uint8", centre, shuffle=False),
    )


def in_colour(example: Image.Image, steps: Sequence[Any]) -> list[Any]:
    """Adds a step for grey data such as MNIST, since the recipes are for three channels."""
    return [*[T.Grayscale(3)] * (example.mode == "L"), *steps]


def spread_over(source: Any, most: int | None) -> list[int]:
    count = min(len(source), most or len(source))
    return [i * len(source) // count for i in range(count)]


def records_of(source: Any, indices: Sequence[int]) -> Iterator[stoker.Record]:
    """Yields records, which also brings their files into the page cache."""
    try:
        yield from map(source.record, indices)
    except OSError as error:
        raise stoker.DataError(f"cannot read {error.filename!r}: {error.strerror}") from error


def _indexable(source: Any) -> Any:
    return source if hasattr(source, "__getitem__") else stoker.repeat(source, len(source))


def _collate_fn(samples: Samples | SourcePart) -> Any:
    is_ragged = isinstance(samples, SourcePart) and not samples.has_labels
    return stoker.detection.Collate(images="stacked") if is_ragged else None


def _redone(step: Any, image: Any, drawn: dict[str, Any]) -> Any:
    if isinstance(step, T.RandomResizedCrop):
        return F.resized_crop(image, **drawn, size=step.size, interpolation=step.interpolation)
    if isinstance(step, T.RandomCrop):
        padded = F.pad(image, step.padding or 0, step.fill, step.padding_mode)
        return F.crop(padded, drawn["top"], drawn["left"], *step.size)
    if isinstance(step, T.RandomHorizontalFlip):
        return F.hflip(image) if drawn["applied"] else image
    if isinstance(step, T.ColorJitter):
        for name in (list(_JITTERS)[number] for number in drawn["order"]):
            image = image if drawn[name] is None else _JITTERS[name](image, drawn[name])
        return image
    return step(image)


def write_photo(root: Path, number: int) -> None:
    """Writes the same picture for the same number, into one of ten class folders."""
    rng = np.random.default_rng(number)
    quality, subsampling = _ENCODINGS[rng.integers(len(_ENCODINGS))]
    folder = root / f"class{number % _CLASSES}"
    folder.mkdir(parents=True, exist_ok=True)
    image = photo_like(*_SIZES[rng.integers(len(_SIZES))], rng)
    image.save(folder / f"{number:06}.jpg", quality=quality, subsampling=subsampling, optimize=True)


def photo_like(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """Draws noise at many scales, with edges, which costs a decoder about what a photo does."""
    regions = _clouds(width, height, rng, finest=32) > 0
    luma = 110 + 40 * regions + 14 * _clouds(width, height, rng, finest=1)
    luma += np.where(regions, 5, 1.5) * rng.standard_normal((height, width), np.float32)
    chroma = [128 + 7 * _clouds(width, height, rng, finest=4) for _ in range(2)]
    planes = [Image.fromarray(plane.clip(0, 255).astype(np.uint8)) for plane in (luma, *chroma)]
    return Image.merge("YCbCr", planes).convert("RGB")


def _clouds(width: int, height: int, rng: np.random.Generator, finest: int) -> np.ndarray:
    total = np.zeros((2, 2), np.float32)
    for step in (128, 64, 32, 16, 8, 4, 2):
        if step >= finest:
            total = _stretched(total, width // step + 2, height // step + 2)
            total = total + rng.standard_normal(total.shape, np.float32) * (step / 32) ** 0.3
    return _stretched(total, width, height)


def _stretched(values: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR))
