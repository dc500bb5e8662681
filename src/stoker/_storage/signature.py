"""AWS Signature Version 4, for one kind of request: a GET from S3 with no query.

botocore's signer takes a third of the time that a read costs, on the thread that makes all of them.
"""

import hashlib
import hmac
import time
from functools import lru_cache
from typing import Protocol
from urllib.parse import urlsplit

_ALGORITHM = "AWS4-HMAC-SHA256"
_NO_BODY = hashlib.sha256().hexdigest()
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Credentials(Protocol):
    access_key: str
    secret_key: str
    token: str | None


class Signer:
    """For URLs that start with `prefix`. The names of `headers` are in lower case."""

    def __init__(self, prefix: str, region: str, headers: dict[str, str]) -> None:
        url = urlsplit(prefix)
        host = url.netloc.rpartition("@")[2].lower().removesuffix(_USUAL_PORTS[url.scheme])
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
        signature = _mac(_key_for(credentials.secret_key, scope), text).hex()
        headers["authorization"] = (
            f"{_ALGORITHM} Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature}"
        )
        return headers


@lru_cache(maxsize=8)
def _key_for(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = _mac(key, part)
    return key


def _mac(key: bytes, text: str) -> bytes:
    # Not hmac.digest, which gives up the GIL for these few bytes.
    return hmac.new(key, text.encode(), hashlib.sha256).digest()
