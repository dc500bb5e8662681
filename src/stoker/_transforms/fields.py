"""Plans a transform for targets with fields, and moves the fields with the image's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker import _core
from stoker._base.fields import (
    Boxes,
    Fields,
    Images,
    Motion,
    Move,
    Moved,
    StepTraits,
    fields_in,
    like,
    map_fields,
)
from stoker._base.fields.kinds import WARPS
from stoker._base.names import step_name
from stoker._base.paired import (
    TARGET_ONLY,
    V1_CONVERSIONS,
    PairedStep,
    needs_target,
    parts_of,
    takes_target,
)
from stoker._base.stopwatch import timed
from stoker._transforms.albumentations.step import AlbumentationsStep
from stoker._transforms.native import Op, Size, View, ops
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.native_run import NativeRun
from stoker._transforms.plan.plan import (
    ImageType,
    NotNative,
    Placement,
    Transform,
    TransformPlan,
    applied,
)
from stoker._transforms.plan.settings import is_plain
from stoker._transforms.plan.steps import is_fork, is_value_step, to_op
from stoker._transforms.plan.translate import make_plan
from stoker._transforms.second_images import check_is_image, second_image_run
from stoker._transforms.target_steps import TargetStep, leaves_of

# Without an image, v2 would take the target's first plain tensor for one.
_DUMMY_IMAGE = Image.new("L", (1, 1))
# These pass their filter on to masks.
_RESIZES = (v2.Resize, v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter)
_AFTER_PYTHON = "it follows a Python step, and gets the image and the target together"


@dataclass(frozen=True)
class _NativeStep:
    """One of the user's steps in the native part of a plan."""

    step: Transform
    traits: StepTraits | None  # None if it changes only the target
    op: int | None = None  # its number among the plan's ops; a conversion has none
    on_target: PairedStep | None = None


@dataclass(frozen=True)
class FieldPlan(TransformPlan):
    """A plan that also says what its native steps do to a target."""

    fields: Fields = Fields()  # noqa: RUF009  # the fields that it was made for
    native_steps: tuple[_NativeStep, ...] = ()
    rest_is_paired: bool = False  # The steps in `rest` take and return (image, target).

    @cached_property
    def image_steps(self) -> tuple[Transform, ...]:
        """The native steps that change the image, and so a second image too."""
        return tuple(own.step for own in self.native_steps if own.traits)

    @cached_property
    def moves_masks(self) -> bool:
        return any(own.traits and own.traits.motion for own in self._steps_on_masks)

    @cached_property
    def only_converts_targets(self) -> bool:
        """Whether no native step needs a whole target, as SanitizeBoundingBoxes does."""
        return all(own.traits for own in self.native_steps)

    @cached_property
    def conversions(self) -> tuple[v2.ToDtype, ...]:
        """The native steps that may change a mask's dtype. Their order among moves is free."""
        on_target = (own.step for own in self._steps_on_masks if own.on_target)
        return tuple(step for step in on_target if isinstance(step, v2.ToDtype))

    def mask_rules(self, of: type) -> list[tuple[float, bool]]:
        """Returns each op's fill for masks of this type, and whether it uses "nearest-exact"."""
        return [
            (own.traits.fill(of) or 0, "nearest-exact" in own.traits.mask_filters)
            for own in self._steps_on_masks
            if own.traits and own.op is not None
        ]

    def second_image(self, form: str) -> tuple[View, ImageType]:
        """Returns how the core makes a second image of this form, or raises NotNative."""
        run = second_image_run(form, self.image_steps)
        view, pairs = run.view(), zip(self.program.views[0].ops, run.ops, strict=True)
        sized = tuple(first if type(own) is ops.ResizeToBucket else own for first, own in pairs)
        return replace(view, ops=sized), run.spec.table.image_type

    @cached_property
    def _steps_on_masks(self) -> list[_NativeStep]:
        """After ToPureTensor, v2 no longer knows a mask for one."""
        return list(takewhile(lambda own: type(own.step) is not v2.ToPureTensor, self.native_steps))


