"""Errors about the data, and how they name it."""

from collections.abc import Iterator
from contextlib import contextmanager


class DataError(Exception):
    """A file or folder cannot be used. The message names it and the cause."""


class NoImagesError(DataError, FileNotFoundError):
    """A folder is missing or holds no images; torchvision raises FileNotFoundError for both."""


def printable(name: object) -> str:
    """A name as it is, or escaped if it could move a terminal's cursor or fail to encode."""
    text = str(name)
    return text if text.isprintable() else ascii(text)


def sample_label(index: int, name: str | None) -> str:
    return f"{printable(name)} (sample {index})" if name else f"sample {index}"


def sample_error(index: int, name: str | None, cause: BaseException) -> DataError:
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    error = DataError(f"cannot load {sample_label(index, name)}: {printable(reason)}")
    error.__cause__ = cause
    return error


@contextmanager
def noting_sample(index: int, name: str | None) -> Iterator[None]:
    """Lets an error in the user's own code keep its type, and notes which sample it was on."""
    try:
        yield
    except Exception as error:
        # What add_note does, in a way that Python 3.10 accepts too.
        vars(error).setdefault("__notes__", []).append(f"while loading {sample_label(index, name)}")
        raise
