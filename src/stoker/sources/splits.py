"""Which of a data set's parts `split=` means."""

import re
from collections.abc import Iterable, Sequence

from stoker.errors import ChoiceNeeded, printable, some_of

_SYNONYMS = (
    ("train", "training"),
    ("val", "valid", "validation", "dev", "eval"),
    ("test", "testing"),
)
_KINDS = {word: words[0] for words in _SYNONYMS for word in words}
_WORD = re.compile(r"[^\W\d_]+")


def kind_of(name: str) -> str | None:
    """ "train", "val" or "test", if the name is a word for one."""
    return _KINDS.get(name.lower())


def pick(place: object, split: str, names: Sequence[str]) -> str:
    """The one with that name, or else with a word for the same."""
    if split in names:
        return split
    alike = [name for name in names if (kind_of(name) or name) == (kind_of(split) or split)]
    if len(alike) != 1:
        has = f"it has {some_of(names)}" if names else "it is not split"
        raise ChoiceNeeded(f"{printable(place)}: there is no split {split!r}; {has}")
    return alike[0]


def needed(place: object, names: Iterable[str], otherwise: str = "") -> ChoiceNeeded:
    choices = " or ".join(f"split={name!r}" for name in names)
    return ChoiceNeeded(f"{printable(place)} holds several splits; pass {choices}{otherwise}")


def rows_of_split(place: object, split: str | None, paths: Sequence[str]) -> list[int]:
    """Among files such as `data/train-00000.parquet`, which have the split in their paths."""
    # The last word counts: "train_data/val-0.tar" is for validation.
    named = [[word for word in _WORD.findall(path) if kind_of(word)][-1:] for path in paths]
    known = sorted({word for words in named for word in words})
    if split is None:
        if len(known) > 1:
            raise needed(place, known)
        return list(range(len(paths)))
    if not kind_of(split):
        token = re.compile(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])")
        if rows := [row for row, path in enumerate(paths) if token.search(path)]:
            return rows
    word = pick(place, split, known)
    return [row for row, words in enumerate(named) if words == [word]]
