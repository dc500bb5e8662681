"""The one reader of pickles. It builds arrays and plain containers, and runs nothing.

NumPy's own constructors are not safe either: they will make an array of objects from raw pointers.
So the file only ever reaches the stand-ins here, which check what they are given.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

_NUMPY = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")
_SIMPLE_TYPE = re.compile(r"[biufcSUO]\d+")


class _Built:
    """Stands for a value until the whole file has been read."""

    value: Any = None


class _Type(_Built):
    def __init__(self, code: str | bytes, *_: Any) -> None:
        if not _SIMPLE_TYPE.fullmatch(code := text(code)):
            raise pickle.UnpicklingError(f"it has an array of type {code!r}, which is not read")
        self.value = np.dtype("O" if code.startswith("O") else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if (order := text(state[1])) in ("<", ">"):
            self.value = self.value.newbyteorder(order)


class _Array(_Built):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self.value = _array(data, kind, shape, "F" if is_fortran else "C")


class Attributes(_Built):
    """Stands for an instance of a class that the caller expects. It becomes a dict."""

    def __setstate__(self, state: Any) -> None:
        self.value = dict(state)


def load(file: IO[bytes], stand_ins: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Python 2's strings come as bytes. `stand_ins` are by full name, such as "pathlib.Path"."""
    unpickler = _Unpickler(file, encoding="bytes")
    unpickler.stand_ins = stand_ins or {}
    value = unpickler.load()
    return _finished(value, {}) if unpickler.has_built else value


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def text(value: str | bytes) -> str:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin1")


def with_text_keys(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a pickled dict, not a {type(value).__name__}")
    return {text(key): item for key, item in value.items()}


class _Unpickler(pickle.Unpickler):
    stand_ins: Mapping[str, Callable[..., Any]]
    has_built = False

    def find_class(self, module: str, name: str) -> Any:
        """A new object each time, since a pickle can set attributes on what it is given."""
        home = "numpy" if _NUMPY.fullmatch(module) else module.replace("__builtin__", "builtins")
        maker = self.stand_ins.get(full := f"{home}.{name}") or _MAKERS.get(full)
        if maker is None:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, and only arrays and plain containers are unpickled"
            )
        self.has_built |= home == "numpy" or maker is Attributes
        if maker is Attributes:
            return type(name, (Attributes,), {})
        return lambda *arguments: maker(*arguments)


def _array(data: Any, kind: _Type, shape: tuple[int, ...], order: Any, *_: Any) -> np.ndarray:
    if not isinstance(kind, _Type):
        raise pickle.UnpicklingError("an array has no type")
    if not kind.value.hasobject:
        return np.frombuffer(bytearray(data), kind.value).reshape(shape, order=order)
    if not isinstance(data, list):
        raise pickle.UnpicklingError("an array of objects has no list of them")
    return np.fromiter(data, object, len(data)).reshape(shape)


def _from_buffer(data: Any, kind: _Type, shape: Any, order: str, axes: Any = None) -> np.ndarray:
    if axes is None:
        return _array(data, kind, shape, order)
    return _array(data, kind, shape, "C").transpose(axes)


def _encoded(value: str, encoding: str) -> bytes:
    """How Python 3 writes bytes in protocol 2."""
    if encoding not in ("latin1", "latin-1"):
        raise pickle.UnpicklingError(f"it asks for the codec {encoding!r}")
    return value.encode("latin1")


def _never_called(*_: Any) -> None:
    raise pickle.UnpicklingError("it builds an array in a way that NumPy never writes")


_MAKERS: dict[str, Callable[..., Any]] = {
    "numpy._reconstruct": lambda *_: _Array(),
    "numpy.ndarray": _never_called,
    "numpy.dtype": _Type,
    "numpy.scalar": lambda kind, data=b"": (
        _array(data, kind, (-1,), "C")[0] if data else kind.value.type()
    ),
    "numpy._frombuffer": _from_buffer,
    "_codecs.encode": _encoded,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.OrderedDict": OrderedDict,
}


def _finished(value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    """Puts the values in their stand-ins' places. `done` keeps shared parts from being redone."""
    if not isinstance(value, _Built | list | tuple | dict | np.ndarray):
        return value
    if id(value) not in done:
        done[id(value)] = value, _rebuilt(value, done)
    return done[id(value)][1]


def _rebuilt(value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    if isinstance(value, _Built):
        return _finished(value.value, done)
    if isinstance(value, dict):
        return {key: _finished(item, done) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return type(value)(_finished(item, done) for item in value)
    if value.dtype.hasobject:
        items = (_finished(item, done) for item in value.flat)
        return np.fromiter(items, object, value.size).reshape(value.shape)
    return value
