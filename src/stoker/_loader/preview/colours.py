"""From a model's input back to pictures."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from stoker._transforms.plan.steps import OwnFork

_NOT_FINITE = (255, 0, 255)
# Erasing with noise leaves some values outside the range of any picture.
_STRAYS_AFTER_NORMALIZE, _STRAYS = 0.1, 0.001
_SEARCH_DEPTH = 3


class _View(NamedTuple):
    image: torch.Tensor
    normalizers: list[Any]

    def values(self, stride: int = 1) -> torch.Tensor:
        """On the host, in one or three channels, as they were before normalising."""
        values = self.image[:, ::stride, ::stride].cpu().float()
        for step in reversed(self.normalizers):
            mean, std = (torch.as_tensor(v).cpu().reshape(-1, 1, 1) for v in (step.mean, step.std))
            if {len(mean), len(std)} <= {1, len(values)} and self.image.is_floating_point():
                values = values * std.float() + mean.float()
        return values[:3] if len(values) >= 3 else values[:1].expand(3, -1, -1)


def pictures(
    samples: Sequence[tuple[list[torch.Tensor], list[Any]]],
) -> tuple[list[list[Image.Image]], list[str]]:
    """Of each sample's views and the steps that made them; and what the viewer should be told."""
    views = [_with_normalizers(*sample) for sample in samples]
    ranges, remarks = [], set()
    for number in range(max(map(len, views))):
        alike = [own[number] for own in views if number < len(own)]
        low, high, is_stretched = _range(alike)
        ranges.append((low, high))
        remarks |= {"levels stretched to fit"} if is_stretched else set()
        if not all(view.image.isfinite().all() for view in alike):
            remarks.add("NaN and infinity in magenta")
    made = [[_picture(view, *ranges[i]) for i, view in enumerate(own)] for own in views]
    return made, sorted(remarks)


def _with_normalizers(images: list[torch.Tensor], steps: list[Any]) -> list[_View]:
    each: list[list[Any]] = [[] for _ in images]
    for step in steps:
        branches = step._branches() if isinstance(step, OwnFork) else []
        for number, found in enumerate(each):
            if len(branches) == len(images):
                found += [n for inner in branches[number] for n in _first_normalizer(inner)]
            else:
                found += _first_normalizer(step)
    return list(map(_View, images, each))


def _first_normalizer(step: Any) -> list[Any]:
    """A user's callable that holds several most likely has one for each view."""
    return next(([found] for found in _normalizers_in(step, _SEARCH_DEPTH)), [])


def _normalizers_in(step: Any, depth: int) -> Iterator[Any]:
    if "Normali" in type(step).__name__ and hasattr(step, "mean") and hasattr(step, "std"):
        yield step
    elif isinstance(step, list | tuple):
        for item in filter(callable, step):
            yield from _normalizers_in(item, depth)
    elif depth and callable(step):
        modules = list(step.children()) if isinstance(step, torch.nn.Module) else []
        for value in (*getattr(step, "__dict__", {}).values(), *modules):
            yield from _normalizers_in(value, depth - 1)


def _range(views: list[_View]) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The values that stand for black and white, and whether they are a guess."""
    if views[0].image.dtype == torch.uint8:
        return torch.tensor(0.0, device="cpu"), torch.tensor(255.0, device="cpu"), False
    some = [view.values(max(1, min(view.image.shape[1:]) // 32)).flatten(1) for view in views]
    values = torch.cat(some, dim=1)
    values = values[:, values.isfinite().all(dim=0)]
    strays = _STRAYS_AFTER_NORMALIZE if views[0].normalizers else _STRAYS
    for white in (1.0, 255.0):
        if ((values < -0.02) | (values > white * 1.02)).sum() <= strays * values.numel():
            return values.new_tensor(0.0), values.new_tensor(white), False
    low, high = (ends.view(3, 1, 1) for ends in values.aminmax(dim=1))
    return low, high, True


def _picture(view: _View, low: torch.Tensor, high: torch.Tensor) -> Image.Image:
    values = view.values()
    levels = ((values - low) * (255 / (high - low).clamp(min=1e-12))).nan_to_num()
    pixels = levels.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    pixels[~values.isfinite().all(dim=0).numpy()] = _NOT_FINITE
    return Image.fromarray(pixels)
