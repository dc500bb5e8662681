"""What a worker knows about its lazy images, and which worker the calling thread belongs to."""

import io
import os
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import IO, Any, NamedTuple

import torch
from PIL import Image

from stoker._transforms.render import RenderContext

CacheKey = tuple[int, int]
# Returns a tensor of this shape and type, with its channels last in memory or not, or None.
Allocator = Callable[[tuple[int, int, int], torch.dtype, bool], torch.Tensor | None]


class Forced(NamedTuple):
    """A call that needed an image's pixels early, where it was made, and what to write instead."""

    call: str
    file: str
    line: int
    advice: str


@dataclass
class LazyCounts:
    """What became of the image files whose pixels the user's code asked for."""

    opened: int = 0
    by_pillow: int = 0  # Pillow decoded these. Later calls on them may still be recorded.
    forced: Counter[Forced] = field(default_factory=Counter)
    declined: list[str] = field(
        default_factory=list
    )  # why Pillow got files from `LazyImages.image`
    turned_off: str = ""  # why lazy images are off, if they are
    # The calls of cv2.imread and cv2.imdecode, by whether the core decoded the file.
    opencv_calls: Counter[bool] = field(default_factory=Counter)

    @property
    def stayed_lazy(self) -> int:
        return max(0, self.opened - self.by_pillow - self.forced.total())

    def __add__(self, other: "LazyCounts") -> "LazyCounts":
        return LazyCounts(
            self.opened + other.opened,
            self.by_pillow + other.by_pillow,
            self.forced + other.forced,
            self.declined + other.declined,
            self.turned_off or other.turned_off,
            self.opencv_calls + other.opencv_calls,
        )


class WorkerState:
    """One worker's settings, counts and progress with the run-time check."""

    def __init__(
        self,
        context: RenderContext,
        cache_key: Callable[[bytes], CacheKey | None] | None,
        read_file: Callable[[IO[bytes]], bytes] | None,
    ) -> None:
        self.read_file = read_file or _read_whole
        self.context = context
        self.cache_key = cache_key or (lambda file: None)
        self.allocate: Allocator | None = None
        self.counts = LazyCounts()
        self.turned_off = ""
        # The images that may still be lazy: those made since `settle_older`, and those from before.
        self.images: list[weakref.ref[Image.Image]] = []
        self.older_images: list[weakref.ref[Image.Image]] = []
        self.bytes_taken = 0  # of the files and the copies of pixels that `images` start from
        self.left_to_pillow: Callable[[], Image.Image | None] = lambda: None  # the last such file
        self.results_to_check = 4
        self.checked_kinds: set[str] = set()
        self.shortcuts: dict[type, Any] = {}  # those that have passed their checks, or else None
        self.shortcut_checks: dict[type, int] = {}  # how many remain for each class of transform
        self.draws: Any = None  # a `transforms.Draws`, once one is needed
        self.uses_images = False
        self.warnings_raise = False
        # These two predict from the last files what the code will do with the next. A wrong
        # prediction costs only time.
        self.opened_since_load = 0
        self.last_file_was_shared = False

    def turn_off(self, difference: str) -> None:
        """Leaves all further work to Pillow, because the run-time check has failed."""
        self.turned_off = f"{difference} did not give the installed library's own result"
        thread.lazy = thread.renders_for = None
        warnings.warn(
            f"stoker has turned lazy images off, because {self.turned_off}. The library's result "
            "was used, and loading continues at its speed. Please report this, with the versions "
            "of Pillow, torch and torchvision.",
            RuntimeWarning,
            stacklevel=2,
        )

    def count_forced(self, call: str | None = None) -> None:
        """Counts an image whose pixels the running call needs. By default the stack names it."""
        frame: FrameType | None = sys._getframe(1)
        found = "Image.im"
        while frame is not None:
            module = frame.f_globals.get("__name__", "")
            package = module.partition(".")[0]
            if package not in _LIBRARIES:
                break
            if package == "PIL" and not frame.f_code.co_name.startswith("_"):
                found = f"{module.rpartition('.')[2]}.{frame.f_code.co_name}"
            elif frame.f_code.co_name == "__getstate__":
                found = "pickle"
            frame = frame.f_back
        call = call or found
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        self.counts.forced[Forced(call, file, line, _ADVICE.get(call, _GENERAL_ADVICE))] += 1


def _read_whole(file: IO[bytes]) -> bytes:
    if type(file) is io.BufferedReader and type(file.raw) is io.FileIO:
        # This takes fewer system calls than `read`, and one copy less.
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size
        if size and len(data := os.pread(descriptor, size, 0)) == size:
            return data
    file.seek(0)
    return file.read()


_LIBRARIES = {"stoker", "PIL", "torch", "torchvision", "timm", "numpy", "copy", "contextlib"}
_GENERAL_ADVICE = "crop and resize before this call, so that it needs fewer pixels"
_ADVICE = {
    "numpy.array": "crop, resize and flip the PIL image first, and convert it to an array last",
    "Image.thumbnail": "use resize() or ImageOps.contain(), whose pixels differ slightly",
    "Image.resize": "leave out reducing_gap, and use a filter from NEAREST to LANCZOS",
    "Image.reduce": "use resize() with Image.BOX, whose pixels can differ slightly",
    "Image.convert": 'convert only to "RGB" or "L"',
    "Image.filter": "use ImageFilter.GaussianBlur with one radius, or filter after resizing",
    "Image.paste": "to add a border, use ImageOps.expand() or ImageOps.pad()",
    "ImageOps.exif_transpose": "use the image that it returns, and leave out in_place",
}


class _Thread(threading.local):
    lazy: WorkerState | None = None  # Calls are recorded for this worker. With None, none are.
    renders_for: WorkerState | None = None  # This thread may use this worker's render context.


thread = _Thread()
os.register_at_fork(after_in_child=lambda: vars(thread).clear())


class Unrecorded:
    """A block in which the calling thread gets Pillow's and torchvision's own behaviour."""

    def __enter__(self) -> None:
        self._outer, thread.lazy = thread.lazy, None

    def __exit__(self, *exception: object) -> None:
        thread.lazy = self._outer
