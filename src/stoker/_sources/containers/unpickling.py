"""The one reader of pickles. It builds arrays and plain containers, and runs nothing.

NumPy's own constructors are not safe either: they will make an array of objects from raw pointers.
So the file only ever reaches the replacements here, which check what they are given.
"""

import io
import pickle
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sized
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from stoker._base import limits

Replacements = Mapping[str, Callable[..., Any]]

_OPCODES: dict[int, Any] = pickle._Unpickler.dispatch
_NUMPY = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")
_SIMPLE_TYPE = re.compile(r"[biufcSUO]\d+")


class _Built:
    """A placeholder for a value, until the whole file has been read."""

    value: Any = None


class _Type(_Built):
    def __init__(self, code: str | bytes, *_: Any) -> None:
        if not _SIMPLE_TYPE.fullmatch(code := _word(code)):
            raise pickle.UnpicklingError(f"it has an array of type {code!r}, which is not read")
        self.value = np.dtype("O" if code.startswith("O") else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if (order := _word(state[1])) in ("<", ">"):
            self.value = self.value.newbyteorder(order)


class _Array(_Built):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self.value = _array(data, kind, shape, "F" if is_fortran else "C")


class Attributes(_Built):
    """A placeholder for an instance of a class that the caller expects. It becomes a dict."""

    def __setstate__(self, state: Any) -> None:
        self.value = dict(state)


def loads(data: bytes, replacements: Replacements | None = None) -> Any:
    """Unpickles data. Python 2's strings come as bytes.

    `replacements` has what to call in place of further globals, such as "pathlib.Path".
    """
    return _Unpickler(data, replacements or {}).value()


def measured(data: bytes, replacements: Replacements | None = None) -> Any:
    """Unpickles data, and checks that the value is small enough to be walked or copied."""
    limits.Measure(limits.Unpacking(len(data))).check(value := loads(data, replacements))
    return value


def after(count: int, data: bytes) -> bytes:
    """Returns the bytes that follow that many pickles."""
    for _ in range(count):
        (unpickler := _Unpickler(data, {})).value()
        data = unpickler.file.read()
    return data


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


class _Unpickler(pickle._Unpickler):
    """Builds on the unpickler written in Python, whose opcodes can be replaced.

    One changed byte can make the one written in C allocate gigabytes.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(_OPCODES)
    stack: list[Any]
    read: Callable[[int], bytes]
    memo: Any

    def __init__(self, data: bytes, replacements: Replacements) -> None:
        self.file = io.BytesIO(data)
        super().__init__(self.file, encoding="bytes")
        self._replacements = replacements
        self._has_built = False
        self._size = len(data)
        self._budget = limits.Unpacking(len(data))

    def value(self) -> Any:
        try:
            value = self.load()
        except (EOFError, IndexError, KeyError, struct.error) as error:
            harm = "cut off" if self.file.tell() == self._size else "damaged"
            raise pickle.UnpicklingError(f"its pickle is {harm}") from error
        finally:
            self.memo.clear()  # Its entries refer back here, and a cycle would keep it all.
        return _finished(value, {}, limits.nesting()) if self._has_built else value

    def find_class(self, module: str, name: str) -> Any:
        """Returns a new object each time, since a pickle can set attributes on what it gets."""
        home = "numpy" if _NUMPY.fullmatch(module) else module.replace("__builtin__", "builtins")
        maker = self._replacements.get(full := f"{home}.{name}") or _MAKERS.get(full)
        if maker is None:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, and only arrays and plain containers are unpickled"
            )
        self._has_built |= home == "numpy" or maker is Attributes
        if maker is Attributes:
            return type(name, (Attributes,), {})
        return lambda *arguments: maker(*self._counted(arguments))

    def _counted(self, parts: Any) -> Any:
        """Counts arguments against the size limit, since a pickle can have them copied at will."""
        for part in parts if isinstance(parts, tuple) else [parts]:
            if isinstance(part, np.ndarray):
                self._budget.spend(part.nbytes)
            elif isinstance(part, Sized):
                self._budget.spend(len(part))
        return parts

    @cached_property
    def _tuples(self) -> limits.Measure:
        return limits.Measure(self._budget, tuple)

    def _build(self) -> None:
        self._counted(self.stack[-1])
        _OPCODES[pickle.BUILD[0]](self)

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _tuple(self, code: int) -> None:
        """Builds a tuple and checks its depth, since hashing a deep one overflows the C stack."""
        _OPCODES[code](self)
        if tuple in map(type, self.stack[-1]):
            self._tuples.check(self.stack[-1])


_Unpickler.dispatch |= {
    pickle.BUILD[0]: _Unpickler._build,
    pickle.BYTEARRAY8[0]: _Unpickler._bytearray,
    **{
        code: partial(_Unpickler._tuple, code=code)
        for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
    },
}


def _word(value: Any) -> str:
    return text(value) if isinstance(value, str | bytes) else type(value).__name__


def _array(data: Any, kind: _Type, shape: tuple[int, ...], order: Any, *_: Any) -> np.ndarray:
    if not isinstance(kind, _Type):
        raise pickle.UnpicklingError("an array has no type")
    if not kind.value.hasobject:
        return np.frombuffer(bytearray(memoryview(data)), kind.value).reshape(shape, order=order)
    if not isinstance(data, list):
        raise pickle.UnpicklingError("an array of objects has no list of them")
    return np.fromiter(data, object, len(data)).reshape(shape)


def _from_buffer(data: Any, kind: _Type, shape: Any, order: str, axes: Any = None) -> np.ndarray:
    if axes is None:
        return _array(data, kind, shape, order)
    return _array(data, kind, shape, "C").transpose(axes)


def _encoded(value: str, encoding: str) -> bytes:
    """Rebuilds bytes, which Python 3 writes as encoded text in protocol 2."""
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


def _finished(value: Any, done: dict[int, tuple[Any, Any]], levels: int) -> Any:
    """Replaces each placeholder by its value. `done` has the shared parts that are finished."""
    if not isinstance(value, _Built | list | tuple | dict | np.ndarray):
        return value
    if id(value) not in done:
        if not levels:
            raise limits.too_deep("values")
        done[id(value)] = value, _rebuilt(value, done, levels - 1)
    return done[id(value)][1]


def _rebuilt(value: Any, done: dict[int, tuple[Any, Any]], levels: int) -> Any:
    if isinstance(value, _Built):
        return _finished(value.value, done, levels)
    if isinstance(value, dict):
        return {key: _finished(item, done, levels) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return type(value)(_finished(item, done, levels) for item in value)
    if value.dtype.hasobject:
        items = (_finished(item, done, levels) for item in value.flat)
        return np.fromiter(items, object, value.size).reshape(value.shape)
    return value
