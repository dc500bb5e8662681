"""A loader's actors and what they have been told, from one loop to the next."""

from typing import Any, NamedTuple

from stoker._engine.processes.setup import Copied, first_worker_seed
from stoker._engine.ray.brief import Heading, pickled_brief, surroundings
from stoker._engine.ray.cluster import Cluster
from stoker._engine.ray.courier import Courier
from stoker._engine.ray.settings import Team
from stoker._engine.work import Work
from stoker._sampling.index_sampler import size_of
from stoker._sampling.streams import StreamOrder

_MAX_DEFAULT_CORES = 32
_MAX_DEFAULT_THREADS = 4


class Briefing(NamedTuple):
    heading: Heading
    pieces: tuple[Any, ...]  # references to them, in Ray's store
    copied: Copied
    samples: int


class Troupe:
    """The courier holds no reference to it, so dropping it ends the actors."""

    def __init__(self) -> None:
        self.team: Team | None = None  # of the latest loop
        self._index_bytes: dict[str, int] = {}
        self._room: tuple[int, int] | None = None
        self._hired: _Hired | None = None

    @property
    def index_bytes(self) -> int:
        """On all the hosts together."""
        return sum(self._index_bytes.copy().values())

    def team_for(self, work: Work) -> Team:
        executor = work.executor
        assert executor is not None
        # Asked only once, since what is free then shrinks by the actors' own share.
        cores, most_threads = self._room = self._room or _room(work)
        fitting = max(1, min(most_threads, cores // (executor.actors or 1)))
        threads = executor.threads or (1 if work.calls_users_code else fitting)
        self.team = Team(executor.actors or max(1, cores // threads), threads)
        return self.team

    def engage(self, work: Work, seed: int, epoch: int) -> tuple[Courier, Briefing]:
        assert work.team is not None
        if self._hired is None or not self._hired.suits(work.team):
            self._let_go()
            self._hired = _Hired(work.team, self._index_bytes)
        briefing = self._hired.briefing_for(work, seed, epoch)  # It may refuse, so it comes first.
        return self._hired.courier_for(work), briefing

    def dismiss(self) -> None:
        self._room = None
        self._let_go()

    def _let_go(self) -> None:
        hired, self._hired = self._hired, None
        if hired is not None:
            hired.stop()


class _Hired:
    """One team, on one connection to Ray."""

    def __init__(self, team: Team, index_bytes: dict[str, int]) -> None:
        self._team = team
        self._index_bytes = index_bytes
        self._cluster = Cluster()
        self._courier: Courier | None = None
        self._briefing: Briefing | None = None

    def suits(self, team: Team) -> bool:
        is_running = self._courier is None or self._courier.running
        return team == self._team and is_running and self._cluster.is_connected

    def courier_for(self, work: Work) -> Courier:
        assert work.executor is not None
        if self._courier is None:
            place = (self._cluster, work.executor, self._team, self._index_bytes)
            self._courier = Courier(self, *place)
        return self._courier

    def briefing_for(self, work: Work, seed: int, epoch: int) -> Briefing:
        last, samples = self._briefing, size_of(work.dataset)
        if last and work.crew.persistent and last.samples == samples and last.copied.fits(work):
            return last
        pieces = pickled_brief(work, self._team.actors)
        sent = dict(zip(last.heading.digests, last.pieces, strict=True)) if last else {}
        for digest, data in pieces:
            if digest not in sent:
                sent[digest] = self._cluster.put(data)
        digests = tuple(piece.digest for piece in pieces)
        has_state = work.calls_users_code or work.crew.init is not None
        edition = last.heading.edition + has_state if last else 0
        first_seed = first_worker_seed(work, seed, epoch)
        heading = Heading(digests, edition, first_seed, self._team.threads, *surroundings())
        self._briefing = Briefing(heading, tuple(map(sent.get, digests)), Copied(work), samples)
        return self._briefing

    def stop(self) -> None:
        if self._courier is not None:
            self._courier.stop()


def _room(work: Work) -> tuple[int, int]:
    """The cores to take, and the threads of an actor that any node has room for.

    Half is left of both, for a further loader such as that of the held-out data.
    """
    assert not isinstance(work.order, StreamOrder)
    cluster = Cluster()
    share = int(cluster.free_resources().get("CPU", 0)) // (2 * work.order.ranks)
    threads = min(cluster.node_cores(), default=1) // 2
    return min(share, _MAX_DEFAULT_CORES), min(threads, _MAX_DEFAULT_THREADS)
