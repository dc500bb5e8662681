"""Seeds the generators that your code draws from, by the position of each sample.

The global generators of Python, NumPy and torch are seeded for each sample, from the seed, the
epoch and the sample's position. Each call of `collate_fn`, `mix`, `batch_hook` or `__getitems__` is
seeded from the batch's position. Seeding in `worker_init_fn` therefore has no effect on samples. On
the caller's thread the generators are restored afterwards, which does not hold while another of
your threads is drawing from them.

The same is done for any `random.Random`, NumPy `Generator` or `RandomState`, or CPU
`torch.Generator` that the dataset and its transforms hold. They are found at the start of each
epoch, in attributes, containers, closures, class attributes and the global variables that your code
names. The search runs no property, and reads only the first 128 entries of a list of rows. A
generator that is created inside `__getitem__` is not seeded.

Generators that are in the same state get the same seed, so two transforms that you seeded alike for
an image and its mask stay in step. All are restored after each batch, so a sampler or the training
loop can share one.
"""

import base64
import enum
import hashlib
import json
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from stoker import _core
from stoker._base.references import Reference, attributes, is_a, walk


def _set_numpy_state(state: Any) -> None:
    """NumPy reads the key item by item, which takes a quarter of the time from a list."""
    is_usual = isinstance(state, tuple)
    np.random.set_state((state[0], state[1].tolist(), *state[2:]) if is_usual else state)


_Generators = Sequence[tuple[Callable[[], Any], Callable[[Any], None]]]
_ALL: _Generators = (
    (random.getstate, random.setstate),
    (np.random.get_state, _set_numpy_state),
    (torch.get_rng_state, torch.set_rng_state),
)


class Use(enum.IntEnum):
    """What a seed is for, so that one position has several. Stored states rely on the numbers."""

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
    BLEND = 10


def derived(seed: int, epoch: int, position: int, use: Use) -> int:
    return _core.python_seed(seed, epoch, position, use)


def seed_for_rank(seed: int, rank: int) -> int:
    """Returns a seed for a rank that counts its own positions, so that ranks do not draw alike."""
    return derived(seed, 0, rank, Use.RANK) if rank else seed


_idle_draws = 0


def draw_seed(is_used: bool = True) -> int:
    """Draws a seed for native ops from torch's global generator, which is seeded per sample."""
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
    """Stops restoring the global generators: a worker process has no caller that needs them."""
    global _caller_is_here
    _caller_is_here = False


def borrowed_generators() -> AbstractContextManager[None]:
    """Puts Python's, NumPy's and torch's global generators back as they were."""
    return _restoring(_ALL if _caller_is_here else ())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators for one call of the user's code, and then restores them."""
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

        self._first_states = list(self._states)

    def in_place(self) -> AbstractContextManager[None]:
        return _swapped_in(self._generators, self._states)

    def have_been_used(self) -> bool:
        return _as_json(self._states) != _as_json(self._first_states)


class HeldGenerators:
    """The generators that datasets and transforms hold, as opposed to the global ones.

    A copy of such a generator would repeat its numbers in every worker and epoch. Generators that
    are found in equal states get equal seeds, since that is how a program gives an image and its
    mask the same crop. Of an IterableDataset only the transforms are searched: see
    `StreamGenerators` for the rest.
    """

    def __init__(self, *objects: Any) -> None:
        direct, streams = _find_generators(objects)
        self._found = direct + _in_transforms_of(streams, without=direct)
        self._accessors = [_accessors(reference.value) for reference in self._found]
        first: dict[object, int] = {}
        self._keys = [
            first.setdefault((_digest_of_state(found.value), _step_of(found)), found.path)
            for found in self._found
        ]

    def __len__(self) -> int:
        return len(self._found)

    def seed(self, seed: int) -> None:
        """Seeds them all for one sample."""
        for reference, key in zip(self._found, self._keys, strict=True):
            _seed(reference.value, b"%d %d" % (seed, key))

    def borrowed(self) -> AbstractContextManager[None]:
        """Restores them afterwards, since a sampler or the training loop may share them."""
        return _restoring(self._accessors)

    def have_been_used(self, seed: int) -> bool:
        """Whether anything has drawn from them since they were given this seed."""
        states = [_digest_of_state(reference.value) for reference in self._found]
        self.seed(seed)
        return states != [_digest_of_state(reference.value) for reference in self._found]


class StreamGenerators:
    """The generators of an IterableDataset itself, which may choose its rows.

    Workers and ranks often shuffle alike and then take a slice each, so seeding these for each
    sample would lose rows. They start each epoch from a function of their own state and the epoch.
    Those that agreed still agree, those that differed still differ, and an epoch can be replayed.
    """

    def __init__(self, stream: Any, epoch: int, per_sample: HeldGenerators) -> None:
        taken = {id(reference.value) for reference in per_sample._found}
        found = _generators_among(walk([stream], lambda value: not _is_generator(value)))
        own = [reference.value for reference in found if id(reference.value) not in taken]
        self._accessors = [_accessors(generator) for generator in own]
        with _restoring(self._accessors):
            for generator in own if epoch else ():
                _seed(generator, b"%d %b" % (epoch, _digest_of_state(generator)))
            self._states = [get() for get, _ in self._accessors]

    def in_place(self) -> AbstractContextManager[None]:
        return _swapped_in(self._accessors, self._states)


def save_generators(holder: Any, dataset: Any) -> str | None:
    """Returns the states of a sampler's generators as text, or None if it holds none."""
    found = _in_sampler(holder, dataset)
    states = {str(reference.path): _accessors(reference.value)[0]() for reference in found}
    return base64.b64encode(zlib.compress(_as_json(states).encode())).decode() if found else None


