"""How a PIL image holds a recipe in place of pixels, and how it becomes an ordinary image again.

A lazy image has the very class that Pillow would have given it. It only lacks some attributes:

- It has `_node` in place of `_im`, Pillow's pixels.
- It may have `_jpeg` in place of `info` and the other attributes that come from a file's headers.

Pillow reaches pixels only through `_im`. So `missing_attribute`, which is the class's `__getattr__`
while the hooks are in, sees every call that has not been recorded. `settle_older` fills in
everything before the hooks come out.
"""

import io
import weakref
from collections.abc import Callable, Container
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from stoker import _core
from stoker._codecs.pillow import skip_png_pixels
from stoker._codecs.settings import pass_on_text_limit
from stoker._transforms.lazy import recipe
from stoker._transforms.lazy.recipe import PLAIN_MODES, File, Node, packed_pixels
from stoker._transforms.lazy.state import Unrecorded, WorkerState, thread
from stoker._transforms.render import RenderedView

# What `Image.__init__` sets. With any other set, this module does not know the installed Pillow.
ATTRIBUTES = {"_im", "_mode", "_size", "palette", "info", "_readonly", "_exif"}
ALL_MODES = {*recipe.CHANNELS, "RGBA", "LA", "I;16"}  # Those that a lazy image can have.
_PNG_INTERLACING = 28  # The byte of the file that says whether it is interlaced.
_MAX_PNG_PIXELS = 1 << 24
_MAX_TRACKED = 1 << 17
_MAX_BYTES_TAKEN = 1 << 27

_copy_info = getattr(Image.Image, "_copy_info", lambda image: image.info.copy())
_new = object.__new__


def image_of(node: Node, info_from: Image.Image | None = None) -> Image.Image:
    """Returns a new lazy image. Its `info` is a copy of another image's, or else empty."""
    image = _new(Image.Image)
    fields: dict[str, Any] = {
        "_mode": node.mode,
        "_size": node.size,
        "palette": None,
        "_readonly": 0,
        "_exif": None,
        "_node": node,
    }
    image.__dict__ = fields
    if node.mode == "P":
        fields["palette"] = vars(info_from)["palette"].copy()
    if info_from is None:
        fields["info"] = {}
    elif "info" in (others := info_from.__dict__):
        fields["info"] = _copy_info(info_from) if others["info"] else {}
    else:
        fields["_jpeg"] = others["_jpeg"]
    node.lazy.images.append(weakref.ref(image))
    return image


def result_of(node: Node, source: Image.Image) -> Image.Image:
    """Returns the lazy image of a node whose calls were made on `source`."""
    return image_of(node, source if node.keeps_info else None)


def node_of(
    image: Any, or_snapshot: bool = False, modes: Container[str] = PLAIN_MODES
) -> Node | None:
    """Returns an image's recipe, or None if calls on it cannot be recorded.

    With `or_snapshot`, an image that has pixels gets a recipe that starts from a copy of them. Ask
    for that only for a call that costs Pillow much more than the copy.
    """
    lazy = thread.lazy
    if lazy is None or not isinstance(image, Image.Image):
        return None
    fields = image.__dict__
    if fields.get("_mode") not in modes or "transparency" in fields.get("info", ()):
        return None
    if "_im" in fields and not load_lazily(image, lazy):
        return _snapshot(image, lazy) if or_snapshot else None
    node: Node | None = fields.get("_node")
    if node is None or node.lazy is not lazy:
        return None
    palette = fields["palette"]  # `putpalette` changes this and the mode, and leaves the pixels.
    if node.mode != fields["_mode"] or (palette.dirty if palette else node.mode == "P"):
        return None
    return node


