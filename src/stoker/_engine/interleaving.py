"""Takes batches from the workers' copies of an IterableDataset in turn, as DataLoader does."""

from collections import deque
from collections.abc import Callable

from stoker._base.errors import WorkersStopped
from stoker._base.seeding import Use, derived, seed_for_rank
from stoker._engine.from_stream import Opening, StreamReader
from stoker._engine.handover import hand_over
from stoker._engine.made import Delivery, Made
from stoker._engine.processes.maker import InProcesses
from stoker._engine.work import Place, Work
from stoker._engine.workforce import Workforce
from stoker._sampling.batch_indices import BatchIndices
from stoker._sampling.streams import Carried, StreamOrder, StreamPosition, StreamState


def count_streams(work: Work) -> int:
    return work.crew.count if work.place is Place.PROCESSES else 1


class Interleaving:
    def __init__(
        self,
        work: Work,
        order: StreamOrder,
        workforce: Workforce,
        seed: int,
        epoch: int,
        start: StreamState | None,
    ) -> None:
        self._work = work
        self._order = order
        self._workforce = workforce
        self._seed = seed_for_rank(seed, order.own_rank)
        self._epoch = epoch
        self._streams = list(start.each) if start else [StreamPosition()] * count_streams(work)
        self._turn = start.turn if start else 0
        self._readers: list[Callable[[], Made]] = []
        self._processes: InProcesses | None = None
        self._finished = False
        self._opens_all = not any(stream.ended for stream in self._streams)

    @property
    def is_finished(self) -> bool:
        return self._finished

    @property
    def carried(self) -> Carried:
        copies_stay = self._work.place is not Place.PROCESSES or self._work.crew.persistent
        if not copies_stay or all(stream.dataset is None for stream in self._streams):
            return Carried()
        each = tuple(StreamPosition(dataset=stream.dataset) for stream in self._streams)
        return Carried(StreamState(self._order.own_rank, 0, each), self._opens_all)

    def next(self) -> Delivery | None:
        """The workers outlive an error in the dataset, since only they know where it goes on."""
        try:
            while not all(stream.ended for stream in self._streams):
                if delivery := self._take_turn():
                    return delivery
        except BaseException as error:
            if isinstance(error, WorkersStopped) or not isinstance(error, Exception):
                self.stop(for_good=True)
            raise
        self.stop()
        self._finished = True
        return None

    def stop(self, for_good: bool = False) -> None:
        processes, self._processes, self._readers = self._processes, None, []
        if processes is not None:
            if for_good:
                processes.close()
            self._workforce.release(processes, finished=False)

    def _take_turn(self) -> Delivery | None:
        if not self._readers or (self._processes and not self._processes.running):
            self._open()
        number, before = self._turn, self._streams[self._turn]
        made = Made(None, 0, stream=before) if before.ended else self._read(number)
        self._turn = (number + 1) % len(self._streams)
        assert made.stream is not None
        self._streams[number] = made.stream
        if made.is_gap:
            return None
        step = BatchIndices(self._seed_of(number), self._epoch, before.samples, [], 0)
        streams = StreamState(self._order.own_rank, self._turn, tuple(self._streams))
        reached = sum(stream.samples for stream in self._streams)
        ready = self._processes.ready if self._processes else 0
        return Delivery(made, reached, streams, 0, ready, hand_over(self._work, step, made))

    def _read(self, number: int) -> Made:
        try:
            return self._readers[number]()
        except Exception as error:
            if not isinstance(error, WorkersStopped):
                self._turn = (number + 1) % len(self._streams)
            raise

    def _open(self) -> None:
        work, drop_last = self._work, self._order.drop_last
        openings = [
            Opening(self._seed_of(number), self._epoch, drop_last, stream)
            for number, stream in enumerate(self._streams)
        ]
        if work.place is not Place.PROCESSES:
            self._readers = [StreamReader(work.recipe, work.dataset, openings[0]).next_batch]
            return
        processes = self._workforce.hire(work, self._seed, self._epoch, None)
        assert isinstance(processes, InProcesses)
        self._processes, ahead = processes, work.depth // len(openings)
        self._readers = [
            _Remote(processes, number, opening, ahead).next_batch
            for number, opening in enumerate(openings)
        ]

    def _seed_of(self, stream: int) -> int:
        return derived(self._seed, 0, stream, Use.STREAM)


class _Remote:
    """One worker's stream, with some batches on order."""

    def __init__(self, processes: InProcesses, worker: int, opening: Opening, ahead: int) -> None:
        self._processes = processes
        self._worker = worker
        self._stream = processes.new_stream()
        self._ordered: deque[Callable[[], Made]] = deque()
        if not opening.start.ended:
            self._ordered.append(processes.pull(worker, self._stream, opening))
            self._ordered += (processes.pull(worker, self._stream) for _ in range(ahead - 1))

    def next_batch(self) -> Made:
        self._ordered.append(self._processes.pull(self._worker, self._stream))
        return self._ordered.popleft()()
