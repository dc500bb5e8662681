"""One sample through the C++ core, with no loader around it."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch

from stoker import _core
from stoker._engine.cache.settings import LEVELS
from stoker._transforms.native import NativeGraph, Normalising, View

MAX_PIXELS = 1 << 18
INSTRUCTION_SETS = _core.instruction_sets()
_FIRST = np.zeros(1, np.int64)


class Declined(Exception):
    pass


def scratch_folder():
    return Path(_temporary().name)


@functools.cache
def _temporary():
    return tempfile.TemporaryDirectory(prefix="stoker-fuzz-")


def plan_of(*ops):
    return NativeGraph((), (View(ops, 3, torch.uint8, None, Normalising(), True),)).compile()


WHOLE = plan_of()


def empty_shelf():
    (path := scratch_folder() / "coefficients").write_bytes(b"")
    return _core.CacheStore.open(INSTRUCTION_SETS[0], str(path), False, 1, 1, 1 << 24, 1)


def render(
    encoded, plan=WHOLE, simd=INSTRUCTION_SETS[0], upright=False, store=None, span=None, shelf=None
):
    """H x W x 3 pixels of a file's bytes, or of a span of the file at that path.

    A shelf keeps its coefficients, and gives them back the next time.
    """
    queue, inputs = _core.WorkQueue(), _core.Inputs(1)
    inputs.set_files(plan, _FIRST, [encoded if span else b""])
    if span:
        inputs.set_spans(_FIRST, np.array([span], np.int64))
    inputs.set_cache_keys(np.zeros((1, 3), np.int64))
    if upright:
        inputs.set_upright(_FIRST)
    batch = _core.Batch(inputs, [], 0, 0, 0, 0, 1)
    queue.submit(batch)
    # A new worker each time, so that no buffer is larger than it has to be.
    level = LEVELS.index("coefficients")
    worker = _core.Worker(queue, store, simd, MAX_PIXELS, shelf, level, 1 << 30)
    if worker.run(False) and (span or not worker.supply_bytes(encoded)):
        raise Declined(worker.declined)
    pixels, height, width = batch.take_image(0, 0)
    return pixels.reshape(height, width, 3)
