"""One image through the native path, for a dataset's own `__getitem__`."""

import io
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torchvision.transforms import PILToTensor

from stoker import _core
from stoker._base.errors import DataError, cause_of, printable
from stoker._base.host import instruction_set
from stoker._base.seeding import draw_seed
from stoker._codecs import pillow
from stoker._engine.collating import with_tensors
from stoker._storage.cache.index import IndexLocation
from stoker._storage.local import read_file
from stoker._transforms.plan.identity import step_identity
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import Transform, TransformPlan, applied
from stoker._transforms.plan.steps import flatten
from stoker._transforms.plan.translate import make_plan

# The dataset is not known here, so all share one index, whose table has room for this many files.
_INDEX = IndexLocation("stoker.decode", 1 << 21)
_MAX_PLANS = 64

_this_thread = threading.local()


def decode(
    bytes_or_path: bytes | bytearray | memoryview | str | os.PathLike[str],
    transform: Transform | Sequence[Transform] | None = None,
) -> Any:
    """What `transform` makes of an image file, decoding only the part that it needs.

    A transform that ends in a PIL image, or none, gives a 3 x H x W uint8 tensor. Random steps draw
    from torch's global generator, which a loader seeds for each sample.

    Raises DataError if the file cannot be read or decoded.
    """
    plan, compiled = _prepared(list(flatten(transform)))
    given = _checked(bytes_or_path)
    try:
        views, info = _views(
            plan, compiled, given if isinstance(given, bytes) else read_file(given)
        )
    except Exception as error:
        what = f"these {len(given):,} bytes" if isinstance(given, bytes) else printable(given)
        raise DataError(f"cannot load {what}: {cause_of(error)}") from error
    return with_tensors(applied(plan.rest, plan.image(views, info)))


def _checked(given: Any) -> bytes | str:
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
    return given if isinstance(given, bytes) else memoryview(given).tobytes()


def _views(plan: TransformPlan, compiled: _core.Plan, encoded: bytes) -> tuple[Any, dict[Any, Any]]:
    runner, seed = _runner(), draw_seed(plan.program.is_random) if plan.steps else 0
    if (views := runner.decode(compiled, seed, encoded)) is None:
        image = pillow.decode_rgb(encoded)
        return runner.run(compiled, seed, np.asarray(image)), image.info
    shown = plan.has_python_steps and plan.shows_pil_images
    return views, pillow.jpeg_info(io.BytesIO(encoded), pillow.DecodeOptions()) if shown else {}


def _runner() -> _core.Runner:
    simd, limit = instruction_set(), pillow.pixel_limit()
    settings = (os.getpid(), simd, limit, os.environ.get("STOKER_CACHE_DIR"))
    if getattr(_this_thread, "settings", None) != settings:
        _this_thread.runner = _core.Runner(simd, _INDEX.open(simd), limit)
        _this_thread.settings = settings
    runner: _core.Runner = _this_thread.runner
    return runner


def _prepared(steps: list[Transform]) -> tuple[TransformPlan, _core.Plan]:
    """Translating takes as long as decoding, so it is done again only if a step has changed."""
    plans = vars(_this_thread).setdefault("plans", {})
    if (key := tuple(map(step_identity, steps))) not in plans:
        if len(plans) >= _MAX_PLANS:
            del plans[next(iter(plans))]
        plan = _translated(steps)
        plans[key] = plan, plan.program.compile()
    return plans[key]  # type: ignore[no-any-return]


def _translated(steps: list[Transform]) -> TransformPlan:
    plan = make_plan(steps, InputSpec.pil_image(), dtype=None, channels_last=False, can_stack=False)
    if plan.has_python_steps or plan.forks or not plan.shows_pil_images:
        return plan
    return replace(_translated([*steps, PILToTensor()]), steps=plan.steps)
