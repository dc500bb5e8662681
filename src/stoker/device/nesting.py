"""Reaches the tensors in a batch of any structure."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

Fields = Collection[str | int]


def mapped(function: Callable[[Any], Any], batch: Any, but: Fields = ()) -> Any:
    """Applies it to each tensor, and to each other object that has a `to` method.

    `but` has positions in the batch itself, and names at any depth.
    """
    names = [field for field in but if isinstance(field, str)]

    def visit(value: Any, key: Any = None, spared: Fields = ()) -> Any:
        if key in spared:
            return value
        inner = but if value is batch else names
        if isinstance(value, Mapping):
            return _like(value, {k: visit(item, k, inner) for k, item in value.items()})
        if hasattr(value, "to"):
            return function(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            pairs = enumerate(zip(value._fields, value, strict=True))
            return type(value)(*(v if i in inner else visit(v, k, inner) for i, (k, v) in pairs))
        if isinstance(value, list | tuple):
            return type(value)([visit(item, i, inner) for i, item in enumerate(value)])
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _with_fields(value, lambda name, item: visit(item, name, inner))
        return value

    return visit(batch)


def leaves(batch: Any, but: Fields = ()) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, batch, but)
    return found


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(original) is dict or not isinstance(original, MutableMapping):
        return items
    clone = copy.copy(original)
    for key, item in items.items():
        clone[key] = item
    return clone


def _with_fields(original: Any, change: Callable[[str, Any], Any]) -> Any:
    clone = copy.copy(original)
    for field in dataclasses.fields(original):
        object.__setattr__(clone, field.name, change(field.name, getattr(original, field.name)))
    return clone
