"""Reads Hugging Face's description of a table's columns, in its JSON form."""

import json
from typing import Any

_PLAIN = ("Value", "ClassLabel", "List", "LargeList", "Sequence", "Translation")


def features_in(schema: Any) -> dict[str, Any]:
    """Returns the features that an Arrow schema carries, by the name of the column."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict(described.get("info", {}).get("features") or {})


def class_names(feature: Any) -> list[str]:
    """Returns the names of a ClassLabel, or of a list of ClassLabels."""
    if isinstance(feature, list) and feature:
        return class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return list(map(str, feature.get("names") or []))
    return class_names(feature.get("feature"))


def is_image_feature(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "Image"


def image_mode(feature: Any) -> str | None:
    """Returns the mode to which `datasets` converts an Image, unless RGB has the same colours."""
    mode = feature.get("mode") if is_image_feature(feature) else None
    return None if mode in ("RGB", "RGBA") else mode


def is_plain(feature: Any) -> bool:
    """Whether `datasets` gives a column's values just as Arrow does, with no decoding."""
    if isinstance(feature, list):
        return all(map(is_plain, feature))
    if not isinstance(kind := feature.get("_type"), str):
        return all(map(is_plain, feature.values()))
    return kind in _PLAIN and is_plain(feature.get("feature", []))
