"""`LazyImages`: the block within which a thread's images are lazy."""

import io
import warnings
from collections.abc import Callable
from functools import cache
from typing import IO, Any

import numpy as np
import PIL
from PIL import Image

from stoker._codecs import pillow
from stoker._transforms.lazy import hooks, image, torchvision
from stoker._transforms.lazy.recipe import Node
from stoker._transforms.lazy.state import CacheKey, LazyCounts, Unrecorded, WorkerState, thread
from stoker._transforms.render import RenderContext

# The transposition that undoes each EXIF orientation.
_UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))


@cache
def _unsupported_pillow() -> str:
    """Returns why the installed Pillow cannot have lazy images, or ""."""
    if int(PIL.__version__.split(".")[0]) < 12:
        return f"they need Pillow 12 or later, and this is {PIL.__version__}"
    if set(vars(Image.Image())) != image.ATTRIBUTES:
        return f"the images of Pillow {PIL.__version__} have attributes that stoker does not know"
    return ""


class LazyImages(WorkerState):
    """One worker's lazy images. Inside `with`, the calling thread's Pillow calls are recorded.

    Enter it once per batch, and from one thread at a time. When the block ends, any image that
    still exists gets its pixels, and Pillow and torchvision are as they were.

    Args:
        context: What to render with.
        owns_process: Whether the process runs nothing but this worker. The hooks then stay in, and
            an image may stay lazy until the next block ends. That spares the pixels of the last
            image, which a generator still holds after it has yielded the image's sample.
        cache_key: Returns the key in `context`'s cache for a file that the user's code opens.
        read_file: Returns all the bytes of a JPEG file that the user's code opens.

    Attributes:
        allocate: If it is set, it is asked for the memory of each image tensor.
    """

    def __init__(
        self,
        context: RenderContext,
        *,
        owns_process: bool = False,
        cache_key: Callable[[bytes], CacheKey | None] | None = None,
        read_file: Callable[[IO[bytes]], bytes] | None = None,
    ) -> None:
        super().__init__(context, cache_key, read_file)
        torchvision.library_class.cache_clear()  # The program may have patched a class since.
        self.turned_off = _unsupported_pillow()
        self._owns_process = owns_process
        self._depth = 0
        self._outer: tuple[WorkerState | None, WorkerState | None] = (None, None)
        self._holds_hooks = False

    def __enter__(self) -> "LazyImages":
        self._depth += 1
        if self._depth > 1:
            return self
        self._outer = thread.lazy, thread.renders_for
        if self.turned_off:
            thread.lazy = None
            return self
        hooks.acquire(self)
        if self._holds_hooks:
            hooks.release()
        self._holds_hooks = True
        self.warnings_raise = any(
            action == "error" and issubclass(UserWarning, category)
            for action, _, category, _, _ in warnings.filters
        )
        thread.lazy = thread.renders_for = self
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        thread.lazy = None
        try:
            image.settle_older(self)
            if not self._owns_process:
                image.settle_older(self)
        finally:
            thread.lazy, outer_renderer = self._outer
            if outer_renderer is not None or not self._owns_process:
                thread.renders_for = outer_renderer
            self._outer = (None, None)
            if self._holds_hooks and not self._owns_process:
                self._holds_hooks = False
                hooks.release()

    def image(
        self,
        stored: bytes | np.ndarray,
        decoding: pillow.DecodeOptions,
        info: dict[Any, Any] | None = None,
    ) -> Image.Image:
        """Returns what `pillow.rgb_image` does, as a lazy image where it can.

        An array is H x W x C, with one channel for mode "L". Nothing may change it afterwards, and
        its image gets a copy of `info`.
        """
        is_recording = thread.lazy is self
        hooks.notice_image()
        if isinstance(stored, bytes):
            result = self._lazy_jpeg(stored, decoding) if is_recording else None
            if result is None:
                self.counts.declined.append(self.context.declined if is_recording else "")
                with Unrecorded():
                    result = pillow.decode_rgb(stored, decoding)
                self.counts.opened += is_recording
                self.counts.not_jpeg += is_recording
            return result
        pixels = stored.reshape(*stored.shape[:2], -1)
        if is_recording and image.fits(pixels.shape[1], pixels.shape[0]):
            result = image.image_of(Node.of_array(self, pixels))
        else:
            result = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        result.info = dict(info or {})
        return result

    def _lazy_jpeg(self, data: bytes, decoding: pillow.DecodeOptions) -> Image.Image | None:
        file = image.accept_file(data, self)
        if file is None or (decoding.exif_orientation and file.opened.orientation == 0):
            return None
        opened = image.unloaded_image(file, self, io.BytesIO(data), None)
        if image.node_of(opened) is None:
            return None
        result = opened if opened.mode == "RGB" else opened.convert("RGB")
        if decoding.exif_orientation and file.opened.orientation != 1:
            result = result.transpose(_UPRIGHT[file.opened.orientation])
            result.info = pillow.header_info(io.BytesIO(data), decoding)
        return result

    def take_counts(self) -> LazyCounts:
        """Returns the counts since the last call."""
        counts, self.counts = self.counts, LazyCounts()
        counts.turned_off = self.turned_off
        return counts
