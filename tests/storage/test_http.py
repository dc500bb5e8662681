"""Servers that redirect, throttle, compress, replace objects and give wrong answers.

One scripted server stands for both a web server and S3, whose GET is the same.
"""

import asyncio
import base64
import gzip
import hashlib
import http.server
import pickle
import threading
import time
import traceback
import zlib
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import pytest
import writers as w
from support import make_jpeg, records, targets

import stoker
from stoker._sources import download
from stoker._storage import session
from stoker._storage.http import proxy_for
from stoker._storage.location import Location

JPEG = make_jpeg(16, 16)
HEADERS = {"headers": {"Authorization": "Bearer hush-hush", "X-Api-Key": "hush-hush"}}
SIGNED = "?X-Amz-Signature=hush-hush&unknown=hush-hush"
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>"

USED_SESSIONS = []


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers))
        answer = self.server.hook(self) or self.usual()
        if isinstance(answer, bytes):
            self.close_connection = True
            self.wfile.write(answer)
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def usual(self, span=None):
        if (data := self.server.files.get(self.path.partition("?")[0])) is None:
            return 404, {}, b""
        headers = self.server.headers(data)
        asked = self.headers.get("Range") if self.server.has_ranges else None
        if not (span := span or (asked and [int(n) for n in asked[6:].split("-")])):
            return 200, headers, data
        part = data[span[0] : span[1] + 1]
        where = f"bytes {span[0]}-{span[0] + len(part) - 1}/{len(data)}"
        return 206, headers | {"Content-Range": where}, part

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    has_ranges = True

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.hook = files, [], lambda request: None
        self.headers = lambda data: {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_):
        pass  # Clients hang up on answers that they refuse.

    def saw_secret(self):
        return any("hush" in request.path + str(request.headers) for request in self.requests)

    def open(self, protocol, name="x.tar"):
        if protocol == "http":
            return stoker.open(f"{self.url}/bucket/{name}")
        options = {"key": "local", "secret": "local", "endpoint_url": self.url}
        if protocol == "s3fs":  # Any proxy setting sends all reads through s3fs.
            options["config_kwargs"] = {"proxies": {"https": self.url}}
        return stoker.open(f"s3://bucket/{name}", storage_options=options)


@pytest.fixture
def serve():
    servers = []

    def start(files=None):
        servers.append(server := Server(files or {}))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.socket.close()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only by sleeping, which takes none."""
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds + 1e-9

    async def pause(seconds):
        sleep(seconds)
        await asyncio.sleep(0)

    for module, how in ((session, pause), (download, sleep)):
        monkeypatch.setattr(module, "_now", lambda: clock.now)
        monkeypatch.setattr(module, "_sleep", how)
    monkeypatch.setattr("stoker._storage.http._SETTLING_PAUSES", (0,) * 5)
    # A back-off on this clock must not outlive the test, and a session must never be freed.
    monkeypatch.setattr("stoker._storage.remote._sessions", sessions := {})
    USED_SESSIONS.append(sessions)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return clock


@pytest.fixture(params=["http", "s3", "s3fs"])
def protocol(request):
    return request.param


@pytest.fixture
def shard(tmp_path):
    def write(labels):
        samples = [(JPEG + b"%d" % label, label) for label in labels]
        w.write_shards(tmp_path, samples, each=len(samples))
        return (tmp_path / "x-000.tar").read_bytes()

    return write


def pairs(source):
    return [record[:2] for record in records(source)]


def expected(labels):
    return [(JPEG + b"%d" % label, label) for label in labels]


def all_text(error):
    """What any tool could print of an error, suppressed contexts included."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception(error)) + repr(error)
    return own + all_text(error.__cause__) + all_text(error.__context__)


def date(seconds):
    return formatdate(1e9 + seconds, usegmt=True)


def list_of(*urls):
    return "\n".join(["url,label", *(f"{url},{n}" for n, url in enumerate(urls))]).encode()


# Credentials


