"""The cache folder is private, bounded and checked, and shared by jobs that may stop or die."""

import errno
import fcntl
import gc
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import stat
import threading

import confined
import numpy as np
import pytest
import writers as w
from support import CROP_AND_FLIP, frozen, make_jpeg, photo_loader
from typer.testing import CliRunner

import stoker
from stoker._base.strings import Strings
from stoker._cli.commands import app
from stoker._storage.cache import locks, tables
from stoker._storage.cache.copies import Copies
from stoker._storage.cache.folder import cache_folder

SAMPLES = [(make_jpeg(48, 40, seed=n, noisy=True), n % 3) for n in range(9)]


def write_tree(path, samples=SAMPLES, mode="w:gz"):
    members = {f"{'abc'[label]}/{n}.jpg": data for n, (data, label) in enumerate(samples)}
    return w.write_tar(path, members, mode)


def write_shard(path):
    """Its targets are inside the samples, so Python reads it."""
    members = {}
    for n, (data, label) in enumerate(SAMPLES):
        members |= {f"{n}.jpg": data, f"{n}.json": b"%d" % label}
    return w.write_tar(path, members, "w:gz")


def write_parquet(path):
    """The zeros make the images worth compressing."""
    return w.write_parquet(path, [(d + bytes(999), y) for d, y in SAMPLES], compression="gzip")


def contents(source):
    return [source.record(index)[:2] for index in range(len(source))]


def unpacked(cache):
    return sorted(cache.glob("tables/*.unpacked"))


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def modes(folder):
    return {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in [folder, *folder.rglob("*")]}


def command(*arguments):
    return json.loads(CliRunner().invoke(app, ["cache", "--json", *arguments]).stdout)


def flip_a_bit_in_each_image(file):
    data, at = bytearray(file.read_bytes()), 0
    while (at := data.find(b"\xff\xda", at + 1)) > 0:
        data[at + 200] ^= 16
    file.write_bytes(data)


@pytest.fixture(params=["flock", "no flock"])
def file_system(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "no flock":
        monkeypatch.setattr(fcntl, "flock", refuse)


def job_that_has(make):
    """Starts a process that keeps what `make` returns, and stops it as Ctrl-Z would."""
    is_ready = multiprocessing.get_context("fork").Event()

    def job():
        kept = make()
        is_ready.set()
        os.kill(os.getpid(), signal.SIGSTOP)
        del kept

    process = confined.started(job)
    assert is_ready.wait(60)
    return process


@pytest.mark.parametrize("umask", [0o000, 0o022])
def test_everything_is_private_whatever_the_umask(photos, tmp_path, monkeypatch, umask):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "new/cache"))
    archive, before = w.tar_of(photos, tmp_path / "x", "w:gz"), os.umask(umask)
    try:
        kept = stoker.Cache("encoded", directory=tmp_path / "new/kept")
        loaders = [photo_loader(archive, cache=c, distributed=(0, 2)) for c in (kept, "encoded")]
        assert all(map(list, loaders))
        (copies := Copies("x")).keep(copies.path("key"), b"data")
    finally:
        os.umask(before)
    parts = {path.name for path in (tmp_path / "new/cache").iterdir()}
    assert parts == {"index", "tables", "copies", "leases", "shared"}
    assert modes(tmp_path / "new") == {(True, 0o700), (False, 0o600)}


