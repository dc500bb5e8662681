"""A state is refused with a ValueError and changes nothing, or the loader can go on from it."""

import functools
import itertools
import json

import numpy as np
from torch.utils.data import IterableDataset, RandomSampler, WeightedRandomSampler

import stoker
from fuzz.values import changed

MAX_BYTES = 2048
OWN_MUTATIONS = 0.8
INSTRUMENTED = ("stoker._loader.state", "stoker._sampling", "stoker._sources.fingerprint")

_SAMPLES = 12
_EPOCHS = 1 << 63  # as many as a state can count
_ARRAYS = stoker.sources.Arrays(np.zeros((_SAMPLES, 2, 2), np.uint8), range(_SAMPLES))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(_SAMPLES))


_LOADERS = [
    functools.partial(stoker.Loader, *arguments, num_workers=0, seed=1, **options)
    for arguments, options in [
        ((_ARRAYS, 4, True), {}),
        ((_ARRAYS, 3), {"distributed": (1, 2), "drop_last": True, "repeats": 2}),
        ((_ARRAYS, 4), {"sampler": RandomSampler(_ARRAYS)}),
        ((_ARRAYS, 4), {"sampler": WeightedRandomSampler(range(_SAMPLES), 9)}),
        ((_ARRAYS, stoker.AdaptiveBatchSize(2, 1, 6, memory=lambda: 0.5), True), {}),
        ((_ARRAYS, stoker.AdaptiveBatchSize(3, 2, 6, memory=lambda: 0.9)), {}),
        ((Stream(), 4), {}),
    ]
]


def seeds():
    for number, make in enumerate(_LOADERS):
        list(itertools.islice(loader := make(), 2))
        yield bytes([number]) + json.dumps(loader.state_dict()).encode()


def mutate(data, rng):
    try:
        return data[:1] + json.dumps(changed(json.loads(data[1:]), rng)).encode()
    except (ValueError, RecursionError):
        return data


def check(data):
    try:
        state = json.loads(data[1:])
    except (ValueError, RecursionError):
        return "no JSON"
    loader = _LOADERS[data[0] % len(_LOADERS)]()
    before = loader.state_dict()
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        if "state" not in str(error):
            raise
        assert loader.state_dict() == before, "a refused state has changed the loader"
        return "refused"
    try:
        for _ in range(2):
            assert len(list(itertools.islice(loader, _SAMPLES + 1))) <= _SAMPLES
    except ValueError as error:
        if "cannot load it" not in str(error):  # A stream's own state waits for its iterator.
            raise
        return "refused"
    except RuntimeError as error:
        if "same order again" not in str(error):  # A sampler's checksum waits for its iterator.
            raise
        return "refused"
    after = json.loads(json.dumps(loader.state_dict(), allow_nan=False))
    if state["epoch"] < _EPOCHS <= after["epoch"]:
        return "out of epochs"
    loader.load_state_dict(after)
    return "resumed"
