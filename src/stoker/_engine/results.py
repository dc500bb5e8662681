"""What comes back for each batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker._sampling.streams import StreamPosition, StreamState
from stoker._transforms.floats import Patches
from stoker._transforms.lazy import LazyCounts


@dataclass
class BatchMetrics:
    """What it took to make one batch."""

    index_hits: int = 0
    index_misses: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    index_problem: str = ""
    # The name of each sample that Pillow decoded, and the reason.
    fallbacks: list[tuple[str, str]] = field(default_factory=list)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    python_seconds: dict[str, float] = field(default_factory=dict)
    core_seconds_in_python: float = 0.0  # This much is in both of those.
    lazy: LazyCounts | None = None


@dataclass
class BatchResult:
    """A batch, as a worker returns it."""

    batch: Any
    samples: int
    padding: int = 0
    # For each slot whose sample failed: the index of its replacement, or None if it was skipped.
    changes: dict[int, Any] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # The cause, by the sample's label.
    metrics: BatchMetrics = field(default_factory=BatchMetrics)
    stream: StreamPosition | None = None  # Where an IterableDataset is after this batch.
    patches: list[Patches] = field(default_factory=list)  # For each view, what a device erases.
    was_random: bool = False  # Python code drew random numbers for a sample that will be cached.

    @property
    def is_skipped(self) -> bool:
        """Whether there is no batch. An empty batch that a batch sampler asked for is one."""
        return self.samples == 0 and bool(self.changes or self.stream)


# A batch that has been started. Calling it waits for the batch, and raises its error if it has one.
PendingBatch = Callable[[], BatchResult]


@dataclass
class Delivery:
    """A batch on its way to the consumer, with the position that the epoch has after it."""

    result: BatchResult
    reached: int
    streams: StreamState | None = None
    checksum: int = 0
    ready: int = 0  # How many batches were finished when this one was asked for.
    arrival: Callable[[], Any] | None = None  # Returns the batch, if it is being copied.
