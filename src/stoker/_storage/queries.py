"""Which part of a URL's query names the object, and which only grants access to it."""

import hashlib

_VERSION_4 = ("algorithm", "credential", "date", "expires", "signedheaders", "signature")
_TOKENS = {
    *("token", "access_token", "auth_token", "api_key", "apikey", "x-amz-security-token"),
    *(f"x-{store}-{name}" for store in ("amz", "goog") for name in _VERSION_4),
}
# By the signature, what comes with it. Without it, such names could mean anything.
_SIGNED = {
    "signature": ("expires", "policy", "key-pair-id", "awsaccesskeyid", "googleaccessid"),
    "sig": (
        *("sv", "ss", "srt", "sr", "sp", "st", "se", "si", "sip", "spr"),
        *("skoid", "sktid", "skt", "ske", "sks", "skv"),
    ),
}


def without_credentials(query: str) -> str:
    parameters = [(part.partition("=")[0].lower(), part) for part in query.split("&")]
    ignored = set(_TOKENS)
    for signature in _SIGNED.keys() & {name for name, _ in parameters}:
        ignored |= {signature, *_SIGNED[signature]}
    return "&".join(part for name, part in parameters if name not in ignored)


def digest(query: str) -> str:
    """Empty if nothing in it names the object. It is hashed, as it may hold unknown secrets."""
    kept = without_credentials(query)
    return hashlib.sha256(kept.encode(errors="surrogateescape")).hexdigest() if kept else ""
