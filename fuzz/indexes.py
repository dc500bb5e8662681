"""Whatever bytes are in the files that stoker stores for itself, no sample is affected."""

import functools
import itertools
import os
import random
import zlib
from pathlib import Path

import numpy as np

from fuzz.checksums import with_checksum
from fuzz.core import INSTRUCTION_SETS, MAX_PIXELS, Declined, plan_of, render, scratch_folder
from fuzz.jpeg import photo, saved
from stoker import _core
from stoker._base.strings import Strings
from stoker._storage.cache import tables
from stoker._transforms.native import BLACK_BORDER, ops

MAX_BYTES = 1 << 14
OWN_MUTATIONS = 0.6
INSTRUMENTED = ("stoker._storage.cache.tables", "zipfile")

_BEST = INSTRUCTION_SETS[0]
_CROP = plan_of(ops.Pad((-21, -9, -3, -2), BLACK_BORDER))
_RECORDS = [bytes([number]) * (10 + 30 * number) for number in range(4)]
_CHECKSUM_BYTES = 16


def seeds():
    for number, (_, make) in enumerate(_KINDS):
        for variant in range(len(_jpegs())):
            yield bytes([number, variant]) + make(variant)


def mutate(_, rng):
    """Flips a few bits of a valid input, mostly near its start, where the offsets are."""
    data = bytearray(rng.choice(_sound_inputs()))
    for _ in range(rng.randint(1, 4)):
        data[rng.randrange(2, min(len(data), 8 << rng.randrange(12)))] ^= 1 << rng.randrange(8)
    return bytes(data)


@functools.cache
def _sound_inputs():
    return list(seeds())


def check(data):
    kind, variant = data[:2].ljust(2, b"\0")
    return _KINDS[kind % len(_KINDS)][0](data[2:], variant % len(_jpegs()))


@functools.cache
def _jpegs():
    """Returns JPEGs that are large enough for an index with several checkpoints in a row."""
    noise = np.random.default_rng(0).integers(0, 256, 100 * 40 * 3, np.uint8).tobytes()
    (image := photo(100, 40)).frombytes(noise)
    options = [{"subsampling": 0}, {"restart_marker_blocks": 3}, {"progressive": True}]
    files = [saved(image, quality=100, **own) for own in options]
    return [(file, render(file, _CROP)) for file in files]


@functools.cache
def _stored_index(variant):
    return _core.Renderer(_BEST, None, MAX_PIXELS).index_to_store(_jpegs()[variant][0])


def _render_with(index, jpeg):
    (path := scratch_folder() / "record").write_bytes(jpeg + index)
    simd = random.Random(zlib.crc32(index)).choice(INSTRUCTION_SETS)
    return render(str(path), _CROP, simd, span=(0, len(jpeg + index), len(jpeg), -1, 0, 0))


def _check_stored_index(index, variant):
    jpeg, expected = _jpegs()[variant]
    assert np.array_equal(_render_with(index, jpeg), expected)
    return "pack's index"


def _forgery(variant):
    """Returns the checkpoints, followed by the JPEG."""
    (jpeg, _), index = _jpegs()[variant], _stored_index(variant)
    assert with_checksum(jpeg, index[_CHECKSUM_BYTES:]) == index
    return index[_CHECKSUM_BYTES:] + jpeg


def _check_forged_index(content, variant):
    """A valid checksum spares a file its checks. Its pixels may be wrong, but no access."""
    (jpeg, _), size = _jpegs()[variant], len(_stored_index(variant)) - _CHECKSUM_BYTES
    jpeg = content[size:].ljust(len(jpeg), b"\0")[: len(jpeg)]
    try:
        _render_with(with_checksum(jpeg, content[:size]), jpeg)
    except Declined:
        return "forged index declined"
    return "forged index"


def _store():
    return _core.IndexStore(_BEST, str(scratch_folder() / "store"), 4, 1 << 20)


def _store_file():
    (path,) = scratch_folder().glob("store-*")
    return path


def _filled_store(_):
    store = _store()
    for jpeg, _ in _jpegs():
        render(jpeg, _CROP, store=store)
    return _store_file().read_bytes()


def _check_store(content, variant):
    _store()
    _store_file().write_bytes(content)
    store, (jpeg, expected) = _store(), _jpegs()[variant]
    for _ in range(2):
        assert np.array_equal(render(jpeg, _CROP, store=store), expected)
    return "index file"


def _cache(content):
    (path := scratch_folder() / "cache").write_bytes(content)
    return _core.CacheStore.open(_BEST, str(path), False, 7, len(_RECORDS), 1 << 16, 100)


def _put(cache, number):
    cache.put(number, [np.frombuffer(_RECORDS[number], np.uint8)])


def _filled_cache(variant):
    cache = _cache(b"")
    for number in range(variant, len(_RECORDS)):
        _put(cache, number)
    return (scratch_folder() / "cache").read_bytes()


def _check_cache(content, _):
    cache = _cache(content)
    for number, record in itertools.chain(enumerate(_RECORDS), enumerate(_RECORDS)):
        if (found := cache.find(number)) is None:
            _put(cache, number)
        else:
            assert found.tobytes() == record
            if number % 2:  # Its room goes through the list of gaps, which may be damaged too.
                cache.drop(number)
                _put(cache, number)
    return "sample cache"


def _table(variant):
    return {"numbers": np.arange(5 + variant), "names": Strings.of("abc"), "fact": [1, "x"]}


def _saved_table(variant):
    tables.save("fuzz", _table(variant))
    return Path(tables._path("fuzz")).read_bytes()


def _described(table):
    values = [vars(v) if isinstance(v, Strings) else v for _, v in sorted(table.items())]
    return repr((sorted(table), values))


def _check_table(content, _):
    os.makedirs(os.path.dirname(path := tables._path("fuzz")), exist_ok=True)
    Path(path).write_bytes(content)
    if (table := tables.load("fuzz")) is None:
        return "table refused"
    assert _described(table) in [_described(_table(v)) for v in range(len(_jpegs()))]
    return "table"


_KINDS = [
    (_check_stored_index, _stored_index),
    (_check_forged_index, _forgery),
    (_check_store, _filled_store),
    (_check_cache, _filled_cache),
    (_check_table, _saved_table),
]