def plan_with_fields(
    steps: Sequence[Transform],
    input_spec: InputSpec,
    fields: Fields,
    *,
    can_stack: bool,
    dtype: torch.dtype | None,
    channels_last: bool,
) -> FieldPlan:
    """Plans the steps such that the native part ends at the first one that a field cannot follow.

    It serves targets with no fields too, so that a later sample which has some can still be moved.
    """
    output: Any = {"dtype": dtype, "channels_last": channels_last}
    if not fields and not any(map(needs_target, steps)):
        plan = make_plan(steps, input_spec, can_stack=can_stack, **output)
        return FieldPlan(**vars(plan), native_steps=_native_steps_of(plan))
    input_spec = replace(input_spec, has_boxes=any(own.kind is Boxes for own in fields))
    chain, native, reason = _native_part(steps, input_spec, fields)
    if len(native) < len(steps) and any(issubclass(own.kind, Images) for own in fields):
        # Python steps would not know the plain tensor that v1 makes for a second image.
        before = list(takewhile(lambda step: type(step) not in V1_CONVERSIONS, steps))
        if len(before) < len(native):
            chain, native, _ = _native_part(before, input_spec, fields)
            reason = "beside a second image, it is native only if all later steps are"
    rest = tuple(map(_paired, steps[len(native) :]))
    for step in rest:
        step.check(fields)
    on_image = [step for step, known in zip(steps, native, strict=False) if known.traits]
    plan = make_plan(on_image, input_spec, can_stack=can_stack and not rest, **output)
    in_python = (
        Placement(step.__name__, False, _AFTER_PYTHON if number else reason)
        for number, step in enumerate(rest)
    )
    return replace(
        FieldPlan(**vars(plan), fields=fields, native_steps=native),
        steps=tuple(steps),
        rest=rest,
        placements=(*chain.placements, *in_python),
        rest_is_paired=True,
    )


def fixed_size(steps: Sequence[Transform]) -> Size | None:
    """Returns the size that the steps give to every image, or None if there may be several."""
    size = None
    for step in steps:
        if isinstance(step, AlbumentationsStep):
            size = step.output_size(size)
        elif not (is_value_step(step) or isinstance(step, TARGET_ONLY)):
            op = _op_for(step, replace(InputSpec.pil_image(), knows_bucket=True))
            size = op.output_size(size) if op else None
    return size


def move_fields(plan: FieldPlan, target: Any, draws: _core.SampleDraws) -> Any:
    """Applies the native steps to a target, with the parameters that were drawn for its image.

    The target has been fitted to its image. Whatever is `Moved` has been through the core already.
    """
    fields = fields_in(target)
    drawn = draws.geometry(0) if any(own.kind.types != (Moved,) for own in fields.members) else []
    moves: list[Move] = []
    for step in plan.native_steps:
        if step.traits and step.traits.motion:
            moves += [_move(action, step.traits) for action in drawn if action["op"] == step.op]
        if step.on_target and (fields or plan.fields):
            target, moves = _moved(target, moves), []
            if isinstance(step.step, v2.SanitizeBoundingBoxes):
                target = _sanitized(step.on_target, target)
                continue
            if isinstance(step.step, v2.ToPureTensor):
                target = map_fields(target, lambda _, own: own.value if _is_mask(own) else own)
            _, target = step.on_target((_DUMMY_IMAGE, target))
    return map_fields(
        target, lambda kind, own: own.value if type(own) is Moved else kind.moved(own, moves)
    )


def converted(conversions: Sequence[v2.ToDtype], masks: Any) -> Any:
    """Applies a plan's conversions to masks. It spares the call of those that would do nothing."""
    for step in conversions:
        if step.dtype.get(type(masks)) is not masks.dtype:
            _, masks = step(_DUMMY_IMAGE, masks)
    return masks


