"""The client for web servers: credentials by origin, redirects, proxies and index pages.

For web and FTP servers, `storage_options` go only to the origin (scheme, host and port) of the URLs
that you pass to `stoker.open`. A listed URL, or the target of a redirect, gets none if it has
another origin. Only the settings for timeouts, TLS and proxies apply to every request. If a local
list's URLs all have one origin, the options go to that. If they have several, use origins as the
keys of `storage_options`, or a protocol such as "s3://" for an object store, whose options apply to
all its buckets.

Web and S3 requests go through the proxy that `http_proxy` or `https_proxy` names, unless `no_proxy`
exempts the host. For web URLs, `all_proxy` and networks such as `10.0.0.0/8` work too.
"""

import asyncio
import atexit
import email
import html
import ipaddress
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from stoker._base import limits
from stoker._base.errors import import_extra
from stoker._base.urls import origin_of
from stoker._storage import responses
from stoker._storage.clients import Page
from stoker._storage.responses import Response, StatusError
from stoker._storage.storage import Blob, Entry

ANY_ORIGIN = "*"

_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_CONNECT_SECONDS, _SILENT_SECONDS = 10, 30
# A file that has just been written is looked up again until its date is in the past.
_SETTLING_PAUSES = (0.2,) * 5
# A link to a folder above it makes a tree without end.
_MAX_DEPTH = 16
_MAX_REMEMBERED_ORIGINS = 1024
# These options say how to connect, and go with every request. All others may be credentials.
_TRANSPORT = (
    *("timeout", "ssl", "verify_ssl", "ssl_context", "proxy", "proxy_auth", "proxy_headers"),
    *("connector", "connector_owner", "read_bufsize", "max_line_size", "max_field_size"),
    *("encoded", "trust_env"),
)
# fsspec passes all other options on to aiohttp's requests.
_FSSPEC_OPTIONS = (
    *("client_kwargs", "get_client", "encoded", "simple_links", "same_scheme", "size_policy"),
    *("block_size", "cache_type", "cache_options", "asynchronous", "loop", "max_paths"),
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time"),
)


