"""The client for S3, with a fast path for reads.

botocore takes longer to build a request than the C++ core takes to decode the image. So the first
read of a bucket goes through s3fs, and later ones repeat that request with another key and a new
signature. One that is refused is made again through s3fs, and so is every read through a proxy.

obstore 0.12.1 would make the signer needless at about the same cost, but it hangs in a child that
was forked after its first use.
"""

import asyncio
import hashlib
import hmac
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from stoker._base.errors import import_extra
from stoker._storage import responses
from stoker._storage.clients import CONNECTIONS, FsspecClient, Page, entry_of
from stoker._storage.http import Sender
from stoker._storage.responses import Response
from stoker._storage.session import THROTTLING_STATUSES, http_status_of
from stoker._storage.storage import Blob, Entry, changed

_ALGORITHM = "AWS4-HMAC-SHA256"
_SCOPE = re.compile(rf"{_ALGORITHM} Credential=([^,]*)/\d+/([^/,]+)/s3/aws4_request")
_NO_BODY = hashlib.sha256().hexdigest()
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PASSED_ON = ("x-amz-request-payer", "x-amz-expected-bucket-owner")
_EVENT = "before-send.s3.GetObject"
_MAX_FAILURES = 2 * CONNECTIONS
_KEYS_PER_PAGE = 1000
_PIECE = 1 << 20


class Credentials(NamedTuple):
    """The same fields as botocore's frozen credentials."""

    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Credentials(...)"


@dataclass(repr=False)
class _Route:
    """How to repeat s3fs's request for any key of a bucket."""

    prefix: str  # The URL up to the key.
    headers: dict[str, str]
    signer: "Signer | None" = None  # Anonymous requests have none.
    credentials: Callable[[], Awaitable[Credentials]] | None = None
    failures: int = 0  # How many reads in a row have failed here and succeeded through s3fs.


