"""Fetches a published dataset, once, however many ranks ask at the same time."""

import hashlib
import os
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException

from filelock import FileLock

from stoker._base.errors import DataError, cause_of, printable
from stoker._base.progress import progress
from stoker._storage.location import Location, shown

_CHUNK = 1 << 20
_TRIES = 3
_SILENT_SECONDS = 30


def download(folder: Location, name: str, urls: Sequence[str], md5: str) -> None:
    """The file gets its name only once its checksum is right."""
    if folder.is_remote:
        raise ValueError(f"download=True needs a local folder, not {printable(folder)}")
    path = os.path.join(folder.path, name)
    if _is_there(path, md5):
        return
    os.makedirs(folder.path, exist_ok=True)
    hidden = os.path.join(folder.path, "." + name)
    with FileLock(hidden + ".lock"):
        if _is_there(path, md5):
            return
        failures = {}
        for url in [*urls] * _TRIES:
            if not (why := _fetch(url, hidden + ".partial", path, md5)):
                return
            failures[shown(url)] = why
    causes = "; ".join(f"{printable(url)}: {why}" for url, why in failures.items())
    raise DataError(f"cannot download {causes}")


def _fetch(url: str, draft: str, path: str, md5: str) -> str:
    """Returns why it failed, if it did."""
    try:
        with urllib.request.urlopen(url, timeout=_SILENT_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            title = f"Downloading {os.path.basename(path)}"
            with open(draft, "wb") as file, progress(title, size, in_bytes=True) as advance:
                while chunk := response.read(_CHUNK):
                    advance(file.write(chunk))
                file.flush()
                os.fsync(file.fileno())
        if (found := _md5(draft)) != md5.lower():
            return f"its MD5 checksum is {found}, and should be {md5}"
        os.replace(draft, path)
        return ""
    except (OSError, HTTPException) as error:
        return cause_of(error)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def _is_there(path: str, md5: str) -> bool:
    """Another file of that name is never replaced: Fashion-MNIST's have MNIST's names."""
    if not os.path.exists(path):
        return False
    if (found := _md5(path)) != md5.lower():
        raise DataError(
            f"{printable(path)} has the MD5 checksum {found}, and should have {md5}; "
            "delete it to download it again, or leave out download=True to use it as it is"
        )
    return True


def _md5(path: str) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()
