"""Random samples that cost next to nothing, for timing a model."""

import math
import operator
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from PIL import Image

from stoker._sources.arrays import Arrays
from stoker._sources.source import Record, with_own_transforms
from stoker._sources.torch_dataset import Dataset
from stoker._storage.location import Location

if TYPE_CHECKING:
    import torch
    from torch.utils.data import TensorDataset

_NAME = re.compile(r"dummy-(labell?ed-)?([0-9]+(?:x[0-9]+)*)")
_FRESH_WINDOWS = 1 << 20


class Synthetic(Dataset[tuple[Any, int]]):
    """A source, and a torch Dataset, of seeded noise.

    Each sample is a window on one pool of random numbers, so any length takes little memory.

    Args:
        shape: Of a sample. With one or three channels first or last it is a uint8 image, and is
            transformed like one. Any other is a float32 tensor with values from 0 to 1.
        classes: How many there are. With None, every label is -1.
        fresh: Gives another sample each time, drawn from torch's global generator, which the
            loader seeds. Such samples are made in Python, so fixed ones are cheaper.
        dtype: torch.float32 makes tensors of an image's shape too.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        length: int = 50_000,
        *,
        classes: int | None = None,
        fresh: bool = False,
        seed: int = 0,
        dtype: "torch.dtype | None" = None,
    ) -> None:
        import torch

        self.shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if min(*self.shape, length, 1 if classes is None else classes) < 1 or not self.shape:
            raise ValueError(
                f"shape, length and classes must be positive: {shape}, {length}, {classes}"
            )
        like_image = len(self.shape) == 3 and bool({self.shape[0], self.shape[2]} & {1, 3})
        if dtype not in (None, torch.float32, *[torch.uint8] * like_image):
            raise ValueError(
                f"dtype must be torch.float32, or torch.uint8 for an image; not {dtype}"
            )
        self.classes = list(map(str, range(classes or 0)))
        self._settings = {"classes": classes, "fresh": fresh, "seed": seed, "dtype": dtype}
        self._length, self._fresh = operator.index(length), fresh
        self._is_image = like_image and dtype != torch.float32
        windows, rng = _FRESH_WINDOWS if fresh else length, np.random.default_rng(seed)
        self._labels = rng.integers(classes, size=windows) if classes else np.full(windows, -1)
        size = windows + math.prod(self.shape)
        pool = (
            rng.integers(256, size=size, dtype=np.uint8)
            if self._is_image
            else rng.random(size, np.float32)
        )
        one = pool[: math.prod(self.shape)].reshape(self.shape)
        self._samples = as_strided(pool, (windows, *self.shape), (pool.itemsize, *one.strides))

    def __reduce__(self) -> tuple[Any, ...]:
        transforms = {name: each for name, each in vars(self).items() if name.endswith("transform")}
        return _remade, (type(self), self.shape, self._length, self._settings), transforms

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        import torch

        values, label, _ = self.record(index)
        assert isinstance(values, np.ndarray)
        if not self._is_image:
            return with_own_transforms(self, torch.from_numpy(values), label)
        image = Image.fromarray(values if values.shape[2] == 3 else values[:, :, 0])
        return with_own_transforms(self, image, label)

    def __repr__(self) -> str:
        return f"Synthetic({self.shape}, {self._length}, {len(self.classes)} classes)"

    def record(self, index: int) -> Record:
        import torch

        index = range(self._length)[index]
        window = int(torch.randint(_FRESH_WINDOWS, ())) if self._fresh else index
        values = self._samples[window]
        values = values.transpose(1, 2, 0) if self._has_channels_first() else values
        return Record(values.copy(order="K"), int(self._labels[window]))

    def _has_channels_first(self) -> bool:
        return self._is_image and self.shape[0] in (1, 3)


def fixed_form(source: Synthetic) -> "Arrays | TensorDataset | None":
    """Returns the same samples in a form that the loader takes a batch at a time."""
    if source._fresh:
        return None
    if "_fixed" not in vars(source):  # A cache knows its dataset by identity.
        vars(source)["_fixed"] = _in_one_piece(source)
    fixed: Arrays | TensorDataset = vars(source)["_fixed"]
    return fixed


def _in_one_piece(source: Synthetic) -> "Arrays | TensorDataset":
    import torch
    from torch.utils.data import TensorDataset

    if source._is_image:
        layout = "NCHW" if source._has_channels_first() else "NHWC"
        return Arrays(source._samples, source._labels, layout=layout)  # type: ignore[arg-type]
    return TensorDataset(torch.from_numpy(source._samples), torch.from_numpy(source._labels))


def _remade(kind: type[Synthetic], shape: Any, length: int, settings: dict[str, Any]) -> Synthetic:
    return kind(shape, length, **settings)


def detect(location: Location) -> bool:
    return not location.is_remote and not location.entry and bool(_NAME.fullmatch(location.name))


def open(
    location: Location,
    *,
    length: int = 50_000,
    classes: int | None = None,
    fresh: bool = False,
    seed: int = 0,
    dtype: "torch.dtype | None" = None,
) -> Synthetic:
    """Opens seeded noise by a name such as "dummy-3072" or "dummy-labeled-3x224x224".

    The options are those of `stoker.sources.Synthetic`.
    """
    if (match := _NAME.fullmatch(location.name)) is None:
        raise ValueError(
            f"expected a name such as dummy-3072 or dummy-labeled-3x224x224, not {location.name!r}"
        )
    classes = 10 if match[1] and classes is None else classes
    shape = list(map(int, match[2].split("x")))
    return Synthetic(shape, length, classes=classes, fresh=fresh, seed=seed, dtype=dtype)
