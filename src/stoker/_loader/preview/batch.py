"""Makes one batch, and gathers what there is to say about each of its samples."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from stoker._base.errors import DataError
from stoker._base.fields import Images
from stoker._base.indices import checked_indices
from stoker._engine.engine import Engine
from stoker._engine.plan import ExecutionPlan
from stoker._engine.results import BatchResult
from stoker._loader.preview.samples import Sample, pictures, samples_of, with_target_as_view
from stoker._loader.preview.sheet import Card, contact_sheet
from stoker._loader.preview.targets import Names, caption, counted, marks_in
from stoker._sampling.order import BatchIndices
from stoker._sources.unwrapping import Leaf
from stoker._transforms.plan.steps import flatten

# A sheet of more would be too large for a browser to show.
_MAX_SAMPLES = 1024


class _Origin(NamedTuple):
    """Where one sample came from, and the steps that it has been through."""

    name: str
    steps: list[Any]
    classes: Names


def preview_batch(
    engine: Engine, plan: ExecutionPlan, step: BatchIndices, number: int
) -> Image.Image:
    """Returns the contact sheet of a batch, which is step `number` of its epoch."""
    result = engine.make_batch(plan, step)
    if result.is_skipped:
        raise DataError(f"there is nothing to show, since all of it is skipped: {result.failures}")
    keys = [
        key for key in (dict(enumerate(step.keys())) | result.changes).values() if key is not None
    ]
    first, output = plan.spec.plan, plan.spec.output
    joined = len(first.program.views) if first.joins_views else 1
    samples = samples_of(result.batch, len(keys), joined, output.batched)
    if any(name == "target" and issubclass(kind, Images) for name, kind, *_ in plan.spec.fields):
        samples = list(map(with_target_as_view, samples))
    origins = _origins(plan, keys)
    if len(origins) != len(samples):  # A hook or a collate_fn has changed their number.
        origins = [origins[0]._replace(name="")] * len(samples)
    shown = list(zip(samples, origins, strict=True))[:_MAX_SAMPLES]
    drawn, remarks = pictures([(sample.views, origin.steps) for sample, origin in shown])
    cards = [_card(views, *pair) for views, pair in zip(drawn, shown, strict=True)]
    summary = ", ".join([*_summary(result, samples), *remarks])
    return contact_sheet(cards, f"Epoch {step.epoch}, step {number}: {summary}")


def _card(views: list[Image.Image], sample: Sample, origin: _Origin) -> Card:
    found = marks_in(sample.target, origin.classes, origin.steps)
    return Card(views, caption(sample.target, origin.classes), origin.name, found)


def _summary(result: BatchResult, samples: list[Sample]) -> list[str]:
    first = f"the first {_MAX_SAMPLES:,} of " * (len(samples) > _MAX_SAMPLES)
    views = samples[0].views
    shapes = {tuple(view.shape for view in sample.views) for sample in samples}
    sizes = " + ".join(dict.fromkeys(" x ".join(map(str, view.shape)) for view in views))
    skipped = sum(key is None for key in result.changes.values())
    parts = [
        first + counted(len(samples), "sample"),
        f"{len(views)} views each" * (len(views) > 1),
        sizes if len(shapes) == 1 else "sizes differ",
        str(views[0].dtype).removeprefix("torch."),
        f"{skipped} skipped" * bool(skipped),
        f"{len(result.changes) - skipped} replaced" * (len(result.changes) > skipped),
    ]
    return list(filter(None, parts))


def _origins(plan: ExecutionPlan, keys: list[Any]) -> list[_Origin]:
    data = plan.data
    parts = np.zeros(len(keys), np.int64)
    if data.index_map and len(data.leaves) > 1:
        parts, _ = data.index_map.resolve(checked_indices(keys, data.index_map.size))
    of_part = {part: _origin(plan, part, data.leaves[part]) for part in set(parts.tolist())}
    locations = plan.source_set.locate(keys) if plan.source_set else None
    files = [
        os.path.basename(locations.name(slot)) if locations else "" for slot in range(len(keys))
    ]
    return [
        of_part[part]._replace(name=f"#{key} {file}".strip())
        for key, part, file in zip(keys, parts.tolist(), files, strict=True)
    ]


def _origin(plan: ExecutionPlan, part: int, leaf: Leaf) -> _Origin:
    spec = plan.spec
    if plan.source_set:
        steps, relabels = list(spec.plans[part].steps), spec.target_transforms[part]
    else:  # The dataset applies its own transforms, which may be of any kind.
        own = [step for step in leaf.transforms if callable(step)]
        steps = [*flatten(own), *spec.plan.steps]
        relabels = (*leaf.target_transforms, *spec.target_transforms[0])
    # After a target_transform a label may mean anything, and a wrong name is worse than none.
    return _Origin("", steps, {} if relabels else _class_names(leaf.dataset))


def _class_names(dataset: Any) -> Names:
    """Finds the class names where torchvision, timm and pycocotools keep them."""
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple | np.ndarray):
        # torchvision's ImageNet has several names for each.
        return {i: str(n[0] if isinstance(n, tuple) and n else n) for i, n in enumerate(classes)}
    if isinstance(numbers := getattr(getattr(dataset, "reader", None), "class_to_idx", 0), Mapping):
        return {label: str(name) for name, label in numbers.items()}
    if isinstance(categories := getattr(getattr(dataset, "coco", None), "cats", None), Mapping):
        return {label: str(fields.get("name", label)) for label, fields in categories.items()}
    inner = getattr(dataset, "dataset", dataset)
    return {} if inner is dataset else _class_names(inner)
