"""Every function and attribute of another library that lazy images replace.

The hooks are in place only while some thread is inside a `LazyImages` block. On any other thread
each one calls the original, except that it can still make the pixels of a lazy image.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial, update_wrapper
from inspect import Parameter, Signature, signature
from types import CodeType, FunctionType
from typing import Any

import torch
from PIL import Image, ImageEnhance, ImageFile, ImageOps, JpegImagePlugin
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from stoker._transforms.lazy import (
    albumentations,
    deferred,
    image,
    opencv,
    pillow,
    tensors,
    torchvision,
    transforms,
)
from stoker._transforms.lazy.state import thread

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


_targets: list[Function] = []


def _code_that_calls(target: Function, function: Any) -> CodeType:
    """Returns code for `function` that passes on its arguments, by position where it can.

    `torch.compile` remembers a function's parameters, and refuses a function among its constants.
    So the code has the same parameters, and finds its target through this module.
    """
    bare = [Parameter(each.name, each.kind) for each in signature(function).parameters.values()]
    passed = (f"{each}={each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in bare)
    call = f"{__name__}._targets[{len(_targets)}]({', '.join(passed)})"
    _targets.append(target)
    own, made = function.__code__, dict[str, FunctionType]()
    exec(f"def hook{Signature(bare)}: import stoker; return {call}", made)
    return made["hook"].__code__.replace(
        co_name=own.co_name, co_filename=own.co_filename, co_firstlineno=own.co_firstlineno
    )


def _is_compiled() -> bool:
    """Returns whether the caller runs under `torch.compile`, which cannot follow a replacement."""
    return torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None


def _never_compiled(function: Function) -> Function:
    def call(*arguments: Any) -> Any:
        return (torch.compiler.disable(function) if _is_compiled() else function)(*arguments)

    return call


class CodeHook:
    """Makes a function call a replacement, by giving it other code.

    The function stays the same object. So `pickle` still finds it under its name, and the hook
    reaches every reference to it, such as one from `from module import function`.
    """

    def __init__(
        self, values: Mapping[str, Any], name: str, make_replacement: Callable[[Function], Function]
    ) -> None:
        function = self._function = values[name]
        self._code = function.__code__
        original = FunctionType(self._code, function.__globals__, argdefs=function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        del update_wrapper(original, function).__wrapped__
        replacement = make_replacement(original)
        optional = function.__defaults__ or ()
        defaults = (_ABSENT,) * (self._code.co_argcount - len(optional)) + optional

        def target(*arguments: Any, **named: Any) -> Any:
            # If the program has wrapped the function, a replay would run its wrapper again.
            if _is_compiled() or values.get(name) is not function:
                return original(*arguments, **named)
            # A replacement need not know the last options, unless they are used.
            if (count := len(arguments)) == len(defaults):
                while count and arguments[count - 1] is defaults[count - 1]:
                    count -= 1
            return replacement(*arguments[:count], **named)

        self._new_code = _code_that_calls(target, function)
        # With these, `inspect` and `torch.jit.script` see the original.
        self._attributes = {"__wrapped__": original, "__prepare_scriptable__": lambda: original}

    def install(self) -> None:
        if self._function.__code__ is self._code:
            vars(self._function).update(self._attributes)
            self._function.__code__ = self._new_code

    def remove(self) -> None:
        if self._function.__code__ is self._new_code:
            self._function.__code__ = self._code
            for name in self._attributes:
                vars(self._function).pop(name, None)


Hooks = Iterator[Hook | CodeHook]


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
    function: Function | None = vars(owner).get(name)
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return function if module.startswith(("PIL.", "torchvision.", "albumentations.")) else None


def _replacing(owner: Any, name: Any, make_replacement: Callable[[Function], Function]) -> Hooks:
    function: Any = _library_function(owner, name)
    if function is None:
        return
    if function.__closure__ or vars(function).get("__wrapped__"):
        yield Hook(owner, name, _named_as(make_replacement(function), function))
    else:
        yield CodeHook(vars(owner), name, make_replacement)


def _recording(owner: Any, name: Any, record: Function, *, takes_original: bool = False) -> Hooks:
    def make_replacement(original: Function) -> Function:
        return _or_original(partial(record, original) if takes_original else record, original)

    return _replacing(owner, name, make_replacement)


def _first_hooks() -> Hooks:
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


def _pillow_hooks() -> Hooks:
    yield Hook(Image.Image, "__getattr__", _never_compiled(image.missing_attribute))
    yield from _recording(Image.Image, "load", image.load)
    yield from _recording(ImageFile.ImageFile, "load", image.load_file)
    yield from _recording(Image.Image, "getexif", image.getexif)
    as_array = vars(Image.Image)["__array_interface__"].fget
    as_array = _or_original(_never_compiled(image.array_interface), as_array)
    yield Hook(Image.Image, "__array_interface__", property(as_array))
    for name in ("copy", "convert", "crop", "resize", "transpose", "transform", "point"):
        yield from _recording(Image.Image, name, getattr(pillow, name))
    yield from _recording(Image.Image, "filter", pillow.gaussian_filter)
    yield from _recording(Image, "fromarray", pillow.fromarray)
    yield from _recording(Image, "blend", pillow.blend)
    for name in ("solarize", "posterize", "invert", "autocontrast", "equalize", "expand", "pad"):
        yield from _recording(ImageOps, name, getattr(pillow, name))
    for name in pillow.ENHANCERS:
        make_init = partial(pillow.enhancer_init, name)
        yield from _replacing(getattr(ImageEnhance, name), "__init__", make_init)


def _container(original: Function, is_random: bool) -> Function:
    """Returns the call of a Compose or a RandomApply, whose result may be anything, even None."""

    def call(self: Any, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == 1 and not named and (run := transforms.start(inputs[0])) is not None:
            applies = transforms.checked_decision(original, self, run) if is_random else True
            if applies is not None and run.apply(self.transforms if applies else ()):
                return run.result()
        if inputs and not named and deferred.can_run(self):
            return deferred.run(self.transforms, inputs)
        return original(self, *inputs, **named)

    return call


_compose = partial(_container, is_random=False)
_random_apply = partial(_container, is_random=True)


def _v1_hooks() -> Hooks:
    from torchvision import transforms as v1
    from torchvision.transforms import _functional_pil as on_pil
    from torchvision.transforms import _functional_tensor as on_tensor

    # v2 calls many of these too.
    adjustments = ("brightness", "contrast", "saturation", "sharpness", "hue")
    for name in (*(f"adjust_{each}" for each in adjustments), "pad", "to_grayscale"):
        yield from _recording(on_pil, name, getattr(torchvision, name))
    yield from _recording(v1.functional, "gaussian_blur", partial(torchvision.gaussian_blur, "v1"))
    for name in ("to_tensor", "pil_to_tensor"):
        yield from _recording(v1.functional, name, tensors.to_tensor, takes_original=True)
    yield from _recording(on_tensor, "normalize", tensors.normalize, takes_original=True)
    yield from _recording(on_tensor, "convert_image_dtype", deferred.cast, takes_original=True)
    yield from _replacing(v1.Compose, "__call__", _compose)
    yield from _replacing(v1.RandomApply, "forward", _random_apply)
    for name in transforms.NAMES:
        yield from _recording(getattr(v1, name), "forward", transforms.forward, takes_original=True)


def _v2_hooks() -> Hooks:
    from torchvision.transforms import v2
    from torchvision.transforms.v2 import functional

    blur = partial(torchvision.gaussian_blur, "v2")
    yield from _recording(functional._misc, "_gaussian_blur_image_pil", blur)
    yield from _recording(functional, "normalize_image", tensors.normalize, takes_original=True)
    yield from _recording(functional, "to_dtype_image", deferred.cast, takes_original=True)
    yield from _recording(functional, "resize_mask", deferred.resize_mask, takes_original=True)
    yield from _replacing(v2.Compose, "forward", _compose)
    yield from _replacing(v2.RandomApply, "forward", _random_apply)
    for cls in (v2.Transform, v2._transform._RandomApplyTransform):
        yield from _recording(cls, "forward", transforms.forward, takes_original=True)


def _opencv_hooks() -> Hooks:
    cv2 = sys.modules["cv2"]
    for name, replacement in opencv.replacements(cv2).items():
        yield Hook(cv2, name, replacement)


def _albumentations_hooks() -> Hooks:
    compose = sys.modules["albumentations"].Compose
    yield from _recording(compose, "__call__", albumentations.call_compose, takes_original=True)


Group = Callable[[], Hooks]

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
    """The hooks that are in place, and the blocks that need them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._made: dict[Group, list[Hook | CodeHook]] = {}
        self._in_place: set[Group] = set()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # Other threads' blocks never end in the child. Their hooks stay, for their images' sake.
        self._lock = threading.RLock()

    def acquire(self, user: object, uses_images: bool) -> None:
        """Puts hooks in until `user` is released. Either call may be repeated."""
        with self._lock:
            self._users.add(user)
            self._install(uses_images)

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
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
            for hook in self._made[group]:
                hook.install()
            self._in_place.add(group)  # After an interrupt or a fork, the next call does the rest.


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _make(group: Group) -> list[Hook | CodeHook]:
    try:
        return list(group())
    except (AttributeError, ImportError, KeyError):  # This release is laid out differently.
        return []


_installed = _Installed()
acquire = _installed.acquire
release = _installed.release
notice_image = _installed.notice_image
