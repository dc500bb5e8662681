"""Recognises timm's classes and functions, and the like, without importing them."""

from typing import Any


def full_name(kind: Any) -> str:
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', '')}"


def package_of(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def step_name(step: object) -> str:
    return str(getattr(step, "__name__", type(step).__name__))
