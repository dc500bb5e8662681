"""The signature on S3 reads, against botocore's."""

from datetime import datetime
from urllib.parse import quote

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials

from stoker._storage.s3 import Signer

PREFIXES = [
    "https://bucket.s3.eu-west-1.amazonaws.com/",
    "https://Store.Example.org:443/bucket/",
    "http://store.example.org:80/below/bucket/",
    "https://store.example.org:80/bucket/",
    "http://127.0.0.1:8080/bucket/",
    "http://[::1]:9000/bucket/",
]
KEYS = ["a/0.jpg", "a b+c=d&e?f#g%20~.jpg", "猫/é.jpg", "a//../b/./c.jpg"]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("token", [None, "to/ken+=="])
@pytest.mark.parametrize("passed_on", [{}, {"x-amz-request-payer": "requester"}])
def test_it_is_botocores(prefix, token, passed_on):
    signer = Signer(prefix, "eu-west-1", passed_on)
    for number, key in enumerate(KEYS):
        credentials = ReadOnlyCredentials(f"key-{number}", f"se/cret+{number}", token)
        request = AWSRequest("GET", prefix + quote(key), passed_on)
        S3SigV4Auth(credentials, "s3", "eu-west-1").add_auth(request)
        theirs = {name.lower(): value for name, value in request.headers.items()}
        now = datetime.strptime(theirs["x-amz-date"], "%Y%m%dT%H%M%S%z").timestamp()
        ours = signer.headers(quote(key), credentials, now)
        del ours["host"]  # botocore signs it, and leaves sending it to the connection.
        assert ours == theirs
