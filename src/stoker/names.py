"""Recognises timm's classes and functions, and the like, without importing them."""

from typing import Any


def full_name(kind: Any) -> str:
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', '')}"
