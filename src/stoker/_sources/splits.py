"""Splits: which one `split=` means, and where the other splits of a dataset lie.

`split="train"` chooses the folder, the files or the rows of that name. Data that has several splits
needs it, except that CIFAR and MNIST default to `train`. `val`, `valid` and `validation` mean the
same, as do `train` and `training`, and `test` and `testing`. `dev` and `eval` are splits too, but
have to be asked for by name.

- Folders such as `train` and `val`, or `seg_train` and `seg_test`, are splits, also beside
  `annotations/` or `runs/`. Pass `classes=` if they are classes.
- Folders `bus`, `test` and `train` that hold images directly are classes.
- Class folders that each hold `train` and `test` are an error, since the splits would be joined.
  `labels="folders"` joins them.
- Files `test-0` and `test_hard-0`, or `train-0` and `extra-0`, are separate splits. With only
  `test_easy-0` and `test_hard-0`, `split="test"` is an error, and a pattern joins them.
- Files `cropped/train-0` and `full/train-0` are two configurations, so open one of the folders.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from stoker._base.errors import (
    ChoiceNeeded,
    DataError,
    NoSuchSplit,
    SeveralSplits,
    printable,
    some_of,
    transient_error,
    was_refused,
)
from stoker._storage.location import Location

T = TypeVar("T")
_Result = TypeVar("_Result")

# Only spellings of one word stand for each other. `dev` and `eval` are the validation data of some
# datasets, and the training or the test data of others.
_SPELLINGS = (
    ("train", "training", "trainset"),
    ("val", "valid", "validation", "valset"),
    ("test", "testing", "testset"),
    ("trainval",),
    ("dev",),
    ("eval", "evaluation"),
)
_KINDS = {word: words[0] for words in _SPELLINGS for word in words}
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")  # It also splits camelCase.
_QUALIFIER = re.compile(r"(_[^\W\d_]+)*(?![^\W_])")
_LIST_ENDING = re.compile(r"\.(csv|tsv|txt|lst|jsonl)$")
_HUB_FILE = re.compile(r"(?P<name>[^/-]+)-\d{5}-of-\d{5}(?!\d)[^/]*$")
# The split's name may be this far up a path, as in `train/annotations/boxes.json`.
_LEVELS = 3


@dataclass(frozen=True)
class Splits(Generic[T]):
    """The name of the split that is being opened, and the dataset's other splits by name."""

    own: str = ""
    others: dict[str, T] = field(default_factory=dict)

    def deferred(self, read: Callable[[T], _Result]) -> "Splits[Callable[[], _Result]]":
        """Replaces each of the others by a function that reads it."""
        return Splits(self.own, {name: partial(read, each) for name, each in self.others.items()})


def words_of(name: str) -> list[str]:
    """Splits a name into lower-case words: "JPEGImages_2" has "jpeg" and "images"."""
    return [word.lower() for word in _WORD.findall(name)]


def kind_of(name: str) -> str | None:
    """Returns the usual spelling of a split's name, such as "val" for "Validation", or None."""
    return _KINDS.get(name.lower())


def word_in(name: str) -> str | None:
    """Returns the last split word in a name or a path: "val" for "train_data/val-0.tar"."""
    return match[0] if (match := _last_word(name)) else None


def kind_in(name: str) -> str | None:
    """Returns the usual spelling of the last split word in a name or a path."""
    return kind_of(word_in(name) or "")


def among(folders: Sequence[str]) -> list[str]:
    """Returns the names that are splits: `train`, or `seg_train` if there is also a `seg_test`.

    The classes `bullet_train` and `test_tube` are not, since they differ in more than that word.
    """
    forms: dict[str, list[str]] = {}
    for name in filter(word_in, folders):
        forms.setdefault(_form(name), []).append(name)
    plain = forms.get("/", [])
    if len(plain) > 1:
        return plain
    if len(folders) > 1 and all(map(word_in, folders)):
        return list(folders)
    return max((names for names in forms.values() if len(names) > 1), key=len, default=plain)


