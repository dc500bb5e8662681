"""Decides whether a PIL image that is a target's only field goes through the transform."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchvision.transforms import v2

from stoker._base.fields import Fields, Motion, possible_fields_in
from stoker._base.names import step_name
from stoker._base.paired import parts_of, takes_target
from stoker._transforms.fields import known_motion, known_op
from stoker._transforms.plan.plan import Transform
from stoker._transforms.plan.steps import is_value_step

# Masks and grey images both come in these. Pillow never interpolates the modes 1 and P.
_GREY_MODES = ("L", "I", "I;16")
_WAYS_OUT = (
    "Make it a tv_tensors.Mask if it holds labels and a tv_tensors.Image if not, or pass a "
    "target_transform to keep it out of the transform"
)


@dataclass(frozen=True)
class PilTargets:
    """A PIL image alone is a second image if the steps would otherwise leave it behind.

    `steps` is empty if there is a `target_transform`, since the image is then meant for that.
    """

    steps: tuple[Transform, ...]

    def __call__(self, target: Any) -> Fields:
        """Returns the fields of a target."""
        return self.settled(possible_fields_in(target))

    def settled(self, fields: Fields) -> Fields:
        """Returns the possible fields or none. Raises ValueError if that would be a guess."""
        if not fields or fields.are_certain:
            return fields
        if not self._move_both:
            return Fields()
        if self._leaving:
            raise ValueError(
                f"the target has a PIL image, which {self._leaving} would leave behind. {_WAYS_OUT}"
            )
        if self._recolouring and any(own.form in _GREY_MODES for own in fields.members):
            raise ValueError(
                f"the target has a grey PIL image, whose values {self._recolouring} would change. "
                + _WAYS_OUT
            )
        return fields

    @cached_property
    def _move_both(self) -> bool:
        """A fixed step of v1 may be meant for the image alone, as in super-resolution."""
        return any(
            takes_target(step) or ((op := known_op(step)) is not None and op.is_random)
            for step in self.steps
            if any(map(_moves_pixels, parts_of(step)))
        )

    @cached_property
    def _leaving(self) -> str:
        """The name of a step that moves the pixels of the first image only."""
        alone = (step for step in self.steps if not takes_target(step))
        return next(map(step_name, filter(_moves_pixels, parts_of(list(alone)))), "")

    @cached_property
    def _recolouring(self) -> str:
        return next(map(step_name, filter(_changes_labels, parts_of(self.steps))), "")


def _moves_pixels(step: Transform) -> bool:
    return isinstance(step, v2.ElasticTransform) or bool(known_motion(step))


def _changes_labels(step: Transform) -> bool:
    """Conversions do not count, since their effect shows in the dtype."""
    if not isinstance(step, v2.Transform) or is_value_step(step):
        return False
    mode = getattr(step, "interpolation", "nearest")
    interpolates = getattr(mode, "value", mode) not in ("nearest", "nearest-exact")
    return interpolates or known_motion(step) in (Motion.NONE, Motion.OTHER)
