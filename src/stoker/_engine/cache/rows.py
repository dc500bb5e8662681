"""Takes a batch of any structure apart into its samples, and puts such samples together again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stoker._engine.detection import filler, padded
from stoker._engine.device.nesting import like


class _Item(NamedTuple):
    """One sample's item of a list or a tuple that has an item for each."""

    value: Any
    kind: type


class Ambiguous(Exception):
    """A list has a tensor for each sample, and each of those has a row for each sample too."""


def split(batch: Any, count: int, sample: Any) -> list[Any]:
    """Returns each sample's part of a batch.

    `sample` is one from which default_collate made the batch, or None.

    Only that can tell a list of two fields from a list of two samples. If it cannot either, this
    raises Ambiguous, which it never does for a single sample.
    """
    return _split(batch, count, sample, "the batch", has_fields=True)


def joined(rows: Sequence[Any], pads: bool, name: Any = None) -> Any:
    first = rows[0]
    if len({isinstance(row, _Item) for row in rows}) > 1:
        raise ValueError(
            "a 'transformed' cache cannot tell whether a list that batch_hook returned has samples "
            "or fields; return fields as a dict"
        )
    if isinstance(first, _Item):
        return first.kind(row.value for row in rows)
    if isinstance(first, dict):
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: joined(_field(rows, name), pads, name) for name in names}
    if isinstance(first, list | tuple):
        return like(first, [joined(field, pads) for field in zip(*rows, strict=True)])
    if not pads and len({row.shape for row in rows}) > 1:
        raise ValueError(
            "a 'transformed' cache cannot join what batch_hook made for different batches, since "
            "the sizes differ; return lists, or pad with stoker.detection.Collate"
        )
    return padded(rows, fill=filler(name)) if pads else torch.stack(list(rows))


def _split(value: Any, count: int, sample: Any, place: str, has_fields: bool = False) -> list[Any]:
    if _has_rows(value, count):
        return list(value.detach().unbind())
    if isinstance(value, Mapping):
        fields = {k: _split(v, count, _inside(sample, k), repr(k)) for k, v in value.items()}
        return [{name: field[row] for name, field in fields.items()} for row in range(count)]
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"a 'transformed' cache keeps what batch_hook returns sample by sample, but {place} "
            f"does not have a row or an item for each of the {count}"
        )
    is_record = has_fields or isinstance(sample, list | tuple) or hasattr(value, "_fields")
    if len(value) == count and not is_record:
        if count > 1 and all(_has_rows(item, count) for item in value):
            raise Ambiguous
        return [_Item(item, type(value)) for item in value]
    parts = [_split(v, count, _inside(sample, i), f"field {i}") for i, v in enumerate(value)]
    return [like(value, [part[row] for part in parts]) for row in range(count)]


def _field(rows: Sequence[dict[Any, Any]], name: Any) -> list[Any]:
    """Where a sample lacks it, it gets what Collate would have given."""
    some = next(row[name] for row in rows if name in row)
    if isinstance(some, torch.Tensor):
        return [row.get(name, some.new_zeros([0] * some.ndim)) for row in rows]
    return [row.get(name, _Item(None, list)) for row in rows]


def _inside(sample: Any, key: Any) -> Any:
    try:
        return sample[key] if isinstance(sample, Mapping | list | tuple) else None
    except (LookupError, TypeError):
        return None


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (count,)