def matching(split: str, names: Sequence[str]) -> list[str]:
    """Returns the name that equals `split`, or else those that spell it another way."""
    if split in names:
        return [split]
    alike = [name for name in names if (kind_of(name) or name) == (kind_of(split) or split)]
    if not alike and (kind := kind_of(split)):
        alike = [name for name in among(names) if kind_in(name) == kind]
    return alike


def pick(place: object, split: str, names: Sequence[str]) -> str:
    """Returns the one name that `split` means, or raises an error that lists the choices."""
    if len(alike := matching(split, names)) > 1:
        raise ChoiceNeeded(f"{printable(place)}: split={split!r} could be any of {some_of(alike)}")
    if not alike:
        has = f"it has {some_of(names)}" if names else "it is not split"
        raise NoSuchSplit(f"{printable(place)}: there is no split {split!r}; {has}")
    return alike[0]


def needed(place: object, names: Sequence[str], otherwise: str = "") -> SeveralSplits:
    """Returns the error for data that has several splits when none was asked for."""
    choices = " or ".join(f"split={name!r}" for name in names) + otherwise
    return SeveralSplits(f"{printable(place)} holds several splits; pass {choices}", names)


def siblings(location: Location) -> Splits[Location]:
    """Finds the other splits of a file or folder whose path names its split.

    Their paths differ only in the split word: `train/` and `val/`, `a_train.csv` and `a_test.csv`,
    or `train/metadata.csv` and `valid/metadata.csv`.
    """
    own, others, below = "", dict[str, Location](), list[str]()
    part = location
    for _ in range(_LEVELS):
        parent, word = part.parent, word_in(part.name)
        if word and kind_of(word) == kind_in(own or word):
            own = own or part.name
            for name in companions(part.name, _names_beside(part)):
                found = _same_path_in(parent / name, below, word, word_in(name) or "")
                if found and found.is_folder == location.is_folder:
                    others.setdefault(name, found)
        below.insert(0, part.name)
        part = parent
    return Splits(own, others)


def companions(name: str, beside: Iterable[str]) -> list[str]:
    """Returns those of the names in one folder that are other splits of the same data as `name`."""
    names = [other for other in beside if other != name and word_in(other)]
    found = [other for other in names if _form(other) == _form(name)]
    found = found or [other for other in names if _list_form(other) == _list_form(name)]
    if "train" in map(kind_in, [name, *found]) or not _form(name).startswith("/"):
        return found
    # `test_hard` goes with a plain `train`, and a plain `val` with the only `train_augmented`.
    plain = "/" + "".join(name.partition(".")[1:]).lower()
    training = [
        other
        for other in names
        if kind_in(other) == "train"
        and _form(other).startswith("/")
        and _form(other).endswith(plain[1:])
        and plain in (_form(name), _form(other))
    ]
    if len(training) != 1:
        return found
    return sorted({*found, *(other for other in names if _form(other) == _form(training[0]))})


@contextlib.contextmanager
def unless_out_of_reach() -> Iterator[None]:
    """Skips a look at places that the user has no access to, as beside a signed URL.

    A network error is raised, since it must not decide which class map a split gets.
    """
    try:
        yield
    except DataError as error:
        if transient_error(error) and not was_refused(error):
            raise


def _names_beside(location: Location) -> list[str]:
    """Lists the folder that holds a location. If it cannot be listed, tries the usual names."""
    with unless_out_of_reach():
        if location.parent.is_folder:
            return [child.name for child in location.parent.children()]
    start, _, end = _form(location.name, fold=False).partition("/")
    return [start + word + end for word in ("train", "val", "test")]


def _same_path_in(top: Location, names: list[str], word: str, new_word: str) -> Location | None:
    """Follows `names` down from another split's folder, with that split's word where it exists."""
    with unless_out_of_reach():
        for name in names:
            renamed = top / name.replace(word, new_word)
            top = renamed if renamed.entry else top / name
        return top if top.entry else None
    return None


def _last_word(name: str) -> re.Match[str] | None:
    return next((word for word in [*_WORD.finditer(name)][::-1] if kind_of(word[0])), None)


