"""Copies batches to a device on a side stream, so that the model need not wait for them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stoker._engine.device.nesting import Fields, leaves, mapped

# The others have no pinned memory or no streams, or are not known to treat them as CUDA does.
_WITH_STREAMS = ("cuda", "xpu")


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"there is no device {device!r}: {error}") from None
    module = getattr(torch, chosen.type, None)
    if hasattr(module, "is_available") and not module.is_available():  # type: ignore[union-attr]
        raise ValueError(f"there is no device {device!r}: torch finds no {chosen.type} here")
    if (streams := streams_of(chosen)) and (chosen.index or 0) >= (count := streams.device_count()):
        raise ValueError(f"there is no device {device!r}: torch finds {count}, counted from 0")
    return chosen


def checked_fields(fields: Fields | str | int) -> tuple[str | int, ...]:
    chosen = (fields,) if isinstance(fields, str | int) else tuple(fields)
    if not all(isinstance(field, str | int) for field in chosen):
        raise TypeError(f"on_host takes names of fields and positions in the batch, not {fields!r}")
    return chosen


def streams_of(device: torch.device) -> Any:
    """torch's module for it, such as `torch.cuda`; None if copies to it are simply made."""
    return getattr(torch, device.type) if device.type in _WITH_STREAMS else None


@contextlib.contextmanager
def for_any_mode() -> Iterator[None]:
    """Tensors made ahead under `inference_mode` could not be trained on when they are due."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


@dataclass(frozen=True)
class Transfer:
    device: torch.device
    on_host: Fields = ()

    def moved(self, batch: Any) -> Any:
        """On the current stream."""
        return mapped(self.copy, batch, self.on_host)

    def copy(self, value: Any) -> Any:
        """torch's allocator keeps pinned blocks for reuse, each only once its copies have ended."""
        if not (isinstance(value, torch.Tensor) and streams_of(self.device)):
            return value.to(self.device)
        if _is_host_tensor(value):
            # Pinning keeps the strides. It fails on an expanded tensor, and one with gaps would be
            # copied through pageable memory.
            value = value if _is_dense(value) else value.clone()
            value = value if value.is_pinned() else value.pin_memory()
        return value.to(self.device, non_blocking=True)

    def send(self, batch: Any, finish: Callable[[Any], Any]) -> Callable[[], Any]:
        """Starts the copy, and `finish` after it. The result makes the caller's stream wait."""
        streams = streams_of(self.device)
        # What is on the device already may still be in the making on the current stream.
        if not (streams and all(map(_is_host_tensor, leaves(batch, self.on_host)))):
            finished = finish(self.moved(batch))
            return lambda: finished
        index = streams.current_device() if self.device.index is None else self.device.index
        side = _side_stream(streams, index)
        with streams.stream(side):
            return functools.partial(
                _received, streams, index, finish(self.moved(batch)), side.record_event()
            )


def _is_host_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


@functools.cache
def _side_stream(streams: Any, index: int) -> Any:
    """One for all loaders, since the allocator keeps a pool of memory for each stream."""
    return streams.Stream(index)


def _received(streams: Any, index: int, batch: Any, done: Any) -> Any:
    # Waiting for the whole side stream would also wait for the batch after this one.
    current = streams.current_stream(index)
    current.wait_event(done)
    for tensor in leaves(batch):
        # Otherwise the side stream could reuse its memory while the model is still reading it.
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            tensor.record_stream(current)
    return batch