def load_generators(holder: Any, dataset: Any, saved: str) -> None:
    """Restores what `save_generators` returned. If that is damaged, nothing changes."""
    found = _in_sampler(holder, dataset)
    accessors = [_accessors(reference.value) for reference in found]
    before = [get() for get, _ in accessors]
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(saved), _MAX_SAVED_BYTES)
        states = dict(json.loads(text))
        for reference, (_, put) in zip(found, accessors, strict=True):
            if (state := states.get(str(reference.path))) is None:
                continue
            if isinstance(reference.value, random.Random):
                state = (state[0], tuple(state[1]), state[2])
            elif isinstance(reference.value, torch.Generator):
                state = torch.tensor(state, dtype=torch.uint8, device="cpu")
            put(state)
    except Exception as error:
        _set_states(accessors, before)
        raise ValueError(f"the state does not fit the sampler's generators: {error}") from error


def _in_sampler(holder: Any, dataset: Any) -> list[Reference]:
    def enters(value: Any) -> bool:
        return not (_is_generator(value) or value is dataset or is_a(value, Dataset))

    return _generators_among(walk([holder], enters))


def _as_json(states: Any) -> str:
    return json.dumps(states, default=lambda array: array.tolist())


_MAX_SAVED_BYTES = 1 << 26
_TRANSFORM_PACKAGES = ("albumentations", "imgaug", "monai", "timm", "torchvision")
_GENERATOR_TYPES = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATOR_TYPES) or is_a(value, torch.Generator)


def _find_generators(roots: Sequence[Any]) -> tuple[list[Reference], list[Any]]:
    """Returns the generators, and the streams among the roots, which are not searched."""
    streams = [root for root in roots if is_a(root, IterableDataset)]
    skipped = set(map(id, streams))
    references = walk(roots, lambda value: not _is_generator(value) and id(value) not in skipped)
    return _generators_among(references), streams


def _in_transforms_of(streams: list[Any], without: list[Reference]) -> list[Reference]:
    """Finds the generators in a stream's transforms, at any depth."""
    holders = list(walk(streams, lambda value: not _is_generator(value)))
    transforms = [r.value for r in holders if _is_transform(r.name, r.value)]
    own = [
        Reference(value, name, 0)
        for holder in holders
        if is_a(holder.value, IterableDataset)
        for name, value in attributes(holder.value)
        if not _is_transform(name, value)
    ]
    taken = {id(reference.value) for reference in _generators_among([*own, *without])}
    inside = walk([transforms], lambda v: not (_is_generator(v) or is_a(v, IterableDataset)))
    return [r._replace(path=~r.path) for r in _generators_among(inside) if id(r.value) not in taken]


def _is_transform(name: str, value: Any) -> bool:
    """Whether an attribute is named like a transform, or is of a library's class for them."""
    packages = {str(base.__module__).partition(".")[0] for base in type(value).__mro__}
    is_librarys = is_a(value, torch.nn.Module) or not packages.isdisjoint(_TRANSFORM_PACKAGES)
    return "transform" in name or "aug" in name or (is_librarys and callable(value))


def _generators_among(references: Iterable[Reference]) -> list[Reference]:
    """Leaves out the global generators, and those that take no seed or are on an accelerator."""
    seen, found = set(map(id, _global_generators())), []
    for reference in references:
        value = reference.value
        if not _is_generator(value) or isinstance(value, random.SystemRandom):
            continue
        if isinstance(value, np.random.Generator):
            value = value.bit_generator
        if id(value) not in seen and str(getattr(value, "device", "cpu")) == "cpu":
            seen.add(id(value))
            found.append(reference._replace(value=value))
    return found


def _global_generators() -> list[Any]:
    """Returns the objects behind the global functions, which a program may have patched."""
    numpys = vars(np.random.mtrand)["_rand"]
    return [vars(random)["_inst"], numpys, numpys._bit_generator, torch.default_generator]


def _step_of(generator: Reference) -> type | None:
    """albumentations gives all steps of a Compose its one seed, and they are not meant to agree."""
    kind = type(generator.holder)
    is_step = any(base.__module__.startswith("albumentations.") for base in kind.__mro__)
    return kind if is_step else None


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.RandomState):
        return partial(generator.get_state, legacy=False), generator.set_state
    if isinstance(generator, np.random.BitGenerator):
        return partial(getattr, generator, "state"), partial(setattr, generator, "state")
    return generator.get_state, generator.set_state


def _digest_of_state(generator: Any) -> bytes:
    return hashlib.blake2b(_as_json(_accessors(generator)[0]()).encode(), digest_size=16).digest()


def _seed(generator: Any, key: bytes) -> None:
    bits = int.from_bytes(hashlib.blake2b(key, digest_size=32).digest(), "little")
    if isinstance(generator, random.Random):
        generator.seed(bits >> 192)
    elif type(generator) is np.random.PCG64:
        # NumPy's default. Setting its state takes a tenth of the time of making a new one.
        state: Any = {"state": bits >> 128, "inc": bits % (1 << 128) | 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(bits).state
    elif isinstance(generator, np.random.RandomState):
        if isinstance(inner := generator._bit_generator, np.random.MT19937):
            generator.seed(bits >> 224)
        else:
            generator.set_state({**type(inner)(bits).state, "has_gauss": 0, "gauss": 0.0})
    else:
        generator.manual_seed(bits >> 193)


@contextmanager
def _swapped_in(generators: _Generators, states: list[Any]) -> Iterator[None]:
    """Runs the block from these states, and updates them."""
    with _restoring(generators):
        _set_states(generators, states)
        try:
            yield
        finally:
            states[:] = [get() for get, _ in generators]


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
