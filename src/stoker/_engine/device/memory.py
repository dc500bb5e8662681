"""How full a device's memory is."""

from typing import Any

import torch

from stoker._base import host


def default_device() -> torch.device:
    if not torch.accelerator.is_available():
        raise ValueError("memory='device' needs an accelerator, and torch finds none")
    return torch.device(torch.accelerator.current_accelerator() or "cpu")


def free_bytes(device: torch.device) -> int:
    """What torch has reserved and is not using counts as free."""
    if (module := _measured(device)) is None:
        return host.free_memory()
    spare = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + spare)


def peak_share(device: torch.device) -> float:
    """Returns the most that was in use since the last call, other processes included.

    Between steps the activations are gone, and what torch has reserved never falls, so only the
    peak says what a batch needs.
    """
    if (module := _measured(device)) is None:
        return host.used_memory_share()
    free, total = module.mem_get_info(device)
    others = total - free - module.memory_reserved(device)
    peak = module.max_memory_allocated(device)
    module.reset_peak_memory_stats(device)
    return float(min(1.0, max(0, others + peak) / total))


def allocated_bytes(device: torch.device | None) -> int:
    module = _measured(device) if device else None
    return int(module.memory_allocated(device)) if module and module.is_initialized() else 0


def _measured(device: torch.device) -> Any:
    """Returns torch's module for a device. There is none if the device uses the host's memory."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "mem_get_info") else None
