"""The stored form of a loader's position.

Version 2 is a dict that JSON can hold, with these keys:

- `version`: 2.
- `seed`: from 0 to 2^64 - 1, as a decimal string from 2^53 on.
- `epoch`, `position`: the epoch, and how many of its samples all ranks together have delivered. If
  each rank runs its own sampler it counts one rank's, and with a batch sampler it counts batches.
- `shuffle`, `order`: the loader's `shuffle`, and the kind of order in words.
- `streams`: null, or for an IterableDataset its `rank`, the worker whose `turn` it is, and for
  `each` worker its `samples`, `ended`, the states of its `dataset` and `iterator`, and optionally a
  `checksum` of its samples.
- `samples`: the dataset's length, or 0 if it has none.
- `listing`: a hash of the relative paths, integer labels and subsets' indices, or null. Above
  16,384 rows it covers 1,024 evenly spaced ones.
- `probes`: the CRC-32 of up to four evenly spaced images, or null for one that could not be read.

These keys are optional:

- `digests`: a hash of all paths and subsets' indices, and a hash of all labels. Either may be null.
- `peeks`: how many peeks came `in_a_row`, and the `last_epoch` that they took a batch from.
- `sampler`: your sampler's `epoch`, the states of its `generators`, a `checksum` of the epoch's
  first 16 items, and its `next_epoch` if it counts epochs by itself. Without this key, loading sets
  the sampler to the loader's epoch.
- `seeded_in_epoch`: the epoch in which `generator` was last seeded, from which the shuffles count.
- `sizes`: an adaptive batch size's `pace`, and for the latest epochs a `record` of [samples in a
  global batch, steps].

Version 1 has no `order` or `streams`, and its `listing` covers every row. It loads as it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker._sampling.buckets import BucketPosition, BucketProgress
from stoker._sampling.state import Peeks
from stoker._sampling.streams import StreamPosition, StreamState
from stoker._sampling.user_sampler import SavedSampler, Snapshot
from stoker._sources.fingerprint import Digests, Fingerprint

VERSION = 2


@dataclass(frozen=True)
class State:
    """Keys that a release adds are optional, so that the format stays at its version."""

    seed: int
    epoch: int
    position: int
    streams: StreamState | None
    shuffle: bool
    order: str
    data: Fingerprint
    sizes: Mapping[str, Any] | None = None  # of an adaptive batch size, which reads them itself
    digests: Digests | None = None
    sampler: SavedSampler | None = None
    seeded_in_epoch: int = 0
    peeks: Peeks | None = None

    def to_dict(self) -> dict[str, Any]:
        optional = {
            "sizes": self.sizes,
            "digests": self.digests and any(self.digests) and list(self.digests),
            "sampler": self.sampler and _stored_sampler(self.sampler),
            "seeded_in_epoch": self.seeded_in_epoch,
            "peeks": self.peeks and self.peeks._asdict(),
            "buckets": isinstance(self.position, BucketPosition) and _stored_buckets(self.position),
        }
        return {
            "version": VERSION,
            # As text, since many JSON readers round integers above 2**53.
            "seed": self.seed if self.seed < 1 << 53 else str(self.seed),
            "epoch": self.epoch,
            "position": int(self.position),
            "shuffle": self.shuffle,
            "order": self.order,
            "streams": self.streams and _stored_streams(self.streams),
            "samples": self.data.size,
            "listing": self.data.listing,
            "probes": list(self.data.probes),
        } | {key: value for key, value in optional.items() if value}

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
            position=_read_position(stored),
            streams=_read_streams(_field(stored, "streams", Mapping, type(None))),
            shuffle=_field(stored, "shuffle", bool),
            order=_field(stored, "order", str),
            data=Fingerprint(
                _number(stored, "samples", below=1 << 63),
                _field(stored, "listing", str, type(None)),
                tuple(_field(stored, "probes", list, tuple)),
            ),
            sizes=stored.get("sizes"),
            digests=_read_digests(stored) if "digests" in stored else None,
            sampler=_read_sampler(stored["sampler"]) if "sampler" in stored else None,
            seeded_in_epoch=_optional_number(stored, "seeded_in_epoch") or 0,
            peeks=_read_peeks(stored["peeks"]) if "peeks" in stored else None,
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

    def check_digests(self, digests: Digests) -> None:
        if self.digests and (difference := digests.difference(self.digests)):
            raise ValueError(f"the state is from other data: {difference}")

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
                f"the state holds the state of rank {self.streams.rank}'s IterableDataset, and "
                f"this is rank {rank}; each rank has to save and load its own"
            )


def _are_samplers(*orders: str) -> bool:
    """Between epochs, one sampler can take over from another, as on a new number of ranks."""
    return all("sampler" in order for order in orders)


def _read_digests(stored: Mapping[str, Any]) -> Digests:
    digests = _field(stored, "digests", list, tuple)
    if len(digests) != len(Digests._fields):
        raise ValueError(f"the state is damaged: 'digests' is {digests!r}")
    return Digests(*digests)


def _stored_buckets(position: BucketPosition) -> dict[str, Any]:
    left, checksum, unread = position.progress
    return {"left": list(left), "checksum": checksum, "unread": list(unread)}


def _read_position(stored: Mapping[str, Any]) -> int:
    samples = _number(stored, "position", below=1 << 63)
    if "buckets" not in stored:
        return samples
    buckets = stored["buckets"]
    left, unread = (
        [_number({key: item}, key, below=1 << 63) for item in _field(buckets, key, list, tuple)]
        for key in ("left", "unread")
    )
    checksum = _number(buckets, "checksum", below=1 << 32)
    return BucketPosition.of(samples, BucketProgress(left, checksum, unread))


def _read_peeks(stored: Mapping[str, Any]) -> Peeks:
    return Peeks(*(_number(stored, key, below=1 << 62) for key in Peeks._fields))


def _stored_sampler(sampler: SavedSampler) -> dict[str, Any]:
    stored: dict[str, Any] = {"epoch": sampler.start.epoch}
    optional = {"next_epoch": sampler.next_epoch, "checksum": sampler.checksum}
    stored |= {key: value for key, value in optional.items() if value is not None}
    if sampler.generators is not None:
        stored["generators"] = {
            "start": sampler.start.generators,
            "now": sampler.generators,
            "origin": sampler.origin,
            "rank": sampler.rank,
        }
    return stored


def _read_sampler(stored: Mapping[str, Any]) -> SavedSampler:
    epoch = _field(stored, "epoch", int, type(None))
    saved = SavedSampler(
        Snapshot(epoch, None),
        next_epoch=_optional_number(stored, "next_epoch"),
        checksum=_optional_number(stored, "checksum"),
    )
    if (generators := stored.get("generators")) is None:
        return saved
    return saved._replace(
        start=Snapshot(epoch, _field(generators, "start", str, type(None))),
        generators=_field(generators, "now", str),
        origin=_field(generators, "origin", int),
        rank=_field(generators, "rank", int),
    )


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
            _optional_number(stream, "checksum"),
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


def _optional_number(stored: Mapping[str, Any], key: str) -> int | None:
    return None if stored.get(key) is None else _number(stored, key, below=1 << 63)


def _number(stored: Mapping[str, Any], key: str, below: int) -> int:
    number = int(_field(stored, key, int))
    if not 0 <= number < below:
        raise ValueError(f"the state is damaged: {key!r} is {number}")
    return number
