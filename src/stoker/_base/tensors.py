"""A tensor as plain memory, and its copy to a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# The others have no pinned memory or no streams, or are not known to treat them as CUDA does.
_WITH_STREAMS = ("cuda", "xpu")


def bytes_of(dense: torch.Tensor) -> NDArray[np.uint8]:
    """Returns a view in the order of its memory. A tensor of one item may have any strides."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def streams_of(device: torch.device) -> Any:
    """Returns torch's module for a device, such as `torch.cuda`, if the device has streams."""
    return getattr(torch, device.type) if device.type in _WITH_STREAMS else None


def is_host_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided


def copy_to(value: Any, device: torch.device) -> Any:
    """Copies on the current stream, without blocking where the device allows that.

    torch's allocator reuses a pinned block only once its copies have ended.
    """
    if not isinstance(value, torch.Tensor):
        return value.to(device)
    source, has_streams = value, streams_of(device) is not None
    if has_streams and is_host_tensor(value):
        # Pinning keeps the strides. It fails on an expanded tensor, and one with gaps would be
        # copied through pageable memory.
        is_dense = value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)
        source = value if is_dense else value.clone()
        source = source if source.is_pinned() else source.pin_memory()
    result = source.to(device, non_blocking=has_streams)
    vars(result).update(vars(value))
    return result