def test_the_folder_of_an_earlier_release_is_made_private(tmp_path, cache):
    name = "0123456789abcdef"
    old = [f"index/{name}-64.v1.index", f"copies/{name}/01/{name * 2}", f"tables/{name}.v2.npz"]
    w.write_files(cache, dict.fromkeys([*old, f"tables/{name}.{name}.unpacked"], b"x"))
    for path in [cache, *cache.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    stoker.open(write_tree(tmp_path / "x", mode="w"))
    assert modes(cache) == {(True, 0o700), (False, 0o600)}
    assert not (cache / old[2]).exists()  # It could hold signed URLs.
    assert len(unpacked(cache)) == 1  # A job of that release could be reading it.


def test_a_folder_with_the_users_own_files_keeps_its_mode(tmp_path, cache):
    w.write_files(cache, {"notes.txt": b"mine", "tables/results.npz": b"mine"})
    for path, mode in ((cache, 0o755), (cache / "tables/results.npz", 0o644)):
        path.chmod(mode)
    stoker.open(write_tree(tmp_path / "x"))
    command("clear")
    assert {(True, 0o755), (False, 0o644)} <= modes(cache)
    assert stat.S_IMODE((cache / "tables").stat().st_mode) == 0o700


def test_a_folder_that_is_meant_for_all_users_stays_open(cache):
    cache.chmod(0o1777)
    tables.save("x", {"fact": 1})
    assert stat.S_IMODE(cache.stat().st_mode) == 0o1777
    assert modes(cache / "tables") == {(True, 0o700), (False, 0o600)}


def test_each_user_of_a_shared_folder_gets_one_of_their_own(cache, monkeypatch):
    tables.save("x", {"fact": 1})
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache_folder("tables") == str(cache / "user-12345/tables")
    assert tables.load("x") is None


def test_a_table_with_a_signed_url_is_not_saved(cache):
    tables.save("x", {"paths": Strings.of(["https://host/a.jpg?token=SECRET"])})
    assert stored_bytes(cache) == 0


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_tree, write_parquet])
def test_what_was_unpacked_from_data_that_is_gone_is_deleted(tmp_path, cache, write):
    for job in range(3):
        stoker.open(path := write(tmp_path / f"job{job}"))
        gc.collect()
        assert len(unpacked(cache)) == 1
        path.unlink()


@pytest.mark.slow
def test_the_least_recently_used_makes_room_but_never_one_in_use(
    tmp_path, cache, monkeypatch, file_system
):
    in_use, old, recent, new = (write_tree(tmp_path / name) for name in "abcd")
    job = job_that_has(lambda: stoker.open(in_use))
    try:
        files = {}
        for path in (in_use, recent, old):
            stoker.open(path)
            (files[path],) = set(unpacked(cache)) - set(files.values())
        for file in cache.glob("tables/*"):
            os.utime(file, (0, 0))
        stoker.open(recent)
        gc.collect()
        budget = stored_bytes(cache / "tables") + 15_000
        monkeypatch.setenv("STOKER_TABLE_BUDGET", str(budget))
        stoker.open(new)
        assert [file.exists() for file in files.values()] == [True, True, False]
        assert stored_bytes(cache / "tables") <= budget
        gc.collect()
        assert command("clear")["in_use"]["entries"] == 1
    finally:
        job.kill()
        job.join()
    assert command("clear")["removed"]["entries"] == 1
    assert stored_bytes(cache) == 0


