"""What a worker renders single images with while Python code runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from stoker._codecs.pillow import DecodeOptions
from stoker._engine.cache.opened_files import FileCache, OpenedFiles
from stoker._engine.plan import BatchSpec
from stoker._engine.results import BatchMetrics
from stoker._transforms.lazy import LazyImages
from stoker._transforms.lazy.state import Allocator
from stoker._transforms.render import RenderContext


class WorkerImages:
    """A worker's render context and lazy images, with the loader's seek index and cache.

    Attributes:
        lazy: It is None unless the user's code runs with lazy images.
    """

    def __init__(
        self,
        spec: BatchSpec,
        cache: FileCache | None,
        allocate: Allocator | None,
        owns_process: bool,
    ) -> None:
        self._files = files = cache and OpenedFiles(cache, spec.simd)
        # The other options belong to a dataset, and not to files that a transform opens itself.
        decoding = DecodeOptions(spec.decoding[0].allow_truncated)
        store, level = (files.store, files.level) if files else (None, 0)
        self._context = RenderContext(spec.index, decoding, store, level, spec.simd)
        self.lazy: LazyImages | None = None
        if spec.lazy_images:
            self.lazy = LazyImages(
                self._context,
                owns_process=owns_process,
                cache_key=files.key if files else None,
                read_file=files.read if files else None,
            )
            self.lazy.allocate = allocate

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._context.as_current(), self.lazy or nullcontext():
            yield

    def count_into(self, metrics: BatchMetrics) -> None:
        """Adds what has been rendered since the last call."""
        counters = self._context.take_counters()
        hits, misses = self._files.take_counts() if self._files else (0, 0)
        metrics.index_hits += counters.index_hits
        metrics.index_misses += counters.index_misses
        metrics.cache_hits += counters.cache_hits + hits
        metrics.cache_misses += counters.cache_misses + misses
        metrics.index_problem = metrics.index_problem or self._context.index_problem
        for stage, seconds in counters.stage_seconds.items():
            if seconds:
                metrics.stage_seconds[stage] = metrics.stage_seconds.get(stage, 0.0) + seconds
                metrics.core_seconds_in_python += seconds
        lazy = self.lazy
        if lazy and (lazy.uses_images or lazy.turned_off or lazy.counts.opencv_calls):
            metrics.lazy = lazy.take_counts()
            metrics.lazy.declined.clear()  # `metrics.fallbacks` has them, with the files' names.
