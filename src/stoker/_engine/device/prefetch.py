"""`stoker.prefetch`, which copies the batches of any iterable to a device a step ahead."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import RandomErasing, v2

from stoker._base.callers import LightningFetcher
from stoker._base.tensors import copy_to
from stoker._engine.device.nesting import FieldNames, fields_of, like, with_fields
from stoker._engine.device.transfer import Transfer, checked_device, checked_fields, for_any_mode
from stoker._engine.prefetcher import Prefetcher
from stoker._transforms import ops
from stoker._transforms.floats import looked_up

_IMAGE_NAMES = ("image", "images", "img", "pixel_values", "input", "inputs", "x")
_PASSED_ON = ("sampler", "batch_sampler", "dataset", "batch_size", "drop_last", "set_epoch")
# Each of these would describe the batch that has been fetched ahead.
_OF_A_BATCH = ("padding", "epoch")

PerChannel = float | Sequence[float] | torch.Tensor


def prefetch(
    batches: Iterable[Any],
    device: torch.device | str | int,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    erase: float | Callable[[torch.Tensor], torch.Tensor] | None = None,
    *,
    dtype: torch.dtype | None = None,
    channels_last: bool = False,
    on_host: FieldNames = (),
) -> "Prefetched":
    """Returns the same batches on a device, each copied there while the one before is in use.

    The images are a batch's first field, or the one with a name such as "image" or "pixel_values",
    and may be a NumPy array. With any of `mean`, `std`, `erase` and `dtype`, bytes become floats
    from 0 to 1 on the device first.

    The result has the `len`, `sampler`, `dataset`, `set_epoch` and `state_dict` of what it wraps.
    The state is that of the batch delivered, not of the one fetched ahead.

    Args:
        batches: Any iterable. One that writes each batch into the same memory has to yield copies.
        device: Where the batches go.
        mean: One number, or one for each channel, for pixels from 0 to 1.
        std: The same.
        erase: A `RandomErasing` of stoker or torchvision, any function of the batch's images, or
            the probability of erasing with zeros.
        dtype: The type of the floats.
        channels_last: Gives images in `torch.channels_last` memory format.
        on_host: Fields that are not copied: names at any depth, or positions in the batch.
    """
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype must be a float type, not {dtype}")
    if isinstance(erase, float | int):
        erase = ops.RandomErasing(erase) if erase else None
    conversion = _Conversion(
        _numbers("mean", mean), _numbers("std", std), erase, dtype, channels_last
    )
    return Prefetched(
        batches, Transfer(checked_device(device), checked_fields(on_host)), conversion
    )


class Prefetched:
    """It has the `len`, `sampler`, `dataset` and state of what it wraps, where that has them."""

    def __init__(self, batches: Any, transfer: Transfer, conversion: "_Conversion") -> None:
        self._batches = batches
        self._transfer = transfer
        self._conversion = conversion
        # The wrapped loader's attributes after the latest batch, and after the one before it.
        self._delivered: dict[str, Any] = {}
        self._before: dict[str, Any] = {}
        self._lightning = LightningFetcher()

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name not in (*_PASSED_ON, *_OF_A_BATCH, "state_dict", "load_state_dict"):
            raise AttributeError(name)
        if name in ("set_epoch", "load_state_dict") and hasattr(self._batches, name):
            return lambda *arguments, **options: self._move(name, *arguments, **options)
        known = self._before if self._lightning.holds_a_batch else self._delivered
        return known[name] if name in known else getattr(self._batches, name)

    def __iter__(self) -> Iterator[Any]:
        self._before = self._delivered = {}
        self._lightning.find()
        sender = _Sender(self._batches, self._transfer, self._conversion)
        prefetcher = Prefetcher(sender, lambda sent: partial(_arrived, sent), depth=1)
        # Nothing is fetched ahead of the first batch, so that a peek takes only that one.
        if (sent := sender.next()) is None:
            return
        batch, position = _arrived(sent)
        del sent
        yield batch
        while arrived := prefetcher.next():
            self._before = position
            batch, position = arrived
            self._delivered = position
            yield batch
        self._before = self._delivered = {}

    def _move(self, name: str, *arguments: Any, **options: Any) -> Any:
        self._before = self._delivered = {}
        return getattr(self._batches, name)(*arguments, **options)


class _Sent(NamedTuple):
    arrival: Callable[[], Any]
    position: dict[str, Any]  # The wrapped loader's attributes, as they were after this batch.


def _arrived(sent: _Sent) -> tuple[Any, dict[str, Any]]:
    return sent.arrival(), sent.position


class _Sender:
    """Takes batches from an iterable, and starts their copies."""

    def __init__(self, batches: Any, transfer: Transfer, conversion: "_Conversion") -> None:
        self.is_finished = False
        self._batches = batches
        self._iterator = iter(batches)
        self._transfer = transfer
        self._conversion = conversion

    def next(self) -> _Sent | None:
        with for_any_mode():
            for batch in self._iterator:
                tensors = _with_images(_as_tensor, batch) if self._conversion.has_work else batch
                arrival = self._transfer.send(tensors, self._conversion.of_batch)
                return _Sent(arrival, self._position())
        self.is_finished = True
        return None

    def _position(self) -> dict[str, Any]:
        found = {n: getattr(self._batches, n) for n in _OF_A_BATCH if hasattr(self._batches, n)}
        if hasattr(self._batches, "state_dict"):
            state = copy.deepcopy(self._batches.state_dict())
            found["state_dict"] = lambda: state
        return found


@dataclass(frozen=True)
class _Conversion:
    """What is done to the images once they are on the device."""

    mean: torch.Tensor | None
    std: torch.Tensor | None
    erase: Any
    dtype: torch.dtype | None
    channels_last: bool

    @property
    def _converts(self) -> bool:
        return any(each is not None for each in (self.mean, self.std, self.erase, self.dtype))

    @property
    def has_work(self) -> bool:
        return self._converts or self.channels_last

    def of_batch(self, batch: Any) -> Any:
        return _with_images(self._of_images, batch) if self.has_work else batch

    def _of_images(self, images: Any) -> Any:
        """A list may hold single images."""
        if not isinstance(images, torch.Tensor) or images.ndim not in (3, 4):
            if self.mean is self.std is self.erase is None:
                is_float = isinstance(images, torch.Tensor) and images.is_floating_point()
                return images.to(self.dtype) if is_float and self.dtype else images
            found = tuple(images.shape) if isinstance(images, torch.Tensor) else type(images)
            raise ValueError(f"expected the first field to be N x C x H x W images, not {found}")
        if images.ndim == 3:
            return self._of_images(images.unsqueeze(0))[0]
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        return self._erased(self._normalised(images)) if self._converts else images

    def _normalised(self, images: torch.Tensor) -> torch.Tensor:
        channels = images.shape[1]
        mean, std = (
            torch.full((1,), usual, device="cpu") if own is None else own
            for own, usual in ((self.mean, 0.0), (self.std, 1.0))
        )
        if {len(mean), len(std)} - {1, channels}:
            raise ValueError(f"mean and std do not fit images of the shape {tuple(images.shape)}")
        if images.dtype == torch.uint8:
            levels = torch.arange(256.0, device="cpu").div(255).expand(channels, 256)
            table = (levels - mean.view(-1, 1)) / std.view(-1, 1)
            return looked_up(images, table.to(self.dtype or torch.float32))
        if not images.is_floating_point():
            raise ValueError(f"expected images of bytes or floats, not {images.dtype}")
        mean, std = (copy_to(each, images.device).view(-1, 1, 1) for each in (mean, std))
        return images.sub(mean).div_(std).to(self.dtype or images.dtype)

    def _erased(self, images: torch.Tensor) -> torch.Tensor:
        if not isinstance(self.erase, RandomErasing | v2.RandomErasing):
            return self.erase(images) if self.erase else images
        for image in images:  # torchvision's would erase the same place in all.
            image.copy_(self.erase(image))
        return images


def _with_images(change: Callable[[Any], Any], value: Any, is_batch: bool = True) -> Any:
    """A batch that is a list has fields, unless it has a dict for each sample."""
    if (fields := fields_of(value)) is not None:
        names = [name for name in fields if name in _IMAGE_NAMES]
        chosen = names or list(fields)[: 1 if is_batch else None]
        return with_fields(
            value, fields | {n: _with_images(change, fields[n], False) for n in chosen}
        )
    if not isinstance(value, list | tuple):
        return change(value)
    has_samples = all(set(_IMAGE_NAMES).intersection(fields_of(item) or ()) for item in value)
    count = 1 if is_batch and not has_samples else len(value)
    changed = [_with_images(change, item, False) for item in value[:count]]
    return like(value, [*changed, *value[count:]])


def _as_tensor(images: Any) -> Any:
    return torch.from_numpy(images.copy()) if isinstance(images, np.ndarray) else images


def _numbers(name: str, values: PerChannel | None) -> torch.Tensor | None:
    if values is None:
        return None
    numbers = torch.as_tensor(values, dtype=torch.float32, device="cpu").flatten()
    if not numbers.isfinite().all() or (name == "std" and not numbers.all()):
        raise ValueError(f"{name} cannot be {values!r}")
    return numbers
