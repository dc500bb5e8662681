"""Lets a process read datasets without importing torch, which takes several seconds."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch

_is_torch_wanted = True


def do_without_torch() -> None:
    """Declares that this process will only read records, and so needs no source to be a Dataset.

    It has to be called before any source is imported.
    """
    global _is_torch_wanted
    _is_torch_wanted = False


def is_torch_wanted() -> bool:
    return _is_torch_wanted or "torch" in sys.modules


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    """Whether a value is a tensor. Until something has imported torch, none is."""
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)
