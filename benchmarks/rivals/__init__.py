"""The loaders of the table. Each has a file here, whose `make(job)` gives an iterable of batches.

Only that file imports the loader's library, so any of them may be missing.
"""

import importlib
import importlib.metadata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rivals.job import Job


@dataclass(frozen=True)
class Rival:
    name: str
    file: str
    package: str  # The name that is imported.
    workloads: str
    decoded: bool = False  # It reads pixels that were stored beforehand.

    def can_do(self, workload: str) -> bool:
        return workload in self.workloads.split()

    @property
    def version(self) -> str | None:
        """None if it is not installed."""
        for distribution in _DISTRIBUTIONS.get(self.package, [self.package]):
            try:
                return importlib.metadata.version(distribution)
            except importlib.metadata.PackageNotFoundError:
                continue
        return None

    def loader(self, job: Job) -> Iterable[Any]:
        make = importlib.import_module(f"rivals.{self.file}").make
        return make(job, decoded=True) if self.decoded else make(job)


_DISTRIBUTIONS = {
    "cv2": ["opencv-python-headless", "opencv-python"],
    "nvidia.dali": ["nvidia-dali-cuda130", "nvidia-dali-cuda120"],
}
_ALL = "W1 W1f W2 W3 W4 W5"

FFCV_RAW = Rival("FFCV, raw", "ffcv", "ffcv", "W1 W1f W2 W4 W5", decoded=True)
RIVALS = (
    Rival("stoker", "ours", "stoker", _ALL),
    Rival("torchvision on Pillow", "torchvision_pillow", "torchvision", _ALL),
    Rival("torchvision v2", "torchvision_v2", "torchvision", _ALL),
    Rival("timm", "timm", "timm", "W1 W1f W2 W3 W4"),
    Rival("DALI on the CPU", "dali", "nvidia.dali", _ALL),
    Rival("SPDL", "spdl", "spdl", "W1 W1f W2"),
    Rival("OpenCV loop", "opencv", "cv2", "W1 W1f W2 W4 W5"),
    Rival("TurboLoader, tar", "turboloader", "turboloader", "W1f W2"),
    Rival("FFCV, JPEG", "ffcv", "ffcv", "W1 W1f W2 W4"),
    Rival("batched torch gather", "gather", "torch", "W5"),
    Rival('stoker, cache="decoded"', "ours", "stoker", "W1 W1f W2 W3 W4", decoded=True),
    FFCV_RAW,
    Rival("TurboLoader, raw", "turboloader", "turboloader", "W1f W2", decoded=True),
)
