"""Makes the user's Python code a function of the sample's position too."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from stoker import _core
from stoker.order.schedule import Span

_SAMPLE, _BATCH, _MIXING = range(3)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Puts Python's, NumPy's and torch's global generators back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def seed_for_sample(span: Span, slot: int) -> None:
    _seed(_core.python_seed(span.seed, span.epoch, span.start + slot, _SAMPLE))


def seed_for_batch(span: Span) -> None:
    _seed(_core.python_seed(span.seed, span.epoch, span.start, _BATCH))


def seed_for_mixing(span: Span) -> None:
    _seed(_core.python_seed(span.seed, span.epoch, span.start, _MIXING))


def _seed(seed: int) -> None:
    # All three are Mersenne twisters. Each gets other bits, or their streams would be the same.
    random.seed(seed)
    np.random.seed(seed >> 32)
    # Not torch.manual_seed, which would also reseed the model's generators on the accelerator.
    torch.default_generator.manual_seed(seed)
