"""Downloads a published dataset once, however many ranks ask at the same time."""

import base64
import contextlib
import glob
import hashlib
import os
import secrets
import time
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from urllib.parse import unquote

from stoker._base.errors import DataError, cause_of, printable
from stoker._base.progress import progress
from stoker._base.urls import authority_of, scrubbed, shown
from stoker._storage.cache.locks import exclusive
from stoker._storage.location import Location
from stoker._storage.session import Backoff, retry_after_of

_CHUNK = 1 << 20
_TRIES = 3
_SILENT_SECONDS = 30

_now, _sleep = time.monotonic, time.sleep


def download(folder: Location, name: str, urls: Sequence[str], md5: str) -> None:
    """Downloads a file from the first mirror that works. It gets its name once it is checked."""
    if folder.is_remote:
        raise ValueError(f"download=True needs a local folder, not {printable(folder)}")
    path = os.path.join(folder.path, name)
    if _is_there(path, md5):
        return
    os.makedirs(folder.path, exist_ok=True)
    hidden = os.path.join(folder.path, "." + name)
    with exclusive(hidden + ".lock"):
        if _is_there(path, md5):
            return
        for abandoned in glob.glob(glob.escape(hidden) + ".*.partial"):
            with contextlib.suppress(OSError):
                os.remove(abandoned)
        _try_mirrors(urls, f"{hidden}.{secrets.token_hex(4)}.partial", path, md5)


def _try_mirrors(urls: Sequence[str], draft: str, path: str, md5: str) -> None:
    """Each mirror gets a few tries. Throttling costs none, and is waited out as a last resort."""
    tries_left, failures = dict.fromkeys(urls, _TRIES), {}
    backoffs = {url: Backoff(_now()) for url in urls}
    while tries_left:
        # The mirrors that need not wait take turns.
        now = _now()
        url = min(tries_left, key=lambda one: (max(now, backoffs[one].until), -tries_left[one]))
        try:
            _sleep(backoffs[url].seconds_to_wait(now))
        except ConnectionError as error:
            failures[url] = str(error)
            del tries_left[url]
            continue
        try:
            return _fetch(url, draft, path, md5)
        except (OSError, HTTPException, ValueError) as error:
            failures[url] = scrubbed(cause_of(error), url)
            if (retry_after := retry_after_of(error)) is not None:
                backoffs[url].extend(_now(), retry_after, failures[url])
            elif (left := tries_left[url] - 1) > 0:
                tries_left[url] = left
            else:
                del tries_left[url]
    causes = "; ".join(f"{printable(shown(url))}: {why}" for url, why in failures.items())
    raise DataError(f"cannot download {causes}")


def _fetch(url: str, draft: str, path: str, md5: str) -> None:
    """urllib heeds the proxy variables, and needs no optional dependency."""
    try:
        with urllib.request.urlopen(_request(url), timeout=_SILENT_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            title = f"Downloading {os.path.basename(path)}"
            with open(draft, "wb") as file, progress(title, size, in_bytes=True) as advance:
                while chunk := response.read(_CHUNK):
                    advance(file.write(chunk))
                file.flush()
                os.fsync(file.fileno())
        if (found := _md5(draft)) != md5.lower():
            raise ValueError(f"its MD5 checksum is {found}, and should be {md5}")
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def _request(url: str) -> urllib.request.Request:
    """A user and password in the URL become a header, which no redirect passes on."""
    login, is_given, _ = authority_of(url).rpartition("@")
    request = urllib.request.Request(url.replace(f"{login}@", "", 1) if is_given else url)
    if is_given:
        encoded = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode())
        request.add_unredirected_header("Authorization", f"Basic {encoded.decode()}")
    return request


def _is_there(path: str, md5: str) -> bool:
    """Whether the file is there. Another of its name is an error: Fashion-MNIST uses MNIST's."""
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
