"""Checks that the samples of a blend have one form, so that they can share a batch.

`default_collate` goes by the first sample alone. It would stack bytes of 0 to 255 with normalised
floats, list labels among captions, and drop the keys that the first dict lacks.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker._base.errors import DataError, printable
from stoker._engine.collating import Labeller, lists_targets

_MAX_LISTED = 4  # A longer list is described by its first item.


def check_forms(samples: Any, label: Labeller, with_targets: bool = True) -> None:
    """Raises DataError, naming two samples that differ. Their sizes are left to collating."""
    if not isinstance(samples, list):  # `__getitems__` has made the batch itself.
        return
    if not with_targets:
        samples = [own[0] if isinstance(own, tuple | list) else own for own in samples]
    forms = list(map(_form, samples))
    row = next((row for row, form in enumerate(forms) if form != forms[0]), None)
    if row is None:
        return
    if with_targets and lists_targets(samples):
        return check_forms(samples, label, with_targets=False)
    raise DataError(
        f"the parts of a blend must give samples of one form, but {label(0)} has "
        f"{printable(forms[0])} and {label(row)} has {printable(forms[row])}; change a part's "
        "transform or target_transform, or pass a collate_fn"
    )


def _form(value: Any) -> str:
    if isinstance(value, str | bytes):
        return "text"
    if isinstance(value, Number | np.bool_):
        return "a number"
    if isinstance(value, Image.Image):  # It becomes a tensor.
        return _array_form("tensor", 3, value.mode == "F")
    if isinstance(value, torch.Tensor):
        return _array_form("tensor", value.ndim, value.is_floating_point())
    if isinstance(value, np.ndarray):
        return _array_form("array", value.ndim, value.dtype.kind == "f")
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_form(own)}" for key, own in value.items())) + "}"
    if not isinstance(value, tuple | list):
        return type(value).__name__
    if len(value) > _MAX_LISTED:
        return f"({len(value)} times {_form(value[0])})"
    return f"({', '.join(map(_form, value))})"


def _array_form(kind: str, dimensions: int, has_floats: bool) -> str:
    return f"a {dimensions}-D {kind} of {'floats' if has_floats else 'integers'}"
