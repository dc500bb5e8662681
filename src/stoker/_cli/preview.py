"""`stoker preview`: draws a contact sheet of augmented samples."""

import contextlib
import itertools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch.utils.data import IterableDataset
from torchvision.transforms import v2

import stoker
from stoker._base.fields import fields_in
from stoker._base.paired import takes_target
from stoker._cli.data import Request, Split, holds_images
from stoker._cli.report import Report, counted
from stoker._cli.user_code import check_is_no_transform, user_data, user_steps
from stoker._cli.workloads import in_colour

_SMALL_SIDE = 64
_DETECTION_SIDE = 448
_PROBES = 8


class PreviewOptions(NamedTuple):
    transform: str | None  # as module:name
    recipe: str | None
    training: bool
    resolution: int | None
    images: int
    seed: int


def run_preview(request: Request, out: Path, wanted: PreviewOptions) -> Report:
    if Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{out}: the ending names no kind of picture; use .png or .jpg")
    # It takes images of any sizes, and targets of any kind.
    collate: Any = stoker.detection.Collate()
    if request.names_code:
        split, recipe, steps = Split(None, _users_dataset(request, wanted)), None, None
        first = _first_readable(split.source)
        collate = collate if isinstance(first, tuple | list) and len(first) == 2 else list
    else:
        split = request.open_one()
        if not holds_images(split.source):
            raise ValueError(f"{request.place} holds no images to show")
        recipe, steps = _transform(split.source, wanted)
    options: Any = {"seed": wanted.seed, "on_error": "skip", "distributed": False}
    with stoker.Loader(
        split.source, wanted.images, True, transform=steps, collate_fn=collate, **options
    ) as loader:
        sheet, traces = loader.preview(0, 0), loader.trace(0, 0)
    if skipped := min(wanted.images, len(split.source)) - len(traces):
        what = counted(skipped, "sample")
        warnings.warn(f"left out {what} that cannot be read; stoker check says why", stacklevel=1)
    sheet.save(out)
    facts = {
        "path": request.place,
        "split": split.name,
        "out": str(out),
        "recipe": recipe,
        "transform": wanted.transform,
        "samples": [{"index": trace.index, "name": trace.name} for trace in traces],
    }
    origin = f" of {split.name}" if split.name else ""
    origin += f", recipe {recipe}" if recipe else ""
    return Report(facts, [f"Wrote {out}: {counted(len(traces), 'sample')}{origin}"])


def _users_dataset(request: Request, wanted: PreviewOptions) -> Any:
    dataset = user_data(request.paths[0], wanted.transform).dataset
    if not isinstance(dataset, IterableDataset):
        return dataset
    if not (first := list(itertools.islice(dataset, wanted.images))):
        raise ValueError(f"{request.place} has no samples")
    return first


def _transform(source: Any, wanted: PreviewOptions) -> tuple[str | None, list[Any]]:
    image, target = _first_readable(source)
    if wanted.transform:
        steps = user_steps(wanted.transform)
        if len(steps) == 1 and not takes_target(steps[0]):
            check_is_no_transform(steps[0](image), wanted.transform)
        return None, steps
    has_boxes = isinstance(target, dict) and hasattr(target.get("boxes"), "canvas_size")
    for_labels = "cifar" if max(image.size) <= _SMALL_SIDE else "imagenet"
    has_fields = has_boxes or fields_in(target) or isinstance(target, Image.Image)
    recipe = wanted.recipe or ("detection" if has_fields else for_labels)
    if recipe == "none":
        return recipe, []
    if recipe == "detection":
        steps = _for_detection(wanted.training, wanted.resolution or _DETECTION_SIDE)
    else:
        steps = stoker.recipes.preset(
            recipe, training=wanted.training, resolution=wanted.resolution
        )
    return recipe, [*in_colour(image, steps), *[v2.SanitizeBoundingBoxes()] * has_boxes]


def _for_detection(training: bool, side: int) -> list[Any]:
    if not training:
        return [v2.Resize(None, max_size=side)]
    return [v2.RandomResizedCrop(side, scale=(0.4, 1.0)), v2.RandomHorizontalFlip()]


def _first_readable(source: Any) -> Any:
    samples = stoker.repeat(source, len(source))  # Someone else's source may have only records.
    for index in range(len(source))[:: -(-len(source) // _PROBES)][1:]:
        with contextlib.suppress(stoker.DataError):
            return samples[index]
    return samples[0]