@pytest.mark.parametrize(
    "options",
    [HEADERS, {"client_kwargs": HEADERS}, {"cookies": {"a": "hush"}}, {"params": {"a": "hush"}}],
)
def test_a_remote_list_keeps_its_options_from_other_origins(serve, options):
    own, other = serve({"/a.jpg": JPEG}), serve({"/b.jpg": JPEG})
    own.files["/x.csv"] = list_of(f"{other.url}/b.jpg", f"{own.url}/a.jpg")
    assert targets(stoker.open(f"{own.url}/x.csv", storage_options=options)) == [0, 1]
    assert all("hush" in request.path + str(request.headers) for request in own.requests)
    assert other.requests
    assert not other.saw_secret()


def test_so_does_a_parquet_file(serve, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    own, other = serve(), serve({"/b.jpg": JPEG})
    images = [
        {"bytes": JPEG, "path": None},
        {"bytes": None, "path": f"{other.url}/b.jpg?token=t0k"},
    ]
    pq.write_table(pa.table({"image": images, "label": [0, 1]}), tmp_path / "x.parquet")
    own.files["/x.parquet"] = (tmp_path / "x.parquet").read_bytes()
    source = stoker.open(f"{own.url}/x.parquet", storage_options=HEADERS)
    assert pairs(source) == [(JPEG, 0), (JPEG, 1)]
    assert not other.saw_secret()
    assert "t0k" not in source.name(1)


def test_a_local_list_of_several_origins_needs_options_by_origin(serve, tmp_path):
    own, other = serve({"/a.jpg": JPEG}), serve({"/b.jpg": JPEG})
    own.hook = lambda request: None if "X-Api-Key" in request.headers else (401, {}, b"")
    (path := tmp_path / "x.csv").write_bytes(list_of(f"{own.url}/a.jpg"))
    assert targets(stoker.open(path, storage_options=HEADERS)) == [0]
    path.write_bytes(list_of(f"{other.url}/b.jpg", f"{own.url}/a.jpg"))
    with pytest.raises(stoker.DataError, match=rf"401.*storage_options=\{{'{own.url}'"):
        records(stoker.open(path, storage_options=HEADERS))
    assert targets(stoker.open(path, storage_options={own.url: HEADERS})) == [0, 1]
    assert not other.saw_secret()


def test_shards_that_the_user_names_all_get_the_options(serve, shard):
    servers = [serve({f"/{name}.tar": shard([n])}) for n, name in enumerate("ab")]
    urls = [server.url + path for server in servers for path in server.files]
    assert targets(stoker.open(urls, storage_options=HEADERS)) == [0, 1]
    assert all(server.saw_secret() for server in servers)


@pytest.mark.parametrize("login", ["", "me:hush@"])
def test_a_redirect_takes_credentials_only_within_the_origin(serve, shard, login):
    own, other = serve(), serve({"/x.tar": shard([3])})
    moves = {"/first.tar": f"{own.url}/second.tar", "/second.tar": f"{other.url}/x.tar?s=a%2Fb"}
    own.hook = lambda r: (302, {"Location": moves[r.path]}, b"") if r.path in moves else None
    url = own.url.replace("//", f"//{login}") + "/first.tar"
    assert targets(stoker.open(url, storage_options={} if login else HEADERS)) == [3]
    header = f"Basic {base64.b64encode(b'me:hush').decode()}" if login else "Bearer hush-hush"
    assert {request.headers["Authorization"] for request in own.requests} == {header}
    assert {(r.path, r.headers["Authorization"]) for r in other.requests} == {
        ("/x.tar?s=a%2Fb", None)
    }
    assert not other.saw_secret()


def test_a_redirect_from_s3_takes_no_session_token_along(serve, shard):
    own, other = serve({"/bucket/x.tar": shard([3])}), serve({"/bucket/x.tar": shard([3])})
    options = {"key": "local", "secret": "local", "token": "hush-hush", "endpoint_url": own.url}
    source = stoker.open("s3://bucket/x.tar", storage_options=options)
    region = {"x-amz-bucket-region": "us-east-1"}
    own.hook = lambda request: (307, region | {"Location": other.url + request.path}, b"")
    with pytest.raises(stoker.DataError, match="Temporary Redirect"):
        source.record(0)
    assert (own.saw_secret(), other.requests) == (True, [])


def test_a_bucket_in_another_region_is_signed_for_that(serve, shard):
    server, moved = serve({"/bucket/x.tar": shard([3])}), {"x-amz-bucket-region": "eu-west-3"}
    server.hook = lambda r: None if "eu-west-3" in r.headers["Authorization"] else (301, moved, b"")
    source = server.open("s3")
    server.requests.clear()
    assert (targets(source), len(server.requests)) == ([3], 1)


def test_another_scheme_is_another_origin(serve):
    server = serve({"/a.jpg": JPEG})
    secure = Location.of(server.url.replace("http:", "https:") + "/x.csv", HEADERS)
    url = f"{server.url}/a.jpg"
    assert Location(secure.storage_for([url]), url).read() == JPEG
    assert not server.saw_secret()


def test_fsspecs_configured_headers_stay_with_the_origin_too(serve, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", HEADERS)
    own, other = serve(), serve({"/b.jpg": JPEG})
    own.files["/x.csv"] = list_of(f"{other.url}/b.jpg")
    assert targets(stoker.open(f"{own.url}/x.csv")) == [0]
    assert (own.saw_secret(), other.saw_secret()) == (True, False)


# Secrets


@pytest.mark.parametrize(
    "hook",
    [
        lambda request: (302, {"Location": request.path}, b""),
        lambda request: (302, {"Location": "gopher:" + request.path}, b""),
        lambda request: b"HTTP/1.1 %s\r\n\r\n" % request.path.encode(),
        lambda request: b"HTTP/1.1 500 %s\r\n\r\n" % request.path.encode(),
        lambda request: b"HTTP/1.1 200 OK\r\nLocation: %s\r\n" % request.path.encode(),
        lambda request: (403, {}, b""),
        lambda request: (404, {}, b""),
        lambda request: (429, {"Retry-After": 9999}, b""),
    ],
)
def test_no_error_shows_a_secret(serve, tmp_path, caplog, hook):
    server = serve()
    server.hook = hook
    url = server.url.replace("//", "//me:hush@") + "/x.tar" + SIGNED
    with pytest.raises(stoker.DataError, match=r"x\.tar") as opening:
        stoker.open(url)
    with pytest.raises(stoker.DataError, match=r"x\.tar") as downloading:
        download.download(Location.of(str(tmp_path)), "x.tar", [url], "0" * 32)
    for caught in (opening, downloading):
        assert "hush" not in all_text(caught.value) + caplog.text


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_list_of_signed_urls_leaves_no_secret_anywhere(serve, cache, has_ranges):
    server = serve({"/a.jpg": JPEG, "/b.jpg": b"no image"})
    server.has_ranges = has_ranges
    server.files["/x.csv"] = list_of(*(f"{server.url}/{n}.jpg{SIGNED}" for n in "ab"))
    source = stoker.open(f"{server.url}/x.csv{SIGNED}", storage_options=HEADERS)
    loader = stoker.Loader(source, on_error="skip")
    with pytest.warns(UserWarning, match=r"b\.jpg") as caught:
        assert len(list(loader)) == 1
    shown = [source, loader, loader.explain(), loader.stats(), loader.trace(0, 0)]
    shown += [location := Location.of(f"{server.url}/a.jpg{SIGNED}", HEADERS), location.blob]
    assert "hush" not in repr([*shown, *map(str, shown), [w.message for w in caught]])
    assert b"hush" not in pickle.dumps(loader.state_dict())
    assert not any(b"hush" in file.read_bytes() for file in cache.rglob("*") if file.is_file())


@pytest.mark.parametrize("name", ["x.tar", "train-000.tar"])
def test_a_signed_url_grants_one_object_only(serve, shard, name):
    server = serve({f"/bucket/{name}": shard([3])})
    server.hook = lambda r: None if r.path == f"/bucket/{name}{SIGNED}" else (403, {}, b"")
    assert targets(server.open("http", name + SIGNED)) == [3]


# Versions and ranges


@pytest.mark.slow
@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
def test_an_object_replaced_by_one_of_its_size_is_never_read(
    serve, shard, protocol, validator, monkeypatch
):
    old, new = shard([1, 2]), shard([2, 1])
    server = serve({"/bucket/x.tar": old})
    if validator == "Last-Modified":
        server.headers = lambda data: {validator: date(data == new)}
    source = server.open(protocol)
    server.files["/bucket/x.tar"] = new
    with pytest.raises(stoker.DataError, match="has changed"):
        source.record(0)
    monkeypatch.setattr("stoker._engine.error_policy._RETRY_SECONDS", ())
    with pytest.raises(stoker.DataError, match="has changed"):
        list(stoker.Loader(source, 2, on_error="skip"))
    server.files["/bucket/x.tar"] = old
    assert pairs(server.open(protocol)) == expected([1, 2])


def test_so_is_one_in_any_other_file_system(shard):
    memory = fsspec.filesystem("memory")
    memory.pipe("/replaced/x.tar", shard([1, 2]))
    memory.pipe("/replaced/tree/a/0.jpg", JPEG + b"1")
    sources = [stoker.open(f"memory://replaced/{name}") for name in ("x.tar", "tree")]
    memory.pipe("/replaced/x.tar", shard([2, 1]))
    memory.pipe("/replaced/tree/a/0.jpg", JPEG + b"2")
    for source in sources:
        with pytest.raises(stoker.DataError, match="has changed"):
            source.record(0)


def test_a_file_written_in_this_second_is_looked_up_again(serve, shard, monkeypatch):
    server, new = serve({"/bucket/x.tar": shard([1])}), shard([2])
    seconds = iter([0, 0])
    monkeypatch.setattr(Handler, "date_time_string", lambda _: date(next(seconds, 1)))
    server.headers = lambda data: {"Last-Modified": date(0)}

    def replace_at_second_request(request):
        if len(server.requests) == 2:
            server.files[request.path] = new

    server.hook = replace_at_second_request
    assert pairs(server.open("http")) == expected([2])
    source = server.open("http")
    server.requests.clear()
    assert (pairs(source), server.requests) == (expected([2]), [])  # The local copy is trusted.


@pytest.mark.parametrize("headers", [{}, {"Last-Modified": date(0)}])
def test_a_file_with_no_version_is_read_from_one_download(serve, shard, monkeypatch, headers):
    server = serve({"/bucket/x.tar": shard([1, 2])})
    monkeypatch.setattr(Handler, "date_time_string", lambda _: date(0))
    server.headers = lambda data: headers
    source = server.open("http")
    server.files["/bucket/x.tar"] = shard([2, 1])
    assert pairs(source) == expected([1, 2])
    assert pairs(server.open("http")) == expected([2, 1])


def test_a_download_is_of_the_version_that_was_looked_up(serve, shard):
    server, new = serve({"/bucket/x.tar": shard([1])}), shard([2])
    server.has_ranges = False
    server.hook = lambda r: None if "Range" in r.headers else server.files.update({r.path: new})
    with pytest.raises(stoker.DataError, match="has changed"):
        server.open("http")


def test_a_download_that_breaks_off_is_finished(serve, shard):
    server, cuts = serve({"/bucket/x.tar": (data := shard([1, 2]))}), [3000, 1000]
    head = f"HTTP/1.1 200 OK\r\nETag: {server.headers(data)['ETag']}\r\nContent-Length: {len(data)}"
    server.has_ranges = False

    def cut(request):
        if cuts and "Range" not in request.headers:
            return f"{head}\r\n\r\n".encode() + data[: cuts.pop()]

    server.hook = cut
    assert pairs(server.open("http")) == expected([1, 2])
    assert cuts == []


def changed_answer(status=None, drop="", body=lambda data: data, shift=(0, 0)):
    def hook(request):
        first, last = map(int, request.headers["Range"][6:].split("-"))
        usual, headers, data = request.usual([first + shift[0], last + shift[1]])
        headers.pop(drop, None)
        return status or usual, headers, body(data)

    return hook


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (changed_answer(shift=(1, 1)), "sent bytes .* when asked for"),
        (changed_answer(shift=(0, 1)), "sent bytes .* when asked for"),
        (changed_answer(drop="Content-Range"), "did not say which part"),
        (changed_answer(drop="ETag"), "no longer says which version"),
        (changed_answer(body=lambda data: data[:-1]), r"sent \d+ of \d+ bytes"),
        (changed_answer(body=lambda data: data + b"!"), "sent more than"),
        (lambda r: (200, r.usual()[1] | {"Content-Range": "x"}, b""), "did not say which part"),
    ],
)
def test_a_wrong_answer_is_neither_used_nor_kept(serve, shard, protocol, hook, cause):
    server = serve({"/bucket/x.tar": shard([1])})
    source = server.open(protocol)
    server.hook = hook
    with pytest.raises(stoker.DataError, match=cause) as caught:
        source.record(0)
    assert isinstance(caught.value.__cause__, ConnectionError)  # So it is never skipped.
    server.hook = lambda request: None
    assert pairs(source) == expected([1])


