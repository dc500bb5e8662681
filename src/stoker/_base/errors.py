"""The errors about data, and the helpers that word them without leaking a URL's secrets."""

import contextlib
import copy
import errno
import importlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle

from stoker._base.urls import redacted

_TRANSIENT = {
    *(errno.EIO, errno.EAGAIN, errno.EINTR, errno.EBUSY, errno.ESTALE, errno.ENOTCONN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_MAX_CAUSES = 10
_MAX_NAMES = 10


class DataError(Exception):
    """A file or folder cannot be used. The message names it and the cause."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redacted(one) if isinstance(one, str) else one for one in arguments))


class NoImagesError(DataError, FileNotFoundError):
    """A folder is missing or holds no images; torchvision raises FileNotFoundError for both."""


class ChoiceNeeded(DataError, ValueError):
    """The data does not fit the options, or could be read in several ways. The message says how."""


class NoSuchSplit(ChoiceNeeded):
    """The data has no split of the name that was asked for."""


class SeveralSplits(ChoiceNeeded):
    """The data has these splits, and none was asked for."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


class CutOff(DataError, ValueError):
    """A memory-mapped file has been truncated. No one sample is at fault, so none is skipped."""


class FileChanged(ValueError):
    """A file is no longer the one that was opened. No sample is at fault, so none is skipped."""


class Refused(ConnectionError):
    """A server has refused a request. No sample is skipped for it, since credentials can expire."""


class WorkersStopped(RuntimeError):
    """A worker has died or timed out. The batch is not at fault, so it is not skipped."""


def timed_out(seconds: float) -> WorkersStopped:
    return WorkersStopped(f"the loader timed out after {seconds:g} seconds of waiting for a batch")


def printable(name: object) -> str:
    """A name for a message, without a URL's secrets, and escaped if a terminal would act on it."""
    text = redacted(str(name))
    return text if text.isprintable() else ascii(text)


def first_few(names: Iterable[str]) -> list[str]:
    """Takes just enough names for `some_of`, from an iterable that may be huge."""
    return list(itertools.islice(names, _MAX_NAMES + 1))


def some_of(names: Iterable[object]) -> str:
    """Lists the first few names for a message."""
    shown = [printable(name) for name in names]
    return ", ".join(shown[:_MAX_NAMES] + ["..."] * (len(shown) > _MAX_NAMES))


def warn_of(place: object, what: str, names: list[str], count: int | None = None) -> None:
    """Warns about some files of a dataset, if there are any."""
    if names:
        message = f"{printable(place)}: {count or len(names)} {what}: {some_of(names)}"
        warnings.warn(redacted(message), stacklevel=3)


def unreadable(place: object, why: str) -> DataError:
    return DataError(f"cannot read {printable(place)}: {why}")


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    """Turns whatever a parser raises on a damaged file into a DataError that names the file."""
    try:
        yield
    except (DataError, ImportError, Warning):
        raise
    except Exception as error:
        raise unreadable(place, cause_of(error)) from _without_secrets(error)


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module}: pip install 'stoker[{extra}]'") from error


def sample_label(index: Any, name: str | None) -> str:
    sample = f"sample {printable(index)}"
    return f"{printable(name)} ({sample})" if name else sample


def cause_of(error: BaseException) -> str:
    """What an error says, for use in another message."""
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def sample_error(index: Any, name: str | None, cause: BaseException) -> DataError:
    error = DataError(f"cannot load {sample_label(index, name)}: {cause_of(cause)}")
    error.__cause__ = _without_secrets(cause)
    return error


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its causes, as a traceback would show them."""
    for _ in range(_MAX_CAUSES):
        if not isinstance(error, BaseException):
            break
        yield error
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or context or getattr(error, "reason", None)  # as in URLError


def transient_error(error: BaseException | None) -> Exception | None:
    """The error or cause, if any, that lies with the machine or the storage, not the sample."""
    for cause in causes_of(error):
        if isinstance(cause, ConnectionError | TimeoutError | MemoryError | FileChanged):
            return cause
        if isinstance(cause, OSError) and cause.errno in _TRANSIENT:
            return cause
    return None


def was_refused(error: BaseException) -> bool:
    """Whether a server has refused the request, as opposed to being down or overloaded."""
    return any(isinstance(cause, Refused) for cause in causes_of(error))


def add_note(error: BaseException, note: str) -> None:
    """Does what `error.add_note` does, under Python 3.10 too."""
    vars(error).setdefault("__notes__", []).append(redacted(note))


def portable(error: Exception) -> Exception:
    """The error if it survives pickling, or else one of a built-in type with its message."""
    with contextlib.suppress(Exception):
        # A copy is built the way an unpickled one is.
        if cloudpickle.dumps(error) and str(copy.copy(error)) == str(error):
            return error
    return _built_in_copy(error)


def _without_secrets(error: BaseException) -> BaseException:
    """The error, or a redacted copy if a traceback of it would show a URL's secrets."""
    if all(redacted(text) == text for text in map(str, causes_of(error))):
        return error
    copied = _built_in_copy(error, ConnectionError if transient_error(error) else None)
    return copied.with_traceback(error.__traceback__)


def _built_in_copy(error: BaseException, kind: type[Exception] | None = None) -> Exception:
    kinds = (ConnectionError, TimeoutError, OSError, KeyError, IndexError, ValueError, TypeError)
    kind = kind or next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    replacement = kind(redacted(f"{type(error).__name__}: {error}"))
    vars(replacement)["__notes__"] = getattr(error, "__notes__", [])
    return replacement
