"""The calls of Pillow that are recorded.

Each function has the signature of the call that it records. It returns None unless it is sure of
the result, and Pillow's own code then runs. That includes every call that Pillow would refuse, so
errors are always Pillow's own.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageEnhance, ImageFilter, ImageOps

from stoker._codecs.pillow import RESAMPLING
from stoker._transforms.lazy.image import ALL_MODES, fits, image_of, node_of, note_taken, result_of
from stoker._transforms.lazy.recipe import CHANNELS, PLAIN_MODES, Node
from stoker._transforms.lazy.state import thread
from stoker._transforms.native import BLACK_BORDER, Op, ops, params

Result = Image.Image | None

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_RESIZE_KINDS = {number: f"{name} resize" for number, name in _FILTERS.items()}
_WARP_FILTERS = (0, 2, 3)
_REFERENCES = {mode: params.Reference("v1", False, mode == "L") for mode in PLAIN_MODES}
_INTEGERS = (int, np.integer)
_NUMBERS = (int, float, np.integer, np.floating)
_SEQUENCES = (tuple, list)

# Replaying goes through the class, whose hooks are inert meanwhile.
_Image = Image.Image


def is_number(value: Any, limit: float = 1e6) -> bool:
    return isinstance(value, _NUMBERS) and -limit < float(value) < limit


def _size(size: Any) -> tuple[int, int] | None:
    if not isinstance(size, _SEQUENCES) or len(size) != 2:
        return None
    width, height = size
    if isinstance(width, _INTEGERS) and isinstance(height, _INTEGERS):
        size = int(width), int(height)
        return size if fits(*size) else None
    return None


def derive(
    parent: Node,
    info_from: Result,
    kind: str,
    op: Op | None,
    replay: tuple[Any, ...],
    size: tuple[int, int] | None = None,
    mode: str | None = None,
) -> Image.Image:
    """Returns the lazy result of one more call, which `Node` describes."""
    node = Node(parent.lazy, parent.mode, parent.size, parent.file, parent)
    node.add(kind, op, replay)
    node.size, node.mode = size or node.size, mode or node.mode
    return image_of(node, info_from)


def adjustment(effect: str, value: float, mode: str) -> Op:
    return ops.Adjust("", None, effect, value, _REFERENCES[mode])


GREY = adjustment("Grayscale", 0, "RGB")


def copy(image: Image.Image) -> Result:
    node = node_of(image, modes=ALL_MODES)
    return None if node is None else image_of(node, image)


def convert(
    image: Image.Image,
    mode: Any = None,
    matrix: Any = None,
    dither: Any = None,
    palette: Any = 0,
    colors: Any = 256,
) -> Result:
    if matrix is not None or dither is not None or mode not in (None, "RGB", "L"):
        return None
    node = node_of(image, modes=("RGBA", "LA", *CHANNELS) if mode else PLAIN_MODES)
    if node is None:
        return None
    if node.mode == "P":
        node = _in_colour(node)
    elif node.mode not in PLAIN_MODES:
        assert node.file is not None
        node = Node.of_file(node.lazy, node.file, node.file.mode)
    if mode is None or mode == node.mode:
        return image_of(node, image)
    op = GREY if mode == "L" else None  # The core widens a grey image when it has to.
    return derive(node, image, f"convert to {mode}", op, (_Image.convert, mode), mode=mode)


def _in_colour(indices: Node) -> Node:
    colours = indices.palette.ljust(768, b"\0")  # Pillow shows any further index as black.
    op = ops.PointTable(colours[::3] + colours[1::3] + colours[2::3])
    node = indices.child()
    node.add("convert from P", op, (_Image.convert, "RGB"))
    node.mode = "RGB"
    return node


def crop(image: Image.Image, box: Any = None) -> Result:
    if box is None:
        return copy(image)
    if not isinstance(box, _SEQUENCES) or len(box) != 4:
        return None
    left, top, right, bottom = box
    if not type(left) is type(top) is type(right) is type(bottom) is int:
        if not all(map(is_number, box)):
            return None
        left, top, right, bottom = (int(round(value)) for value in box)  # noqa: RUF046
    width, height = right - left, bottom - top
    limit = Image.MAX_IMAGE_PIXELS
    if (
        not fits(width, height)
        or abs(left) + abs(top) > 1e6
        or (limit is not None and width * height > limit)
    ):
        return None
    node = node_of(image, modes=CHANNELS)
    if node is None:
        return None
    add_crop(node := node.child(), left, top, width, height)
    return image_of(node, image)


def add_crop(node: Node, left: int, top: int, width: int, height: int) -> None:
    if not node.ops:
        node.window = width * height
    op = ops.Crop(top, left, (height, width), BLACK_BORDER)
    node.add("crop", op, (_Image.crop, (left, top, left + width, top + height)))
    node.size = width, height


def resize(
    image: Image.Image, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Result:
    resample = 3 if resample is None else resample
    size = _size(size)
    if size is None or not isinstance(resample, int) or resample not in _FILTERS:
        return None
    if reducing_gap is not None:
        # It changes nothing unless the image is to shrink by twice that much.
        shrinking = max(image.width / size[0], image.height / size[1])
        if not is_number(reducing_gap) or reducing_gap < 1 or shrinking / reducing_gap > 1.999:
            return None
    if box is not None and not (type(box) is tuple and box == (0, 0, *image.size)):
        return _resize_box(image, size, resample, box)
    if size == image.size:
        return copy(image)
    node = node_of(image, or_snapshot=True, modes=CHANNELS)
    if node is None:
        return None
    add_resize(node := node.child(), size, 0 if node.mode == "P" else resample)
    return image_of(node, image)


def _resize_box(image: Image.Image, size: tuple[int, int], resample: int, box: Any) -> Result:
    if not isinstance(box, _SEQUENCES) or len(box) != 4 or not all(map(is_number, box)):
        return None
    left, top, right, bottom = edges = np.array(box, np.float32).tolist()  # as Pillow holds them
    if not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
        return None
    node = node_of(image, or_snapshot=resample != 0)
    if node is None:
        return None
    op = ops.ResizeBox((size[1], size[0]), edges, _FILTERS[resample], RESAMPLING)
    replay = _Image.resize, size, resample, list(box)
    return derive(node, image, f"{_RESIZE_KINDS[resample]} of a box", op, replay, size)


def add_resize(node: Node, size: tuple[int, int], resample: int) -> None:
    if size != node.size:
        op = ops.Resize((size[1], size[0]), _FILTERS[resample], RESAMPLING)
        node.add(_RESIZE_KINDS[resample], op, (_Image.resize, size, resample))
        node.size = size


# The arguments of `Node.add` for each method.
TRANSPOSITIONS = [
    (method.name, ops.Transpose(int(method)), (_Image.transpose, method))
    for method in sorted(Image.Transpose)
]


def transpose(image: Image.Image, method: Any) -> Result:
    is_known = isinstance(method, int) and 0 <= method <= 6
    node = node_of(image, modes=CHANNELS) if is_known else None
    if node is None:
        return None
    size = node.size if method in (0, 1, 3) else node.size[::-1]
    kind, op, replay = TRANSPOSITIONS[method]
    return derive(node, image, kind, op, replay, size)


def _colour(fill: Any, mode: str) -> tuple[int, ...] | None:
    """Returns the three levels that `Image.new` fills with, or None for an unusual colour."""
    if mode not in PLAIN_MODES:
        return None
    if isinstance(fill, str):
        try:
            fill = ImageColor.getcolor(fill, mode)
        except ValueError:
            return None
    if type(fill) is int and 0 <= fill <= 255:
        return (fill, fill, fill) if mode == "L" else (fill, 0, 0)
    if type(fill) is not tuple or len(fill) != CHANNELS[mode]:
        return None
    if not all(type(level) is int and 0 <= level <= 255 for level in fill):
        return None
    return fill * 3 if mode == "L" else fill


def transform(
    image: Image.Image,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = 0,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Result:
    """Records an affine transform. `rotate` works out its matrix and then comes here."""
    if not isinstance(method, int) or method != Image.Transform.AFFINE or type(size) is not tuple:
        return None
    if not isinstance(data, _SEQUENCES) or len(data) != 6 or not all(map(is_number, data)):
        return None
    size, colour = _size(size), _colour(0 if fillcolor is None else fillcolor, image.mode)
    if not size or not colour or not isinstance(resample, int) or resample not in _WARP_FILTERS:
        return None
    # Pillow copies `info` before it loads the image, and loading some formats adds to it.
    info = image.info.copy() if "png" in vars(image) else None
    node = node_of(image, or_snapshot=resample != 0 and vars(image).get("_im") is not None)
    if node is None:
        return None
    matrix, name = tuple(map(float, data)), _FILTERS[resample]
    op = ops.Affine(matrix, (size[1], size[0]), name, colour)
    replay = _Image.transform, size, method, matrix, resample, 1, fillcolor
    result = derive(node, image, f"{name} affine transform", op, replay, size)
    if info is not None:
        result.info = info
    return result


def point(image: Image.Image, lut: Any, mode: Any = None) -> Result:
    node = node_of(image) if mode is None else None
    if node is None or isinstance(lut, Image.ImagePointHandler):
        return None
    if callable(lut):
        # The function may draw random numbers, so it must be called no more often than by Pillow.
        return image.point([lut(level) for level in range(256)] * CHANNELS[node.mode])
    if not isinstance(lut, _SEQUENCES) or len(lut) != 256 * CHANNELS[node.mode]:
        return None
    try:
        table = bytes(lut)
    except (TypeError, ValueError):
        if not all(map(is_number, lut)):
            return None
        table = bytes(min(max(round(level), 0), 255) for level in lut)
    return derive(node, image, "point", ops.PointTable(table), (_Image.point, tuple(lut)))


def gaussian_filter(image: Image.Image, filter: Any) -> Result:
    if type(filter) is not ImageFilter.GaussianBlur:
        return None
    radius = filter.radius
    if not isinstance(radius, (int, float)) or not 0 < radius < 1000:
        return None
    node = node_of(image, or_snapshot=True)
    if node is None:
        return None
    op = adjustment("GaussianBlur", radius, node.mode)
    return derive(node, image, "GaussianBlur", op, (_blur, radius))


def _blur(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def fromarray(obj: Any, mode: Any = None) -> Result:
    # The image of a two-dimensional array shares its memory, so only RGB can be recorded.
    if type(obj) is not np.ndarray or obj.dtype != np.uint8 or obj.shape[2:] != (3,):
        return None
    if mode is not None or thread.lazy is None or not fits(obj.shape[1], obj.shape[0]):
        return None
    note_taken(thread.lazy, obj.nbytes)
    return image_of(Node.of_array(thread.lazy, obj.copy()))


# ImageEnhance

ENHANCERS = ("Brightness", "Contrast", "Color", "Sharpness")
_KEEP_INFO = ("Color", "Sharpness")


def enhanced(image: Image.Image, name: str, factor: Any) -> Result:
    """Records `ImageEnhance.<name>(image).enhance(factor)`."""
    node = node_of(image, or_snapshot=True) if is_number(factor, 1000) else None
    if node is None:
        return None
    add_enhancement(node := node.child(), name, float(factor))
    return result_of(node, image)


def add_enhancement(node: Node, name: str, factor: float) -> None:
    op = ops.Adjust("", None, name, factor, _REFERENCES[node.mode])
    node.add(name, op, (_enhance, name, factor))
    if name not in _KEEP_INFO:
        node.keeps_info = False


def _enhance(image: Image.Image, name: str, factor: float) -> Image.Image:
    result: Image.Image = getattr(ImageEnhance, name)(image).enhance(factor)
    return result


def enhancer_init(name: str, original: Callable[..., None]) -> Callable[..., None]:
    """Returns an enhancer's `__init__` that makes its `degenerate`, the image at 0, lazy too."""

    def init(self: Any, image: Any) -> None:
        is_own_degenerate = name == "Color" and getattr(image, "mode", None) == "L"
        degenerate = None if is_own_degenerate else enhanced(image, name, 0)
        if degenerate is None:
            return original(self, image)
        self.image, self.degenerate = image, degenerate
        if name == "Color":
            self.intermediate_mode = "L"

    return init