def _snapshot(image: Image.Image, lazy: WorkerState) -> Node | None:
    if image.mode not in PLAIN_MODES or not type(image).__module__.startswith("PIL."):
        return None
    image.load()
    core, (width, height) = image.im, image.size
    if (core.mode, core.size) != (image.mode, image.size) or core.mode not in PLAIN_MODES:
        return None
    if not fits(width, height) or image.palette or "transparency" in image.info:
        return None
    # Pillow stores an RGB pixel in four bytes. Pasting into the same layout copies whole rows.
    layout = "RGBX" if core.mode == "RGB" else "L"
    pixels = np.empty((height, width, len(layout)), np.uint8)
    note_taken(lazy, pixels.nbytes)
    target = Image.core.map_buffer(pixels, image.size, "raw", 0, (layout, 0, 1))  # type: ignore[attr-defined]
    target.paste(core, (0, 0, width, height))
    return Node.of_array(lazy, pixels[:, :, :3])


def fits(width: int, height: int) -> bool:
    """Returns whether a size is neither empty nor so large that Pillow might refuse it."""
    return 0 < width < 1 << 16 and 0 < height < 1 << 16 and width * height <= 1 << 28


def is_large_png(format: str | None, size: tuple[int, int]) -> bool:
    """The core inflates a whole file at once, and Pillow a little at a time into its image."""
    return format == "PNG" and size[0] * size[1] > _MAX_PNG_PIXELS


def open_jpeg(fp: IO[bytes], filename: str | bytes | None = None) -> JpegImageFile | None:
    """Opens a JPEG file as Pillow's plugin does, but leaves its headers for Pillow to read later.

    Returns None, with the file at its start, if Pillow should open it now.
    """
    lazy = thread.lazy
    assert lazy is not None
    lazy.opened_since_load += 1
    # Code that only looks at headers should not read whole files.
    if lazy.opened_since_load > 3:
        return None
    file = _read(fp, lazy)
    # Pillow warns of malformed EXIF data while it opens a file.
    if file is None or (lazy.warnings_raise and file.opened.has_metadata):
        fp.seek(0)
        return None
    return unloaded_image(file, lazy, fp, filename)


def _read(fp: IO[bytes], lazy: WorkerState) -> File | None:
    try:
        data = lazy.read_file(fp)
    except Exception:  # Pillow's own reading then raises the error, at the call where it would.
        return None
    return accept_file(data, lazy) if type(data) is bytes else None


def accept_file(data: bytes, lazy: WorkerState) -> File | None:
    note_taken(lazy, len(data))
    opened = lazy.context.open_file(data, lazy.cache_key(data))
    return None if opened is None else File(data, opened)


def unloaded_image(
    file: File, lazy: WorkerState, fp: IO[bytes], filename: str | bytes | None
) -> JpegImageFile:
    image = _new(JpegImageFile)
    image.__dict__ = {
        "_im": None,
        "_mode": file.mode,
        "_size": file.size,
        "palette": None,
        "_readonly": 1,
        "fp": fp,
        "filename": "" if filename is None else filename,
        "_exclusive_fp": False,
        "_jpeg": file,
    }
    lazy.images.append(weakref.ref(image))
    return image


def load_lazily(image: Image.Image, lazy: WorkerState, file: File | None = None) -> bool:
    """Does all that `load` does except decode. Returns False unless that is sure to succeed.

    `file` is the image's own, if that has been read already.
    """
    fields = image.__dict__
    fp = fields.get("fp")
    if fields["_im"] is not None or fp is None or getattr(fp, "closed", False):
        return False
    load = _LOADERS.get(type(image))
    if load is None or fields.get("decoderconfig") or lazy.left_to_pillow() is image:
        return False
    if is_large_png(image.format, image.size):
        return False
    if load is _load_png:
        pass_on_text_limit()
    else:
        lazy.opened_since_load = 0
    file = file or fields.get("_jpeg") or _read(fp, lazy)
    is_same = file and (file.opened.format, file.size) == (image.format, image.size)
    node = load(image, lazy, file) if file and is_same else None
    if node is None:
        lazy.left_to_pillow = weakref.ref(image)
        return False
    lazy.counts.opened += 1
    if fields["_exclusive_fp"]:
        fp.close()
    fields.update(_node=node, tile=[], _readonly=0, fp=None, map=None)
    del fields["_im"]
    if "_jpeg" not in fields:
        lazy.images.append(weakref.ref(image))
    return True


