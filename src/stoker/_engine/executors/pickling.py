"""Pickles tasks and results, with tensors as plain buffers and classes as the parent's own."""

import contextlib
import io
import pickle
import sys
from functools import lru_cache, reduce
from typing import Any

import cloudpickle
import torch

from stoker._base.tensors import bytes_of

# A buffer smaller than this is cheaper to send than to map.
SHARED_BYTES = 1 << 16


def pickle_task(value: Any) -> bytes:
    """Pickles classes by their definition, since the worker may have no main module."""
    file = io.BytesIO()
    _TaskPickler(file, protocol=5).dump(value)
    return file.getvalue()


def pickle_result(value: Any) -> list[memoryview]:
    """Returns the pickle, and then the buffers of its tensors and arrays, which are not copied."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _ResultPickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its bytes, type, shape and attributes are all there is to it."""
    kind = type(tensor)
    return (
        (kind is torch.Tensor or kind.__module__.startswith("torchvision.tv_tensors"))
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
    )


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # torch would pickle the whole storage of a view.
        if isinstance(value, torch.Tensor) and is_ordinary(value):
            return _reduce_tensor(value)
        return super().reducer_override(value)


class _ResultPickler(_TaskPickler):
    """Refers to the parent's own classes, which a copy of their definition would overwrite."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) or value.__module__ == "builtins":
            return super().reducer_override(value)
        name = (value.__module__, value.__qualname__)
        if _named(*name) is value:
            return NotImplemented
        return _parents_class, (value.__base__, id(value), name, _definition(value))


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    plain = tensor.as_subclass(torch.Tensor)
    packed = plain.ndim == 4 and plain.is_contiguous(memory_format=torch.channels_last)
    dense = plain if packed else plain.contiguous()
    data = bytes_of(dense)
    layout = (dense.dtype, tuple(dense.shape), dense.stride())
    return _tensor, (pickle.PickleBuffer(data.data), *layout, type(tensor), vars(tensor))


def _tensor(
    buffer: Any, dtype: torch.dtype, shape: Any, strides: Any, kind: type, attributes: Any
) -> Any:
    # torch keeps pinned memory from reuse during a copy only if the tensor has its very storage.
    owner = getattr(buffer, "base", None)
    if isinstance(owner, torch.Tensor):
        items = owner.view(dtype)
    else:
        items = torch.frombuffer(buffer, dtype=dtype)
    # A small one gets memory of torch's own, which can be resized.
    tensor = (items.clone() if len(buffer) < SHARED_BYTES else items).as_strided(shape, strides)
    tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _named(module: str, name: str) -> Any:
    with contextlib.suppress(KeyError, AttributeError):
        return reduce(getattr, name.split("."), sys.modules[module])
    return None


@lru_cache(maxsize=256)
def _definition(kind: type) -> bytes:
    definition: bytes = cloudpickle.dumps(kind)
    return definition


def _parents_class(base: type, address: int, name: tuple[str, str], definition: bytes) -> Any:
    """Finds a class. After a fork, the parent has it at the same address as the worker."""
    siblings: list[type] = type.__subclasses__(base)
    same = (k for k in siblings if id(k) == address and (k.__module__, k.__qualname__) == name)
    return next(same, None) or _named(*name) or pickle.loads(definition)
