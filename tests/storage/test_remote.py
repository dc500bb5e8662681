"""Object stores and web servers, through a proxy that delays and fails requests."""

import os
import random
import shutil
import time

import fsspec
import pytest
import servers
import writers as w
from support import frozen, photo_loader, records, start_python, targets
from torch.utils.data import DataLoader

import stoker
from stoker._engine import error_policy
from stoker._storage import s3, session


class Store:
    def __init__(self, protocol, served, name):
        root, s3_port, http = served
        (folder := root / name).mkdir()
        self.protocol, self.folder = protocol, folder
        self.proxy = servers.Proxy(s3_port if protocol == "s3" else http)

    def url(self, name):
        host = "" if self.protocol == "s3" else f"127.0.0.1:{self.proxy.port}/"
        return f"{self.protocol}://{host}{self.folder.name}/{name}"

    def open(self, name, **options):
        for file in self.folder.rglob("*.*"):  # stoker would wait for a date to be in the past.
            if file.stat().st_mtime > time.time() - 5:
                os.utime(file, (time.time() - 10,) * 2)
        storage = servers.s3_options(self.proxy.port) if self.protocol == "s3" else {}
        source = stoker.open(self.url(name), storage_options=storage, **options)
        self.proxy.requests.clear()
        return source


@pytest.fixture(params=["s3", "http"])
def store(request, served, photos, monkeypatch):
    monkeypatch.setattr(session, "_PAUSES", (0.001,) * 3)
    monkeypatch.setattr(error_policy, "_RETRY_SECONDS", (0.001,) * 3)
    monkeypatch.setattr(session, "_FIRST_PAUSE", 0.001)
    store = Store(request.param, served, f"bucket-{time.monotonic_ns()}")
    shutil.copytree(photos, store.folder / "tree")
    yield store
    store.proxy.close()


def copied_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("copies/*/*/*"))


@pytest.mark.slow
def test_reads_are_ranged_concurrent_and_made_once(store, photos):
    w.write_shards(store.folder, w.files_and_labels(photos), each=23)
    loader, expected = photo_loader(store.open("x-000.tar")), photo_loader(photos)
    store.proxy.delay = 0.2
    for _ in range(3):
        assert frozen(loader) == frozen(expected)
    assert len(store.proxy.requests) == 23
    assert store.proxy.most_waiting > 8  # A batch has four, so these are read ahead.
    assert all("Range: bytes=" in head and "Botocore" not in head for head in store.proxy.requests)
    assert frozen(photo_loader(store.open("x-000.tar"))) == frozen(photo_loader(photos))
    assert store.proxy.requests == []


@pytest.mark.slow
def test_only_a_folder_whose_listing_has_versions_keeps_its_copy(store):
    records(store.open("tree"))
    records(store.open("tree"))
    assert len(store.proxy.requests) == (23 if store.protocol == "http" else 0)


@pytest.mark.slow
def test_worker_processes_are_fed_ahead_too(store, photos):
    loader = stoker.Loader(
        store.open("tree"), 2, transform=lambda image: image.width, num_workers=2
    )
    store.proxy.delay = 0.2
    assert len(list(loader)) == 12
    assert store.proxy.most_waiting > 8


@pytest.mark.slow
def test_transient_failures_change_nothing(store, photos):
    source, rng = store.open("tree"), random.Random(0)
    store.proxy.fault = lambda _: rng.choice(["503", "drop", "cut", None, None, None, None])
    loader = photo_loader(source, on_error="skip")
    assert frozen(loader) == frozen(photo_loader(photos))
    assert len(store.proxy.requests) > 30


@pytest.mark.slow
def test_retries_are_bounded_and_an_outage_is_never_skipped(store, photos):
    loader = photo_loader(store.open("tree"), 1, shuffle=False, on_error="skip", num_workers=0)
    store.proxy.fault = lambda _: "500"
    with pytest.raises(stoker.DataError, match=r"tree/a/000.jpg \(sample 0\).*tried 4 times"):
        list(loader)
    assert 16 <= len(store.proxy.requests) <= 32
    store.proxy.fault = lambda _: None
    assert len(list(loader)) == 23


