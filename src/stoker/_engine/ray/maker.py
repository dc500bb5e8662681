"""The maker whose workers are Ray actors."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from stoker._engine.made import Made
from stoker._engine.processes.outcomes import Awaited, Outcome, pinning, pinning_device
from stoker._engine.processes.pickling import pickle_task
from stoker._engine.ray.brief import Bytes
from stoker._engine.ray.courier import Terms
from stoker._engine.ray.report import Report, Unpacker
from stoker._engine.ray.roster import Member
from stoker._engine.ray.troupe import Briefing, Troupe
from stoker._engine.work import Work
from stoker._sampling.batch_indices import BatchIndices


class InActors:
    """One loop's use of a loader's actors, which outlast it.

    Unlike worker processes they have the sources themselves, so no file passes through this host.
    """

    def __init__(self, work: Work, troupe: Troupe, seed: int, epoch: int) -> None:
        assert work.team is not None
        self._timeout = work.crew.timeout
        self._awaited = Awaited()
        self._courier, briefing = troupe.engage(work, seed, epoch)
        unpacker = Unpacker(pinning_device(work), spares=work.depth + 2)
        self._terms = Terms(
            call=partial(_call, briefing),
            receive=partial(_received, unpacker, pinning(work)),
            share=-(-(work.depth + 1) // work.team.actors),
        )

    @property
    def running(self) -> bool:
        return self._courier.running

    @property
    def ready(self) -> int:
        return self._awaited.ready

    def submit(self, step: BatchIndices) -> Callable[[], Made]:
        label = f"the batch at position {step.start} of epoch {step.epoch}"
        self._awaited.add(future := self._courier.submit(label, pickle_task(step), self._terms))
        return partial(self._take, future)

    def adopt(self, work: Work, first: BatchIndices | None) -> bool:
        return False

    def close(self) -> None:
        """Its steps are called off as they are dropped."""

    def _take(self, future: "Future[Outcome]") -> Made:
        made = self._awaited.take(future, self._timeout, self._courier.stop)
        while self._courier.warnings:
            warnings.warn(self._courier.warnings.popleft(), stacklevel=2)
        return made


def _call(briefing: Briefing, member: Member, step: bytes) -> "Future[Any]":
    return member.handle.call("make", briefing.heading, step, *briefing.pieces)


def _received(unpacker: Unpacker, pin: Callable[[Outcome], Outcome], pieces: list[Bytes]) -> Report:
    report = unpacker.unpack(pieces)
    return report._replace(outcome=pin(report.outcome))
