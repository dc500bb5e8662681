"""Errors about the data, and how they name it."""

import contextlib
import copy
import errno
import importlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle

_PASSING = {
    *(errno.EIO, errno.EAGAIN, errno.EINTR, errno.EBUSY, errno.ESTALE, errno.ENOTCONN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_MAX_CAUSES = 10
_MAX_NAMES = 10


class DataError(Exception):
    """A file or folder cannot be used. The message names it and the cause."""


class NoImagesError(DataError, FileNotFoundError):
    """A folder is missing or holds no images; torchvision raises FileNotFoundError for both."""


class ChoiceNeeded(DataError, ValueError):
    """The data does not fit the options, or could be read in several ways. The message says how."""


class NoSuchSplit(ChoiceNeeded):
    """The data has none by the name that was asked for."""


class SeveralSplits(ChoiceNeeded):
    """The data has these splits, and none was asked for."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


class CutOff(DataError, ValueError):
    """A mapped file has been cut short. That is no one sample's fault."""


class WorkersStopped(RuntimeError):
    """A worker has died or timed out. That says nothing about the batch, which is not given up."""


def timed_out(seconds: float) -> WorkersStopped:
    return WorkersStopped(f"the loader timed out after {seconds:g} seconds of waiting for a batch")


def printable(name: object) -> str:
    """A name as it is, or escaped if it could move a terminal's cursor or fail to encode."""
    text = str(name)
    return text if text.isprintable() else ascii(text)


def first_few(names: Iterable[str]) -> list[str]:
    """Enough for `some_of`, where a file has a say in how many there are."""
    return list(itertools.islice(names, _MAX_NAMES + 1))


def some_of(names: Iterable[object]) -> str:
    shown = [printable(name) for name in names]
    return ", ".join(shown[:_MAX_NAMES] + ["..."] * (len(shown) > _MAX_NAMES))


def warn_of(place: object, what: str, names: list[str], count: int | None = None) -> None:
    """Does nothing if there are no names."""
    if names:
        message = f"{printable(place)}: {count or len(names)} {what}: {some_of(names)}"
        warnings.warn(message, stacklevel=3)


def unreadable(place: object, why: str) -> DataError:
    return DataError(f"cannot read {printable(place)}: {why}")


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    """Parsers raise errors of every kind on a damaged file. Inside this, all name the file."""
    try:
        yield
    except (DataError, ImportError, Warning):
        raise
    except Exception as error:
        raise unreadable(place, cause_of(error)) from error


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module}: pip install 'stoker[{extra}]'") from error


def sample_label(index: Any, name: str | None) -> str:
    sample = f"sample {printable(index)}"
    return f"{printable(name)} ({sample})" if name else sample


def cause_of(error: BaseException) -> str:
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def sample_error(index: Any, name: str | None, cause: BaseException) -> DataError:
    error = DataError(f"cannot load {sample_label(index, name)}: {cause_of(cause)}")
    error.__cause__ = cause
    return error


def transient_error(error: BaseException | None) -> Exception | None:
    """The error or cause, if any, that says more about the machine or network than the sample."""
    for _ in range(_MAX_CAUSES):
        if isinstance(error, ConnectionError | TimeoutError | MemoryError):
            return error
        if isinstance(error, OSError) and error.errno in _PASSING:
            return error
        if not isinstance(error, BaseException):
            break
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or context or getattr(error, "reason", None)  # as in URLError
    return None


def add_note(error: BaseException, note: str) -> None:
    """What `error.add_note` does, in a way that Python 3.10 accepts too."""
    vars(error).setdefault("__notes__", []).append(note)


def portable(error: Exception) -> Exception:
    """The error if it survives pickling, or else one of a built-in kind with its words."""
    with contextlib.suppress(Exception):
        # A copy is built the way an unpickled one is.
        if cloudpickle.dumps(error) and str(copy.copy(error)) == str(error):
            return error
    kinds = (ConnectionError, TimeoutError, OSError, KeyError, IndexError, ValueError, TypeError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    replacement = kind(f"{type(error).__name__}: {error}")
    vars(replacement)["__notes__"] = getattr(error, "__notes__", [])
    return replacement