def blend(im1: Any, im2: Any, alpha: Any) -> Result:
    """Records the blend with which an enhancer goes from its `degenerate` towards its image."""
    base = node_of(im1) if is_number(alpha, 1000) else None
    if base is None or base.parent is None or base.replays != [(_enhance, base.kinds[0], 0)]:
        return None
    source = base.parent
    node = node_of(im2, or_snapshot=source.parent is None and source.file is None)
    if node is not source and (node is None or not _is_same_snapshot(node, source)):
        return None
    add_enhancement(result := source.child(), base.kinds[0], float(alpha))
    return image_of(result, im1)


def _is_same_snapshot(one: Node, other: Node) -> bool:
    if one.parent or other.parent or one.pixels is None or other.pixels is None:
        return False
    if one.file or other.file:
        return False
    return np.array_equal(_with_padding(one.pixels), _with_padding(other.pixels))


def _with_padding(pixels: np.ndarray) -> np.ndarray:
    """Returns the whole buffer of an RGB snapshot, which compares faster, or else the pixels."""
    base = pixels.base
    return base if isinstance(base, np.ndarray) and base.shape == (*pixels.shape[:2], 4) else pixels


# ImageOps. Those that are not here only call methods that are recorded.


@lru_cache(1024)
def _fixed_adjustment(effect: str, value: float) -> Op:
    return adjustment(effect, value, "RGB")


