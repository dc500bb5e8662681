"""Gives the core a sample that it cannot read or decode by itself."""

import time

import numpy as np

from stoker import _core
from stoker._codecs import pillow
from stoker._engine.job import Job
from stoker._engine.work import Recipe
from stoker._sources.arrays import Arrays, pixels_of


def supply(recipe: Recipe, worker: _core.Worker, job: Job, slot: int) -> None:
    source, row = job.locations.place(slot)
    if isinstance(source, Arrays):  # It has failed in the core; this gets the error.
        return worker.supply_pixels(pixels_of(source)[row], b"")
    image: object = worker.kept_file
    if not image:
        start = time.perf_counter()
        image, job.targets[slot], job.names[slot] = source.record(row)
        job.source_seconds[slot] = time.perf_counter() - start
    if not isinstance(image, bytes):
        job.infos[slot] = {}
        _leave_note(recipe, worker, job, slot)
        return worker.supply_pixels(_checked_pixels(image), b"")
    if not worker.declined and _supply_jpeg(recipe, worker, job, slot, image):
        return
    decoded = pillow.decode_rgb(image, recipe.decoding)
    job.declined[slot], job.infos[slot] = worker.declined, decoded.info
    _leave_note(recipe, worker, job, slot)
    worker.supply_pixels(_checked_pixels(np.asarray(decoded)), image)


def _supply_jpeg(recipe: Recipe, worker: _core.Worker, job: Job, slot: int, image: bytes) -> bool:
    if image.startswith(pillow.JPEG_START):
        job.encoded[slot] = image
        _leave_note(recipe, worker, job, slot)
    return worker.supply_bytes(image)


def _leave_note(recipe: Recipe, worker: _core.Worker, job: Job, slot: int) -> None:
    if worker.has_missed:
        info = job.info(slot, recipe.decoding) if recipe.shows_info else None
        worker.set_note(job.note(slot, info))


def _checked_pixels(pixels: object) -> np.ndarray:
    if not isinstance(pixels, np.ndarray):
        raise TypeError(f"a Record's image is bytes or a NumPy array, not {type(pixels).__name__}")
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise ValueError(f"expected H x W x 3 uint8 pixels, not {pixels.shape} {pixels.dtype}")
    return pixels
