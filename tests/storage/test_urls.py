"""Of a URL's query, one part names the object and another is a secret."""

import http.server
import threading
import traceback
from urllib.parse import parse_qs, urlsplit

import pytest
import servers
import writers as w
from support import make_jpeg, records, skip_or_fail_in_ci, targets, write_photos

import stoker
from stoker._base.errors import reading
from stoker._base.urls import origin_of, redacted, shown
from stoker._storage.location import Location

JPEG = make_jpeg(16, 16)
SIGNATURES = [
    "token={}",
    "X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}",
    "Expires={0}&Signature={0}&Key-Pair-Id={0}",
    "sv=1&se={0}&sig={0}",
]


@pytest.fixture
def site():
    """Objects by `?id=`, all with one date; their address; and the ranges asked for."""
    objects, asked = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = objects[parse_qs(urlsplit(self.path).query)["id"][0]]
            asked.append(span := self.headers.get("Range", f"bytes=0-{len(data) - 1}"))
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Last-Modified", "Sat, 01 Jan 2000 00:00:00 GMT")
            self.end_headers()
            self.wfile.write(data[first : last + 1])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield objects, f"http://127.0.0.1:{server.server_port}/get", asked
        server.shutdown()


def shard(tmp_path, label):
    members = {"a.jpg": JPEG + b"%d" % label, "a.cls": b"%d" % label}
    return w.write_tar(tmp_path / "x.tar", members).read_bytes()


def holds_secret(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return any("hush" in str(file) or b"hush" in file.read_bytes() for file in files)


def test_objects_that_differ_only_in_the_query_share_nothing(site, tmp_path):
    objects, url, _ = site
    objects |= {str(label): shard(tmp_path, label) for label in range(2)}
    expected = [(JPEG + b"0", 0), (JPEG + b"1", 1)]
    assert [stoker.open(f"{url}?id={n}").record(0)[:2] for n in range(2)] == expected
    assert [record[:2] for record in records(stoker.open(url + "?id={0..1}"))] == expected


@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_new_signature_finds_the_old_copy(site, tmp_path, cache, signature):
    objects, url, asked = site
    objects["0"] = shard(tmp_path, 0)
    records(stoker.open(f"{url}?id=0&{signature.format('hush1')}"))
    source = stoker.open(f"{url}?id=0&{signature.format('hush2')}")
    asked.clear()
    assert (targets(source), asked) == ([0], [])
    assert "hush" not in repr(source) + source.name(0) + stoker.Loader(source).explain()
    assert not holds_secret(cache)


@pytest.mark.slow
@pytest.mark.parametrize("signature", SIGNATURES)
def test_the_names_of_listed_urls_have_no_secrets(site, tmp_path, cache, signature):
    objects, url, _ = site
    objects |= {"0": JPEG + b"0", "1": JPEG + b"1"}
    rows = [f"{url}?id={n}&{signature.format('hush')},{n}" for n in range(2)]
    (tmp_path / "x.csv").write_text("\n".join(["url,label", *rows]))
    expected = [(objects[str(n)], n, f"{url}?id={n}") for n in range(2)]
    for _ in range(2):
        assert records(stoker.pack(tmp_path / "x.csv", tmp_path / "pack")) == expected
    assert not holds_secret(cache)
    assert not holds_secret(tmp_path / "pack")


def test_nor_do_they_share_a_cache_of_samples(site, tmp_path):
    objects, url, _ = site
    images = [make_jpeg(16, 16, seed=seed).ljust(1000, b"\0") for seed in range(2)]
    for number, image in enumerate(images):
        objects[str(number)] = w.write_tar(tmp_path / "x.tar", {"a.jpg": image}).read_bytes()
        cache = stoker.Cache("encoded", directory=tmp_path / "kept")
        ((pixels, _),) = stoker.Loader(f"{url}?id={number}", cache=cache)
        assert pixels[0].equal(stoker.decode(image))


def test_an_ftp_server_is_named_by_the_url(tmp_path):
    if not servers.has_rclone():
        skip_or_fail_in_ci("rclone, which is the FTP server, is not installed")
    root = write_photos(tmp_path / "photos", 4)
    with servers.rclone("ftp", tmp_path) as port:
        source = stoker.open(f"ftp://anonymous@127.0.0.1:{port}/photos")
        assert [r[:2] for r in records(source)] == [r[:2] for r in records(stoker.open(root))]


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("a/what?x=1.jpg by me@home", "a/what?x=1.jpg by me@home"),
        ("s3://bucket/x-?.tar", "s3://bucket/x-?.tar"),
        ("hf://datasets/me/x@main/a#1.jpg", "hf://datasets/me/x@main/a#1.jpg"),
        ("http://h:80/a@2x.jpg", "http://h:80/a@2x.jpg"),
        ("abfs://box@account/a", "abfs://box@account/a"),
        ("https://hush@h/a", "https://h/a"),
        ("https://me:hu@sh@h/a", "https://h/a"),
        ("s3://key:hu/sh@bucket/a", "s3://key@bucket/a"),
        ("az://box/a?sv=1&sig=hush", "az://box/a"),
        ("https://h/get?id=7&key=hush&token=hush", "https://h/get?id=7&key=***"),
        ("https://h/a b.jpg?hush", "https://h/a b.jpg?***"),
        ("https://h/a#access_token=hush", "https://h/a"),
        ("https://h/a?id=1#key=hush", "https://h/a?id=***"),
        ("url='https://h/a?key=hush', and more", "url='https://h/a?key=***', and more"),
        ("https://h/a?key=hush: timed out", "https://h/a?key=***: timed out"),
    ],
)
def test_secrets_are_found_in_any_text(text, safe):
    assert redacted(text) == redacted(safe) == safe
    assert "hush" not in shown(text.removeprefix("url='"))


def test_an_error_and_its_causes_are_safe_whoever_words_them():
    url = "https://h/a?key=" + "hush"
    assert "hush" not in repr(stoker.DataError(f"no image at {url}"))
    with pytest.raises(stoker.DataError) as caught, reading("x.csv"):
        raise KeyError(url)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_an_origin_has_one_spelling():
    assert origin_of("HTTPS://me:x@Example.org:443/a?b") == "https://example.org"
    assert origin_of("http://example.org:443#@other.org") == "http://example.org:443"


@pytest.mark.parametrize("root", ["s3://bucket", "https://example.org"])
def test_no_folder_is_above_a_server(root):
    assert str(Location.of(f"{root}/a").parent.parent) == root