def solarize(image: Image.Image, threshold: Any = 128) -> Result:
    node = node_of(image) if isinstance(threshold, (int, float)) and is_number(threshold) else None
    if node is None:
        return None
    add_solarize(node := node.child(), threshold)
    return image_of(node, image)


def add_solarize(node: Node, threshold: float) -> None:
    node.add("solarize", _fixed_adjustment("Solarize", threshold), (ImageOps.solarize, threshold))


def posterize(image: Image.Image, bits: Any) -> Result:
    node = node_of(image) if type(bits) is int and 1 <= bits <= 8 else None
    if node is None:
        return None
    op = _fixed_adjustment("Posterize", bits)
    return derive(node, image, "posterize", op, (ImageOps.posterize, bits))


def invert(image: Image.Image) -> Result:
    node, op = node_of(image), _fixed_adjustment("Invert", 0)
    return None if node is None else derive(node, image, "invert", op, (ImageOps.invert,))


def autocontrast(image: Image.Image, cutoff: Any = 0) -> Result:
    if cutoff:
        return None
    node, op = node_of(image, or_snapshot=True), _fixed_adjustment("AutoContrast", 0)
    return (
        None if node is None else derive(node, image, "autocontrast", op, (ImageOps.autocontrast,))
    )


def equalize(image: Image.Image) -> Result:
    node, op = node_of(image, or_snapshot=True), _fixed_adjustment("Equalize", 0)
    return None if node is None else derive(node, image, "equalize", op, (ImageOps.equalize,))