def _form(name: str, fold: bool = True) -> str:
    """Returns the name with a slash in place of its split word."""
    match = _last_word(name)
    form = f"{name[: match.start()]}/{name[match.end() :]}" if match else name
    return form.lower() if fold else form


def _list_form(name: str) -> str:
    """Returns the same form for `train.csv` and `val.tsv`."""
    return _LIST_ENDING.sub(".csv", _form(name))


class _FileSplit(NamedTuple):
    """The split that a file's path names. All fields are empty if it names none."""

    full: str = ""  # test_hard
    short: str = ""  # test
    configuration: str = ""  # the folder in which the name appears


def of_files(paths: Sequence[str]) -> list[str]:
    """Returns the split of each file, such as `data/train-00000.parquet`, or "" if it has none.

    `test_hard` is a split of its own beside a plain `test`. Otherwise `train_lmdb` is `train`.
    """
    found = list(map(_split_of, paths))
    in_full = {each.full for each in found}
    return [each.full if each.short in in_full else each.short for each in found]


def rows_of_split(place: object, split: str | None, paths: Sequence[str]) -> list[int]:
    """Returns the indices of one split's files. Data that has several splits needs `split`."""
    names = of_files(paths)
    known = sorted(set(filter(None, names)))
    if split is None:
        _check_one_split(place, known, [p for p, n in zip(paths, names, strict=True) if not n])
        rows = list(range(len(paths)))
    elif split in known or kind_of(split) or not (rows := rows_with(split, paths)):
        name = pick(place, split, known)
        rows = [row for row, own in enumerate(names) if own == name]
        _check_folder_agrees(place, name, paths, names)
    _check_one_group(place, [_split_of(paths[row]) for row in rows if names[row]])
    return rows


def rows_with(word: str, paths: Sequence[str]) -> list[int]:
    """Returns the indices of the paths that contain `word` as a whole word."""
    token = re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])")
    return [row for row, path in enumerate(paths) if token.search(path)]


def configuration_of(path: str) -> str:
    """Returns the folder above a file's split: "cropped" for `cropped/train/0.tar`."""
    return _split_of(path).configuration


def _split_of(path: str) -> _FileSplit:
    counted, match = _HUB_FILE.search(path), _last_word(path)
    if counted and not (match and match.start() < counted.start()):
        short = match[0] if match and match.end() == counted.end("name") else counted["name"]
        return _FileSplit(counted["name"], short, posixpath.dirname(path))
    if match is None:
        return _FileSplit()
    rest = _QUALIFIER.match(path, match.end())
    folder = posixpath.dirname(path[: match.start()])
    if posixpath.basename(folder) == match[0]:  # train/train-0.tar
        folder = posixpath.dirname(folder)
    return _FileSplit(match[0] + (rest[0] if rest else ""), match[0], folder)


def _check_one_split(place: object, known: list[str], unnamed: list[str]) -> None:
    if len(known) > 1:
        raise needed(place, known)
    if known and unnamed:
        others = f"; the others are {some_of(unnamed)}, and a pattern such as * takes all"
        raise needed(place, known, others)


def _check_folder_agrees(place: object, split: str, paths: Sequence[str], names: list[str]) -> None:
    pairs = zip(paths, names, strict=True)
    if odd := [path for path, name in pairs if name != split and split in path.split("/")[:-1]]:
        raise ChoiceNeeded(
            f"{printable(place)}: these files are in {split}/ but are named for another split: "
            f"{some_of(odd)}; open a pattern for the files that you want, such as {split}/*"
        )


def _check_one_group(place: object, chosen: list[_FileSplit]) -> None:
    if len(folders := sorted({each.configuration or "." for each in chosen})) > 1:
        raise ChoiceNeeded(
            f"{printable(place)} holds several configurations; open one of its folders "
            f"{some_of(folders)}, or give a pattern for the files"
        )
    if len(names := sorted({each.full for each in chosen})) > 1:
        raise needed(place, names, ", or join them by opening a pattern for their files")