class HttpClient:
    """Reads from any web server. A folder is an index page, which most servers can make.

    `options` has fsspec's options for each origin that was given some. They go with no request
    to another origin. Of those under `ANY_ORIGIN`, only the transport settings are used.
    """

    def __init__(self, options: dict[str, dict[str, Any]]) -> None:
        self._url = import_extra("yarl", "remote").URL
        general = _configured(options.get(ANY_ORIGIN, {}))
        self._anonymous = Sender(transport := _transport_settings(general))
        self._senders = {
            self._origin(self._parsed(origin)): Sender(_over(transport, _configured(own)))
            for origin, own in options.items()
            if origin != ANY_ORIGIN
        }
        self._has_credentials = any(own != _transport_settings(own) for own in options.values())
        self._is_encoded = any(own.get("encoded") for own in [general, *options.values()])

    async def stat(self, path: str) -> Entry | None:
        try:
            return await self._probe(path)
        except FileNotFoundError:
            # Not every server redirects to a folder's name with the slash.
            found = await self.stat(folder) if (folder := join(path, "")) != path else None
            return found if found and found.is_folder else None

    async def _probe(self, path: str) -> Entry:
        """Asks for the first byte, since a signed URL is not valid for HEAD."""
        pauses = list(_SETTLING_PAUSES)
        while True:
            async with self.get(path, responses.range_header(0, 1)) as response:
                is_page = response.headers.get("content-type", "").lower().startswith("text/html")
                has_ranges = "content-range" in response.headers and not is_page
                if not (has_ranges and pauses and responses.is_too_new(response.headers)):
                    return responses.entry_of_probe(response)._replace(is_folder=is_page)
            await asyncio.sleep(pauses.pop())

    async def entries(self, path: str) -> list[Entry]:
        pieces: list[bytes] = []
        async with self.get(join(path, ""), {}) as response:
            await responses.read_whole(response, pieces.append, limits.Unpacking(0).check)
        charset = email.message_from_string(
            f"Content-Type: {response.headers.get('content-type', '')}"
        ).get_content_charset("utf-8")
        return _links_in(
            b"".join(pieces).decode(charset, "replace"), str(response.url.with_user(None))
        )

    async def page(self, path: str, cursor: str) -> Page:
        """A cursor is the name of a folder, with a slash at its end."""
        if cursor.count("/") >= _MAX_DEPTH:
            raise ValueError(f"its folders are more than {_MAX_DEPTH} deep")
        found = [e._replace(name=cursor + e.name) for e in await self.entries(join(path, cursor))]
        files = [entry for entry in found if not entry.is_folder]
        return Page(files, [entry.name + "/" for entry in found if entry.is_folder])

    async def glob(self, pattern: str) -> list[str]:
        raise ValueError("a web server cannot be searched by a pattern; use braces: {000..146}")

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        return await responses.read(self.get, blob, offset, length)

    async def download(self, blob: Blob, write: Callable[[bytes], object]) -> None:
        await responses.download(self.get, blob, write)

    @asynccontextmanager
    async def get(self, path: str, headers: dict[str, str]) -> AsyncIterator[Response]:
        """Follows redirects itself, since aiohttp would send custom headers on to any host."""
        url = self._parsed(path, self._is_encoded)
        for hop in range(_MAX_REDIRECTS + 1):
            sender = self._senders.get(self._origin(url), self._anonymous)
            async with await sender.send(url, headers, is_redirect=hop > 0) as response:
                if response.status in _REDIRECTS and "location" in response.headers:
                    url = self._redirected(url, response.headers["location"])
                    continue
                is_withheld = sender is self._anonymous and self._has_credentials
                hint = _hint(url) if is_withheld and response.status >= 400 else ""
                responses.check_status(response.status, response.headers, hint)
                yield Response(response.status, response.headers, response.content.iter_any(), url)
                return
        raise ConnectionError(f"the server redirected more than {_MAX_REDIRECTS} times")

    @staticmethod
    def _origin(url: Any) -> tuple[str, str, int]:
        """It comes from the parsed URL that is connected to, so the two cannot disagree."""
        return url.scheme, (url.raw_host or "").lower(), url.port

    def _parsed(self, text: str, is_encoded: bool = False) -> Any:
        with suppress(ValueError):
            url = self._url(text, encoded=is_encoded)
            if url.scheme in ("http", "https") and url.raw_host and url.port:
                return url
        raise ValueError("it is not a valid HTTP URL, or redirects to one that is not")

    def _redirected(self, url: Any, location: str) -> Any:
        # A signature covers the exact spelling, so a URL that is fit to be sent is left alone.
        is_encoded = location.isascii() and " " not in location
        target = self._parsed(urljoin(str(url.with_user(None)), location), is_encoded)
        if url.raw_user and not target.raw_user and self._origin(target) == self._origin(url):
            return target.with_user(url.user).with_password(url.password)
        return target


