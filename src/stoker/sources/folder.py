"""A folder of class folders, or a flat folder of images."""

import os
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from stoker import pillow
from stoker.errors import sample_error
from stoker.sources.listing import list_folder
from stoker.sources.source import FilePath, FileSource


class Folder(FileSource, Dataset[tuple[Image.Image, int]]):
    """Has the classes and the sample order of torchvision's ImageFolder, less hidden files.

    In a flat folder there are no classes, and every label is -1.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Absolute, so that a later change of directory does not lose the files.
        self.root = os.path.join(os.getcwd(), os.path.expanduser(root))
        self._prefix = os.fsencode(os.path.join(self.root, ""))
        self._listing = list_folder(self.root)
        self.classes = self._listing.classes

    def __len__(self) -> int:
        return len(self._listing.labels)

    @property
    def hidden(self) -> int:
        """How many hidden files and folders were ignored."""
        return self._listing.hidden

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        name = self.name(index)
        try:
            encoded, label, _ = self.record(index)
            return pillow.decode_rgb(bytes(encoded)), label
        except Exception as error:
            raise sample_error(index, name, error) from error

    def __repr__(self) -> str:
        return f"Folder({self.root!r}, {len(self)} images, {len(self.classes)} classes)"

    def locate(self, indices: Sequence[int]) -> tuple[list[FilePath], list[Any]]:
        names, starts, labels = self._listing.names, self._listing.starts, self._listing.labels
        paths: list[FilePath] = [self._prefix + names[starts[i] : starts[i + 1]] for i in indices]
        return paths, [labels[i] for i in indices]


def opened_if_path(dataset: Any) -> Any:
    is_path = isinstance(dataset, str | bytes | os.PathLike)
    return Folder(os.fsdecode(dataset)) if is_path else dataset
