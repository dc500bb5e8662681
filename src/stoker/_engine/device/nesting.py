"""Reaches the tensors in a batch of any structure."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

FieldNames = Collection[str | int]


def mapped(function: Callable[[Any], Any], batch: Any, but: FieldNames = ()) -> Any:
    """Applies a function to each tensor, and to each other object that has a `to` method.

    `but` names fields to leave alone: by position in the batch itself, or by name at any depth.
    """
    names = [field for field in but if isinstance(field, str)]
    if isinstance(batch, list | tuple):
        but = [f + len(batch) if isinstance(f, int) and f < 0 else f for f in but]

    def visit(value: Any, key: Any = None, spared: FieldNames = ()) -> Any:
        if key in spared:
            return value
        inner = but if value is batch else names
        if isinstance(value, Mapping):
            return with_fields(value, {k: visit(item, k, inner) for k, item in value.items()})
        if hasattr(value, "to"):
            return function(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            pairs = enumerate(zip(value._fields, value, strict=True))
            return type(value)(*(v if i in inner else visit(v, k, inner) for i, (k, v) in pairs))
        if isinstance(value, list | tuple):
            return type(value)([visit(item, i, inner) for i, item in enumerate(value)])
        if fields := fields_of(value):
            return with_fields(value, {k: visit(item, k, inner) for k, item in fields.items()})
        return value

    return visit(batch)


def leaves(batch: Any, but: FieldNames = ()) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, batch, but)
    return found


def like(original: Any, items: list[Any]) -> Any:
    """Returns a list, a tuple or a named tuple of the original's type."""
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def fields_of(batch: Any) -> dict[Any, Any] | None:
    """Returns the fields of a mapping or a dataclass, or None for anything else."""
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type | Mapping):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return dict(batch) if isinstance(batch, Mapping) else None


def with_fields(original: Any, fields: dict[Any, Any]) -> Any:
    """Returns a mapping or a dataclass like the original, which is left as it is."""
    if not isinstance(original, Mapping):
        clone = copy.copy(original)
        for name, item in fields.items():
            object.__setattr__(clone, name, item)
        return clone
    if type(original) is dict or not isinstance(original, MutableMapping):
        return fields
    clone = copy.copy(original)
    # A shallow copy of a wrapper would write into the original's own dict.
    for name, inner in getattr(clone, "__dict__", {}).items():
        if isinstance(inner, dict):
            vars(clone)[name] = copy.copy(inner)
    for key, item in fields.items():
        clone[key] = item
    return clone