def check_unplanned(plan: FieldPlan, fields: Fields) -> None:
    """Raises ValueError if the plan was made without a field, and the field cannot follow it."""
    unplanned = Fields(fields.members - plan.fields.members)
    for name, kind, _ in unplanned:
        for own in plan.native_steps:
            if own.traits and (reason := kind.cannot_follow(own.traits)):
                raise ValueError(
                    f"its field {name!r} cannot follow the native step {step_name(own.step)}: "
                    f"{reason}. The transform was planned for the dataset's first sample, which "
                    "has no such field; give that sample the field too, if need be an empty one"
                )


def apply_python_steps(plan: TransformPlan, image: Any, target: Any) -> tuple[Any, Any]:
    """Applies the steps that follow the native part. They get the target too if it has fields."""
    if isinstance(plan, FieldPlan) and plan.rest_is_paired:
        image, target = applied(plan.rest, (image, target))
    elif plan.rest and plan.find_fields(target):
        done = len(plan.native_steps) if isinstance(plan, FieldPlan) else 0
        image, target = applied(map(_paired, plan.steps[done:]), (image, target))
    else:
        for step in plan.rest:
            # albumentations also moves plain arrays and lists, which are no fields.
            if isinstance(step, AlbumentationsStep):
                image, target = timed(step_name(step), step, image, target)
            else:
                image = applied([step], image)
    return image, target


def _move(action: dict[str, Any], step: StepTraits) -> Move:
    name, size = action["kind"], action["output"]
    if name == "flip":
        return Move("hflip" if action["horizontal"] else "vflip", size, step)
    if name == "resize":
        return Move(name, size, step)
    if name in WARPS:
        return Move(name, size, step, arguments=action["arguments"])
    origins = (action["top"], action["left"]), (action["box_top"], action["box_left"])
    return Move(name, size, step, *origins, action["border"], keeps_boxes=action.get("keeps_boxes"))


def _moved(target: Any, moves: list[Move]) -> Any:
    return map_fields(target, lambda kind, value: kind.moved(value, moves)) if moves else target


def _is_mask(item: Any) -> bool:
    return type(item) is Moved and isinstance(item.value, tv_tensors.Mask)


def _sanitized(step: PairedStep, target: Any) -> Any:
    """v2 would copy every instance mask. So it gets their numbers, and only the gaps are closed."""
    items, rebuilt = leaves_of(target)
    masks = {
        place: item.value
        for place, item in enumerate(items)
        if _is_mask(item) and item.value.ndim > 2
    }
    if not masks:
        return step((_DUMMY_IMAGE, target))[1]
    for place, own in masks.items():
        items[place] = torch.arange(len(own), device="cpu").as_subclass(tv_tensors.Mask)
    items, rebuilt = leaves_of(step((_DUMMY_IMAGE, rebuilt(items)))[1])
    for place, own in masks.items():
        kept, rows = items[place].tolist(), own.as_subclass(torch.Tensor).view(torch.uint8).numpy()
        for row, source in enumerate(kept):
            if row != source:
                rows[row] = rows[source]
        items[place] = Moved(own if len(kept) == len(rows) else like(own, own[: len(kept)], (0, 0)))
    return rebuilt(items)


def _native_part(
    steps: Sequence[Transform], input_spec: InputSpec, fields: Fields
) -> tuple[NativeRun, tuple[_NativeStep, ...], str]:
    """Returns the leading steps that all fields can follow, and why the next is not among them."""
    chain, native = NativeRun(input_spec), list[_NativeStep]()
    for step in steps:
        if is_plain(step, *TARGET_ONLY):
            placement = Placement(step_name(step), True, "on the target")
            # The core does not follow a step that drops or clamps boxes.
            has_boxes = chain.spec.has_boxes and isinstance(step, v2.ConvertBoundingBoxFormat)
            spec = replace(chain.spec, has_boxes=has_boxes)
            chain = replace(chain, spec=spec, placements=(*chain.placements, placement))
            native.append(_NativeStep(step, None, on_target=TargetStep(step)))
            continue
        try:
            longer = chain.with_step(step)
        except NotNative as reason:
            return chain, tuple(native), str(reason)
        known = _native_step(step, longer.ops, len(chain.ops))
        if refusal := _why_not_followed(fields, chain, [*native, known]):
            return chain, tuple(native), refusal
        chain = longer
        native.append(known)
    return chain, tuple(native), ""


