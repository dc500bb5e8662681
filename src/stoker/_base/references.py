"""Walks the objects that a dataset or a transform refers to, without running any of their code."""

import functools
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

# The walk is breadth first, so this limit cuts off only what is furthest from the roots.
_MAX_OBJECTS = 100_000
# Only this many entries are read of a container of rows, which may have millions.
_MAX_ROWS = 128

_NUMBERS_AND_TEXT = frozenset({int, float, bool, complex, str, bytes, bytearray, type(None)})
_NEVER_ENTERED = (np.ndarray, np.generic, torch.Tensor, types.ModuleType)
_CONTAINERS = (list, tuple, deque, set, frozenset)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    torch.__path__[0].removesuffix("torch"),
)

_Named = Iterator[tuple[str, Any]]


class Reference(NamedTuple):
    """An object that the walk has reached."""

    value: Any
    name: str  # of the attribute, variable or entry that holds it
    path: int  # a checksum of the names that lead to it, which is equal in every process
    holder: Any = None


def walk(roots: Iterable[Any], enters: Callable[[Any], bool]) -> Iterator[Reference]:
    """Yields each reachable object once, and looks inside those for which `enters` is true."""
    queue = deque(Reference(root, "", number) for number, root in enumerate(roots))
    seen = {id(found.value): found.value for found in queue}
    while queue:
        yield (found := queue.popleft())
        if len(seen) >= _MAX_OBJECTS or not enters(found.value):
            continue
        for name, value in _members(found.value):
            if type(value) not in _NUMBERS_AND_TEXT and id(value) not in seen:
                seen[id(value)] = value
                path = zlib.crc32(name.encode(errors="replace") + b".", found.path)
                queue.append(Reference(value, name, path, found.value))


def is_a(value: Any, kinds: Any) -> bool:
    """Like isinstance, which would read a `__class__` property and ask abstract base classes."""
    kinds = kinds if type(kinds) is tuple else (kinds,)
    return not set(map(id, kinds)).isdisjoint(map(id, type(value).__mro__))


def attributes(value: Any) -> _Named:
    """Yields what an instance stores in its `__dict__` and its slots."""
    kind = type(value)
    if kind.__dictoffset__:
        # Some types that are written in C hide their dict, such as TypeVar from Python 3.12 on.
        found = (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base))
        descriptor = next(found, None)
        if isinstance(descriptor, types.GetSetDescriptorType | types.MemberDescriptorType):
            yield from ((str(k), v) for k, v in list(descriptor.__get__(value).items()))
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    try:
                        yield name, slot.__get__(value)
                    except AttributeError:  # The slot is empty.
                        continue


def _members(value: Any) -> _Named:
    kind = type(value)
    if issubclass(kind, _NEVER_ENTERED):
        return
    if issubclass(kind, type):
        yield from _class_members(value)
        return
    if kind is types.FunctionType:
        yield from _function_members(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield "__self__", value.__self__
        yield "__func__", getattr(value, "__func__", None)
        return
    elif kind in (staticmethod, classmethod):
        yield "__func__", value.__func__
    elif kind is property:
        yield "fget", value.fget
    elif issubclass(kind, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif issubclass(kind, dict):
        keys = (k if type(k) is str else str(n) for n, k in enumerate(dict.keys(value)))
        yield from list(zip(keys, _entries(dict.values(value)), strict=False))
    elif issubclass(kind, _CONTAINERS):
        base: Any = next(base for base in _CONTAINERS if issubclass(kind, base))
        yield from ((str(n), entry) for n, entry in enumerate(_entries(base.__iter__(value))))
    if kind.__module__ != "builtins":
        yield from attributes(value)
        yield "__class__", kind


def _entries(container: Iterable[Any]) -> list[Any]:
    """Returns all of a list of datasets or transforms, and the start of a list of rows."""
    entries = iter(container)
    start = list(islice(entries, _MAX_ROWS))
    if len(start) == _MAX_ROWS and any(callable(e) or is_a(e, Dataset) for e in start):
        return start + list(islice(entries, _MAX_OBJECTS))
    return start


def _class_members(kind: type) -> _Named:
    for base in kind.__mro__[:-1]:
        is_users = _is_users(vars(base).get("__module__"))
        for name, member in list(vars(base).items()):
            is_method = any("__get__" in vars(c) for c in type(member).__mro__)
            if is_users or not (is_method or name.startswith("_")):
                yield name, member


def _function_members(function: types.FunctionType) -> _Named:
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    yield from vars(function).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    # A library's globals are its own business: `tempfile` keeps a generator there, for one.
    if _is_users(function.__module__):
        names = list(dict.fromkeys(_names_in(function.__code__)))
        for name in names:
            yield name, (value := function.__globals__.get(name))
            if type(value) is types.ModuleType and _is_users(value.__name__):
                yield from ((inner, vars(value).get(inner)) for inner in names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_users(module_name: Any) -> bool:
    """Whether a module is part of the user's program, and not of Python or a library."""
    if type(module_name) is not str:
        return False
    package = module_name.partition(".")[0]
    if package == "stoker" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    return package in ("__main__", "__mp_main__") or not file.startswith(_LIBRARY_FOLDERS)
