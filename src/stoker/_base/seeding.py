"""Makes the user's Python code a function of the sample's position too."""

import enum
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from stoker import _core

_Generators = Sequence[tuple[Callable[[], Any], Callable[[Any], None]]]
_ALL: _Generators = (
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (torch.get_rng_state, torch.set_rng_state),
)


class Use(enum.IntEnum):
    """Keeps the uses of one position apart. Saved states depend on these numbers."""

    SAMPLE = 0
    BATCH = 1
    MIXING = 2
    RANK = 3
    SAMPLER = 4
    STREAM = 5
    OPENING = 6
    WORKER = 7
    REPLACEMENT = 8
    HOOK = 9


def derived(seed: int, epoch: int, position: int, use: Use) -> int:
    return _core.python_seed(seed, epoch, position, use)


def seed_for_rank(seed: int, rank: int) -> int:
    """For ranks that count their positions separately, and so would all draw alike."""
    return derived(seed, 0, rank, Use.RANK) if rank else seed


_idle_draws = 0


def draw_seed(is_used: bool = True) -> int:
    """For native ops, from torch's global generator, which a loader seeds for each sample."""
    global _idle_draws
    _idle_draws += not is_used
    return int(torch.randint(1 << 62, (), device="cpu"))


def have_been_used(seed: int) -> bool:
    """Whether anything has drawn from the global generators since they were given this seed."""
    idle, found = _idle_draws, _next_draws()
    seed_generators(seed)
    for _ in range(idle):
        draw_seed()
    return found != _next_draws()


def _next_draws() -> tuple[float, float, int]:
    return random.random(), np.random.random(), draw_seed()


def seed_generators(seed: int) -> None:
    global _idle_draws
    _idle_draws = 0
    # All three are Mersenne twisters. Each gets other bits, or their streams would be the same.
    random.seed(seed)
    np.random.seed(seed >> 32)
    # Not torch.manual_seed, which would also reseed the model's generators on the accelerator.
    torch.default_generator.manual_seed(seed)


_caller_is_here = True


def keep_nothing() -> None:
    """In a worker process there is no caller whose generators have to be put back."""
    global _caller_is_here
    _caller_is_here = False


def borrowed_generators() -> AbstractContextManager[None]:
    """Puts Python's, NumPy's and torch's global generators back as they were."""
    return _restoring(_ALL if _caller_is_here else ())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For one call of the user's code."""
    with borrowed_generators():
        seed_generators(seed)
        yield


class PrivateGenerators:
    """Global generators for code that runs in several stretches, such as a sampler.

    Swapping NumPy's takes a hundred times as long as torch's, hence `torch_only`.
    """

    def __init__(self, seed: int, torch_only: bool) -> None:
        self._generators = _ALL[-1:] if torch_only else _ALL
        with _restoring(_ALL):
            seed_generators(seed)
            self._states = [get() for get, _ in self._generators]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with _restoring(self._generators):
            _set_states(self._generators, self._states)
            try:
                yield
            finally:
                self._states = [get() for get, _ in self._generators]


@contextmanager
def _restoring(generators: _Generators) -> Iterator[None]:
    states = [get() for get, _ in generators]
    try:
        yield
    finally:
        _set_states(generators, states)


def _set_states(generators: _Generators, states: list[Any]) -> None:
    for (_, put), state in zip(generators, states, strict=True):
        put(state)
