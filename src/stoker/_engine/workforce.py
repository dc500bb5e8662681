"""The workers of one loader, between its loops."""

from dataclasses import replace

from stoker._engine.made import Maker
from stoker._engine.makers import InCore, OnCaller
from stoker._engine.processes.maker import InProcesses
from stoker._engine.ray.maker import InActors
from stoker._engine.ray.troupe import Troupe
from stoker._engine.work import Place, Work
from stoker._sampling.batch_indices import BatchIndices


class Workforce:
    """A loop owns its workers, so leaving it stops them. Some are only lent to it.

    Those are persistent processes, and Ray's actors.
    """

    def __init__(self) -> None:
        self.troupe = Troupe()
        self._kept: Maker | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workforce, ()

    def staffed(self, work: Work) -> Work:
        """With the size of its team, if it is to have actors."""
        if work.executor is None:
            return work
        team = self.troupe.team_for(work)
        return replace(work, team=team, crew=replace(work.crew, count=team.cores))

    def hire(self, work: Work, seed: int, epoch: int, first: BatchIndices | None) -> Maker:
        if work.place is Place.ACTORS:
            return InActors(work, self.troupe, seed, epoch)
        if self._kept is None or not self._kept.adopt(work, first):
            self._close_kept()
            self._kept = _new_maker(work, seed, epoch)
        maker = self._kept
        if not _is_lent(maker):
            self._kept = None
        return maker

    def release(self, maker: Maker, finished: bool) -> None:
        """Threads that have `finished` an epoch stay, at work on the next."""
        if maker is self._kept:
            return
        if finished and isinstance(maker, InCore):
            self._close_kept()
            self._kept = maker
        else:
            maker.close()

    def dismiss(self) -> None:
        self.troupe.dismiss()
        self._close_kept()

    def _close_kept(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept.close()


def _new_maker(work: Work, seed: int, epoch: int) -> Maker:
    if work.place is Place.PROCESSES:
        return InProcesses(work, seed, epoch)
    return InCore(work) if work.source_set else OnCaller(work)


def _is_lent(maker: Maker) -> bool:
    return isinstance(maker, InProcesses) and maker.persistent
