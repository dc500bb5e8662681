"""The work that benchmarks time, and the same work redone by torchvision."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F

import stoker
from stoker.sources.formats.folder import Folder

Samples = list[tuple[str, int]]

CROP_AND_FLIP = (T.RandomResizedCrop(224), T.RandomHorizontalFlip())
NORMALISE = (T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


@dataclass(frozen=True)
class Workload:
    title: str
    steps: Sequence[Callable[[Any], Any]]
    shuffle: bool = True

    def dataset(self, samples: Samples) -> ImageFolder:
        """An ImageFolder of just these files."""
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "class").mkdir()
            dataset = ImageFolder(empty, T.Compose(self.steps), allow_empty=True)
        dataset.samples = samples
        return dataset

    def stoker(self, samples: Samples, batch_size: int, workers: int) -> "stoker.Loader":
        return stoker.Loader(
            self.dataset(samples), batch_size, self.shuffle, num_workers=workers, seed=0
        )

    def dataloader(self, samples: Samples, batch_size: int, workers: int) -> DataLoader[Any]:
        return DataLoader(
            self.dataset(samples),
            batch_size,
            self.shuffle,
            num_workers=workers,
            persistent_workers=True,
        )

    def redo(self, image: Any, draws: list[tuple[str, dict[str, Any]]]) -> torch.Tensor:
        """What torchvision makes of a PIL image, given stoker's draws."""
        drawn = dict(draws)
        for step in self.steps:
            if isinstance(step, T.RandomResizedCrop):
                image = F.resized_crop(image, **drawn["RandomResizedCrop"], size=step.size)
            elif isinstance(step, T.RandomHorizontalFlip):
                image = F.hflip(image) if drawn["RandomHorizontalFlip"]["applied"] else image
            else:
                image = step(image)
        assert isinstance(image, torch.Tensor)
        return image


TRAIN = Workload("crop and flip, uint8", (*CROP_AND_FLIP, T.PILToTensor()))
TRAIN_FLOAT = Workload("crop and flip, normalised float32", (*CROP_AND_FLIP, *NORMALISE))
EVALUATE = Workload(
    "resize and centre crop, uint8",
    (T.Resize(256), T.CenterCrop(224), T.PILToTensor()),
    shuffle=False,
)


def list_samples(path: Path, most: int | None = None) -> Samples:
    """Files spread evenly over a folder. Reading them also brings them into the page cache."""
    source = stoker.open(path)
    if not isinstance(source, Folder):
        raise ValueError(f"{str(path)!r} is no folder of images, which DataLoader needs")
    count = min(len(source), most or len(source))
    samples = []
    for index in (i * len(source) // count for i in range(count)):
        try:
            record = source.record(index)
        except OSError as error:
            raise stoker.DataError(f"cannot read {error.filename!r}: {error.strerror}") from error
        samples.append((record.name, record.target))
    return samples
