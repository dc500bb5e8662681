"""S3, with a short cut for reads.

botocore takes longer to put a request together than the core takes to decode the image. So the
first read of a bucket goes through s3fs, and later ones repeat that request with another key and a
new signature. Any that fails is made again through s3fs, which therefore has the last word.
"""

import asyncio
import contextlib
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

from stoker._base.errors import import_extra
from stoker._base.limits import LimitError
from stoker._storage.clients import CONNECTIONS, Client
from stoker._storage.http import HttpClient, body_of, check_status, part_header
from stoker._storage.signature import Signer
from stoker._storage.storage import Blob

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/([^/,]+)/s3/aws4_request")
_PASSED_ON = ("x-amz-request-payer", "x-amz-expected-bucket-owner")
_EVENT = "before-send.s3.GetObject"
_MAX_FAILURES = 2 * CONNECTIONS


@dataclass
class _Route:
    prefix: str  # of the URL, up to the key
    headers: dict[str, str]
    signer: Signer | None  # None if requests are not signed
    credentials: Any
    failures: int = 0  # in a row, where s3fs then succeeded


class S3Client(Client):
    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        import_extra("s3fs", "s3")
        configured = import_extra("fsspec.config", "s3").conf.get(protocol, {}) | options
        settings = {
            "max_pool_connections": CONNECTIONS,
            "retries": {"mode": "standard", "total_max_attempts": 3},
            **configured.get("config_kwargs", {}),
        }
        super().__init__(protocol, options | {"config_kwargs": settings})
        self.fs.retries = 1  # With botocore's and ours, s3fs's own would add up to minutes.
        self._web = HttpClient("http", {})
        self._routes: dict[str, _Route | None] = {}
        self._learning = asyncio.Lock()

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        bucket, key, _ = self.fs.split_path(blob.path)
        if bucket not in self._routes:
            async with self._learning:
                if bucket not in self._routes:
                    await self._learn(blob, bucket, key)
        route = self._routes[bucket]
        if route is None or route.failures > _MAX_FAILURES:
            return await super().read(blob, offset, length)
        try:
            data, route.failures = await self._read_directly(route, key, blob, offset, length), 0
        except Exception as error:
            if type(error) in (ValueError, LimitError):  # The file has changed, or is too large.
                raise
            data = await super().read(blob, offset, length)
            route.failures += 1
        return data

    async def _learn(self, blob: Blob, bucket: str, key: str) -> None:
        """Watches s3fs read one byte, which settles the endpoint, region and credentials."""
        await self.fs.set_session()
        client, sent = await self.fs.get_s3(bucket), []

        def watch(request: Any, **_: Any) -> None:
            sent.append(request)

        client.meta.events.register(_EVENT, watch)
        try:
            await super().read(blob, 0, 1)
        finally:
            client.meta.events.unregister(_EVENT, watch)
        self._routes[bucket] = None
        with contextlib.suppress(AttributeError, IndexError):  # Another botocore: no short cut.
            self._routes[bucket] = _route_of(client, sent[-1], key)

    async def _read_directly(
        self, route: _Route, key: str, blob: Blob, offset: int, length: int
    ) -> bytes:
        from yarl import URL

        key, headers = quote(key), route.headers
        if route.signer:
            credentials = await route.credentials.get_frozen_credentials()
            headers = route.signer.headers(key, credentials, time.time())
        headers = headers | part_header(blob, offset, length)
        session = await self._web.fs.set_session()
        options = {"headers": headers, "allow_redirects": False, "auto_decompress": False}
        async with session.get(URL(route.prefix + key, encoded=True), **options) as response:
            check_status(response)
            return await body_of(response, blob, offset, length)


def _route_of(client: Any, request: Any, key: str) -> _Route | None:
    """None for anything out of the ordinary, such as a proxy or another kind of signature."""
    headers = {
        name.lower(): value.decode() if isinstance(value, bytes) else value
        for name, value in request.headers.items()
    }
    scope = _SCOPE.match(headers.get("authorization", ""))
    scheme, _, host = request.url.split("/")[:3]
    has_proxy = client.meta.config.proxies or (
        scheme[:-1] in getproxies() and not proxy_bypass(host)
    )
    if (
        has_proxy
        or not request.url.endswith(quote(key))
        or ("authorization" in headers and not scope)
    ):
        return None
    prefix = request.url.removesuffix(quote(key))
    passed_on = {name: headers[name] for name in _PASSED_ON if name in headers}
    signer = Signer(prefix, scope[1], passed_on) if scope else None
    return _Route(prefix, passed_on, signer, client._request_signer._credentials)
