"""`stoker.decode`, which takes one image through the core for a dataset's own `__getitem__`."""

import io
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchvision.transforms import PILToTensor

from stoker import _core
from stoker._base import limits
from stoker._base.errors import DataError, cause_of, printable
from stoker._base.seeding import draw_seed
from stoker._codecs import pillow
from stoker._engine.collating import with_tensors
from stoker._storage.local import read_file
from stoker._transforms.lazy.state import thread
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import Transform, TransformPlan, applied
from stoker._transforms.plan.steps import flatten, step_identity
from stoker._transforms.plan.translate import make_plan
from stoker._transforms.render import Rendered, current_context

_MAX_PLANS = 64

_this_thread = threading.local()


def decode(
    bytes_or_path: bytes | bytearray | memoryview | str | os.PathLike[str],
    transform: Transform | Sequence[Transform] | None = None,
) -> Any:
    """Returns what `transform` makes of an image file, decoding only the part that it needs.

    A transform that ends in a PIL image, or none, gives a 3 x H x W uint8 tensor. Random steps draw
    from torch's global generator, which a loader seeds for each sample. Inside a loader it uses
    that loader's seek index and cache. All other calls share one index, with room for two million
    files.

    Raises:
        DataError: The file cannot be read or decoded.
    """
    plan, compiled = _prepared(list(flatten(transform)))
    source = _bytes_or_path(bytes_or_path)
    try:
        views, info = _render(
            plan, compiled, source if isinstance(source, bytes) else _read(source)
        )
    except Exception as error:
        what = f"these {len(source):,} bytes" if isinstance(source, bytes) else printable(source)
        raise DataError(f"cannot load {what}: {cause_of(error)}") from error
    return with_tensors(applied(plan.rest, plan.image(views, info or {})))


def _bytes_or_path(source: Any) -> bytes | str:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return source if isinstance(source, bytes) else memoryview(source).tobytes()


def _read(path: str) -> bytes:
    """Reads through the loader's cache, if it has one."""
    if (lazy := thread.lazy) is None or not os.path.isfile(path):
        return read_file(path)
    with open(path, "rb") as file:
        limits.check_record(os.fstat(file.fileno()).st_size)
        return lazy.read_file(file)


def _render(plan: TransformPlan, compiled: _core.Plan, file: bytes) -> Rendered:
    context, lazy = current_context(), thread.lazy
    seed = draw_seed(plan.program.is_random) if plan.steps else 0
    key = lazy.cache_key(file) if lazy and _core.has_decoder(file) else None
    rendered = context.render_file(file, compiled, seed, key)
    if rendered.info is None and plan.has_python_steps and plan.shows_pil_images:
        return rendered._replace(info=pillow.header_info(io.BytesIO(file), context.decoding))
    return rendered


def _prepared(steps: list[Transform]) -> tuple[TransformPlan, _core.Plan]:
    """Returns the plan for the steps. Translating is as slow as decoding, so plans are cached."""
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
