"""What all ops have in common."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

Size = tuple[int, int]  # height, width
Interval = tuple[float, float]
Colour = tuple[int, ...]  # three levels
Filters = tuple[str, ...]  # one is drawn for each image
Library = Literal["timm", "v1", "v2"]
Draw = tuple[str, dict[str, Any]]


class Dialect(NamedTuple):
    """Whose version of an op is meant, and what it would have been given. Rounding differs."""

    library: Library
    tensor: bool
    single_channel: bool


class Op:
    def output_size(self, size: Size | None) -> Size | None:
        """None stands for a size that depends on the image or the draw."""
        return size

    @property
    def is_random(self) -> bool:
        return True

    @property
    def children(self) -> tuple["Op", ...]:
        return ()

    @property
    def moves_pixels(self) -> bool:
        return any(type(op).__module__.endswith(("geometry", "policies")) for op in walk(self))

    @property
    def warps(self) -> bool:
        return any(hasattr(op, "degrees") or "policies" in type(op).__module__ for op in walk(self))

    @property
    def repeats_border(self) -> bool:
        return any(getattr(op, "border", ["constant"])[0] != "constant" for op in walk(self))

    @property
    def erases(self) -> bool:
        return any(hasattr(op, "eraser") for op in walk(self))


def size_after(ops: Iterable[Op], size: Size | None) -> Size | None:
    for op in ops:
        size = op.output_size(size)
    return size


def walk(op: Op) -> Iterator[Op]:
    """An op and all those inside it."""
    yield op
    for child in op.children:
        yield from walk(child)