def _load_jpeg(image: Any, lazy: WorkerState, file: File) -> Node | None:
    fields, mode, size = image.__dict__, image.mode, image.size
    if "tile" in fields and fields["tile"] != [("jpeg", (0, 0, *size), 0, (mode, ""))]:
        return None  # `draft` has changed it.
    is_sound = mode == file.mode and lazy.context.check(file.opened)
    return Node.of_file(lazy, file, mode) if is_sound else None


def _load_png(image: Any, lazy: WorkerState, file: File) -> Node | None:
    if image.mode not in ALL_MODES or not fits(*image.size) or not _is_as_opened(image, file):
        return None
    node = Node.of_file(lazy, file, image.mode)
    if image.mode in ("P", "I;16"):
        # The core renders other pixels from such a file, and it is usually a mask. Decode it now.
        values = recipe.stored_values(node)
        if values is None:
            return None
        note_taken(lazy, values.nbytes)
        node.file, node.pixels = None, values[:, :, None]
    elif not lazy.context.check(file.opened):
        return None
    if image.mode == "P":
        holder = Image.new("P", (1, 1))
        holder.palette = image.palette
        holder.load()  # This changes the palette as loading the image would.
        node.palette = holder.im.getpalette("RGB")
    skip_png_pixels(image, file.opened.has_trailer)
    return node


def _is_as_opened(image: Any, file: File) -> bool:
    """Returns whether all that Pillow decodes a PNG image by is still what its file says."""
    if image.png is None or image.mode != image.png.im_mode:
        return False
    if [tile[1] for tile in image.tile] != [(0, 0, *image.size)]:
        return False
    if (image.palette and image.palette.mode) != ("RGB" if image.mode == "P" else None):
        return False
    return bool(image.info.get("interlace")) == bool(file.data[_PNG_INTERLACING])


_LOADERS: dict[type, Callable[..., Node | None]] = {
    JpegImageFile: _load_jpeg,
    PngImageFile: _load_png,
}


class PixelAccess:
    """What `load` returns for a lazy image. Few callers use it, so it makes pixels only then."""

    def __init__(self, image: Image.Image, node: Node) -> None:
        self._image, self._node = image, node
        self._real: Any = None

    def _access(self) -> Any:
        if self._real is None and "_im" not in vars(self._image):
            count_forced(self._node, "Image.load()[x, y]")
            make_pixels(self._image)
        if self._real is None:  # The image has been closed, which leaves this object usable.
            self.bind(_core_image(self._node))
        return self._real

    def bind(self, core: Any) -> None:
        self._real = core.pixel_access(0)
        del self._image, self._node

    def __getitem__(self, xy: Any) -> Any:
        return self._access()[xy]

    def __setitem__(self, xy: Any, colour: Any) -> None:
        self._access()[xy] = colour


def load(image: Image.Image) -> PixelAccess | None:
    node = node_of(image, modes=ALL_MODES)
    if node is None:
        return None
    fields = image.__dict__
    access: PixelAccess | None = fields["_access"]() if "_access" in fields else None
    if access is None:
        access = PixelAccess(image, node)
        fields["_access"] = weakref.ref(access)
    return access


def load_file(image: ImageFile.ImageFile) -> PixelAccess | None:
    lazy, access = thread.lazy, load(image)
    assert lazy is not None
    # No calls are recorded on an image with transparency, but the core can still decode it.
    if access is None and image.tile and not ("_im" in vars(image) and load_lazily(image, lazy)):
        lazy.counts.opened += 1
        lazy.counts.by_pillow += 1
    return access


def getexif(image: Image.Image) -> Image.Exif | None:
    """Returns the empty tags of a file that has none, without reading its headers."""
    fields = image.__dict__
    file = fields.get("_jpeg")
    if (
        file is None
        or file.opened.has_metadata
        or "info" in fields
        or fields.get("_exif") is not None
    ):
        return None
    tags = fields["_exif"] = Image.Exif()
    tags._loaded = True
    return tags


