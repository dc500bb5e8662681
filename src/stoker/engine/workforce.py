"""The workers of one loader, between its loops."""

from stoker.engine.made import Maker
from stoker.engine.makers import InCore, OnCaller
from stoker.engine.processes.maker import InProcesses
from stoker.engine.work import Place, Work
from stoker.order.step import Step


class Workforce:
    """A loop owns its workers, so leaving it stops them. Persistent processes are only lent."""

    def __init__(self) -> None:
        self._kept: Maker | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workforce, ()

    def hire(self, work: Work, seed: int, epoch: int, first: Step | None) -> Maker:
        if self._kept is None or not self._kept.adopt(work, first):
            self.dismiss()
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
            self.dismiss()
            self._kept = maker
        else:
            maker.close()

    def dismiss(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept.close()


def _new_maker(work: Work, seed: int, epoch: int) -> Maker:
    if work.place is Place.PROCESSES:
        return InProcesses(work, seed, epoch)
    return InCore(work) if work.catalogue else OnCaller(work)


def _is_lent(maker: Maker) -> bool:
    return isinstance(maker, InProcesses) and maker.persistent
