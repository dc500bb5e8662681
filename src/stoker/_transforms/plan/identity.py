"""Tells whether a step is still the one that it was."""

import io
import pickle
from types import BuiltinFunctionType
from typing import Any

import torch

from stoker._transforms.plan.plan import Transform
from stoker._transforms.plan.steps import is_known

_LIBRARIES = ("torch", "timm", "stoker", "numpy", "copyreg", "functools")


def step_identity(step: Transform) -> Any:
    """A known step is its settings. Any other is itself, so the caller has to keep it alive."""
    if not is_known(type(step)):
        return id(step)
    file = io.BytesIO()
    try:
        _SettingsPickler(file).dump(step)
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()  # equal to nothing
    return file.getvalue()


class _SettingsPickler(pickle.Pickler):
    """Its output is only compared, never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return list, ([str(value.dtype), value.tolist()],)
        # A user's callable inside a container counts as itself too.
        has_settings = isinstance(value, type | BuiltinFunctionType) or any(
            str(getattr(kind, "__module__", "")).startswith(_LIBRARIES)
            for kind in (value, type(value))
        )
        return (int, (id(value),)) if callable(value) and not has_settings else NotImplemented