class Sender:
    """Sends requests with one set of options, over its own connections and with its own cookies."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._aiohttp = aiohttp = import_extra("aiohttp", "remote")
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
        settings = {"timeout": timeout, **options.get("client_kwargs", {})}
        self._request = {
            name: value for name, value in options.items() if name not in _FSSPEC_OPTIONS
        }
        # aiohttp would also send a session's headers to the proxy, outside the encrypted tunnel.
        given = [dict(some.pop("headers", None) or {}) for some in (settings, self._request)]
        self._headers = {name.title(): value for some in given for name, value in some.items()}
        self._headers["Accept-Encoding"] = "identity"
        self._settings = settings
        self._request |= dict.fromkeys(
            ("allow_redirects", "auto_decompress", "raise_for_status"), False
        )
        self._make_session = options.get("get_client")
        self._session: Any = None
        chooses_proxy = "proxy" in self._request or bool(settings.keys() & {"proxy", "trust_env"})
        self._proxies: dict[str, str | None] | None = None if chooses_proxy else {}

    async def send(self, url: Any, headers: dict[str, str], is_redirect: bool = False) -> Any:
        """aiohttp's errors quote the URL or the server's words, so those are replaced."""
        options = self._request | {"headers": self._headers | headers}
        if is_redirect:
            options.pop("params", None)
        if self._proxies is not None:
            options["proxy"] = self._proxy_for(url, self._proxies)
        try:
            return await (self._session or await self._open()).get(url, **options)
        except self._aiohttp.ClientHttpProxyError as error:
            if error.status in (401, 403, 407):
                raise PermissionError(f"the proxy refused access with {error.status}") from None
            raise StatusError(error.status, error.headers or {}) from None
        except self._aiohttp.ClientResponseError:
            raise ConnectionError("the server's answer is not valid HTTP") from None
        except self._aiohttp.InvalidURL:
            raise PermissionError("the URL or its proxy's URL is not valid") from None
        except self._aiohttp.ClientError:  # Some of these are ValueErrors too.
            raise
        except ValueError as error:  # The options are at fault, so no sample is to be skipped.
            raise PermissionError(f"the request cannot be sent: {error}") from None

    async def _open(self) -> Any:
        """The session stays open for as long as the process runs."""
        web = import_extra("fsspec.implementations.http", "remote")
        session = await (self._make_session or web.get_client)(**self._settings)
        loop = asyncio.get_running_loop()
        atexit.register(
            _close, os.getpid(), partial(web.HTTPFileSystem.close_session, loop, session)
        )
        self._session = self._session or session
        return self._session

    @staticmethod
    def _proxy_for(url: Any, known: dict[str, str | None]) -> str | None:
        """aiohttp's `trust_env` would look it up for each request, on another thread."""
        origin = f"{url.scheme}://{url.raw_host}:{url.port}"
        if origin not in known:
            if len(known) >= _MAX_REMEMBERED_ORIGINS:
                known.clear()
            known[origin] = proxy_for(url.scheme, url.raw_host, url.port)
        return known[origin]


def join(path: str, name: str) -> str:
    """The URL of a file in a folder. It keeps the folder's query, which may grant access."""
    parts = urlsplit(path)
    tail = quote(name, errors="surrogateescape")
    return parts._replace(path=f"{parts.path.removesuffix('/')}/{tail}").geturl()


def proxy_for(scheme: str, host: str, port: int) -> str | None:
    """The proxy that `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` choose."""
    proxies = getproxies()
    general = proxies.get("all", "")
    proxy = proxies.get(scheme) or ("" if general.startswith("socks") else general)
    if not proxy or proxy_bypass(f"{host}:{port}") or _is_in_networks(host, proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_in_networks(host: str, no_proxy: str) -> bool:
    """Clusters list networks such as 10.0.0.0/8, which curl understands and urllib does not."""
    for name in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(name.strip(), strict=False):
                return True
    return False


def _hint(url: Any) -> str:
    origin = origin_of(str(url))
    return (
        f"; storage_options were not sent to {origin}, as they were not given for it. "
        f"To send some, pass storage_options={{{origin!r}: {{...}}}}"
    )


def _close(owner: int, close: Callable[[], None]) -> None:
    """A forked child must leave its parent's connections alone."""
    if os.getpid() == owner:
        close()


def _configured(options: dict[str, Any]) -> dict[str, Any]:
    """The options over the defaults from fsspec's configuration files and variables."""
    configured = import_extra("fsspec.config", "remote").conf
    return {**configured.get("http", {}), **configured.get("https", {}), **options}


def _over(defaults: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    settings = defaults.get("client_kwargs", {}) | options.get("client_kwargs", {})
    return defaults | options | {"client_kwargs": settings}


def _transport_settings(options: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if name in _TRANSPORT}
    if "client_kwargs" in options:
        kept["client_kwargs"] = _transport_settings(options["client_kwargs"])
    return kept


def _links_in(page: str, base: str) -> list[Entry]:
    """The files and folders that an index page links to, directly below its own address."""
    folder = unquote(urljoin(base, "."), errors="surrogateescape")
    found = {}
    for _, link in _LINK.findall(page):
        target = urlsplit(urljoin(base, html.unescape(link)))._replace(query="", fragment="")
        url = unquote(target.geturl(), errors="surrogateescape")
        name = url.removeprefix(folder)
        if url.startswith(folder) and name and "/" not in name.removesuffix("/"):
            found[name] = Entry(name.removesuffix("/"), name.endswith("/"))
    return list(found.values())
