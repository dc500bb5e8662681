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
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from stoker import _core
from stoker._transforms.lazy.recipe import CHANNELS, JpegFile, Node, packed_pixels
from stoker._transforms.lazy.state import Unrecorded, WorkerState, thread
from stoker._transforms.render import RenderedView

# What `Image.__init__` sets. With any other set, this module does not know the installed Pillow.
ATTRIBUTES = {"_im", "_mode", "_size", "palette", "info", "_readonly", "_exif"}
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


def node_of(image: Any, or_snapshot: bool = False) -> Node | None:
    """Returns an image's recipe, or None if calls on it cannot be recorded.

    With `or_snapshot`, an image that has pixels gets a recipe that starts from a copy of them. Ask
    for that only for a call that costs Pillow much more than the copy.
    """
    lazy = thread.lazy
    if lazy is None or not isinstance(image, Image.Image):
        return None
    fields = image.__dict__
    if "_im" in fields and not (type(image) is JpegImageFile and _load_lazily(image, lazy)):
        return _snapshot(image, lazy) if or_snapshot else None
    node: Node | None = fields.get("_node")
    if node is None or node.lazy is not lazy or "transparency" in fields.get("info", ()):
        return None
    return node


def _snapshot(image: Image.Image, lazy: WorkerState) -> Node | None:
    if image.mode not in CHANNELS or not type(image).__module__.startswith("PIL."):
        return None
    image.load()
    core, (width, height) = image.im, image.size
    if (core.mode, core.size) != (image.mode, image.size) or core.mode not in CHANNELS:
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


def _read(fp: IO[bytes], lazy: WorkerState) -> JpegFile | None:
    try:
        data = lazy.read_file(fp)
    except Exception:  # Pillow's own reading then raises the error, at the call where it would.
        return None
    return accept_file(data, lazy) if type(data) is bytes else None


def accept_file(data: bytes, lazy: WorkerState) -> JpegFile | None:
    note_taken(lazy, len(data))
    opened = lazy.context.open_file(data, lazy.cache_key(data))
    return None if opened is None or opened.format != "JPEG" else JpegFile(data, opened)


def unloaded_image(
    file: JpegFile, lazy: WorkerState, fp: IO[bytes], filename: str | bytes | None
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


def _load_lazily(image: JpegImageFile, lazy: WorkerState) -> bool:
    """Does all that `load` does except decode. Returns False unless that is sure to succeed."""
    fields = image.__dict__
    fp = fields.get("fp")
    if fields["_im"] is not None or fp is None or getattr(fp, "closed", False):
        return False
    mode, size = image.mode, image.size
    # `draft` changes these.
    if fields.get("decoderconfig") or (
        "tile" in fields and fields["tile"] != [("jpeg", (0, 0, *size), 0, (mode, ""))]
    ):
        return False
    lazy.opened_since_load = 0
    if lazy.left_to_pillow() is image:
        return False
    file = fields.get("_jpeg") or _read(fp, lazy)
    if (
        file is None
        or (file.mode, file.size) != (mode, size)
        or not lazy.context.check(file.opened)
    ):
        lazy.left_to_pillow = weakref.ref(image)
        return False
    lazy.counts.opened += 1
    if fields["_exclusive_fp"]:
        fp.close()
    node = Node.of_file(lazy, file)
    fields.update(_node=node, tile=[], _readonly=0, fp=None, map=None)
    del fields["_im"]
    if "_jpeg" not in fields:
        lazy.images.append(weakref.ref(image))
    return True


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
    node = node_of(image)
    if node is None:
        return None
    fields = image.__dict__
    access: PixelAccess | None = fields["_access"]() if "_access" in fields else None
    if access is None:
        access = PixelAccess(image, node)
        fields["_access"] = weakref.ref(access)
    return access


def load_file(image: ImageFile.ImageFile) -> PixelAccess | None:
    access = load(image)
    if access is None and thread.lazy is not None and image.tile:
        thread.lazy.counts.opened += 1
        thread.lazy.counts.not_jpeg += 1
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
    node = node_of(image)
    if node is None:
        return None
    if node.is_whole_file() and not (node.file and node.file.pixels_asked_for):
        count_forced(node, "numpy.array")
    pixels = packed_pixels(node)
    data = pixels.data.toreadonly()  # As with Pillow's bytes, `numpy.asarray` cannot be written to.
    return {"version": 3, "data": data, "shape": pixels.shape, "typestr": "|u1"}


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
    with Unrecorded():
        return Image.frombytes(node.mode, node.size, pixels.data).im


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
    older, lazy.older_images, lazy.images = lazy.older_images, lazy.images, []
    lazy.bytes_taken = 0
    for reference in older:
        if (image := reference()) is not None:
            make_pixels(image)
            _read_header(image)


def note_taken(lazy: WorkerState, size: int) -> None:
    """Limits what lazy images hold, since code may keep a thumbnail of every file in a dataset."""
    if lazy.bytes_taken > _MAX_BYTES_TAKEN or len(lazy.images) > _MAX_TRACKED:
        settle_older(lazy)
    lazy.bytes_taken += size
