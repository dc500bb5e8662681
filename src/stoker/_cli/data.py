"""From a command's arguments to open datasets, one for each split."""

import ast
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import typer

import stoker
from stoker._base.errors import NoSuchSplit, SeveralSplits

# The user's own code: module:name, or file.py:name, with arguments to call it with if it needs any.
REFERENCE = re.compile(r"(?P<module>[\w.-]+|[^:]+\.py):(?P<name>\w[\w.]*)(?P<arguments>\(.*\))?")
# The values of these options are text, even if it looks like a number: `images=2017`.
_TEXT_OPTIONS = (
    *("split", "images", "annotations", "targets", "root", "suffix", "encoding"),
    *("url", "md5", "key", "secret"),
)
_WORDS = {"True": True, "False": False, "None": None}
# These open their training split unless they are told otherwise.
_WITH_DEFAULT_SPLIT = ("cifar10", "cifar100", "mnist")


class Split(NamedTuple):
    name: str | None  # None if the data is not split
    source: Any

    @property
    def title(self) -> str:
        return self.name or "images"


@dataclass(frozen=True)
class Request:
    """The paths and the options that say which data a command works on."""

    paths: list[str]
    format: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, paths: list[str], format: str | None, split: str | None, settings: list[str] | None
    ) -> "Request":
        if "" in paths:  # An unset shell variable would otherwise mean the working directory.
            raise typer.BadParameter("it is empty", param_hint="PATH")
        options = _parsed(settings or []) | ({} if split is None else {"split": split})
        named = options.pop("format", None)
        return cls(paths, format or named, options)

    @property
    def place(self) -> str:
        """The path to print, without a URL's password or token."""
        from stoker._base.urls import shown

        others = len(self.paths) - 1
        return shown(self.paths[0]) + f" and {others:,} more" * bool(others)

    @property
    def names_code(self) -> bool:
        """Whether the path is a `module:name`. A file or a folder of that name comes first."""
        path, *others = self.paths or [""]
        return not others and bool(REFERENCE.fullmatch(path)) and not os.path.lexists(path)

    def open(self, **more: Any) -> Any:
        try:
            return stoker.open(self._path, self.format, **(self.options | more))
        except (AttributeError, LookupError, TypeError) as error:
            if not self.options or "has no option" in str(error):
                raise
            names = ", ".join(self.options)
            raise ValueError(
                f"{self.place}: an option ({names}) has a wrong value: {error}"
            ) from error

    def open_all(self) -> tuple[list[Split], list[str]]:
        """Opens all splits, training first, and returns the errors of those that do not open."""
        names, whole = self._try_open()
        if whole and (whole.name or self.found_format() not in _WITH_DEFAULT_SPLIT):
            return [whole], []
        splits, errors = [], []
        for name in names or ["train", "test"]:
            try:
                splits.append(Split(name, self.open(split=name)))
            except stoker.DataError as error:
                errors += [] if whole and isinstance(error, NoSuchSplit) else [str(error)]
        if not (splits or whole):
            raise stoker.DataError(errors[0])
        return [whole] if whole and len(splits) < 2 else splits, errors

    def open_one(self) -> Split:
        """Opens the training split, unless another was asked for."""
        names, whole = self._try_open()
        return whole or Split(names[0], self.open(split=names[0]))

    def found_format(self) -> str:
        """Returns the name of the data's format."""
        from stoker._sources.opening import format_of

        return self.format or format_of(self._path, self.options.get("storage_options"))

    @property
    def _path(self) -> str | list[str]:
        return self.paths[0] if len(self.paths) == 1 else self.paths

    def _try_open(self) -> tuple[list[str], Split | None]:
        """Returns the names of the splits if one has to be chosen, or else the opened data."""
        try:
            return [], Split(self.options.get("split"), self.open())
        except SeveralSplits as error:
            if len(error.names) < 2:
                raise
            names = error.names
            if {"train", "val"} <= set(names):  # VOC's trainval is only these two again.
                names = [name for name in names if name != "trainval"]
            return sorted(names, key=lambda name: ("train" not in name, "test" in name)), None


def holds_images(source: Any) -> bool:
    """Tells whether the samples are images. Synthetic ones can be plain tensors."""
    from stoker._sources.formats.synthetic import Synthetic

    return not (isinstance(source, Synthetic) and hasattr(source[0][0], "dim"))


def _parsed(settings: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        *outer, last = name.split(".")
        inner: Any = options
        for part in outer:
            inner = inner.setdefault(part, {}) if isinstance(inner, dict) else None
        if not (equals and last and isinstance(inner, dict)):
            raise typer.BadParameter(f"expected NAME=VALUE, not {name!a}", param_hint="--option")
        inner[last] = text if last in _TEXT_OPTIONS else _value(text)
    return options


def _value(text: str) -> Any:
    """Parses JSON, or a list, tuple or dict as Python writes it. Anything else stays text."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return (
            ast.literal_eval(text) if text.startswith(("[", "{", "(")) else _WORDS.get(text, text)
        )
    except (ValueError, SyntaxError):
        return text
