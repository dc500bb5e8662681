"""Several views of one image, from a single read."""

from dataclasses import dataclass
from typing import Any

from stoker._transforms.plan.inline import make_views
from stoker._transforms.plan.plan import Transform
from stoker._transforms.plan.steps import OwnFork, flatten


class _Fork(OwnFork):
    def __call__(self, image: Any) -> tuple[Any, ...]:
        return make_views(self._branches(), image)


@dataclass(frozen=True, init=False)
class Views(_Fork):
    """One view for each transform, each with draws of its own.

    `Views(crop, crop)` is the two-crop pair of self-supervised training. A batch's images are a
    list with a tensor for each view.
    """

    transforms: tuple[Any, ...]

    def __init__(self, *transforms: Any) -> None:
        if not transforms:
            raise ValueError("Views needs a transform for each view")
        object.__setattr__(self, "transforms", transforms)
        self._branches()  # A mistake should show here.

    def _branches(self) -> list[list[Transform]]:
        return [list(flatten(transform)) for transform in self.transforms]


@dataclass(frozen=True)
class Splits(_Fork):
    """timm's augmentation splits: the clean image, and `count - 1` copies that `augment` changes.

    `finish` follows for all of them. A loader's batch is one tensor, with all the clean images
    first and then each set of copies, and the labels repeat to match.
    """

    count: int
    augment: Any
    finish: Any = None

    _joins_views = True

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or self.count < 1:
            raise ValueError(f"Splits needs a count of 1 or more, not {self.count!r}")
        self._branches()

    def _branches(self) -> list[list[Transform]]:
        augmented = list(flatten([self.augment, self.finish]))
        return [list(flatten(self.finish)), *[augmented] * (self.count - 1)]