def _why_not_followed(fields: Fields, before: NativeRun, steps: list[_NativeStep]) -> str:
    """Returns why a field cannot follow the last of these steps, or "" if all of them can."""
    traits = steps[-1].traits
    assert traits is not None
    for _, kind, form in fields:
        if refusal := kind.cannot_follow(traits):
            return refusal
        if issubclass(kind, Images):
            try:
                check_is_image(before, steps[-1].step)
                second_image_run(form, [own.step for own in steps if own.traits])
            except NotNative as reason:
                return str(reason)
    return ""


def _native_steps_of(plan: TransformPlan) -> tuple[_NativeStep, ...]:
    """Describes the native steps of a plan that was made for the image alone."""
    if plan.forks:
        fork = next(filter(is_fork, plan.steps))
        return (_NativeStep(fork, StepTraits(Motion.OTHER)),)
    count = sum(1 for _ in takewhile(lambda placement: placement.native, plan.placements))
    native, ops_before = [], 0
    for step in plan.steps[:count]:
        native.append(_native_step(step, plan.program.views[0].ops, ops_before))
        ops_before += native[-1].op is not None
    return tuple(native)


def _native_step(step: Transform, own_ops: Sequence[Op], ops_before: int) -> _NativeStep:
    changes_all = isinstance(step, v2.Transform) or type(step) in V1_CONVERSIONS
    if is_value_step(step):
        by_type = isinstance(step, v2.ToDtype) and isinstance(step.dtype, dict)
        on_target = TargetStep(step) if by_type or isinstance(step, v2.ToPureTensor) else None
        traits = StepTraits(Motion.NONE, changes_all_images=changes_all)
        return _NativeStep(step, traits, on_target=on_target)
    op, parts = own_ops[ops_before], list(parts_of(step))
    traits = StepTraits(
        _motion(op),
        op.repeats_border,
        fills=tuple(fills for part in parts if (fills := _fills(part))),
        mask_filters=frozenset(_mask_filter(p) for p in parts if hasattr(p, "interpolation")),
        changes_all_images=changes_all,
    )
    return _NativeStep(step, traits, ops_before)


def _fills(step: Any) -> dict[Any, Any]:
    """Returns the step's fill values by type of field, as v2 keeps them, if the step can pad."""
    if isinstance(step, v1.CenterCrop | v2.CenterCrop):
        return {"others": 0}
    if isinstance(step, v2.Transform):
        return dict(getattr(step, "_fill", {}))
    if not hasattr(step, "fill"):
        return {}
    # Another library's fill is a colour, which is no label unless it is black.
    return {"others": [step.fill] if np.any(step.fill) else 0}


def _mask_filter(step: Any) -> str:
    name = getattr(step.interpolation, "value", step.interpolation)
    return name if isinstance(step, _RESIZES) and name == "nearest-exact" else "nearest"


def _motion(op: Op) -> Motion:
    if op.warps:
        return Motion.OTHER if op.warps_image_only else Motion.WARPED
    return Motion.ALIGNED if op.moves_pixels else Motion.NONE


def _paired(step: Transform) -> PairedStep:
    return PairedStep(step, in_place=not takes_target(step) and _is_in_place(step))


def _is_in_place(step: Transform) -> bool:
    """Returns whether the step is known to leave every pixel in its place."""
    return is_value_step(step) or known_motion(step) is Motion.NONE


def known_motion(step: Transform) -> Motion | None:
    """Returns how a step moves pixels, or None if it has no native op to tell that from."""
    return None if (op := known_op(step)) is None else _motion(op)


def known_op(step: Transform) -> Op | None:
    """Returns the op that a step is for a PIL image, or else for a tensor."""
    pil = InputSpec.pil_image()
    return _op_for(step, pil) or _op_for(step, NativeRun(pil).with_step(v1.ToTensor()).spec)


def _op_for(step: Transform, input_spec: InputSpec) -> Op | None:
    try:
        return to_op(step, input_spec)
    except NotNative:
        return None
