"""A finished batch, and what makes one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from stoker._engine.device.floats import Patches
from stoker._engine.work import Work
from stoker._sampling.batch_indices import BatchIndices
from stoker._sampling.streams import StreamPosition, StreamState


@dataclass
class Costs:
    """What it took to make one batch."""

    index_hits: int = 0
    index_misses: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    index_problem: str = ""
    declined: list[tuple[str, str]] = field(default_factory=list)  # names, and why Pillow got them
    stage_seconds: dict[str, float] = field(default_factory=dict)
    python_seconds: dict[str, float] = field(default_factory=dict)  # in a worker process


@dataclass
class Made:
    batch: Any
    samples: int
    padding: int = 0
    # By slot, for each sample that failed: the index of its stand-in, or None if it was skipped.
    changes: dict[int, Any] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # each sample's cause, stand-ins' too
    costs: Costs = field(default_factory=Costs)
    stream: StreamPosition | None = None  # of an IterableDataset, after this batch
    patches: list[Patches] = field(default_factory=list)  # by view, for a device to erase
    was_random: bool = False  # Python code drew random numbers for a sample that is to be kept.

    @property
    def is_gap(self) -> bool:
        """Whether there is no batch. A batch sampler may well ask for one of no samples."""
        return self.samples == 0 and bool(self.changes or self.stream)


@dataclass(frozen=True)
class Delivery:
    made: Made
    reached: int
    streams: StreamState | None = None
    mark: int = 0
    ready: int = 0  # batches that were finished when this one was asked for
    arrival: Callable[[], Any] | None = None  # gives the batch, if that is on its way to a device


class Maker(Protocol):
    """Workers of one kind. Dropping it stops them."""

    @property
    def running(self) -> bool: ...

    @property
    def ready(self) -> int:
        """How many batches are finished and waiting."""

    def submit(self, step: BatchIndices) -> Callable[[], Made]:
        """Starts on a batch. The result waits for it, and raises its error if it has one."""

    def adopt(self, work: Work, first: BatchIndices | None) -> bool:
        """Goes on for a new loop, if that gives just what new workers would."""

    def close(self) -> None: ...
