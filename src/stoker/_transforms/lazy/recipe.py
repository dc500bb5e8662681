"""Recorded calls, and the two ways to get their pixels: from the core, and from Pillow.

A recipe is a `Node` and the chain of its parents, back to a file or an array. Once an image
has a node, what the node stands for never changes, so images can share nodes.
"""

import io
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from stoker import _core
from stoker._transforms.lazy.state import Unrecorded, WorkerState, thread
from stoker._transforms.native import Normalising, Op, View

# The modes that the core renders. For "P", it moves the indices as if they were grey levels.
CHANNELS = {"L": 1, "RGB": 3, "P": 1}
PLAIN_MODES = ("RGB", "L")  # Calls of every kind are recorded on these.


def byte_output(mode: str, channels_last: bool) -> _core.Output:
    return View((), CHANNELS[mode], torch.uint8, None, Normalising(), channels_last).output()


_PLANAR = {mode: byte_output(mode, False) for mode in CHANNELS}
_PACKED = {mode: byte_output(mode, True) for mode in CHANNELS}


class File:
    """The bytes of a file whose headers the core has accepted.

    Attributes:
        mode: That of the pixels which the core renders, with no alpha and no palette.
    """

    def __init__(self, data: bytes, opened: _core.OpenFile) -> None:
        self.data = data
        self.opened = opened
        self.mode = "L" if opened.channels == 1 else "RGB"
        self.size = opened.width, opened.height
        self.pixels_asked_for = 0  # by all renders so far, counting overlaps twice
        self.was_forced = False

    def opened_by_pillow(self) -> Image.Image:
        plugin = JpegImageFile if self.opened.format == "JPEG" else PngImageFile
        return plugin(io.BytesIO(self.data))

    @cached_property
    def header(self) -> Image.Image:
        """The file as Pillow opens it. Most code never needs it, and it takes Pillow a while."""
        return self.opened_by_pillow()


class Node:
    """An image: a file, an array, or the result of calls on another node.

    Its mode is one of `CHANNELS`, except for a file with alpha or 16 bits, which has no children.

    Attributes:
        file: The file at the start of the chain, if there is one.
        pixels: H x W x C bytes, for an array or for a result that several others share.
        palette: For mode "P", the red, green and blue of each index.
        kinds: The name of each call. The run-time check covers each the first time it is met.
        ops: The core's form of the calls. Some need none.
        replays: For each call, a function and its further arguments, which make it in Pillow.
        keeps_info: Whether the calls pass `Image.info` on.
        window: The number of the parent's pixels that are needed, or more.
    """

    __slots__ = (
        "file", "keeps_info", "kinds", "lazy", "mode", "ops", "palette", "parent", "pixels",
        "replays", "size", "was_rendered", "window",
    )  # fmt: skip

    def __init__(
        self,
        lazy: WorkerState,
        mode: str,
        size: tuple[int, int],
        file: File | None,
        parent: "Node | None" = None,
    ) -> None:
        self.lazy = lazy
        self.mode = mode
        self.size = size
        self.file = file
        self.parent = parent
        self.palette: bytes = parent.palette if parent else b""
        self.kinds: list[str] = []
        self.ops: list[Op] = []
        self.replays: list[tuple[Any, ...]] = []
        self.keeps_info = True
        self.window = size[0] * size[1]
        self.pixels: np.ndarray | None = None
        self.was_rendered = False

    @classmethod
    def of_file(cls, lazy: WorkerState, file: File, mode: str) -> "Node":
        node = cls(lazy, mode, file.size, file)
        node.kinds.append(f"decoding a {file.opened.format} file to {mode}")
        return node

    @classmethod
    def of_array(cls, lazy: WorkerState, pixels: np.ndarray) -> "Node":
        """Returns a node for H x W x C bytes, which nothing else may change."""
        height, width, channels = pixels.shape
        node = cls(lazy, "L" if channels == 1 else "RGB", (width, height), None)
        node.kinds.append(f"reading {node.mode} pixels")
        node.pixels = pixels
        return node

    def child(self) -> "Node":
        """Returns a node that goes on from this one. Add its calls before an image gets it."""
        return Node(self.lazy, self.mode, self.size, self.file, self)

    def add(self, kind: str, op: Op | None, replay: tuple[Any, ...]) -> None:
        self.kinds.append(kind)
        self.replays.append(replay)
        if op is not None:
            self.ops.append(op)

    def is_whole_file(self) -> bool:
        """Returns whether these are all the pixels of a file, unchanged."""
        return self.file is not None and not any(link.ops for link in self.chain())

    def chain(self) -> list["Node"]:
        """Returns the nodes from the file or array to this one."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]


def image_from(node: Node, pixels: bytes | memoryview) -> Image.Image:
    """Returns an ordinary image with a node's mode, size and colours."""
    with Unrecorded():
        image = Image.frombytes(node.mode, node.size, pixels)
    if node.mode == "P":
        image.im.putpalette("RGB", "RGB", node.palette)
    return image