@pytest.mark.slow
def test_a_server_that_stops_heeding_ranges_is_noticed(serve, shard, protocol):
    server = serve({"/bucket/x.tar": shard([1])})
    source, server.has_ranges = server.open(protocol), False
    with pytest.raises(stoker.DataError, match="whole file when asked for a part"):
        source.record(0)


@pytest.mark.slow
def test_a_list_opens_where_a_missing_file_is_forbidden(serve, protocol):
    files = {"/bucket/x.csv": b"path,label\na.jpg,7\n", "/bucket/images/a.jpg": JPEG}
    server = serve(files)
    server.hook = lambda request: None if request.path in files else (403, {}, b"")
    assert pairs(server.open(protocol, "x.csv")) == [(JPEG, 7)]


def test_a_part_is_not_taken_for_a_whole_image(serve, tmp_path):
    server = serve({"/a.jpg": JPEG})
    (tmp_path / "x.csv").write_bytes(list_of(f"{server.url}/a.jpg"))
    source = stoker.open(tmp_path / "x.csv")
    server.hook = lambda request: request.usual([0, 99])
    with pytest.raises(stoker.DataError, match="a part when asked for the whole"):
        source.record(0)


def test_a_server_may_send_a_range_in_pieces(serve, shard):
    server = serve({"/bucket/x.tar": shard([1])})
    source = server.open("http")

    def short(request):
        first, last = map(int, request.headers["Range"][6:].split("-"))
        return request.usual([first, min(last, first + 200)])

    server.hook = short
    assert pairs(source) == expected([1])


