"""Targets that are not labels: captions, JSON and the like."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from stoker.strings import Rows, Strings

# What people call the columns of a table, the likeliest first.
LABEL_COLUMNS = ("label", "labels", "class", "target", "cls", "category", "class_id", "class_name")
CAPTION_COLUMNS = ("caption", "text", "txt", "description", "prompt")


class Fields(dict[str, Any]):
    """A dict that `default_collate` leaves whole, since the next sample's may have other keys."""


class Items(list[Any]):
    """A list that `default_collate` leaves whole, since the next sample's may be longer."""


def whole(value: Any) -> Any:
    """Marks a dict or a list, so that a batch has a list of them."""
    if type(value) is dict:
        return Fields(value)
    return Items(value) if type(value) is list else value


@dataclass(frozen=True)
class JsonColumn:
    values: Strings
    are_whole: bool = True

    @staticmethod
    def strings_of(values: Iterable[Any]) -> Strings:
        return Strings.of(map(json.dumps, values))

    def take(self, rows: Rows) -> list[Any]:
        values = map(json.loads, self.values.take(rows))
        return list(map(whole, values) if self.are_whole else values)


def _as_list(batch: Any, *, collate_fn_map: Any = None) -> list[Any]:
    return [_unmarked(value) for value in batch]


def _unmarked(value: Any) -> Any:
    if isinstance(value, Fields):
        return dict(value)
    return list(value) if isinstance(value, Items) else value


# torch's way for a type to say how it is collated. It also serves a plain DataLoader.
default_collate_fn_map.update({Fields: _as_list, Items: _as_list})