@pytest.mark.slow
def test_an_object_that_has_gone_is_the_samples_fault(store):
    loader = photo_loader(store.open("tree"), on_error="skip")
    (store.folder / "tree/a/000.jpg").unlink()
    with pytest.warns(UserWarning, match="000.jpg.*no such file"):
        assert sum(len(labels) for _, labels in loader) == 22


@pytest.mark.slow
def test_a_silent_server_holds_up_neither_timeout_nor_close(store):
    loader = photo_loader(store.open("tree"), timeout=0.2)
    store.proxy.fault = lambda _: "hang"
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader)
    loader.close()


@pytest.mark.slow
def test_a_changed_object_is_never_served_from_an_old_copy(store, photos):
    w.write_shards(store.folder, [(b"first", 1)])
    source, old = store.open("x-000.tar"), store.open("tree").record(0).image
    (store.folder / "tree/a/000.jpg").write_bytes(old[::-1])
    assert store.open("tree").record(0).image == old[::-1]
    w.write_shards(store.folder, w.files_and_labels(photos))
    with pytest.raises(stoker.DataError, match="has changed"):
        source.record(0)
    assert len(store.open("x-000.tar")) == 10


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0, 150_000])
def test_the_local_copy_keeps_its_budget(store, photos, cache, monkeypatch, budget):
    monkeypatch.setenv("STOKER_COPY_BUDGET", str(budget))
    loader, expected = photo_loader(store.open("tree"), num_workers=0), photo_loader(photos)
    assert frozen(loader) == frozen(expected)
    kept = set(cache.glob("copies/*/*/*"))
    assert frozen(loader) == frozen(expected)
    assert 0.7 * budget <= copied_bytes(cache) <= budget
    assert set(cache.glob("copies/*/*/*")) == kept


@pytest.mark.slow
def test_room_is_made_from_data_sets_not_in_use(store, photos, cache, monkeypatch):
    size = sum(file.stat().st_size + 4096 for file in photos.glob("*/*"))
    monkeypatch.setenv("STOKER_COPY_BUDGET", str(2 * size))
    held, dropped, new = (store.open(w.zip_of(photos, store.folder / name).name) for name in "abc")
    records(held), records(dropped)
    del dropped
    records(new)
    store.proxy.requests.clear()
    records(held), records(new)
    assert store.proxy.requests == []
    assert copied_bytes(cache) <= 2 * size


@pytest.mark.slow
def test_a_copy_that_is_removed_or_cut_is_fetched_again(store, photos, cache):
    loader, expected = photo_loader(store.open("tree"), num_workers=0), photo_loader(photos)
    for harm in (None, lambda file: file.write_bytes(b""), lambda file: file.unlink()):
        for file in cache.glob("copies/*/*/*"):
            harm(file)
        assert frozen(loader) == frozen(expected)


@pytest.mark.slow
def test_lists_patterns_and_splits(store, photos):
    w.write_shards(store.folder, w.files_and_labels(photos))
    assert len(store.open("x-{000..002}.tar")) == 23
    if store.protocol == "s3":
        assert len(store.open("x-*.tar")) == 23
    else:  # In a web URL, a star is part of the name.
        with pytest.raises(FileNotFoundError, match=r"x-\*\.tar.*nothing at that path"):
            store.open("x-*.tar")
    w.write_files(store.folder, {"list.txt": b"tree/b/001.jpg 5\n"})
    assert records(store.open("list.txt"))[0][:2] == ((photos / "b/001.jpg").read_bytes(), 5)
    shutil.copytree(photos, store.folder / "all/val")
    shutil.copytree(photos, store.folder / "all/train")
    assert targets(store.open("all/", split="val")) == targets(stoker.open(photos))
    with pytest.raises(FileNotFoundError, match="nothing at that path"):
        store.open("missing")