# Content-Encoding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("gzip", gzip.compress),
        ("x-gzip", lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:])),
        ("deflate", zlib.compress),
        ("aws-chunked", bytes),
    ],
)
def test_encoded_objects_are_decoded(serve, shard, protocol, encoding, encode):
    files = {"x.tar": shard([1, 2]), "a.jpg": JPEG, "x.csv": b"path,label\na.jpg,7\n"}
    server = serve({f"/bucket/{name}": encode(data) for name, data in files.items()})
    server.headers = lambda data: {"ETag": '"1"', "Content-Encoding": encoding}
    assert pairs(server.open(protocol)) == expected([1, 2])
    assert pairs(server.open(protocol, "x.csv")) == [(JPEG, 7)]


@pytest.mark.parametrize(
    ("encoding", "encode", "cause"),
    [
        ("gzip", lambda data: gzip.compress(data)[:-20], "stream is cut off"),
        ("gzip", bytes, "its Content-Encoding is gzip, but"),
        ("br", bytes, "Content-Encoding: br"),
    ],
)
def test_an_encoding_that_cannot_be_decoded_is_named(serve, shard, encoding, encode, cause):
    server = serve({"/bucket/x.tar": encode(shard([1]))})
    server.headers = lambda data: {"ETag": '"1"', "Content-Encoding": encoding}
    with pytest.raises(stoker.DataError, match=cause):
        server.open("http")


