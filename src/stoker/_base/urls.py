"""The parts of a URL: its origin, what names the object, and what must stay secret.

No password, token or signature appears in an error, a warning, a report, a loader state, a pack or
a table in the cache. A dataset's URL is shown without its query. In a listed URL, known credentials
are left out, the parameters `id`, `name`, `file`, `filename`, `path`, `image`, `index`, `version`,
`versionId` and `generation` are shown, and the values of all others become `***`. A pickled dataset
does hold its URLs and options, since a worker needs them, and an archive or a Parquet file that is
downloaded whole is cached as it is.

The query is part of an object's identity, so `get?id=1` and `get?id=2` share nothing. Known
credentials are not, so a URL that is signed anew finds its local copy. These are `token`,
`access_token`, `auth_token`, `api_key`, `apikey`, and the signature parameters of S3, Google Cloud
Storage, CloudFront and Azure.
"""

# A URL is used whole only to make a request. `shown` and `redacted` give the forms for people and
# files, and `url_identity` the one for keys.

import hashlib
import re
from collections.abc import Iterable
from urllib.parse import unquote

_PROTOCOL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_AUTHORITY = re.compile(r"[^/?#]*")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}

# A password as people paste it may hold an unescaped "@" or "/".
_USERINFO = re.compile(r"(?<=://)(?:[^/:@\s\[]*:(?!\d*[/?#])[^@\s]*@(?:[^/?#\s]*@)?|[^/?#\s]*@)")
_WEB_START = re.compile(r"https?://", re.IGNORECASE)
# In running text, a query ends at a space or a quote, before any punctuation of the sentence.
_QUERY = re.compile(r"""([?#])([^\s"]*[^\s"'.,:;)>\]])""")
_SECRET_IN_BYTES = re.compile(rb"://[^/?#@\0]{0,2048}@|\?[\w.%\[\]-]{1,64}[=&]")
_SHORTEST_SECRET = 6  # Taking shorter words out of a message would garble it.

# The only query parameters whose values are shown. Any other could be a secret.
_PUBLIC = re.compile(
    r"(id|name|file|filename|path|image|index|version|versionid|generation)=[\w./-]*", re.IGNORECASE
)

_VERSION_4 = ("algorithm", "credential", "date", "expires", "signedheaders", "signature")
_TOKENS = {
    *("token", "access_token", "auth_token", "api_key", "apikey", "x-amz-security-token"),
    *(f"x-{store}-{name}" for store in ("amz", "goog") for name in _VERSION_4),
}
# The parameters that come with a signature. Without it, such names could mean anything.
_SIGNED = {
    "signature": ("expires", "policy", "key-pair-id", "awsaccesskeyid", "googleaccessid"),
    "sig": (
        *("sv", "ss", "srt", "sr", "sp", "st", "se", "si", "sip", "spr"),
        *("skoid", "sktid", "skt", "ske", "sks", "skv"),
    ),
}


def protocol_of(path: str) -> str | None:
    """The URL's scheme in lower case, or None for a local path."""
    return match[1].lower() if (match := _PROTOCOL.match(path)) else None


def is_web(path: str) -> bool:
    return _WEB_START.match(path) is not None


def authority_of(url: str) -> str:
    """The user, password, host and port of a URL, as they are written."""
    match = _AUTHORITY.match(url.partition("://")[2])
    return match[0] if match else ""


def origin_of(url: str) -> str:
    """The scheme, host and port in one spelling, such as `https://example.org:8443`."""
    protocol, host = protocol_of(url) or "", authority_of(url).rpartition("@")[2].lower()
    return f"{protocol}://{host.removesuffix(_DEFAULT_PORTS.get(protocol, ''))}"


def redacted(text: str) -> str:
    """Any text, without the passwords, tokens and signatures of the URLs in it."""
    start = text.find("://")
    if start < 0 or not ("?" in text or "@" in text or "#" in text):
        return text
    text = _without_userinfo(text)
    has_web_url = _WEB_START.search(text) is not None

    def safe(match: re.Match[str]) -> str:
        mark, query = match.groups()
        if "=" not in query and (mark == "#" or not has_web_url):
            return match[0]  # It is a wildcard, or part of a file's name.
        kept = "&".join(map(_hidden_value, _without_credentials(query)))
        return mark + kept if kept else ""

    return text[:start] + _QUERY.sub(safe, text[start:])


def scrubbed(message: str, url: str, secrets: Iterable[str] = ()) -> str:
    """A library's or a server's message about a URL, without any part of the URL's secrets.

    Unlike `redacted`, it also finds them where they are quoted apart from the URL.
    """
    password = authority_of(url).rpartition("@")[0].partition(":")[2]
    parameters = [one for one in url.partition("?")[2].split("&") if not _PUBLIC.fullmatch(one)]
    values = [one.partition("=")[2] or one for one in parameters]
    hidden = [one for one in (password, *secrets, *values) if len(one) >= _SHORTEST_SECRET]
    message = redacted(message)
    for secret in sorted({*hidden, *map(unquote, hidden)}, key=len, reverse=True):
        message = message.replace(secret, "***")
    return message


def may_hold_secrets(data: bytes) -> bool:
    """Whether some text has a URL with a query or a user in it, and so must not be saved."""
    if b"?" not in data and b"@" not in data:
        return False
    return _SECRET_IN_BYTES.search(data) is not None


def shown(path: str) -> str:
    """A dataset's path or URL for people to read. A web URL loses its whole query."""
    if not is_web(path):
        return redacted(path) if protocol_of(path) else path
    protocol, _, rest = re.split("[?#]", _without_userinfo(path))[0].partition("://")
    return f"{protocol.lower()}://{unquote(rest, errors='surrogateescape')}"


def unsigned(url: str) -> str:
    """A URL without the credentials of known kinds, so that it stays the same when signed again.

    It may still hold a secret of an unknown kind. Hash it, or pass it through `redacted`.
    """
    if "?" not in url and "@" not in url:
        return url
    if not protocol_of(url):
        return url
    base, _, query = _without_userinfo(url).partition("?")
    kept = "&".join(_without_credentials(query))
    return f"{base}?{kept}" if kept else base


def url_identity(url: str) -> str:
    """A key for an object that is the same under any signature, and holds no secret."""
    query = unsigned(url).partition("?")[2] if protocol_of(url) else ""
    digest = query and hashlib.sha256(query.encode(errors="surrogateescape")).hexdigest()
    return f"{shown(url)}?{digest}" if digest else shown(url)


def _without_userinfo(text: str) -> str:
    """Other protocols keep the user, who can be part of the address: `abfs://container@host`."""

    def safe(match: re.Match[str]) -> str:
        if text[: match.start()].lower().endswith(("http://", "https://")):
            return ""
        return match[0][:-1].partition(":")[0] + "@"

    return _USERINFO.sub(safe, text) if "@" in text else text


def _without_credentials(query: str) -> list[str]:
    parameters = [(part.partition("=")[0].lower(), part) for part in query.split("&")]
    ignored = _TOKENS
    for signature in _SIGNED.keys() & {name for name, _ in parameters}:
        ignored = ignored | {signature, *_SIGNED[signature]}
    return [part for name, part in parameters if name not in ignored]


def _hidden_value(parameter: str) -> str:
    if _PUBLIC.fullmatch(parameter):
        return parameter
    name, _, value = parameter.partition("=")
    return f"{name}=***" if value.strip("=") else "***"  # Base64 ends in "=".