def test_a_local_list_of_urls(store, photos, tmp_path):
    w.write_files(tmp_path, {"x.csv": f"url,label\n{store.url('tree/c/002.jpg')},4".encode()})
    options = servers.s3_options(store.proxy.port) if store.protocol == "s3" else {}
    source = stoker.open(tmp_path / "x.csv", storage_options=options)
    assert source.record(0)[:2] == ((photos / "c/002.jpg").read_bytes(), 4)


def test_secrets_stay_out_of_messages(served):
    _, s3_port, http = served
    with pytest.raises(stoker.DataError) as caught:
        stoker.open(f"http://me:hush@127.0.0.1:{http}/none.tar?token=hush")
    assert "none.tar" in str(caught.value)
    assert "hush" not in str(caught.value)
    with pytest.raises(stoker.DataError, match=r"s3://bucket/x: Forbidden") as caught:
        stoker.open(
            "s3://bucket/x", storage_options=servers.s3_options(s3_port) | {"secret": "hush"}
        )
    assert "hush" not in str(caught.value)


@pytest.mark.slow
def test_a_long_listing_comes_in_pages(served, photos, monkeypatch):
    monkeypatch.setattr(s3, "_KEYS_PER_PAGE", 5)
    store, faults = Store("s3", served, "pages"), ["500"]
    shutil.copytree(photos, store.folder / "tree")
    store.proxy.fault = lambda head: faults.pop() if faults and "continuation" in head else None
    assert targets(store.open("tree")) == targets(stoker.open(photos))
    assert faults == []


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["username", "client_kwargs", "profile", "variables", "anon"])
def test_s3fss_ways_to_give_credentials_all_get_fast_reads(
    served, photos, tmp_path, monkeypatch, spelling
):
    store = Store("s3", served, spelling.replace("_", "-"))
    keys = {"aws_access_key_id": servers.KEY, "aws_secret_access_key": servers.SECRET}
    (tmp_path / "keys").write_text("[team]\n" + "".join(f"{k}={v}\n" for k, v in keys.items()))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    for name, value in keys.items():
        monkeypatch.setenv(name.upper(), value if spelling == "variables" else "wrong")
    if spelling == "anon":  # The web server answers a plain GET as a public bucket does.
        store.proxy.upstream = served[2]
    options = {
        "username": {"username": servers.KEY, "password": servers.SECRET},
        "client_kwargs": {"client_kwargs": keys},
        "profile": {"profile": "team"},
        "variables": {},
        "anon": {"anon": True},
    }[spelling] | {"endpoint_url": f"http://127.0.0.1:{store.proxy.port}"}
    w.write_shards(store.folder, w.files_and_labels(photos)[:3])
    source = stoker.open(store.url("x-000.tar"), storage_options=options)
    store.proxy.requests.clear()
    assert len(records(source)) == len(store.proxy.requests) == 3
    assert not any("botocore" in head.lower() for head in store.proxy.requests)
    assert all(("authorization" in h.lower()) != (spelling == "anon") for h in store.proxy.requests)


@pytest.mark.slow
def test_a_forked_child_reads_after_its_parent_has(store, photos):
    source = store.open("tree")
    source.record(0)
    loader = DataLoader(source, None, num_workers=1, collate_fn=lambda pair: pair[1], timeout=60)
    assert list(loader) == targets(stoker.open(photos))


def test_a_file_system_that_is_not_asynchronous(photos):
    fsspec.filesystem("memory").put(str(photos), "/photos", recursive=True)
    assert frozen(photo_loader("memory://photos")) == frozen(photo_loader(photos))


@pytest.mark.slow
def test_a_script_ends_quietly_with_reads_under_way(served, photos):
    store = Store("s3", served, "left-early")
    shutil.copytree(photos, store.folder / "tree")
    store.proxy.fault = lambda head: "hang" if "/tree/c/0" in head else None
    code = f"""
        options = {servers.s3_options(store.proxy.port)}
        loader = stoker.Loader(stoker.open("s3://left-early/tree", storage_options=options))
        batches = iter(loader)
        next(batches)
    """
    process = start_python(code)
    assert process.communicate(timeout=60) == ("", "")
