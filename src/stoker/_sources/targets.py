"""Targets that are not labels: captions, JSON and the like."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from stoker._base.strings import Rows, Strings

# What people call the columns of a table, the likeliest first.
LABEL_COLUMNS = ("label", "labels", "class", "target", "cls", "category", "class_id", "class_name")
CAPTION_COLUMNS = ("caption", "text", "txt", "description", "prompt")


class Fields(dict[str, Any]):
    """A dict that `default_collate` leaves whole, since the next sample's may have other keys."""


class Items(list[Any]):
    """A list that `default_collate` leaves whole, since the next sample's may be longer."""


class Caption(str):
    """Text that `default_collate` puts in a list, where it would otherwise leave a tuple."""


_MARKED: dict[type, type] = {dict: Fields, list: Items, str: Caption}
_PLAIN = {marked: plain for plain, marked in _MARKED.items()}


def whole(value: Any) -> Any:
    """Marks a dict, a list or a text, so that a batch has a list of them."""
    return _MARKED[type(value)](value) if type(value) in _MARKED else value


def stays_whole(value: Any) -> bool:
    return type(value) in _PLAIN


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
    return [_PLAIN[type(value)](value) if stays_whole(value) else value for value in batch]


# torch's way for a type to say how it is collated. It also serves a plain DataLoader.
default_collate_fn_map.update(dict.fromkeys(_PLAIN, _as_list))
