"""Finds out from the call stack who is asking for a batch, where no argument can say so."""

import dis
import inspect
import sys
import traceback
import weakref
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FRAMES_TO_OVERFIT = 6


class LightningCaller(NamedTuple):
    """A method of one of Lightning's loops that is on the stack."""

    package: str
    module: str  # inside the package's `loops`
    owner: Any


def lightning_callers() -> Iterator[LightningCaller]:
    """Yields the innermost first. Lightning is never imported."""
    for frame in _frames():
        package, _, module = _module_of(frame).partition(".loops.")
        if package in _LIGHTNING_PACKAGES and "self" in frame.f_locals:
            yield LightningCaller(package, module, frame.f_locals["self"])


def is_lightning_asking_to_overfit() -> bool:
    """Whether the caller is Lightning, about to rebuild any loader whose sampler shuffles."""
    frames = islice(_frames(), _FRAMES_TO_OVERFIT)
    return any(frame.f_code.co_name == "_resolve_overfit_batches" for frame in frames)


class LightningFetcher:
    """Watches Lightning's data fetcher, which stays a batch ahead of a loader with no length."""

    def __init__(self) -> None:
        self._fetcher: weakref.ref[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LightningFetcher, ()

    @property
    def holds_a_batch(self) -> bool:
        """Whether the batch delivered last has yet to be trained on."""
        return bool(self._fetcher and getattr(self._fetcher(), "batches", None))

    def find(self) -> None:
        """Looks for the fetcher. Call it when an iterator is asked for its first batch."""
        found = (caller.owner for caller in lightning_callers() if caller.module == "fetchers")
        self._fetcher = next(map(weakref.ref, found), None)


def is_called_by_next() -> bool:
    """Whether the line of code that asks for a batch names `next`, as `next(iter(loader))` does.

    Nothing else tells a peek from a loop that is left after one batch, which counts as an epoch.
    Generators such as tqdm's, and stoker's own wrappers, ask on behalf of their callers.
    """
    for frame in _frames():
        if _module_of(frame).startswith("stoker."):
            continue
        if _line_names_next(frame):
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return False


def _line_names_next(frame: FrameType) -> bool:
    code, names = frame.f_code, {"next", "__next__"}
    if names.isdisjoint(code.co_names):
        return False
    spans = [range(start, end) for start, end, line in code.co_lines() if line == frame.f_lineno]
    return any(
        each.opcode in dis.hasname and each.argval in names
        for each in dis.get_instructions(code)
        if any(each.offset in span for span in spans)
    )


def _frames() -> Iterator[FrameType]:
    """Starts above the function that calls this, whose frame must not come to refer to itself."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