def array_interface(image: Image.Image) -> dict[str, Any] | None:
    node = node_of(image, modes=ALL_MODES)
    if node is None:
        return None
    if node.is_whole_file() and not (node.file and node.file.pixels_asked_for):
        count_forced(node, "numpy.array")
    pixels = packed_pixels(node)
    data = pixels.data.toreadonly()  # As with Pillow's bytes, `numpy.asarray` cannot be written to.
    return {"version": 3, "data": data, "shape": pixels.shape, "typestr": pixels.dtype.str}


def render_plan(image: Image.Image, plan: _core.Plan, seed: int) -> list[RenderedView] | None:
    """Runs a plan straight on the file of a lazy image to which nothing has been done, if it is."""
    node = node_of(image)
    if node is None or node.file is None or node.file.pixels_asked_for or not node.is_whole_file():
        return None
    node.file.pixels_asked_for = 1  # Any further views share one decoding.
    return node.lazy.context.render_open(plan, seed, node.file.opened)


def count_forced(node: Node, call: str | None = None) -> None:
    if node.file is not None and not node.file.was_forced and thread.lazy is node.lazy:
        node.file.was_forced = True
        node.lazy.count_forced(call)


def missing_attribute(image: Image.Image, name: str) -> Any:
    """Makes the pixels or reads the headers of a lazy image, when Pillow or the user wants them."""
    fields = image.__dict__
    if name == "_im":
        if (node := fields.get("_node")) is not None:
            count_forced(node)
            make_pixels(image)
    elif "_jpeg" in fields and name in _header_attributes():
        _read_header(image)
    return object.__getattribute__(image, name)


@cache
def _header_attributes() -> set[str]:
    file = io.BytesIO()
    with Unrecorded():
        Image.new("L", (1, 1)).save(file, "JPEG")
    file.seek(0)
    return set(vars(JpegImageFile(file)))


def _read_header(image: Image.Image) -> None:
    fields = image.__dict__
    file = fields.get("_jpeg")
    if file is None:
        return
    if type(image) is JpegImageFile:
        # Images that were derived from this one have yet to copy `info`, so they get their own.
        header = file.header
        for name, value in vars(header).items():
            if name != "_im":
                fields.setdefault(name, _copy_info(header) if name == "info" else value)
    else:
        fields.setdefault("info", _copy_info(file.header))
    fields.pop("_jpeg", None)


def _core_image(node: Node) -> Any:
    pixels = node.pixels  # An image from an array often has them in the right layout.
    if pixels is None or not pixels.flags.c_contiguous:
        pixels = packed_pixels(node)
    return recipe.image_from(node, pixels.data).im


def make_pixels(image: Image.Image) -> None:
    fields = image.__dict__
    node = fields.get("_node")
    if node is not None and "_im" not in fields:
        # If two threads get here, they must end up with the same pixels, which either may change.
        core = fields.setdefault("_im", _core_image(node))
        reference = fields.pop("_access", None)
        if reference is not None and (access := reference()) is not None:
            access.bind(core)
    fields.pop("_node", None)
    fields.pop("_access", None)


def settle_older(lazy: WorkerState) -> None:
    """Turns the images that were made before the previous call into ordinary ones."""
    lazy.bytes_taken = 0
    for reference in lazy.older_images:
        if (image := reference()) is not None:
            make_pixels(image)
            _read_header(image)
    lazy.older_images, lazy.images = lazy.images, []


def note_taken(lazy: WorkerState, size: int) -> None:
    """Limits what lazy images hold, since code may keep a thumbnail of every file in a dataset."""
    if lazy.bytes_taken > _MAX_BYTES_TAKEN or len(lazy.images) > _MAX_TRACKED:
        settle_older(lazy)
    lazy.bytes_taken += size