def replay(node: Node) -> Any:
    """Makes a node's image or tensor with Pillow and torchvision alone, on any thread."""
    first, *links = node.chain()
    with Unrecorded():
        if first.file is not None:
            image = first.file.opened_by_pillow()
            image.load()
            if image.mode != first.mode:
                image = image.convert(first.mode)  # This drops alpha.
        else:
            assert first.pixels is not None
            image = image_from(first, first.pixels.tobytes())
        for link in links:
            for function, *arguments in link.replays:
                image = function(image, *arguments)
    return image


def render(node: Node, output: _core.Output, address: int, size: int) -> bool:
    """Has the core write a node's image to memory. Returns False if Pillow has to make it."""
    lazy = node.lazy
    if thread.renders_for is not lazy:
        return False
    ops: list[Op] = []
    first, window = node, node.size[0] * node.size[1]
    while first.pixels is None and first.parent is not None and not first.was_rendered:
        first.was_rendered = True
        if first.ops:
            ops[:0], window = first.ops, first.window
        first = first.parent
    # If that stopped short of the file, an earlier result came through the same node.
    is_shared = first.parent is not None or _is_worth_decoding_whole(first, window)
    try:
        if is_shared and first.pixels is None and not _keep_pixels(first):
            return False
        return lazy.context.render_into(_source(first), ops, output, address, size)
    except ValueError:  # The image is beyond the limits of an op.
        return False


def _source(node: Node) -> np.ndarray | _core.OpenFile:
    if node.pixels is not None:
        return node.pixels
    assert node.file is not None
    return node.file.opened


def _is_worth_decoding_whole(first: Node, window: int) -> bool:
    """Returns whether the views of a file cover more than its area, or probably will."""
    lazy, file = first.lazy, first.file
    if file is None:
        return False
    is_first_view = not file.pixels_asked_for
    file.pixels_asked_for += window
    if is_first_view:
        expected, lazy.last_file_was_shared = lazy.last_file_was_shared, False
        return expected
    lazy.last_file_was_shared = file.pixels_asked_for > first.window
    return lazy.last_file_was_shared


def _keep_pixels(node: Node) -> bool:
    """Renders a node once, for all the results that go on from it."""
    ops: list[Op] = []
    first = node
    while first.pixels is None and first.parent is not None:
        ops[:0] = first.ops
        first = first.parent
    width, height = node.size
    planes = np.empty((CHANNELS[node.mode], height, width), np.uint8)
    if not node.lazy.context.render_into(
        _source(first), ops, _PLANAR[node.mode], planes.ctypes.data, planes.nbytes
    ):
        return False
    node.lazy.bytes_taken += planes.nbytes
    node.pixels = planes.transpose(1, 2, 0)
    return True


def needs_check(node: Node, output_kind: str) -> bool:
    """Returns whether a result is one of the first, or the first with some kind of call."""
    checked = node.lazy.checked_kinds
    if node.lazy.results_to_check > 0 or output_kind not in checked:
        return True
    link: Node | None = node
    while link is not None and checked.issuperset(link.kinds):
        link = link.parent
    return link is not None


def record_check(node: Node, output_kind: str, is_equal: bool) -> None:
    """Notes how a result of the core compared with the replay of the same calls."""
    lazy = node.lazy
    kinds = [*(kind for link in node.chain() for kind in link.kinds), output_kind]
    if is_equal:
        lazy.results_to_check -= 1
        lazy.checked_kinds.update(kinds)
    else:
        lazy.turn_off(f"the sequence ({', '.join(kinds)})")


def stored_values(node: Node) -> np.ndarray | None:
    """Returns what `numpy.array` gives in a file's own mode, or None if Pillow must decode it."""
    assert node.file is not None
    lazy = node.lazy
    values = lazy.context.stored_values(node.file.data) if thread.renders_for is lazy else None
    if values is None:
        return None
    values = values[:, :, 0] if values.shape[2] == 1 else values
    if needs_check(node, "reading the values"):
        expected = np.asarray(replay(node))
        record_check(node, "reading the values", np.array_equal(values, expected))
        return expected
    return values


def packed_pixels(node: Node) -> np.ndarray:
    """Returns a node's pixels as `numpy.array` would give them."""
    if node.mode not in CHANNELS:
        if node.pixels is not None:
            return node.pixels[:, :, 0].copy()
        values = stored_values(node)
        return np.asarray(replay(node)) if values is None else values
    width, height = node.size
    pixels = np.empty((height, width, 3) if node.mode == "RGB" else (height, width), np.uint8)
    if not render(node, _PACKED[node.mode], pixels.ctypes.data, pixels.nbytes):
        return np.asarray(replay(node))
    if needs_check(node, "reading the pixels"):
        expected = np.asarray(replay(node))
        record_check(node, "reading the pixels", np.array_equal(pixels, expected))
        return expected
    return pixels