# Throttling


def throttle(server, clock, seconds, status=429, header=lambda left: {}):
    """Refuses all requests for a while. Returns the times at which it has refused one."""
    end, refused = clock.now + seconds, []

    def hook(request):
        if clock.now < end:
            refused.append(clock.now)
            return status, header(int(end - clock.now) + 1), SLOW_DOWN

    server.hook = hook
    return refused


@pytest.mark.slow
@pytest.mark.parametrize(
    "header",
    [
        lambda left: {"Retry-After": left},
        lambda left: {"Retry-After": formatdate(time.time() + left + 1, usegmt=True)},
    ],
)
def test_retry_after_is_heeded(serve, shard, clock, protocol, header):
    server = serve({"/bucket/x.tar": shard([1])})
    refused = throttle(server, clock, 150, 429, header)
    source = server.open(protocol)
    assert len(refused) == 1
    refused = throttle(server, clock, 150, 429, header)
    assert pairs(source) == expected([1])
    assert len(refused) == 1
    assert clock.now < 310


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_all_requests_share_one_back_off(serve, shard, clock, protocol, caplog):
    server = serve({"/bucket/x.tar": shard(range(32))})
    source = server.open(protocol)
    refused = throttle(server, clock, 150, 503)
    ((_, labels),) = stoker.Loader(source, 32)
    assert labels.tolist() == list(range(32))
    # Each read may be refused once. After that, one request after each pause is.
    assert len(refused) <= 32 + 25
    assert caplog.text.count("is throttling") == 1


