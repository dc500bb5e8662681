"""Lazy images record your code's calls of Pillow and torchvision, and run them as one job.

They are on in a map-style or iterable dataset, in transforms and in `collate_fn`, at any number of
workers. They use the loader's seek index and its cache. Your own functions, subclasses and wrappers
need nothing special, since it is the calls that they end up making which are recorded.

### What is recorded

These calls are recorded on images of mode `RGB` or `L`:

- **`Image`:** `load`, `copy`, `crop`, `transpose`, `rotate`, `point`, `convert` to `RGB` or `L`,
  `resize` with a filter from nearest to Lanczos, affine `transform`, and `fromarray` of RGB bytes.
- **`ImageFilter`:** `GaussianBlur` with one radius.
- **`ImageEnhance`:** `Brightness`, `Contrast`, `Color` and `Sharpness`.
- **`ImageOps`:** `exif_transpose`, `mirror`, `flip`, `crop`, `expand`, `pad`, `fit`, `contain`,
  `cover`, `scale`, `grayscale`, `invert`, `posterize`, `solarize`, and `autocontrast` and
  `equalize` without options.
- **torchvision v1 and v2, and timm:** every transform and function that is made of those calls,
  including the augmentation policies. So are hue, gamma and greyscale, and for RGB `gaussian_blur`
  and every padding mode.
- **To a tensor:** `ToTensor`, `PILToTensor` and `ToImage`, with any `ToDtype`, `ConvertImageDtype`,
  `Normalize` and `ToPureTensor` that follow in the same `Compose`. Called apart, each takes a pass.
- **To an array:** `numpy.array` and `numpy.asarray`.

A palette PNG, such as a mask, stays lazy through `crop`, `resize`, `transpose`, and conversion to
`RGB`, `L`, an array or a tensor. A PNG with alpha stays lazy through conversion to `RGB` or `L`.
Nothing is recorded on an image with `"transparency"` in its `info`. An image that Pillow has
decoded, such as a WebP file, is copied at the first costly call on it, and is lazy from there on.

Inside a `v2.Compose`, the work on uint8 tensors and on a `tv_tensors.Mask` is recorded too: v2's
resizes, crops, constant pads and flips, and then `ToDtype` and `Normalize`. Any other transform is
given ordinary tensors.

Any other call makes the pixels and carries on in Pillow or torch, which costs only speed.

### What stays the same

- **Errors.** A file is checked where Pillow would decode it, at `load` or `convert`. A damaged or
  unusual one is left to Pillow, whose exception is raised inside your `try`.
- **Changes in place.** `paste`, `putpixel`, drawing and the like affect that image alone.
- **Kept images.** An image that is pickled, or that outlives its batch, gets its pixels and lets go
  of the file's bytes. If one call keeps very many, they get their pixels as it goes.
- **The libraries.** stoker hooks some functions of Pillow and torchvision while it makes a batch,
  and restores them afterwards. In a worker process the hooks stay. They do nothing outside the
  loader's calls, or on threads that you start, though those can use any lazy image.

### The run-time check

Each worker makes its first four results twice, once in the core and once by replaying the recorded
calls in Pillow and torchvision. It does the same the first time that it meets each kind of call.
Your own code never runs twice. On a difference, the worker uses the libraries' result, turns lazy
images off and warns. So a release of those libraries that computes something else gives its own
pixels, at its own speed.

Inside a `Compose` of one PIL image, stoker takes the draws of torchvision's common transforms from
torch's generator itself, without calling them. It does so only once a class's first six results,
and the generator's state after each, have equalled the transform's own. A transform with a forward
hook or an overridden method is always called. So are all of them if your program has replaced a
function that they use, such as `functional.resize`, before the loader starts.

torch adds up a blur's taps in an order that depends on its build and the CPU. stoker tests that
order for each kernel size, and leaves `gaussian_blur` to torch where it is not the core's.

### Limits

- Lazy images need Pillow 12 or later. With an older release they are off.
- The core decodes JPEG and PNG files. For other formats, and for PNG of mode `1` or with 16-bit
  colour, the gain is only in the transforms. The same goes for a PNG of over 4096 x 4096 pixels,
  which Pillow decodes in much less memory.
- Pillow reads a JPEG file's EXIF data only if your code asks for it or for `info`. Its warnings
  about malformed tags appear only then, unless you have turned warnings into errors.
- While a batch is being made, `pickle` refuses a reference to `cv2.imread` or `cv2.imdecode` that
  was taken earlier. If your `__getitem__` pickles one, pass `lazy_images=False`.
"""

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
from stoker._transforms.lazy.recipe import CHANNELS, Node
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
        read_file: Returns all the bytes of an image file that the user's code opens.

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
        self._user = object()  # It stands for this worker in `hooks`, and keeps nothing alive.

    def __enter__(self) -> "LazyImages":
        if self._depth:
            self._depth += 1
            return self
        self._outer = thread.lazy, thread.renders_for
        if self.turned_off:
            thread.lazy = None
        else:
            hooks.acquire(self._user, self.uses_images)
            self.warnings_raise = any(
                action == "error" and issubclass(UserWarning, category)
                for action, _, category, _, _ in warnings.filters
            )
            thread.lazy = thread.renders_for = self
        self._depth = 1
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
                # If Ctrl-C comes first, the hooks stay for the images that have no pixels yet.
                hooks.release(self._user)
        finally:
            thread.lazy, outer_renderer = self._outer
            if outer_renderer is not None or not self._owns_process:
                thread.renders_for = outer_renderer
            self._outer = (None, None)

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
            lazy = self._lazy_file(stored, decoding) if is_recording else ""
            if not isinstance(lazy, str):
                return lazy
            self.counts.declined.append(lazy)
            with Unrecorded():
                result = pillow.decode_rgb(stored, decoding)
            self.counts.opened += is_recording
            self.counts.by_pillow += is_recording
            return result
        pixels = stored.reshape(*stored.shape[:2], -1)
        if is_recording and image.fits(pixels.shape[1], pixels.shape[0]):
            result = image.image_of(Node.of_array(self, pixels))
        else:
            result = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        result.info = dict(info or {})
        return result

    def _lazy_file(self, data: bytes, decoding: pillow.DecodeOptions) -> Image.Image | str:
        """Returns the lazy image, or why Pillow has to decode the file."""
        file = image.accept_file(data, self)
        if file is None:
            return self.context.declined
        if decoding.exif_orientation and file.opened.orientation == 0:
            return "unusual EXIF or XMP data"
        if not image.fits(*file.size) or image.is_large_png(file.opened.format, file.size):
            return "very large image"
        opened: Image.Image
        if file.opened.format == "JPEG":
            opened = image.unloaded_image(file, self, io.BytesIO(data), None)
        else:
            opened = file.opened_by_pillow()
        if opened.mode not in ("RGBA", "LA", *CHANNELS):
            return "1-bit PNG" if opened.mode == "1" else "16-bit PNG"
        if not image.load_lazily(opened, self, file):
            return self.context.declined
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
