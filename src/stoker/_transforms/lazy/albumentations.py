"""The last two steps of most albumentations pipelines, Normalize and ToTensorV2, in one pass.

Normalize gives one value for each of a channel's 256 levels. The table of those values is made by
the step itself, and the core writes them straight into the tensor.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker import _core
from stoker._transforms.albumentations.pipeline import changed_copy, library_name
from stoker._transforms.lazy.image import fits
from stoker._transforms.lazy.state import WorkerState, thread
from stoker._transforms.native import Normalising, Table, View

_KIND = "albumentations' Normalize"
_FURTHER_IMAGES = frozenset({"images", "volume", "volumes"})
_MAX_OUTPUTS = 64
_outputs: dict[tuple[bytes, bytes], _core.Output | None] = {}


def call_compose(original: Callable[..., Any], compose: Any, /, **data: Any) -> Any:
    """Calls a Compose with a step that does nothing in place of its Normalize, and then normalises.

    Returns None if the Compose has to run as it is.
    """
    lazy = thread.lazy
    assert lazy is not None
    # ToTensorV2 warns of an array that is not writable, and would never get one from Normalize.
    is_writable = isinstance(data.get("image"), np.ndarray) and data["image"].flags.writeable
    if not (is_writable and _ends_as_usual(compose) and _FURTHER_IMAGES.isdisjoint(data)):
        return None
    *steps, normalize, to_tensor = compose.transforms
    result = original(changed_copy(compose, transforms=[*steps, dict, to_tensor]), **data)
    result["image"] = _normalized(result["image"], normalize, lazy)
    return result


def _ends_as_usual(compose: Any) -> bool:
    steps = compose.transforms[-2:]
    return (
        [*map(library_name, (compose, *steps))] == ["Compose", "Normalize", "ToTensorV2"]
        and all(step.p >= 1 for step in (compose, *steps))
        and compose.main_compose
        and not getattr(compose, "save_applied_params", True)
        and "image" not in compose.additional_targets.values()
        and getattr(steps[0], "normalization", "") == "standard"
        and hasattr(steps[0], "mean_np")
    )


def _normalized(image: torch.Tensor, normalize: Any, lazy: WorkerState) -> torch.Tensor:
    """Returns what ToTensorV2 would have made, had Normalize come before it."""
    pixels = image.numpy().transpose(1, 2, 0)
    height, width, channels = pixels.shape
    is_usual = pixels.dtype == np.uint8 and channels == 3 and fits(width, height)
    output = _output(normalize) if is_usual else None
    if output is None:
        return _by_albumentations(pixels, normalize)
    shape = channels, height, width
    tensor = lazy.allocate(shape, torch.float32, True) if lazy.allocate else None
    if tensor is None:
        tensor = torch.from_numpy(np.empty(pixels.shape, np.float32).transpose(2, 0, 1))
    lazy.context.render_into(pixels, (), output, tensor.data_ptr(), tensor.nbytes)
    if _KIND not in lazy.checked_kinds:
        expected = _by_albumentations(pixels, normalize)
        if expected.numpy().tobytes() != tensor.numpy().tobytes():
            lazy.turn_off(_KIND)
            return expected
        lazy.checked_kinds.add(_KIND)
    return tensor


def _by_albumentations(pixels: np.ndarray, normalize: Any) -> torch.Tensor:
    return torch.from_numpy(normalize(image=pixels)["image"].transpose(2, 0, 1))


def _output(normalize: Any) -> _core.Output | None:
    key = normalize.mean_np.tobytes(), normalize.denominator.tobytes()
    if key not in _outputs:
        if len(_outputs) >= _MAX_OUTPUTS:
            _outputs.clear()
        levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
        values = _by_albumentations(levels, normalize).numpy()
        view = View(
            (), 3, torch.float32, Table(values.tobytes(), Normalising()), Normalising(), True
        )
        _outputs[key] = view.output() if values.dtype == np.float32 else None
    return _outputs[key]