def test_a_budget_that_was_set_is_never_exceeded(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("STOKER_TABLE_BUDGET", "0")
    assert len(stoker.open(write_tree(tmp_path / "plain", mode="w"))) == 9
    with pytest.raises(stoker.DataError, match="STOKER_TABLE_BUDGET"):
        stoker.open(write_tree(tmp_path / "x"))
    assert stored_bytes(cache) == 0


def test_the_default_budget_gives_way_only_to_open_datasets(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("stoker._storage.cache.tables.table_budget", lambda: 1000)
    sources = [stoker.open(write_tree(tmp_path / name)) for name in "ab"]
    assert len(unpacked(cache)) == len(sources)
    del sources
    gc.collect()
    stoker.open(write_tree(tmp_path / "c"))
    assert len(unpacked(cache)) == 1


def test_the_disks_reserve_is_left_free(tmp_path, cache, monkeypatch):
    def small_disk(_, usage=shutil.disk_usage(cache)):  # noqa: B008
        return usage._replace(total=10**12, free=(1 << 30) + 60_000 - stored_bytes(cache))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    first = stoker.open(write_tree(tmp_path / "a"))
    with pytest.raises(stoker.DataError, match=r"nearly full.*STOKER_CACHE_DIR"):
        stoker.open(write_tree(tmp_path / "b"))
    expected = contents(first)
    del first
    gc.collect()
    assert contents(stoker.open(tmp_path / "b")) == expected
    assert len(unpacked(cache)) == 1


def test_an_older_version_stays_while_it_is_being_read(tmp_path, cache):
    old = pickle.loads(pickle.dumps(stoker.open(path := write_tree(tmp_path / "x"))))
    expected = contents(old)
    assert len(stoker.open(write_tree(path, SAMPLES[:6]))) == 6
    assert (contents(old), len(unpacked(cache))) == (expected, 2)
    del old
    gc.collect()
    stoker.open(write_tree(path, SAMPLES[:3]))
    assert len(unpacked(cache)) == 1


def test_many_shards_in_use_take_one_descriptor(tmp_path):
    w.write_shards(tmp_path, SAMPLES, each=1, ending="tar.gz")
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    source = stoker.open(tmp_path)
    assert len(os.listdir("/dev/fd")) <= before + 1
    assert command("clear")["in_use"]["entries"] == len(source)


HARMS = {
    "folder deleted": lambda file: shutil.rmtree(file.parent.parent),
    "truncated": lambda file: os.truncate(file, 1000),
    "bits flipped": flip_a_bit_in_each_image,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("write", "in_processes"),
    [(write_tree, False), (write_tree, True), (write_shard, False), (write_parquet, False)],
)
def test_unpacked_data_that_is_lost_is_made_again(tmp_path, cache, write, in_processes, harm):
    steps = [*CROP_AND_FLIP, lambda image: image] if in_processes else CROP_AND_FLIP
    options = {"target": "json"} if write is write_shard else {}
    path = write(tmp_path / "x")
    loader, reference = (photo_loader(stoker.open(path, **options), transform=steps) for _ in "ab")
    expected = [frozen(reference) for _ in range(3)]
    reference.close()
    sound = unpacked(cache)[0].read_bytes()
    assert frozen(loader) == expected[0]
    HARMS[harm](*unpacked(cache))
    assert [frozen(loader), frozen(loader)] == expected[1:]
    if harm != "folder deleted" or in_processes:  # A thread can go on with the file it has open.
        assert unpacked(cache)[0].read_bytes() == sound


def test_a_repaired_container_is_read_by_the_core_again(tmp_path, cache):
    source = stoker.open(write_tree(tmp_path / "x"))
    expected = contents(source)
    HARMS["folder deleted"](*unpacked(cache))
    assert contents(source) == expected
    loader = photo_loader(source)
    list(loader)
    assert loader.stats().stage_seconds.get("source", 0) == 0


def test_unpacked_data_is_not_made_again_from_other_data(tmp_path, cache):
    source = stoker.open(path := write_tree(tmp_path / "x"))
    write_tree(path, [(data, 2 - label) for data, label in SAMPLES])
    unpacked(cache)[0].unlink()
    for _ in range(2):
        with pytest.raises(stoker.DataError, match=f"{path}.*(deleted|changed)"):
            source.record(0)


def test_a_damaged_download_is_fetched_again(site, cache):
    folder, address, _ = site  # This server has no ranges, so the file is downloaded whole.
    expected = contents(stoker.open(write_tree(folder / "x.tar", mode="w")))
    assert contents(stoker.open(address + "x.tar")) == expected
    flip_a_bit_in_each_image(*unpacked(cache))
    assert contents(stoker.open(address + "x.tar")) == expected


@pytest.mark.parametrize("size", [1, 8191, 8192, 8193, (1 << 20) + 5])
def test_every_unpacked_byte_is_covered_by_a_checksum(cache, size):
    data = np.random.default_rng(size).bytes(size)

    def opened():
        table = tables.saved("x", "1", lambda to: {"at": [to.add(data[:7]), to.add(data[7:])]})
        return tables.unpacked_blob(table)

    for at in {0, size // 2, size - 1}:
        blob = opened()
        assert blob.read(at, size - at) == data[at:]
        damaged = bytearray(unpacked(cache)[0].read_bytes())
        damaged[at] ^= 1
        unpacked(cache)[0].write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            blob.read(at, 1)


def test_a_damaged_copy_is_deleted_and_gives_its_room_back(monkeypatch):
    monkeypatch.setenv("STOKER_COPY_BUDGET", "5000")
    path = (copies := Copies("x")).path("key")
    for _ in range(2):
        copies.keep(path, b"data")
        assert Copies.read(path) == b"data"
        with open(path, "r+b") as file:
            file.write(b"D")
        assert (Copies.read(path), copies.has(path, 4)) == (None, False)


def test_copies_of_an_old_version_give_their_room_back(cache, monkeypatch):
    monkeypatch.setenv("STOKER_COPY_BUDGET", str(2 * 4096))
    for version in "123":
        copies = Copies("x", version)
        assert copies.has(copies.path("same"), 4) == (version != "1")
        for key in ("same", version):
            if not copies.has(path := copies.path(key), 4):
                copies.keep(path, b"data")
            assert Copies.read(path) == b"data"
        del copies
    assert len(list(cache.glob("copies/*/*/*"))) == 2


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL])
def test_a_job_that_stops_while_it_unpacks_hangs_nobody(cache, monkeypatch, file_system, ending):
    def build(to):
        return {"at": to.add(bytes(2 << 20))}

    def interrupted(to):
        table = build(to)
        os.kill(os.getpid(), ending)
        return table

    # A job that has died is noticed without any wait.
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0.05 if ending == signal.SIGSTOP else 1000)
    job = confined.started(lambda: tables.saved("x", "1", interrupted))
    try:
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        job.is_alive()  # It reaps a dead one.
        blob = tables.unpacked_blob(tables.saved("x", "1", build))
    finally:
        if job.is_alive():
            os.kill(job.pid, signal.SIGCONT)
    assert confined.ending(job) == (0 if ending == signal.SIGSTOP else -signal.SIGKILL)
    assert blob.read(0, blob.size) == bytes(2 << 20)
    assert sorted(file.suffix for file in cache.glob("tables/*")) == [".npz", ".unpacked"]


