"""Computes a seek index's checksum as csrc/cache/checksums.h does, to forge indexes."""

import functools
import struct

import numpy as np

_GOLDEN_RATIO, _MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1


def with_checksum(jpeg, index):
    return struct.pack("<2Q", *map(_key, _digest(jpeg), _digest(index))) + index


def _scramble(x):
    x &= _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def _key(*parts):
    return functools.reduce(lambda key, part: _scramble((key ^ part) + _GOLDEN_RATIO), parts, 0)


_STARTS, _STEPS = np.array([_key(i) | 1 for i in range(16)], np.uint64).reshape(2, 8)


def _digest(data):
    words = np.frombuffer(data + bytes(64 - len(data) % 64), "<u8").reshape(-1, 8)
    keyed = words ^ (_STARTS + _STEPS * np.arange(1, len(words) + 1, dtype=np.uint64)[:, None])
    products = (keyed & np.uint64(0xFFFFFFFF)) * (keyed >> np.uint64(32))
    low, high = _scramble(len(data)), _GOLDEN_RATIO
    for total in [*words.sum(0).tolist(), *products.sum(0).tolist()]:
        low = _scramble(low ^ total)
        high = _scramble(high + low)
    return low, high
