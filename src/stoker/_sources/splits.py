"""Which of a dataset's parts `split=` means."""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from stoker._base.errors import (
    ChoiceNeeded,
    NoSuchSplit,
    SeveralSplits,
    printable,
    some_of,
    warn_of,
)

_SYNONYMS = (
    ("train", "training"),
    ("val", "valid", "validation", "dev", "eval"),
    ("test", "testing"),
)
_KINDS = {word: words[0] for words in _SYNONYMS for word in words}
_WORD = re.compile(r"[^\W\d_]+")
_QUALIFIER = re.compile(r"(_[^\W\d_]+)*(?![^\W_])")
# As Hugging Face names its files. A hash may follow the count.
COUNTED = re.compile(r"(?P<name>[^/-]+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?!\d)[^/]*$")


class _Named(NamedTuple):
    """The split in a file's path. All are empty if it names none."""

    full: str = ""  # test_hard
    short: str = ""  # test
    configuration: str = ""  # the folder in which the name appears


def kind_of(name: str) -> str | None:
    """ "train", "val" or "test", if the name is a word for one."""
    return _KINDS.get(name.lower())


def word_in(name: str) -> str | None:
    """The last word for a split: "train_data/val-0.tar" is for validation."""
    return match[0] if (match := _last_word(name)) else None


def among(folders: Sequence[str]) -> list[str]:
    """Those named for splits: `train`, or `seg_train` if there is also a `seg_test`.

    Among other classes, `bullet_train` and `test_tube` are not: they differ in more than that word.
    """
    forms: dict[str, list[str]] = {}
    for name in folders:
        if match := _last_word(name):
            forms.setdefault(f"{name[: match.start()]}/{name[match.end() :]}", []).append(name)
    plain = forms.get("/", [])
    if len(plain) > 1:
        return plain
    if len(folders) > 1 and all(map(word_in, folders)):
        return list(folders)
    return max((names for names in forms.values() if len(names) > 1), key=len, default=plain)


def pick(place: object, split: str, names: Sequence[str]) -> str:
    """The one with that name, or else with a word for the same."""
    if split in names:
        return split
    alike = [name for name in names if (kind_of(name) or name) == (kind_of(split) or split)]
    if not alike and (kind := kind_of(split)):
        alike = [name for name in among(names) if kind_of(word_in(name) or "") == kind]
    if len(alike) != 1:
        has = f"it has {some_of(names)}" if names else "it is not split"
        raise NoSuchSplit(f"{printable(place)}: there is no split {split!r}; {has}")
    return alike[0]


def needed(place: object, names: Sequence[str], otherwise: str = "") -> SeveralSplits:
    choices = " or ".join(f"split={name!r}" for name in names) + otherwise
    return SeveralSplits(f"{printable(place)} holds several splits; pass {choices}", names)


def rows_of_split(place: object, split: str | None, paths: Sequence[str]) -> list[int]:
    """Among files such as `data/train-00000.parquet`, which have the split in their paths."""
    found = list(map(_split_of, paths))
    # `test_hard` is a split of its own beside `test`; otherwise `train_lmdb` is just `train`.
    in_full = {each.full for each in found}
    names = [each.full if each.short in in_full else each.short for each in found]
    known = sorted(set(filter(None, names)))
    if split is None:
        _check_one_split(place, known, [p for p, n in zip(paths, names, strict=True) if not n])
        rows = list(range(len(paths)))
    elif split in known or kind_of(split) or not (rows := rows_with(split, paths)):
        name = pick(place, split, known)
        rows = [row for row, own in enumerate(names) if own == name]
        others = [path for path, own in zip(paths, names, strict=True) if own != name]
        what = f"files in {name}/ are named for another split, and are left out"
        warn_of(place, what, [path for path in others if name in path.split("/")[:-1]])
    _check_belong_together(place, [found[row] for row in rows if names[row]])
    return rows


def rows_with(word: str, paths: Sequence[str]) -> list[int]:
    token = re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])")
    return [row for row, path in enumerate(paths) if token.search(path)]


def _last_word(name: str) -> re.Match[str] | None:
    return next((word for word in [*_WORD.finditer(name)][::-1] if kind_of(word[0])), None)


def _split_of(path: str) -> _Named:
    counted, match = COUNTED.search(path), _last_word(path)
    if counted and not (match and match.start() < counted.start()):
        short = match[0] if match and match.end() == counted.end("name") else counted["name"]
        return _Named(counted["name"], short, posixpath.dirname(path))
    if match is None:
        return _Named()
    rest = _QUALIFIER.match(path, match.end())
    folder = posixpath.dirname(path[: match.start()])
    if posixpath.basename(folder) == match[0]:  # train/train-0.tar
        folder = posixpath.dirname(folder)
    return _Named(match[0] + (rest[0] if rest else ""), match[0], folder)


def _check_one_split(place: object, known: list[str], unnamed: list[str]) -> None:
    if len(known) > 1:
        raise needed(place, known)
    if known and unnamed:
        others = f"; the others are {some_of(unnamed)}, and a pattern such as * takes all"
        raise needed(place, known, others)


def _check_belong_together(place: object, chosen: list[_Named]) -> None:
    if len(folders := sorted({each.configuration or "." for each in chosen})) > 1:
        raise ChoiceNeeded(
            f"{printable(place)} holds several configurations; open one of its folders "
            f"{some_of(folders)}, or give a pattern for the files"
        )
    if len(names := sorted({each.full for each in chosen})) > 1:
        warn_of(place, "groups of files are read as one split; split= can name one", names)