def test_throttling_without_end_is_an_error_and_is_forgotten(serve, shard, clock):
    server = serve({"/bucket/x.tar": shard([1])})
    source = server.open("http")
    throttle(server, clock, 1000, 503)
    with pytest.raises(stoker.DataError, match=r"503.*waits at most 360 s"):
        source.record(0)
    assert 340 < clock.now <= 360
    clock.now = 990
    assert pairs(source) == expected([1])


def test_a_published_dataset_is_downloaded_through_throttling(serve, clock, tmp_path):
    server = serve({"/a": b"data"})
    refused = throttle(server, clock, 150, 429, lambda left: {"Retry-After": left})
    md5 = hashlib.md5(b"data").hexdigest()
    download.download(Location.of(str(tmp_path)), "a", [f"{server.url}/a"], md5)
    assert ((tmp_path / "a").read_bytes(), len(refused)) == (b"data", 1)


# Proxies


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_requests_go_through_the_proxy_unless_exempt(serve, shard, monkeypatch, protocol):
    origin = serve({"/bucket/x.tar": shard([1])})
    proxy = serve({f"{origin.url}/bucket/x.tar": shard([2])})
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:hush@"))
    assert (targets(origin.open(protocol)), origin.requests) == ([2], [])
    assert all("Proxy-Authorization" in request.headers for request in proxy.requests)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert targets(origin.open(protocol)) == [1]


@pytest.mark.parametrize(
    ("variables", "proxy"),
    [
        ({"http_proxy": "http://p:1"}, None),
        ({"HTTPS_PROXY": "p:1"}, "http://p:1"),
        ({"all_proxy": "http://p:1"}, "http://p:1"),
        ({"all_proxy": "socks5://p:1"}, None),
        ({"https_proxy": "p:1", "no_proxy": "a.org, 10.0.0.0/8"}, None),
        ({"https_proxy": "p:1", "no_proxy": "10.1.2.3:443"}, None),
        ({"https_proxy": "p:1", "no_proxy": "10.1.2.3:80,11.0.0.0/8"}, "http://p:1"),
    ],
)
def test_the_proxy_variables_are_read_as_curl_reads_them(monkeypatch, variables, proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for("https", "10.1.2.3", 443) == proxy


@pytest.mark.slow
def test_a_remote_zip_file_is_read_through_its_label_file(serve, protocol, tmp_path):
    rows = b"file_name,label\np.jpg,cat\nq.jpg,dog\n"
    root = w.write_files(tmp_path / "x", {"p.jpg": JPEG, "q.jpg": JPEG, "metadata.csv": rows})
    server = serve({"/bucket/x.zip": w.zip_of(root, tmp_path / "x.zip").read_bytes()})
    assert pairs(server.open(protocol, "x.zip")) == [(JPEG, 0), (JPEG, 1)]
