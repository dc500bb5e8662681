"""The cache folder, and the room that its parts may take."""

import functools
import hashlib
import os
import re
import tempfile

import platformdirs

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


def cache_folder(part: str) -> str:
    cache = os.environ.get("STOKER_CACHE_DIR") or platformdirs.user_cache_dir("stoker")
    return os.path.abspath(os.path.join(os.path.expanduser(cache), part))


def writable_folder(part: str) -> str:
    """If the cache is read-only, a temporary folder that lasts as long as the process."""
    folder = cache_folder(part)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return _temporary().name
    return folder if os.access(folder, os.W_OK) else _temporary().name


def file_name(identity: str) -> str:
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]


def budget(variable: str, default: str) -> int:
    """In bytes, from the environment."""
    return parse_size(variable, os.environ.get(variable) or default)


def parse_size(name: str, text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{name} must be a size such as 500MB or 20GiB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return min(int(float(number) * (1024 if binary else 1000) ** power), 1 << 62)


@functools.cache
def _temporary() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="stoker-")
