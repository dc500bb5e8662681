"""A finished batch, and what makes one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from stoker.engine.work import Work
from stoker.order.step import Step
from stoker.order.streamed import Stream, Streams


@dataclass(frozen=True)
class Costs:
    """What the core reports of one batch."""

    index_hits: int
    index_misses: int
    index_problem: str
    pillow_reasons: list[str]
    stage_seconds: dict[str, float]


@dataclass
class Made:
    batch: Any
    samples: int
    padding: int = 0
    # By slot, for each sample that failed: the index of its stand-in, or None if it was skipped.
    changes: dict[int, Any] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # each sample's cause, stand-ins' too
    costs: Costs | None = None
    stream: Stream | None = None  # of an IterableDataset, after this batch

    @property
    def is_gap(self) -> bool:
        """Whether there is no batch. A batch sampler may well ask for one of no samples."""
        return self.samples == 0 and bool(self.changes or self.stream)


@dataclass(frozen=True)
class Delivery:
    made: Made
    reached: int
    streams: Streams | None = None
    mark: int = 0


class Maker(Protocol):
    """Workers of one kind. Dropping it stops them."""

    @property
    def running(self) -> bool: ...

    def submit(self, step: Step) -> Callable[[], Made]:
        """Starts on a batch. The result waits for it, and raises its error if it has one."""

    def adopt(self, work: Work, first: Step | None) -> bool:
        """Goes on for a new loop, if that gives just what new workers would."""

    def close(self) -> None: ...
