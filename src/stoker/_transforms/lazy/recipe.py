"""Recorded calls, and the two ways to get their pixels: from the core, and from Pillow.

A recipe is a `Node` and the chain of its parents, back to a JPEG file or an array. What a node
stands for never changes, so any number of images can share one.
"""

import io
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from stoker import _core
from stoker._transforms.lazy.state import Unrecorded, WorkerState, thread
from stoker._transforms.native import Normalising, Op, View

CHANNELS = {"L": 1, "RGB": 3}


def byte_output(mode: str, channels_last: bool) -> _core.Output:
    return View((), CHANNELS[mode], torch.uint8, None, Normalising(), channels_last).output()


_PLANAR = {mode: byte_output(mode, False) for mode in CHANNELS}
_PACKED = {mode: byte_output(mode, True) for mode in CHANNELS}


class JpegFile:
    """The bytes of a JPEG file whose headers the core has accepted."""

    def __init__(self, data: bytes, opened: _core.OpenFile) -> None:
        self.data = data
        self.opened = opened
        self.mode = "L" if opened.channels == 1 else "RGB"
        self.size = opened.width, opened.height
        self.pixels_asked_for = 0  # by all renders so far, counting overlaps twice
        self.was_forced = False

    @cached_property
    def header(self) -> JpegImageFile:
        """The file as Pillow opens it. Most code never needs it, and it takes Pillow a while."""
        return JpegImageFile(io.BytesIO(self.data))


class Node:
    """An image of mode "RGB" or "L": a file, an array, or the result of a call on another node.

    Attributes:
        kind: The name of the call. The run-time check covers each kind the first time it is met.
        op: The core's form of the call, or None if the core has nothing to do.
        replay: A function and its further arguments, which make the call in Pillow.
        file: The file at the start of the chain, if there is one.
        pixels: H x W x C bytes, for an array or for a result that several others share.
    """

    __slots__ = (
        "file", "kind", "lazy", "mode", "op", "parent", "pixels", "replay", "size", "was_rendered",
    )  # fmt: skip

    def __init__(
        self,
        lazy: WorkerState,
        kind: str,
        mode: str,
        size: tuple[int, int],
        file: JpegFile | None,
        parent: "Node | None" = None,
        op: Op | None = None,
        replay: tuple[Any, ...] = (),
    ) -> None:
        self.lazy = lazy
        self.kind = kind
        self.mode = mode
        self.size = size
        self.file = file
        self.parent = parent
        self.op = op
        self.replay = replay
        self.pixels: np.ndarray | None = None
        self.was_rendered = False

    @classmethod
    def of_array(cls, lazy: WorkerState, pixels: np.ndarray) -> "Node":
        """Returns a node for H x W x C bytes, which nothing else may change."""
        height, width, channels = pixels.shape
        mode = "L" if channels == 1 else "RGB"
        node = cls(lazy, f"reading {mode} pixels", mode, (width, height), None)
        node.pixels = pixels
        return node

    def is_whole_file(self) -> bool:
        """Returns whether these are all the pixels of a file, unchanged."""
        return self.file is not None and all(link.op is None for link in self.chain())

    def chain(self) -> list["Node"]:
        """Returns the nodes from the file or array to this one."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]


def replay(node: Node) -> Image.Image:
    """Makes a node's image with Pillow and torchvision alone. Any thread may call it."""
    first, *calls = node.chain()
    image: Image.Image
    with Unrecorded():
        if first.file is not None:
            image = JpegImageFile(io.BytesIO(first.file.data))
            image.load()
        else:
            assert first.pixels is not None
            image = Image.frombytes(first.mode, first.size, first.pixels.tobytes())
        for call in calls:
            function, *arguments = call.replay
            image = function(image, *arguments)
    return image


def render(node: Node, output: _core.Output, address: int, size: int) -> bool:
    """Has the core write a node's image to memory. Returns False if Pillow has to make it."""
    lazy = node.lazy
    if thread.renders_for is not lazy:
        return False
    ops = []
    first = last = node
    while first.pixels is None and first.parent is not None and not first.was_rendered:
        first.was_rendered = True
        if first.op is not None:
            ops.append(first.op)
            last = first
        first = first.parent
    ops.reverse()
    if first.parent is None and first.file is not None:
        is_shared = _is_worth_decoding_whole(first, last if last.kind == "crop" else first)
    else:
        is_shared = True  # An earlier result came through this node too.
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


def _is_worth_decoding_whole(first: Node, window: Node) -> bool:
    """Returns whether the views of a file cover more than its area, or probably will."""
    lazy, file = first.lazy, first.file
    assert file is not None
    area = first.size[0] * first.size[1]
    is_first_view = not file.pixels_asked_for
    file.pixels_asked_for += window.size[0] * window.size[1]
    if is_first_view:
        expected, lazy.last_file_was_shared = lazy.last_file_was_shared, False
        return expected
    lazy.last_file_was_shared = file.pixels_asked_for > area
    return lazy.last_file_was_shared


def _keep_pixels(node: Node) -> bool:
    """Renders a node once, for all the results that go on from it."""
    ops = []
    first = node
    while first.pixels is None and first.parent is not None:
        if first.op is not None:
            ops.append(first.op)
        first = first.parent
    width, height = node.size
    planes = np.empty((CHANNELS[node.mode], height, width), np.uint8)
    if not node.lazy.context.render_into(
        _source(first), ops[::-1], _PLANAR[node.mode], planes.ctypes.data, planes.nbytes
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
    while link is not None and link.kind in checked:
        link = link.parent
    return link is not None


def record_check(node: Node, output_kind: str, is_equal: bool) -> None:
    """Notes how a result of the core compared with the replay of the same calls."""
    lazy = node.lazy
    kinds = [*(link.kind for link in node.chain()), output_kind]
    if is_equal:
        lazy.results_to_check -= 1
        lazy.checked_kinds.update(kinds)
    else:
        lazy.turn_off(f"the sequence ({', '.join(kinds)})")


def packed_pixels(node: Node) -> np.ndarray:
    """Returns a node's pixels as `numpy.array` would give them."""
    width, height = node.size
    pixels = np.empty((height, width, 3) if node.mode == "RGB" else (height, width), np.uint8)
    if not render(node, _PACKED[node.mode], pixels.ctypes.data, pixels.nbytes):
        return np.asarray(replay(node))
    if needs_check(node, "reading the pixels"):
        expected = np.asarray(replay(node))
        record_check(node, "reading the pixels", np.array_equal(pixels, expected))
        return expected
    return pixels
