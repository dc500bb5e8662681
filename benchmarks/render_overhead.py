"""What it costs to build a list of ops with given parameters and render it, apart from the pixels.

Usage: python benchmarks/render_overhead.py

The image is 4 x 4, so nearly all the time is overhead. Times are the CPU time of one call.
"""

import time
import timeit

import numpy as np
import torch

from stoker import _core
from stoker._codecs.pillow import RESAMPLING
from stoker._transforms.native import BLACK_BORDER, Normalising, View, ops, params
from stoker._transforms.render import RenderContext

CALLS = 5000
PIXELS = np.zeros((4, 4, 3), np.uint8)
OUTPUT = View((), 3, torch.uint8, None, Normalising(), channels_last=False).output()
PILLOW = params.Reference("v1", tensor=False, single_channel=False)


def crop_and_flip() -> list[_core.Op]:
    return [
        ops.Crop(0, 1, (3, 3), BLACK_BORDER),
        ops.Resize((4, 4), "bilinear", RESAMPLING),
        ops.Flip(True, None),
    ]


def with_colour_warp_and_blur() -> list[_core.Op]:
    return [
        *crop_and_flip(),
        ops.Adjust("", None, "Brightness", 1.2, PILLOW),
        ops.Adjust("", None, "Color", 0.8, PILLOW),
        ops.Affine((1, 0.1, 0, 0.1, 1, 0), (4, 4), "nearest", (0, 0, 0)),
        ops.Adjust("", None, "GaussianBlur", 0.7, PILLOW),
    ]


def microseconds(function) -> float:
    rounds = timeit.repeat(function, timer=time.process_time, number=CALLS, repeat=9)
    return min(rounds) / CALLS * 1e6


def report(name: str, make_ops) -> None:
    context = RenderContext()

    def build() -> _core.Plan:
        return _core.Plan((), [(make_ops(), OUTPUT)])

    building = microseconds(build)
    both = microseconds(lambda: context.render_pixels(PIXELS, build()))
    print(f"| {name} | {len(make_ops())} | {building:.1f} | {both:.1f} |")


if __name__ == "__main__":
    print("| Work | Ops | Build the plan, µs | Build and render, µs |\n|---|--:|--:|--:|")
    report("Nothing", list)
    report("Crop, resize and flip", crop_and_flip)
    report("Those, brightness, saturation, affine and blur", with_colour_warp_and_blur)
