"""Gives Python steps that share a name, such as two lambdas, names that tell them apart."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from types import CodeType
from typing import Any

from stoker._base.names import step_name
from stoker._transforms.plan.plan import Transform, TransformPlan

# The attributes in which PairedStep, torchvision's Lambda and functools.partial keep a function.
_WRAPPED = ("_step", "lambd", "func")


class _NamedStep:
    """A step that is timed under another name."""

    def __init__(self, name: str, step: Transform) -> None:
        self.__name__ = name
        self._step = step

    def __call__(self, value: Any) -> Any:
        return self._step(value)


def with_distinct_names(plan: TransformPlan, others: Iterable[Transform]) -> TransformPlan:
    """Adds a file and a line to each name that several steps have. `others` keep their names."""
    own = [step for view in plan.view_steps for step in view.steps] + list(plan.rest)
    uses = Counter(step_name(step) for step in (*own, *others) if _is_python(step))
    if all(count == 1 for count in uses.values()):
        return plan
    placements, taken = list(plan.placements), Counter[str]()

    def named(step: Transform) -> Transform:
        if not _is_python(step) or uses[name := step_name(step)] == 1:
            return step
        distinct = name + _place_of(step)
        taken[distinct] += 1
        distinct += f" #{taken[distinct]}" * (taken[distinct] > 1 or distinct == name)
        for number, placement in enumerate(placements):
            if not placement.native and placement.step.rpartition(": ")[2] == name:
                prefix = placement.step.removesuffix(name)
                placements[number] = replace(placement, step=prefix + distinct)
                break
        return _NamedStep(distinct, step)

    views = tuple(replace(view, steps=tuple(map(named, view.steps))) for view in plan.view_steps)
    rest = tuple(map(named, plan.rest))
    return replace(plan, view_steps=views, rest=rest, placements=tuple(placements))


def _is_python(step: Transform) -> bool:
    return getattr(step, "is_native", False) is not True


def _place_of(step: Any) -> str:
    """Returns " (train.py:12)" for a function, and "" for an object, which has no line."""
    for name in _WRAPPED:
        step = getattr(step, name, step)
    if not isinstance(code := getattr(step, "__code__", None), CodeType):
        return ""
    return f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
