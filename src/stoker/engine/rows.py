"""Takes a batch of any structure apart into its samples, and puts such samples together again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stoker.detection.collate import padded


class _Item(NamedTuple):
    """Of a list or a tuple that has one for each sample."""

    value: Any
    kind: type


def split(batch: Any, count: int, sample: Any) -> list[Any]:
    """`sample` is one from which default_collate made the batch, or None.

    Only that can tell a list of two fields from a list of two samples.
    """
    return _split(batch, count, sample, "the batch", has_fields=True)


def joined(rows: Sequence[Any], pads: bool) -> Any:
    first = rows[0]
    if isinstance(first, _Item):
        return first.kind(row.value for row in rows)
    if isinstance(first, dict):
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: joined(_field(rows, name), pads) for name in names}
    if isinstance(first, list | tuple):
        return _like(first, [joined(field, pads) for field in zip(*rows, strict=True)])
    if not pads and len({row.shape for row in rows}) > 1:
        raise ValueError(
            "a 'transformed' cache cannot join what batch_hook made for different batches, since "
            "the sizes differ; return lists, or pad with stoker.detection.Collate"
        )
    return padded(rows) if pads else torch.stack(list(rows))


def _split(value: Any, count: int, sample: Any, place: str, has_fields: bool = False) -> list[Any]:
    if isinstance(value, torch.Tensor) and value.shape[:1] == (count,):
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
        return [_Item(item, type(value)) for item in value]
    parts = [_split(v, count, _inside(sample, i), f"field {i}") for i, v in enumerate(value)]
    return [_like(value, [part[row] for part in parts]) for row in range(count)]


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


def _like(original: Any, items: list[Any]) -> Any:
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)
