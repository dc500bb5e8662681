"""Makes the user's Python code a function of the sample's position too."""

import enum
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stoker import _core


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
    STAND_IN = 8


def derived(seed: int, epoch: int, position: int, use: Use) -> int:
    return _core.python_seed(seed, epoch, position, use)


def seed_for_rank(seed: int, rank: int) -> int:
    """For ranks that count their positions separately, and so would all draw alike."""
    return derived(seed, 0, rank, Use.RANK) if rank else seed


def seed_generators(seed: int) -> None:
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


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Puts Python's, NumPy's and torch's global generators back as they were."""
    states = _get_states() if _caller_is_here else None
    try:
        yield
    finally:
        if states:
            _set_states(states)


class PrivateGenerators:
    """Global generators for code that runs in several stretches, such as a sampler."""

    def __init__(self, seed: int) -> None:
        with borrowed_generators():
            seed_generators(seed)
            self._states = _get_states()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with borrowed_generators():
            _set_states(self._states)
            try:
                yield
            finally:
                self._states = _get_states()


def _get_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
