"""The stored form of a loader's position. docs/resuming.md describes the format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker._sampling.streams import StreamPosition, StreamState
from stoker._sources.fingerprint import Fingerprint

VERSION = 2


@dataclass(frozen=True)
class State:
    seed: int
    epoch: int
    position: int
    streams: StreamState | None
    shuffle: bool
    order: str
    data: Fingerprint
    sizes: Mapping[str, Any] | None = None  # of an adaptive batch size, which reads them itself

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            # As text, since many JSON readers round integers above 2**53.
            "seed": self.seed if self.seed < 1 << 53 else str(self.seed),
            "epoch": self.epoch,
            "position": self.position,
            "shuffle": self.shuffle,
            "order": self.order,
            "streams": self.streams and _stored_streams(self.streams),
            "samples": self.data.size,
            "listing": self.data.listing,
            "probes": list(self.data.probes),
        } | ({"sizes": self.sizes} if self.sizes else {})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "State":
        if not isinstance(stored, Mapping) or "version" not in stored:
            raise ValueError("this is not a state from stoker.Loader.state_dict()")
        if stored["version"] == 1:
            order = "shuffle" if stored.get("shuffle") else "sequence"
            stored = {**stored, "version": 2, "order": order, "streams": None}
        if stored["version"] != VERSION:
            raise ValueError(
                f"the state has format version {stored['version']!r}, and this release of stoker "
                f"reads versions up to {VERSION}; upgrade stoker"
            )
        seed = _field(stored, "seed", int, str)
        if isinstance(seed, str) and seed.isdecimal():
            stored = {**stored, "seed": int(seed)}
        return cls(
            seed=_number(stored, "seed", below=1 << 64),
            epoch=_number(stored, "epoch", below=1 << 63),
            position=_number(stored, "position", below=1 << 63),
            streams=_read_streams(_field(stored, "streams", Mapping, type(None))),
            shuffle=_field(stored, "shuffle", bool),
            order=_field(stored, "order", str),
            data=Fingerprint(
                _number(stored, "samples", below=1 << 63),
                _field(stored, "listing", str, type(None)),
                tuple(_field(stored, "probes", list, tuple)),
            ),
            sizes=stored.get("sizes"),
        )

    def check_fits(self, data: Fingerprint, shuffle: bool, order: str) -> None:
        if difference := data.difference(self.data):
            raise ValueError(f"the state is from other data: {difference}")
        if shuffle != self.shuffle:
            raise ValueError(
                f"the state was saved with shuffle={self.shuffle}; resuming it with "
                f"shuffle={shuffle} would lose some samples and repeat others"
            )
        if order != self.order and (self.position or not _are_samplers(order, self.order)):
            raise ValueError(
                f"the state's order is {self.order!r}, and this loader's is {order!r}; resuming "
                "would lose some samples and repeat others. To start an epoch afresh, use set_epoch"
            )

    def check_streams_fit(self, count: int, rank: int) -> None:
        assert self.streams is not None
        if len(self.streams.each) != count:
            raise ValueError(
                f"the state is of {len(self.streams.each)} stream(s), and this loader has {count}; "
                "an IterableDataset resumes only with the same num_workers"
            )
        own = any(s.dataset is not None or s.iterator is not None for s in self.streams.each)
        if own and self.streams.rank != rank:
            raise ValueError(
                f"the state holds that of rank {self.streams.rank}'s IterableDataset, and this is "
                f"rank {rank}; each rank has to save and load its own"
            )


def _are_samplers(*orders: str) -> bool:
    """Between epochs, one sampler can take over from another, as on a new number of ranks."""
    return all("sampler" in order for order in orders)


def _stored_streams(streams: StreamState) -> dict[str, Any]:
    return streams._asdict() | {"each": [stream._asdict() for stream in streams.each]}


def _read_streams(stored: Mapping[str, Any] | None) -> StreamState | None:
    if stored is None:
        return None
    each = tuple(
        StreamPosition(
            _number(stream, "samples", below=1 << 63),
            _field(stream, "ended", bool),
            _field(stream, "dataset", object),
            _field(stream, "iterator", object),
        )
        for stream in _field(stored, "each", list, tuple)
    )
    return StreamState(
        _number(stored, "rank", below=1 << 31), _number(stored, "turn", len(each)), each
    )


def _field(stored: Mapping[str, Any], key: str, *kinds: type) -> Any:
    if not isinstance(stored, Mapping) or key not in stored:
        raise ValueError(f"the state is damaged: it has no {key!r}")
    if not isinstance(stored[key], kinds):
        raise ValueError(f"the state is damaged: {key!r} is {stored[key]!r}")
    return stored[key]


def _number(stored: Mapping[str, Any], key: str, below: int) -> int:
    number = int(_field(stored, key, int))
    if not 0 <= number < below:
        raise ValueError(f"the state is damaged: {key!r} is {number}")
    return number
