"""Finds and replaces the fields in a target, at any depth of dicts, lists and tuples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from stoker._base.fields.kinds import Kind, Size

_OPAQUE = frozenset({int, float, str, torch.Tensor})  # the usual ones, to be passed over quickly


class Field(NamedTuple):
    name: str  # its key in the innermost dict, or "target"
    kind: type[Kind]
    form: str = ""  # See `Kind.form`.


@dataclass(frozen=True)
class Fields:
    """A set of fields that must move with the image. It is false if it is empty."""

    members: frozenset[Field] = frozenset()

    @classmethod
    def of(cls, **kinds: type[Kind]) -> "Fields":
        """Declares fields of kinds whose form is the same for every value."""
        return cls(frozenset(Field(name, kind, kind.form(None)) for name, kind in kinds.items()))

    def __bool__(self) -> bool:
        return bool(self.members)

    def __or__(self, other: "Fields") -> "Fields":
        return Fields(self.members | other.members)

    def __iter__(self) -> Iterator[Field]:
        return iter(sorted(self.members, key=lambda own: (own.name, own.kind.noun, own.form)))

    @property
    def are_certain(self) -> bool:
        """Whether they move with the image whatever the transform is."""
        return any(field.kind.counts_alone for field in self.members)

    @property
    def are_stacked(self) -> bool:
        """Whether a batch has one tensor for each of them, unless a `collate_fn` is given."""
        return all(field.kind.is_stacked for field in self.members)

    def describe(self) -> str:
        """Returns a list such as "boxes, 'parts' (masks)"."""
        return ", ".join(
            name if name == kind.noun else f"{name!r} ({kind.noun})" for name, kind, _ in self
        )


_NO_FIELDS = Fields()


def fields_in(target: Any) -> Fields:
    """Returns the fields of a target, which may be nested in dicts, lists and tuples."""
    if type(target) in _OPAQUE:
        return _NO_FIELDS
    found = possible_fields_in(target)
    return found if found.are_certain else _NO_FIELDS


def possible_fields_in(target: Any) -> Fields:
    """Also returns those of the kinds that do not count alone, such as a PIL image."""
    found: set[Field] = set()
    _collect("target", target, found)
    return Fields(frozenset(found)) if found else _NO_FIELDS


def map_fields(target: Any, change: Callable[[type[Kind], Any], Any]) -> Any:
    """Returns a copy of the target, with `change(kind, value)` in place of each field."""
    if kind := _kind_of(type(target)):  # type: ignore[arg-type]
        return change(kind, target)
    if isinstance(target, dict):
        result = target.copy()
        for name, item in target.items():
            if type(item) not in _OPAQUE:
                result[name] = map_fields(item, change)
        return result
    if isinstance(target, list | tuple):
        items = [map_fields(item, change) for item in target]
        return type(target)(*items) if hasattr(target, "_fields") else type(target)(items)
    return target


def first_of(kind: type[Kind], target: Any) -> Any:
    """Returns the first field of this kind in the target, or None."""
    if isinstance(target, dict | list | tuple):
        items = target.values() if isinstance(target, dict) else target
        found = (first_of(kind, item) for item in items if type(item) not in _OPAQUE)
        return next((field for field in found if field is not None), None)
    return target if isinstance(target, kind.types) else None


def on_canvas(target: Any, size: Size, orientation: int = 1) -> Any:
    """Fits a target to an image that has this size once its EXIF orientation has been applied."""
    return map_fields(target, lambda kind, value: kind.on_canvas(value, size, orientation))


@cache
def _kind_of(value_type: type) -> type[Kind] | None:
    """Returns the kind that names the closest base class of the type."""
    kinds = {known: kind for kind in _kinds_under(Kind) for known in kind.types}
    return next((kinds[base] for base in value_type.__mro__ if base in kinds), None)


def _kinds_under(base: type[Kind]) -> Iterator[type[Kind]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds_under(kind)


def _collect(name: str, value: Any, found: set[Field]) -> None:
    if kind := _kind_of(type(value)):  # type: ignore[arg-type]
        found.add(Field(name, kind, kind.form(value)))
    elif isinstance(value, dict):
        for key, item in value.items():
            if type(item) not in _OPAQUE:
                _collect(str(key), item, found)
    elif isinstance(value, list | tuple):
        for item in value:
            _collect(name, item, found)