def margins_of(border: Any) -> tuple[int, ...] | None:
    """Returns the left, top, right and bottom of a border, if none is negative."""
    sides = border if isinstance(border, tuple) else (border,) * 4
    if len(sides) in (2, 4) and all(isinstance(n, _INTEGERS) and n >= 0 for n in sides):
        return tuple(map(int, sides)) * (4 // len(sides))
    return None


def add_padding(node: Node, margins: tuple[int, ...], border: Any, replay: tuple[Any, ...]) -> None:
    left, top, right, bottom = margins
    node.add(f"{border.mode} padding", ops.Pad(margins, border), replay)
    node.size = node.size[0] + left + right, node.size[1] + top + bottom
    node.keeps_info = False


def padded(image: Any, margins: tuple[int, ...], border: Any, replay: tuple[Any, ...]) -> Result:
    left, top, right, bottom = margins
    is_small = fits(image.width + left + right, image.height + top + bottom)
    node = node_of(image) if is_small else None
    if node is None:
        return None
    add_padding(node := node.child(), margins, border, replay)
    return image_of(node)


def expand(image: Image.Image, border: Any = 0, fill: Any = 0) -> Result:
    margins, colour = margins_of(border), _colour(fill, getattr(image, "mode", ""))
    if margins is None or colour is None:
        return None
    replay = ImageOps.expand, margins, fill
    return padded(image, margins, params.Border("constant", colour), replay)


def pad(
    image: Image.Image, size: Any, method: Any = 3, color: Any = None, centering: Any = (0.5, 0.5)
) -> Result:
    if type(size) is not tuple or _size(size) is None or node_of(image) is None:
        return None
    resized = ImageOps.contain(image, size, method)
    if resized.size == size:
        return resized
    across, down = size[0] - resized.width, size[1] - resized.height
    left = round(across * max(0, min(centering[0], 1)))
    top = round(down * max(0, min(centering[1], 1)))
    return expand(resized, (left, top, across - left, down - top), 0 if color is None else color)
