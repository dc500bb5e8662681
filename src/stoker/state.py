"""The stored form of a loader's position. docs/resuming.md describes the format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.sources.fingerprint import Fingerprint

VERSION = 1


@dataclass(frozen=True)
class State:
    seed: int
    epoch: int
    position: int
    shuffle: bool
    data: Fingerprint

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            # As text, since many JSON readers round integers above 2**53.
            "seed": self.seed if self.seed < 1 << 53 else str(self.seed),
            "epoch": self.epoch,
            "position": self.position,
            "shuffle": self.shuffle,
            "samples": self.data.size,
            "listing": self.data.listing,
            "probes": list(self.data.probes),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "State":
        if not isinstance(stored, Mapping) or "version" not in stored:
            raise ValueError("this is not a state from stoker.Loader.state_dict()")
        if stored["version"] != VERSION:
            raise ValueError(
                f"the state has format version {stored['version']!r}, and this release of stoker "
                f"reads version {VERSION}; upgrade stoker"
            )
        seed = _field(stored, "seed", int, str)
        if isinstance(seed, str) and seed.isdecimal():
            stored = {**stored, "seed": int(seed)}
        size = _number(stored, "samples", below=1 << 63)
        return cls(
            seed=_number(stored, "seed", below=1 << 64),
            epoch=_number(stored, "epoch", below=1 << 63),
            position=_number(stored, "position", below=size + 1),
            shuffle=_field(stored, "shuffle", bool),
            data=Fingerprint(
                size,
                _field(stored, "listing", str, type(None)),
                tuple(_field(stored, "probes", list, tuple)),
            ),
        )

    def check_fits(self, data: Fingerprint, shuffle: bool) -> None:
        if difference := data.difference(self.data):
            raise ValueError(f"the state is from other data: {difference}")
        if shuffle != self.shuffle:
            raise ValueError(
                f"the state was saved with shuffle={self.shuffle}; resuming it with "
                f"shuffle={shuffle} would lose some samples and repeat others"
            )


def _field(stored: Mapping[str, Any], key: str, *kinds: type) -> Any:
    if key not in stored:
        raise ValueError(f"the state is damaged: it has no {key!r}")
    if not isinstance(stored[key], kinds):
        raise ValueError(f"the state is damaged: {key!r} is {stored[key]!r}")
    return stored[key]


def _number(stored: Mapping[str, Any], key: str, below: int) -> int:
    number = int(_field(stored, key, int))
    if not 0 <= number < below:
        raise ValueError(f"the state is damaged: {key!r} is {number}")
    return number
