"""Plans for targets that have to move with their image."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from stoker._base.fields import Geometry, geometry_in
from stoker._base.names import step_name
from stoker._transforms.native import colour, containers, erasing, geometry
from stoker._transforms.native.op import Op, Size, walk
from stoker._transforms.plan.chain import Chain
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative, Placement, TargetStep, Transform, TransformPlan
from stoker._transforms.plan.settings import is_plain
from stoker._transforms.plan.steps import is_fork, is_value_step, to_op
from stoker._transforms.plan.translate import make_plan

_STILL = (
    *(
        colour.Adjust,
        colour.ColorJitter,
        colour.GaussianBlur,
        erasing.RandomErasing,
        erasing.Cutout,
    ),
    *(containers.RandomApply, containers.RandomChoice, containers.RandomOrder),
)
_WARPS = (geometry.RandomRotation, geometry.RandomAffine)
_ON_TARGETS = (v2.SanitizeBoundingBoxes, v2.ClampBoundingBoxes, v2.ConvertBoundingBoxFormat)
# Of a COCO target, those that have a row for each box and that v2 would leave as they are.
_PER_BOX = ("labels", "iscrowd", "area", "visibility", "keypoints")
_TARGET_NAMES = ("target", "targets", "boxes", "bboxes", "annotations", "label", "labels")
_TOGETHER = "the image and its target take it together"


def make_box_plan(
    steps: Sequence[Transform], given: InputSpec, kind: Geometry, *, can_stack: bool, **output: Any
) -> TransformPlan:
    chain, on_image, on_target, reason = Chain(given), list[Transform](), list[TargetStep](), ""
    for step in steps:
        try:
            chain = _with_step(chain, step, kind)
        except NotNative as refusal:
            reason = str(refusal)
            break
        on_image += [] if is_plain(step, *_ON_TARGETS) else [step]
        if _changes_targets(step):
            on_target.append(TargetStep(len(chain.ops), OnPair(step)))
    rest = steps[len(chain.placements) :]
    reasons = [reason] + [_TOGETHER] * len(rest)
    slow = (
        Placement(step_name(step), False, why) for step, why in zip(rest, reasons, strict=False)
    )
    return replace(
        make_plan(on_image, given, can_stack=can_stack and not rest, **output),
        steps=tuple(steps),
        rest=tuple(map(OnPair, rest)),
        placements=(*chain.placements, *slow),
        target_steps=tuple(on_target),
    )


def fixed_size(steps: Sequence[Transform]) -> Size | None:
    """That of every image after the steps, as far as can be told."""
    size = None
    for step in steps:
        if not (is_value_step(step) or isinstance(step, _ON_TARGETS)):
            op = _op_on_pil(step)
            size = op.output_size(size) if op else None
    return size


class OnPair:
    """A Python step as a function of (image, target). One that cannot take both gets the image."""

    def __init__(self, step: Transform) -> None:
        self.__name__ = step_name(step)
        self._step = _for_all_rows(step)
        self._takes_both = _takes_both(step)
        op = None if self._takes_both else _op_on_pil(step)
        if not self._takes_both and (is_fork(step) or (op and _moves_pixels(op))):
            raise self._leaves_behind()

    def __call__(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        if self._takes_both:
            has_nothing_to_do = isinstance(self._step, _ON_TARGETS) and not geometry_in(pair[1])
            image, target = pair if has_nothing_to_do else self._step(*pair)  # type: ignore[call-arg]
            return image, target
        image = self._step(pair[0])
        if _size_of(image) != _size_of(pair[0]) and None not in map(_size_of, (image, pair[0])):
            raise self._leaves_behind()
        return image, pair[1]

    def _leaves_behind(self) -> ValueError:
        return ValueError(
            f"{self.__name__} would move the pixels and leave the target's boxes or masks behind; "
            "use torchvision's v2 transform, or a function of (image, target)"
        )


def _with_step(chain: Chain, step: Transform, kind: Geometry) -> Chain:
    if is_plain(step, *_ON_TARGETS):
        return replace(
            chain, placements=(*chain.placements, Placement(step_name(step), True, "on the target"))
        )
    longer = chain.with_step(step)
    for op in (inner for top in longer.ops[len(chain.ops) :] for inner in walk(top)):
        if isinstance(op, _STILL):
            continue
        if kind is Geometry.ANY:
            raise NotNative("the targets have masks, key points or unusual boxes")
        if isinstance(op, _WARPS) or type(op).__module__ != geometry.__name__:
            raise NotNative("only resizes, crops, pads and flips move boxes natively")
        if getattr(op, "border", geometry.Border()).mode != "constant":
            raise NotNative("only constant padding goes with boxes")
    return longer


def _changes_targets(step: Transform) -> bool:
    by_type = isinstance(step, v2.ToDtype) and isinstance(step.dtype, dict)
    return by_type or isinstance(step, (*_ON_TARGETS, v2.ToPureTensor))


def _for_all_rows(step: Transform) -> Transform:
    """By default v2 would drop a box and its label, and leave its crowd flag and its area."""
    if not is_plain(step, v2.SanitizeBoundingBoxes) or vars(step)["labels_getter"] != "default":
        return step
    settings = vars(step)
    getter = _RowsGetter(settings["_labels_getter"])
    return _Sanitize(settings["min_size"], settings["min_area"], getter)


class _Sanitize(v2.SanitizeBoundingBoxes):  # type: ignore[misc]
    def transform(self, item: Any, params: dict[str, Any]) -> Any:
        """v2 makes plain tensors of labels, and no later step would move such key points."""
        rows = super().transform(item, params)
        is_bare = isinstance(item, tv_tensors.TVTensor) and type(rows) is torch.Tensor
        return tv_tensors.wrap(rows, like=item) if is_bare else rows


class _RowsGetter:
    def __init__(self, usual: Transform) -> None:
        self._usual = usual

    def __call__(self, pair: tuple[Any, Any]) -> Any:
        target = pair[1]
        if not (isinstance(target, dict) and isinstance(target.get("iscrowd"), torch.Tensor)):
            return self._usual(pair)
        return [target[name] for name in _PER_BOX if isinstance(target.get(name), torch.Tensor)]


def _takes_both(step: Transform) -> bool:
    try:
        parameters = [*inspect.signature(getattr(step, "forward", step)).parameters.values()]
    except (TypeError, ValueError):
        return False
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters[:2]):
        return True
    second = parameters[1] if len(parameters) > 1 else None
    if second is None or second.kind in (second.KEYWORD_ONLY, second.VAR_KEYWORD):
        return False
    return second.default is second.empty or second.name in _TARGET_NAMES


def _op_on_pil(step: Transform) -> Op | None:
    try:
        return to_op(step, InputSpec.pil_image())
    except NotNative:
        return None


def _moves_pixels(op: Op) -> bool:
    return not all(isinstance(inner, _STILL) for inner in walk(op))


def _size_of(image: Any) -> list[int] | None:
    try:
        return list(functional.get_image_size(image))
    except TypeError:
        return None
