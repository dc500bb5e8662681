"""Where the views of a batch lie in its one block of memory, and the tensors over them."""

from dataclasses import dataclass

import torch

from stoker._transforms.native.graph import View
from stoker._transforms.native.op import Size
from stoker._transforms.plan.plan import TransformPlan


@dataclass(frozen=True)
class Stack:
    """The images of one view."""

    view: View
    size: Size
    start: int  # in bytes
    stop: int

    def images(self, memory: torch.Tensor) -> torch.Tensor:
        items = memory[self.start : self.stop].view(self.view.written_dtype)
        if self.view.channels_last:
            return items.view(-1, *self.size, self.view.channels).permute(0, 3, 1, 2)
        return items.view(-1, self.view.channels, *self.size)


def stacks(plan: TransformPlan, count: int) -> list[Stack]:
    """There are none unless the plan is stacked. Views of one kind leave no gap between them."""
    result: list[Stack] = []
    for view, (height, width) in zip(plan.program.views, plan.stacked_sizes or (), strict=False):
        item, used = view.written_dtype.itemsize, result[-1].stop if result else 0
        start = -(-used // item) * item
        stop = start + count * view.channels * height * width * item
        result.append(Stack(view, (height, width), start, stop))
    return result


def joined(parts: list[Stack]) -> Stack | None:
    """All the views as one, if they are alike."""
    if len({(part.size, part.view.channels, part.view.written_dtype) for part in parts}) > 1:
        return None
    return Stack(parts[0].view, parts[0].size, 0, parts[-1].stop)
