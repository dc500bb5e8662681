"""Copies batches to a device on a side stream, so that the model need not wait for them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stoker._base import tensors
from stoker._base.tensors import copy_to, is_host_tensor
from stoker._engine.device.nesting import FieldNames, leaves, mapped

_NO_CHANGE = contextlib.nullcontext()


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"there is no device {device!r}: {error}") from None
    if streams := tensors.streams_of(chosen):
        # Unlike is_available, this does not initialise the driver before the workers are forked.
        count = streams.device_count()
        if (chosen.index or 0) >= count:
            found = f"{count}, counted from 0" if count else f"no {chosen.type} here"
            raise ValueError(f"there is no device {device!r}: torch finds {found}")
    elif not getattr(getattr(torch, chosen.type, None), "is_available", lambda: True)():
        raise ValueError(f"there is no device {device!r}: torch finds no {chosen.type} here")
    return chosen


def checked_fields(fields: FieldNames | str | int) -> tuple[str | int, ...]:
    chosen = (fields,) if isinstance(fields, str | int) else tuple(fields)
    if not all(isinstance(field, str | int) for field in chosen):
        raise TypeError(f"on_host takes names of fields and positions in the batch, not {fields!r}")
    return chosen


def for_any_mode() -> contextlib.AbstractContextManager[None]:
    """Leaves `inference_mode`, since tensors made ahead under it could not be trained on."""
    return _outside_inference_mode() if torch.is_inference_mode_enabled() else _NO_CHANGE


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


@dataclass(frozen=True)
class Transfer:
    """Where batches go, and which of their fields stay on the host."""

    device: torch.device
    on_host: FieldNames = ()

    def moved(self, batch: Any) -> Any:
        """Copies a batch on the current stream."""
        return mapped(functools.partial(copy_to, device=self.device), batch, self.on_host)

    def send(self, batch: Any, finish: Callable[[Any], Any]) -> Callable[[], Any]:
        """Starts the copy, and `finish` after it. The result makes the caller's stream wait."""
        streams = tensors.streams_of(self.device)
        # What is on the device already may still be in the making on the current stream.
        if not (streams and all(map(is_host_tensor, leaves(batch, self.on_host)))):
            finished = finish(self.moved(batch))
            return lambda: finished
        index = streams.current_device() if self.device.index is None else self.device.index
        side = _side_stream(streams, index)
        # Leaving the stream's context selects the device that was current before, which makes a
        # context there. Without the outer one, that would be GPU 0 for a rank that never set it.
        with streams.device(index), streams.stream(side):
            return functools.partial(
                _received, streams, index, finish(self.moved(batch)), side.record_event()
            )


@functools.cache
def _side_stream(streams: Any, index: int) -> Any:
    """All loaders share it, since the allocator keeps a pool of memory for each stream."""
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
