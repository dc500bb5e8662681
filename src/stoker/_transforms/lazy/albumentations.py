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
_outputs: dict[tuple[bytes, bytes, bool], _core.Output | None] = {}


def call_compose(original: Callable[..., Any], compose: Any, /, **data: Any) -> Any:
    """Replaces `Compose.__call__`. As from ToTensorV2, the tensor's channels are last in memory."""
    return _in_one_pass(original, compose, data, channels_last=True)


def call_for_batch(pipeline: Any, **data: Any) -> Any:
    """Calls a pipeline. If it makes a tensor, that is contiguous, so it can lie in the batch."""
    result = _in_one_pass(type(pipeline).__call__, pipeline, data, channels_last=False)
    result = result or pipeline(**data)
    if isinstance(result["image"], torch.Tensor):
        result["image"] = result["image"].contiguous()
    return result


def _in_one_pass(
    call: Callable[..., Any], compose: Any, data: dict[str, Any], channels_last: bool
) -> Any:
    """Calls a Compose with a step that does nothing in place of its Normalize, and then normalises.

    Returns None if the Compose has to run as it is.
    """
    if (lazy := thread.lazy) is None:
        return None
    # ToTensorV2 warns of an array that is not writable, and would never get one from Normalize.
    is_writable = isinstance(data.get("image"), np.ndarray) and data["image"].flags.writeable
    if not (is_writable and _ends_as_usual(compose) and _FURTHER_IMAGES.isdisjoint(data)):
        return None
    *steps, normalize, to_tensor = compose.transforms
    result = call(changed_copy(compose, transforms=[*steps, dict, to_tensor]), **data)
    result["image"] = _normalized(result["image"], normalize, lazy, channels_last)
    return result


def _ends_as_usual(compose: Any) -> bool:
    steps = compose.transforms[-2:] if library_name(compose) == "Compose" else []
    return (
        [*map(library_name, steps)] == ["Normalize", "ToTensorV2"]
        and all(step.p >= 1 for step in (compose, *steps))
        and compose.main_compose
        and not getattr(compose, "save_applied_params", True)
        and "image" not in compose.additional_targets.values()
        and getattr(steps[0], "normalization", "") == "standard"
        and hasattr(steps[0], "mean_np")
    )


def _normalized(
    image: torch.Tensor, normalize: Any, lazy: WorkerState, channels_last: bool
) -> torch.Tensor:
    """Returns what ToTensorV2 would have made, had Normalize come before it."""
    pixels = image.numpy().transpose(1, 2, 0)
    height, width, channels = pixels.shape
    is_usual = pixels.dtype == np.uint8 and channels == 3 and fits(width, height)
    output = _output(normalize, channels_last) if is_usual else None
    if output is None:
        return _by_albumentations(pixels, normalize)
    shape = channels, height, width
    tensor = lazy.allocate(shape, torch.float32, channels_last) if lazy.allocate else None
    if tensor is None:
        strides = (1, width * channels, channels) if channels_last else (height * width, width, 1)
        tensor = torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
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


def _output(normalize: Any, channels_last: bool) -> _core.Output | None:
    key = normalize.mean_np.tobytes(), normalize.denominator.tobytes(), channels_last
    if key not in _outputs:
        if len(_outputs) >= _MAX_OUTPUTS:
            _outputs.clear()
        levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
        values = _by_albumentations(levels, normalize).numpy()
        table = Table(values.tobytes(), Normalising())
        view = View((), 3, torch.float32, table, Normalising(), channels_last)
        _outputs[key] = view.output() if values.dtype == np.float32 else None
    return _outputs[key]
