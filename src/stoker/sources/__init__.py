"""From an index to a record. Sources know nothing of transforms or batches."""

import os

from stoker.sources.arrays import Arrays
from stoker.sources.folder import Folder
from stoker.sources.source import Record, Source

__all__ = ["Arrays", "Record", "Source", "open"]


def open(path: str | os.PathLike[str]) -> Folder:
    """Opens a folder of class folders, or a flat folder of unlabelled images.

    The result is a `Source`, and also a torch Dataset of (PIL image, label) with `.classes`.
    """
    return Folder(path)