def test_one_builds_a_table_while_the_others_wait(file_system):
    builds, start = [], threading.Barrier(4)

    def job():
        start.wait()
        tables.saved("x", "1", lambda to: builds.append(to.add(bytes(1 << 20))) or {})

    for thread in (threads := [threading.Thread(target=job) for _ in range(4)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert builds == [0]


def test_the_command_shows_and_clears_all_that_is_not_in_use(photos, tmp_path, cache):
    def entries():
        return [part["entries"] for part in command()["parts"].values()]

    assert entries() == [0, 0, 0, 0]
    stoker.open(w.zip_of(photos, tmp_path / "x.zip"))
    stoker.open(write_tree(tmp_path / "unused"))
    loader = photo_loader(write_tree(tmp_path / "x.tgz"))
    list(loader)
    loader.stats()
    gc.collect()
    w.write_files(cache, {"index/notes.txt": b"mine", "copies/holiday/1.jpg": b"mine"})
    assert entries() == [1, 1, 0, 2]
    assert command()["parts"]["unpacked"]["bytes"] > stored_bytes(cache / "tables") / 2
    assert command("clear", "tables")["removed"]["entries"] == 1
    cleared = command("clear")
    assert [cleared[outcome]["entries"] for outcome in ("removed", "in_use")] == [1, 2]
    loader.close()
    del loader
    gc.collect()
    command("clear")
    assert {file.name for file in cache.rglob("*") if file.is_file()} == {"notes.txt", "1.jpg"}
