"""Renders single images in the C++ core, on the calling thread.

`stoker.decode`, lazy images and the native steps that follow a Python step come through here. They
use the renderer that a loader's threads use for batches, in a `RenderContext`.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from stoker import _core
from stoker._base.host import instruction_set
from stoker._codecs import pillow
from stoker._codecs.settings import pass_on_text_limit, pixel_limit
from stoker._storage.cache.folder import IndexLocation

# Outside a loader the dataset is not known, so all share one index with room for this many files.
_SHARED_INDEX = IndexLocation("stoker.decode", 1 << 21)
_DEFAULT_DECODING = pillow.DecodeOptions()
_NO_LIMIT = 1 << 62

RenderedView = tuple[np.ndarray, int, int]  # its bytes, height and width


class Rendered(NamedTuple):
    """The views of one file, and Pillow's `info` if Pillow had to decode it."""

    views: list[RenderedView]
    info: dict[Any, Any] | None


class RenderContext:
    """What images are rendered with: a seek index, a cache, decoding options and counters.

    It holds scratch memory, so only one thread may use it at a time. It must not cross a fork.

    Args:
        index: The store of seek indexes, or where to open one when a file first needs it.
        cache: The store for files that are rendered with a `cache_key`.
        cache_level: 0 to keep those as files, 1 as coefficients, or 2 as decoded pixels.
        simd: The instruction set. The default is the fastest, or the one that STOKER_SIMD names.
    """

    def __init__(
        self,
        index: _core.IndexStore | IndexLocation | None = None,
        decoding: pillow.DecodeOptions = _DEFAULT_DECODING,
        cache: _core.CacheStore | None = None,
        cache_level: int = 0,
        simd: str | None = None,
    ) -> None:
        self.decoding = decoding
        self.simd = simd or instruction_set()
        self._unopened_index = index if isinstance(index, IndexLocation) else None
        self._index = None if isinstance(index, IndexLocation) else index
        self._renderer = _core.Renderer(self.simd, self._index, 0, cache, cache_level)
        # Lazy images call these for every view, so they are the core's own methods.
        self.check = self._renderer.check
        self.render_open = self._renderer.render_open
        self.render_into = self._renderer.render_into

    def render_file(
        self,
        file: bytes,
        plan: _core.Plan,
        seed: int = 0,
        cache_key: tuple[int, int] | None = None,
    ) -> Rendered:
        """Runs a plan on an image file, decoding only the part that the plan needs.

        A file that the core's decoders decline is decoded by Pillow, whose errors pass through.
        `cache_key` is the file's number in the cache, and a tag that changes when the file does.
        """
        self._open_index()
        pass_on_text_limit()
        upright = self.decoding.exif_orientation
        views = self._renderer.render_file(plan, seed, file, pixel_limit(), upright, cache_key)
        if views is not None:
            return Rendered(views, None)
        image = pillow.decode_rgb(file, self.decoding)
        views = self._renderer.render_pixels(plan, seed, np.asarray(image), file)
        return Rendered(views, image.info)

    def render_pixels(
        self, pixels: np.ndarray, plan: _core.Plan, seed: int = 0
    ) -> list[RenderedView]:
        """Runs a plan on H x W x C bytes of one or three channels, in any layout."""
        return self._renderer.render_pixels(plan, seed, pixels, b"")

    def open_file(
        self, file: bytes, cache_key: tuple[int, int] | None = None
    ) -> _core.OpenFile | None:
        """Reads the headers of a file, for `check` and `render_into`.

        Returns None if the file is left to Pillow, as it is if Pillow would warn of its size.
        """
        self._open_index()
        return self._renderer.open_file(file, _quiet_pixel_limit(), cache_key)

    def stored_values(self, file: bytes) -> np.ndarray | None:
        """Returns a file's values as H x W x C, unconverted, or None as `open_file` does."""
        self._open_index()
        return self._renderer.stored_values(file, _quiet_pixel_limit())

    @property
    def declined(self) -> str:
        """Why the last file that was left to Pillow was declined."""
        return self._renderer.declined

    @property
    def index_problem(self) -> str:
        """Why new seek indexes are not being kept, or "" if they are."""
        return self._index.problem if self._index else ""

    def _open_index(self) -> None:
        if self._unopened_index:
            self._index = self._unopened_index.open(self.simd)
            self._renderer.set_index_store(self._index)
            self._unopened_index = None

    def take_counters(self) -> _core.Counters:
        """Returns the index and cache counts and the stage times since the last call."""
        return self._renderer.take_counters()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Makes this the calling thread's current context for the length of a `with` block."""
        outer, _thread.current = _thread.current, self
        try:
            yield
        finally:
            _thread.current = outer


def _quiet_pixel_limit() -> int:
    """Returns the most pixels that Pillow accepts without a warning."""
    limit = Image.MAX_IMAGE_PIXELS
    return _NO_LIMIT if limit is None else int(min(limit, _NO_LIMIT))


class _ThreadState(threading.local):
    current: RenderContext | None = None
    default: RenderContext | None = None
    default_settings: tuple[Any, ...] = ()


_thread = _ThreadState()


def current_context() -> RenderContext:
    """Returns the context that a loader has set for this thread, or else the thread's default."""
    if _thread.current is not None:
        return _thread.current
    settings = (os.getpid(), instruction_set(), os.environ.get("STOKER_CACHE_DIR"))
    if _thread.default is None or _thread.default_settings != settings:
        _thread.default, _thread.default_settings = RenderContext(_SHARED_INDEX), settings
    return _thread.default
