"""Ops that decide which other ops run."""

from dataclasses import dataclass

from stoker._transforms.native.op import Op, Size, size_after

Branches = tuple[tuple[Op, ...], ...]


@dataclass(frozen=True)
class RandomApply(Op):
    probability: float
    ops: tuple[Op, ...]

    def output_size(self, size: Size | None) -> Size | None:
        return _common_size((self.ops, ()) if self.probability < 1 else (self.ops,), size)

    @property
    def children(self) -> tuple[Op, ...]:
        return self.ops


@dataclass(frozen=True)
class RandomChoice(Op):
    weights: tuple[float, ...]
    branches: Branches

    def output_size(self, size: Size | None) -> Size | None:
        return _common_size(self.branches, size)

    @property
    def children(self) -> tuple[Op, ...]:
        return sum(self.branches, ())


@dataclass(frozen=True)
class RandomOrder(Op):
    branches: Branches

    def output_size(self, size: Size | None) -> Size | None:
        return _common_size((*self.branches, ()), size)

    @property
    def children(self) -> tuple[Op, ...]:
        return sum(self.branches, ())


def _common_size(branches: Branches, size: Size | None) -> Size | None:
    sizes = {size_after(ops, size) for ops in branches}
    return sizes.pop() if len(sizes) == 1 else None
