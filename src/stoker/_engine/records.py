"""Batches from sources whose transform starts in Python, and so is handed lazy images."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

from PIL import Image

from stoker._base.errors import sample_error
from stoker._base.fields import fields_in
from stoker._codecs import pillow
from stoker._engine.assembly import Assembler
from stoker._engine.error_policy import ErrorPolicy
from stoker._engine.native.fetcher import Locator
from stoker._engine.native.threads import checked_pixels
from stoker._engine.results import BatchResult, PendingBatch
from stoker._sampling.order import BatchIndices
from stoker._sources.field_files import fitted
from stoker._sources.source_set import Locations
from stoker._transforms.lazy import LazyImages


class RecordFetcher:
    """Reads each record when its turn comes, and leaves the decoding to its lazy image."""

    def __init__(self, assembler: Assembler, lazy: LazyImages, locate: Locator) -> None:
        self._assembler = assembler
        self._lazy = lazy
        self._locate = locate

    def start(self, task: BatchIndices) -> PendingBatch:
        return partial(self._fetch, task, self._locate(task.indices).with_record_batches())

    def _fetch(self, step: BatchIndices, locations: Locations) -> BatchResult:
        samples = _LazySamples(self._assembler, self._lazy, self._locate, step, locations)
        policy = ErrorPolicy(self._assembler, step, samples)
        result = policy.assembled(policy.load(range(len(step.indices))))
        result.metrics.fallbacks = samples.fallbacks
        result.metrics.stage_seconds = dict(samples.seconds)
        return result


class _LazySamples:
    """Loads the samples of one batch."""

    def __init__(
        self,
        assembler: Assembler,
        lazy: LazyImages,
        locate: Locator,
        step: BatchIndices,
        locations: Locations,
    ) -> None:
        self.fallbacks: list[tuple[str, str]] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._assembler = assembler
        self._lazy = lazy
        self._locate = locate
        self._keys = step.keys()
        self._names: dict[int, str] = {}
        # A user's source is read ahead, or its draws would change those of the transform.
        start = time.perf_counter()
        with assembler.borrowed_generators():
            self._locations = locations.detached() if locations.has_users_source else locations
        self.seconds["source"] += time.perf_counter() - start

    def first(self, slot: int) -> Any:
        return self._sample(slot, self._keys[slot], self._locations, slot)

    def again(self, slot: int, index: Any) -> Any:
        return self._sample(slot, index, self._locate([index]).with_record_batches(), 0)

    def name(self, slot: int) -> str:
        return self._names.get(slot, "")

    def _sample(self, slot: int, index: Any, locations: Locations, place: int) -> Any:
        (source, row), part = locations.place(place), int(locations.parts[place])
        decoding, start = self._assembler.spec.decoding[part], time.perf_counter()
        try:
            stored, target, self._names[slot] = source.record(row)
        except Exception as error:
            self._names[slot] = locations.name(place)
            raise sample_error(index, self._names[slot], error) from error
        self.seconds["source"] += time.perf_counter() - start
        try:
            image = self._image(stored, decoding, self._names[slot])
            if fields_in(target):
                turn = pillow.orientation(stored, decoding) if decoding.exif_orientation else 1
                target = fitted(target, (image.height, image.width), turn, decoding)
        except Exception as error:
            raise sample_error(index, self._names[slot], error) from error
        return self._assembler.transformed((image, target), part)

    def _image(self, stored: Any, decoding: pillow.DecodeOptions, name: str) -> Image.Image:
        declined, start = self._lazy.counts.declined, time.perf_counter()
        declined.clear()
        stored = stored if isinstance(stored, bytes) else checked_pixels(stored)
        image = self._lazy.image(stored, decoding)
        if declined:
            self.fallbacks.append((name, declined[0] or "lazy images are off"))
            self.seconds["pillow"] += time.perf_counter() - start
        # As from torchvision's datasets, it is a plain Image that knows no file.
        return image if type(image) is Image.Image else image.copy()