class S3Client(FsspecClient):
    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        import_extra("s3fs", "s3")
        self._url = import_extra("yarl", "s3").URL
        configured = import_extra("fsspec.config", "s3").conf.get(protocol, {}) | options
        # Only the session retries, so that all requests share its back-off.
        settings = {
            "max_pool_connections": CONNECTIONS,
            "retries": {"mode": "standard", "total_max_attempts": 1},
            **configured.get("config_kwargs", {}),
        }
        super().__init__(protocol, options | {"config_kwargs": settings})
        self.fs.retries = 1
        self._sender = Sender({"proxy": None})
        self._routes: dict[str, _Route | None] = {}
        self._learning = asyncio.Lock()

    async def stat(self, path: str) -> Entry | None:
        """s3fs's own lookup does not report Content-Encoding."""
        if (arguments := self._arguments(path))["Key"] and not path.endswith("/"):
            with suppress(FileNotFoundError):
                head = await self.fs._call_s3("head_object", **arguments)
                entry = entry_of("", head | {"type": "file", "size": head["ContentLength"]})
                is_encoded = responses.encodings_of(head["ResponseMetadata"]["HTTPHeaders"])
                return entry._replace(has_ranges=entry.has_ranges and not is_encoded)
        return await super().stat(path)

    async def page(self, path: str, cursor: str) -> Page:
        """Lists page by page, so that a retry does not start a long listing again."""
        bucket, key, _ = self.fs.split_path(path)
        prefix = key.rstrip("/") + "/" if key else ""
        more = self.fs.req_kw | ({"ContinuationToken": cursor} if cursor else {})
        listing = await self.fs._call_s3(
            "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=_KEYS_PER_PAGE, **more
        )
        files = [
            entry_of(one["Key"].removeprefix(prefix), one | {"type": "file", "size": one["Size"]})
            for one in listing.get("Contents", ())
            if not one["Key"].endswith("/")
        ]
        return Page(files, [listing["NextContinuationToken"]] if listing.get("IsTruncated") else [])

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        return await responses.read(self._get, blob, offset, length, as_stored=True)

    async def download(self, blob: Blob, write: Callable[[bytes], object]) -> None:
        await responses.download(self._get, blob, write)

    @asynccontextmanager
    async def _get(self, path: str, headers: dict[str, str]) -> AsyncIterator[Response]:
        bucket, key, version = self.fs.split_path(path)
        output = None
        if bucket not in self._routes and not version:
            async with self._learning:
                if bucket not in self._routes:
                    output = await self._learn(path, headers)
        route = None if output or version else self._routes[bucket]
        if route and (direct := await self._send_directly(route, key, headers)):
            route.failures = 0
            async with direct:
                responses.check_status(direct.status, direct.headers)
                yield Response(direct.status, direct.headers, direct.content.iter_any())
            return
        output = output or await self._get_object(path, headers)
        if route:
            route.failures += 1
        with closing(output["Body"]) as body:
            facts = output["ResponseMetadata"]
            yield Response(facts["HTTPStatusCode"], facts["HTTPHeaders"], body.iter_chunks(_PIECE))

    def _arguments(self, path: str) -> dict[str, str]:
        bucket, key, version = self.fs.split_path(path)
        versioned = {"VersionId": version} if version else {}
        return {"Bucket": bucket, "Key": key, **versioned, **self.fs.req_kw}

    async def _get_object(self, path: str, headers: dict[str, str]) -> Any:
        try:
            return await self.fs._call_s3("get_object", **self._arguments(path), **headers)
        except OSError as error:
            if http_status_of(error)[0] == 416:
                raise changed() from None
            raise

    async def _send_directly(self, route: _Route, key: str, headers: dict[str, str]) -> Any:
        """Returns None if s3fs should try, as after a redirect or with a private certificate."""
        if route.failures > _MAX_FAILURES:
            return None
        key, signed = quote(key), route.headers
        if route.signer and route.credentials:
            signed = route.signer.headers(key, await route.credentials(), time.time())
        with suppress(Exception):
            url = self._url(route.prefix + key, encoded=True)
            response = await self._sender.send(url, signed | headers)
            if response.status in (200, 206, 416, *THROTTLING_STATUSES):
                return response
            response.release()
        return None

    async def _learn(self, path: str, headers: dict[str, str]) -> Any:
        """Reads through s3fs and watches the request, for the endpoint, region and identity."""
        bucket, key, _ = self.fs.split_path(path)
        await self.fs.set_session()
        client, task, sent = await self.fs.get_s3(bucket), asyncio.current_task(), []

        def watch(request: Any, **_: Any) -> None:
            if asyncio.current_task() is task:
                sent.append(request)

        client.meta.events.register(_EVENT, watch)
        try:
            output = await self._get_object(path, headers)
        finally:
            client.meta.events.unregister(_EVENT, watch)
        # Requests through a proxy are left to botocore, which has more settings for them.
        has_proxy = client.meta.config.proxies or _may_use_proxy(sent[-1].url if sent else "")
        self._routes[bucket] = await self._route(sent[-1], key) if sent and not has_proxy else None
        return output

    async def _route(self, request: Any, key: str) -> _Route | None:
        """Returns None for anything unusual, such as another kind of signature."""
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
        }
        if not request.url.endswith(quote(key)):
            return None
        prefix = request.url.removesuffix(quote(key))
        passed_on = {name: headers[name] for name in _PASSED_ON if name in headers}
        if "authorization" not in headers:
            return _Route(prefix, passed_on)
        scope = _SCOPE.match(headers["authorization"])
        credentials = await self._credentials() if scope else None
        if not scope or not credentials or (await credentials()).access_key != scope[1]:
            return None
        return _Route(prefix, passed_on, Signer(prefix, scope[2], passed_on), credentials)

    async def _credentials(self) -> Callable[[], Awaitable[Credentials]] | None:
        """The keys that s3fs was given, or else those of its session, which renews them."""
        given = self.fs.client_kwargs
        fixed = Credentials(
            self.fs.key or given.get("aws_access_key_id"),
            self.fs.secret or given.get("aws_secret_access_key"),
            self.fs.token or given.get("aws_session_token"),
        )
        if fixed.access_key:
            return partial(_ready, fixed)
        found = await self.fs.session.get_credentials()
        return found.get_frozen_credentials if found else None


async def _ready(credentials: Credentials) -> Credentials:
    return credentials


def _may_use_proxy(url: str) -> bool:
    scheme, host = urlsplit(url)[:2]
    return scheme in getproxies() and not proxy_bypass(host)


class Signer:
    """AWS Signature Version 4 for one kind of request: a GET from S3 with no query.

    It signs for URLs that start with `prefix`. The names of `headers` are in lower case.
    """

    def __init__(self, prefix: str, region: str, headers: dict[str, str]) -> None:
        url = urlsplit(prefix)
        host = url.netloc.rpartition("@")[2].lower().removesuffix(_DEFAULT_PORTS[url.scheme])
        self._folder, self._region = url.path, region
        self._headers = headers | {"host": host, "x-amz-content-sha256": _NO_BODY}

    def headers(self, quoted_key: str, credentials: Credentials, now: float) -> dict[str, str]:
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        headers = self._headers | {"x-amz-date": moment}
        if credentials.token:
            headers["x-amz-security-token"] = credentials.token
        names = ";".join(sorted(headers))
        lines = "".join(f"{name}:{value}\n" for name, value in sorted(headers.items()))
        request = f"GET\n{self._folder}{quoted_key}\n\n{lines}\n{names}\n{_NO_BODY}"
        scope = f"{moment[:8]}/{self._region}/s3/aws4_request"
        text = f"{_ALGORITHM}\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = _mac(_signing_key(credentials.secret_key, scope), text).hex()
        headers["authorization"] = (
            f"{_ALGORITHM} Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature}"
        )
        return headers


@lru_cache(maxsize=8)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = _mac(key, part)
    return key


def _mac(key: bytes, text: str) -> bytes:
    # hmac.digest would give up the GIL for these few bytes.
    return hmac.new(key, text.encode(), hashlib.sha256).digest()
