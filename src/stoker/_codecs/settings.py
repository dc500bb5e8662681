"""Pillow's process-wide settings: reading them, copying them to a worker, and overriding one."""

import importlib
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
from PIL import Image, ImageFile, PngImagePlugin

from stoker import _core

# The module variables that affect decoding. Older releases lack some of them.
_VARIABLES = {
    "PIL.Image": ("MAX_IMAGE_PIXELS", "WARN_POSSIBLE_FORMATS"),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES", "MAXBLOCK", "SAFEBLOCK"),
    "PIL.BmpImagePlugin": ("USE_RAW_ALPHA",),
    "PIL.GifImagePlugin": ("LOADING_STRATEGY",),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "PIL.TiffImagePlugin": ("READ_LIBTIFF", "MAX_SAMPLESPERPIXEL"),
}
# Importing this module would displace another package's AVIF plugin, so it is read only if it is
# already loaded, and a value is recorded only if it is not the default.
_AVIF = "PIL.AvifImagePlugin"
_AVIF_DEFAULTS = {"DECODE_CODEC_CHOICE": "auto", "DEFAULT_MAX_THREADS": 0}

_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class PillowSettings:
    """A picklable, comparable copy of all that a program has changed in how Pillow decodes.

    Programs set these at the top of a script, which a spawned worker or a Ray actor does not run.
    """

    variables: tuple[tuple[str, str, Any], ...]  # module, name, value
    plugins: tuple[bytes, ...]  # each a pickled call that registers a format or a decoder
    bomb_action: Any  # what the warnings filters do with DecompressionBombWarning

    @classmethod
    def current(cls) -> "PillowSettings":
        """Returns the settings of this process."""
        return cls(tuple(_variables()), tuple(_plugins()), _bomb_action())

    def apply(self) -> None:
        """Makes these the settings of this process."""
        for module, name, value in self.variables:
            setattr(importlib.import_module(module), name, value)
        if self.bomb_action != _bomb_action():
            warnings.simplefilter(self.bomb_action, Image.DecompressionBombWarning)
        registered = set(_plugins())
        for plugin in self.plugins:
            if plugin in registered:
                continue
            Image.init()  # Otherwise a built-in plugin of the same name could replace it later.
            # A machine that lacks the plugin's package fails only on the files that need it.
            with suppress(ImportError):
                register, *arguments = pickle.loads(plugin)
                register(*arguments)


def _variables() -> Iterator[tuple[str, str, Any]]:
    for module, names in _VARIABLES.items():
        values = vars(importlib.import_module(module))
        for name in filter(values.__contains__, names):
            value = values[name]
            yield module, name, False if value is _truncation else value
    for name, default in _AVIF_DEFAULTS.items():
        if (value := getattr(sys.modules.get(_AVIF), name, default)) != default:
            yield _AVIF, name, value


def _plugins() -> Iterator[bytes]:
    """Yields the formats and decoders that come from outside Pillow, such as HEIF."""
    calls: list[tuple[Any, ...]] = [
        *((Image.register_open, name, *entry) for name, entry in list(Image.OPEN.items())),
        *((Image.register_decoder, *entry) for entry in list(Image.DECODERS.items())),
    ]
    for call in calls:
        if not str(getattr(call[2], "__module__", "")).startswith("PIL."):
            # One that cannot be pickled still reaches forked workers, which inherit it.
            with suppress(pickle.PicklingError, TypeError):
                yield cloudpickle.dumps(call)


def _bomb_action() -> str:
    for action, message, category, module, _ in warnings.filters:
        if issubclass(Image.DecompressionBombWarning, category) and not message and not module:
            return action
    return "default"


def pixel_limit() -> int:
    """Returns the most pixels that Pillow accepts in an image.

    Pillow warns above MAX_IMAGE_PIXELS and refuses above twice that, unless the program has turned
    the warning into an error.
    """
    if Image.MAX_IMAGE_PIXELS is None:
        return _NO_LIMIT
    return int(min(Image.MAX_IMAGE_PIXELS * (1 if _bomb_action() == "error" else 2), _NO_LIMIT))


def pass_on_text_limit() -> None:
    """Makes the core decline any PNG file that Pillow might now refuse for the size of its text."""
    limit = min(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY, _NO_LIMIT)
    _core.set_png_text_limit(max(int(limit), 0))


class _TruncationSwitch:
    """A value for `ImageFile.LOAD_TRUNCATED_IMAGES` that is true only in some threads.

    Pillow tests that variable in a dozen places. With this object in it, Pillow's own code accepts
    truncated files for one loader, and still refuses them for another that runs at the same time.
    """

    def __init__(self) -> None:
        self._this_thread = threading.local()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._users: dict[object, bool] = {}  # whether each also speaks for other threads

    def __bool__(self) -> bool:
        allowed: bool | None = getattr(self._this_thread, "allowed", None)
        return any(list(self._users.values())) if allowed is None else allowed

    @contextmanager
    def set(self, allowed: bool, *, for_other_threads: bool) -> Iterator[None]:
        outer, user = getattr(self._this_thread, "allowed", None), object()
        self._this_thread.allowed = allowed or bool(outer)
        if allowed:
            with self._lock:
                self._users[user] = for_other_threads
                if not _program_allows_truncation():
                    ImageFile.LOAD_TRUNCATED_IMAGES = self  # type: ignore[assignment]
        try:
            yield
        finally:
            self._this_thread.allowed = outer
            if allowed:
                with self._lock:
                    self._users.pop(user, None)
                    if not self._users:
                        ImageFile.LOAD_TRUNCATED_IMAGES = _program_allows_truncation()


_truncation = _TruncationSwitch()


def _program_allows_truncation() -> bool:
    value: object = ImageFile.LOAD_TRUNCATED_IMAGES
    return value is not _truncation and bool(value)


@contextmanager
def truncated_files_allowed(allowed: bool) -> Iterator[None]:
    """Applies `allow_truncated` to a dataset that calls Pillow itself, from any of its threads."""
    with _truncation.set(allowed, for_other_threads=True):
        yield


@contextmanager
def truncated_files_allowed_in_thread(allowed: bool) -> Iterator[None]:
    """Applies `allow_truncated` to this thread alone, whatever other loaders allow meanwhile."""
    with _truncation.set(allowed, for_other_threads=False):
        yield
