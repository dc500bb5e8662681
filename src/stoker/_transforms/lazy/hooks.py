"""Every attribute of another library that lazy images replace.

The hooks are in place only while some thread is inside a `LazyImages` block. On any other thread
each one calls the original, except that it can still make the pixels of a lazy image.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any

from PIL import Image, ImageEnhance, ImageFile, ImageOps, JpegImagePlugin

from stoker._transforms.lazy import (
    albumentations,
    image,
    opencv,
    pillow,
    tensors,
    torchvision,
    transforms,
)
from stoker._transforms.lazy.state import WorkerState, thread

_ABSENT: Any = object()
Function = Callable[..., Any]


class Hook:
    """A replacement for an attribute of a class or a module, or for an item of a dictionary."""

    def __init__(self, owner: Any, name: Any, replacement: Any) -> None:
        self.name, self.replacement = name, replacement
        is_dict = isinstance(owner, dict)
        self._values = owner if is_dict else vars(owner)
        self._set = owner.__setitem__ if is_dict else partial(setattr, owner)
        self._delete = partial(delattr, owner)
        self._original = self._values.get(name, _ABSENT)

    def install(self) -> None:
        # What someone else has put there in the meantime stays. That costs only speed.
        if self._values.get(self.name, _ABSENT) is self._original:
            self._set(self.name, self.replacement)

    def remove(self) -> None:
        if self._values.get(self.name) is not self.replacement:
            return
        if self._original is _ABSENT:
            self._delete(self.name)
        else:
            self._set(self.name, self._original)


def _or_original(record: Function, original: Function) -> Function:
    """Returns a function that tries `record`, and calls `original` if that gives None."""

    def replacement(*arguments: Any, **named: Any) -> Any:
        if thread.lazy is not None:
            try:
                result = record(*arguments, **named)
            except TypeError as error:
                # With no frame below this one, the arguments did not fit `record`'s signature.
                if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                    raise
            else:
                if result is not None:
                    return result
        return original(*arguments, **named)

    return _named_as(replacement, original)


def _named_as(replacement: Function, original: Function) -> Function:
    update_wrapper(replacement, original)
    vars(replacement)["__prepare_scriptable__"] = lambda: original  # for torch.jit.script
    return replacement


def _library_function(owner: Any, name: Any) -> Function | None:
    """Returns what is there, unless it is missing or the program has replaced it with its own."""
    function: Function | None = (owner if isinstance(owner, dict) else vars(owner)).get(name)
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return function if module.startswith(("PIL.", "torchvision.", "albumentations.")) else None


def _recording(
    owner: Any, name: Any, record: Function, *, takes_original: bool = False
) -> Iterator[Hook]:
    if (original := _library_function(owner, name)) is not None:
        record = partial(record, original) if takes_original else record
        yield Hook(owner, name, _or_original(record, original))


def _first_hooks() -> Iterator[Hook]:
    """Yields the hooks that notice the first image. Code that makes none pays for no others."""
    original_init = Image.Image.__init__

    def init(self: Image.Image) -> None:
        _installed.notice_image()
        original_init(self)

    def open_jpeg(fp: Any, filename: Any = None) -> Any:
        _installed.notice_image()
        return image.open_jpeg(fp, filename)

    yield Hook(Image.Image, "__init__", _named_as(init, original_init))
    factory, accept = Image.OPEN.get("JPEG", (None, None))
    if factory is JpegImagePlugin.jpeg_factory:
        yield Hook(Image.OPEN, "JPEG", (_or_original(open_jpeg, factory), accept))


def _pillow_hooks() -> Iterator[Hook]:
    yield Hook(Image.Image, "__getattr__", image.missing_attribute)
    yield from _recording(Image.Image, "load", image.load)
    yield from _recording(ImageFile.ImageFile, "load", image.load_file)
    yield from _recording(Image.Image, "getexif", image.getexif)
    as_array = vars(Image.Image)["__array_interface__"].fget
    yield Hook(
        Image.Image, "__array_interface__", property(_or_original(image.array_interface, as_array))
    )
    for name in ("copy", "convert", "crop", "resize", "transpose", "transform", "point"):
        yield from _recording(Image.Image, name, getattr(pillow, name))
    yield from _recording(Image.Image, "__copy__", pillow.copy)
    yield from _recording(Image.Image, "filter", pillow.gaussian_filter)
    yield from _recording(Image, "fromarray", pillow.fromarray)
    yield from _recording(Image, "blend", pillow.blend)
    for name in ("solarize", "posterize", "invert", "autocontrast", "equalize", "expand", "pad"):
        yield from _recording(ImageOps, name, getattr(pillow, name))
    for name in pillow.ENHANCERS:
        cls = getattr(ImageEnhance, name)
        if (original := _library_function(cls, "__init__")) is not None:
            yield Hook(cls, "__init__", _named_as(pillow.enhancer_init(name, original), original))


# v2 has registered these functions of v1 themselves, so v1's hooks do not reach its calls.
_ON_PIL = ("adjust_contrast", "adjust_saturation", "adjust_sharpness", "adjust_hue", "pad")


def _container(cls: Any, name: str, is_random: bool) -> Iterator[Hook]:
    """Yields the hook of a Compose or a RandomApply, whose result may be anything, even None."""
    original = _library_function(cls, name)
    if original is None:
        return

    def call(self: Any, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == 1 and not named and (run := transforms.start(inputs[0])) is not None:
            applies = transforms.checked_decision(original, self, run) if is_random else True
            if applies is not None and run.apply(self.transforms if applies else ()):
                return run.result()
        return original(self, *inputs, **named)

    yield Hook(cls, name, _named_as(call, original))


def _v1_hooks() -> Iterator[Hook]:
    from torchvision import transforms as v1
    from torchvision.transforms import _functional_pil as on_pil
    from torchvision.transforms import _functional_tensor as on_tensor

    for name in (*_ON_PIL, "adjust_brightness", "to_grayscale"):
        yield from _recording(on_pil, name, getattr(torchvision, name))
    yield from _recording(v1.functional, "gaussian_blur", partial(torchvision.gaussian_blur, "v1"))
    for name in ("to_tensor", "pil_to_tensor"):
        yield from _recording(v1.functional, name, tensors.to_tensor, takes_original=True)
    yield from _recording(on_tensor, "normalize", tensors.normalize, takes_original=True)
    yield from _container(v1.Compose, "__call__", is_random=False)
    yield from _container(v1.RandomApply, "forward", is_random=True)
    for name in transforms.NAMES:
        yield from _recording(getattr(v1, name), "forward", transforms.forward, takes_original=True)


def _v2_hooks() -> Iterator[Hook]:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2
    from torchvision.transforms.v2 import functional

    def kernels(name: str) -> Any:
        return functional._utils._KERNEL_REGISTRY[getattr(functional, name)]

    for name in _ON_PIL:
        yield from _recording(kernels(name), Image.Image, getattr(torchvision, name))
    blur = partial(torchvision.gaussian_blur, "v2")
    yield from _recording(kernels("gaussian_blur"), Image.Image, blur)
    yield from _recording(
        kernels("normalize"), torch.Tensor, tensors.normalize, takes_original=True
    )
    yield from _recording(
        kernels("normalize"), tv_tensors.Image, tensors.normalize_subclass, takes_original=True
    )
    for module in (functional, functional._type_conversion):
        yield from _recording(module, "pil_to_tensor", tensors.to_tensor, takes_original=True)
    yield from _container(v2.Compose, "forward", is_random=False)
    yield from _container(v2.RandomApply, "forward", is_random=True)
    for cls in (v2.Transform, v2._transform._RandomApplyTransform):
        yield from _recording(cls, "forward", transforms.forward, takes_original=True)


def _opencv_hooks() -> Iterator[Hook]:
    cv2 = sys.modules["cv2"]
    for name, replacement in opencv.replacements(cv2).items():
        yield Hook(cv2, name, replacement)


def _albumentations_hooks() -> Iterator[Hook]:
    compose = sys.modules["albumentations"].Compose
    yield from _recording(compose, "__call__", albumentations.call_compose, takes_original=True)


Group = Callable[[], Iterator[Hook]]

# The module that must have been imported for each group of hooks, and whether it waits for the
# first PIL image. stoker imports none of these libraries for the sake of hooks.
_GROUPS: list[tuple[str, bool, Group]] = [
    ("PIL", False, _first_hooks),
    ("PIL", True, _pillow_hooks),
    ("torchvision.transforms", True, _v1_hooks),
    ("torchvision.transforms.v2", True, _v2_hooks),
    ("cv2", False, _opencv_hooks),
    ("albumentations", False, _albumentations_hooks),
]


class _Installed:
    """The hooks that are in place, and the number of blocks that need them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._made: dict[Group, list[Hook]] = {}
        self._in_place: set[Group] = set()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # Other threads' blocks never end in the child. Their hooks stay, for their images' sake.
        self._lock = threading.RLock()

    def acquire(self, lazy: WorkerState) -> None:
        with self._lock:
            self._users += 1
            self._install(lazy.uses_images)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._in_place and not self._users:
                for hook in self._made[self._in_place.pop()]:
                    hook.remove()

    def notice_image(self) -> None:
        """Puts the remaining hooks in when the calling thread's worker meets its first image."""
        lazy = thread.lazy
        if lazy is not None and not lazy.uses_images:
            lazy.uses_images = True
            with self._lock:
                self._install(True)

    def _install(self, uses_images: bool) -> None:
        for module, needs_image, group in _GROUPS:
            if group in self._in_place or (needs_image and not uses_images):
                continue
            if group not in self._made:
                if not _is_imported(module):
                    continue
                self._made[group] = _make(group)
            self._in_place.add(group)
            for hook in self._made[group]:
                hook.install()


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _make(group: Group) -> list[Hook]:
    try:
        return list(group())
    except (AttributeError, ImportError, KeyError):  # This release is laid out differently.
        return []


_installed = _Installed()
acquire = _installed.acquire
release = _installed.release
notice_image = _installed.notice_image
