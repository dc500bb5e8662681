"""The cache folder, and the room that its parts may take."""

import functools
import hashlib
import os
import tempfile

import platformdirs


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


@functools.cache
def _temporary() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="stoker-")
