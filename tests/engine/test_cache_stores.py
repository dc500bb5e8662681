"""The stores behind the sample caches: how they regain room, and how they notice a change."""

import fcntl
import os
import random
import resource
import shutil
import threading
import weakref
import zipfile

import confined
import numpy as np
import psutil
import pytest
import writers as w
from support import encode, frozen, photo_loader, write_photos
from torchvision import transforms as T

import stoker
from stoker._base import host
from stoker._engine.cache import stores
from stoker._storage import local

LEVELS = ("encoded", "coefficients", "decoded", "transformed")


@pytest.fixture(params=["memory", "disk"])
def new_store(request, tmp_path):
    def make(numbers, max_bytes):
        dimensions = stores.Dimensions(1, numbers, max_bytes, 1 << 60)
        if request.param == "memory":
            return stores.in_memory(dimensions)
        return stores.on_disk(str(tmp_path), "stem", dimensions, max_bytes)

    return make


def put(store, number, data):
    store.put(number, [np.frombuffer(data, np.uint8)])


def visit(store, wanted):
    """Makes one shuffled pass as a loader would, and returns its hits."""
    hits = 0
    for number in random.Random(0).sample(range(len(wanted)), len(wanted)):
        if bytes(found if (found := store.find(number)) is not None else b"") == wanted[number]:
            hits += 1
        else:
            del found
            store.drop(number)
            put(store, number, wanted[number])
    return hits


def test_a_full_store_takes_new_versions_of_its_records_at_once(new_store):
    store = new_store(64, 68_000).store
    for version in range(4):
        wanted = [bytes([version, number]) * 500 for number in range(64)]
        assert [visit(store, wanted), visit(store, wanted)] == [0, 64]


@pytest.mark.parametrize("changed", [32, 64])
def test_records_that_grow_get_the_room_of_the_old(new_store, changed):
    store, wanted = new_store(64, 68_000).store, [bytes([n]) * 1000 for n in range(64)]
    visit(store, wanted)
    wanted[:changed] = [bytes([n]) * 1500 for n in range(changed)]
    hits = [visit(store, wanted) for _ in range(4)]
    assert hits[-1] == store.records >= 40
    assert store.bytes > 68_000 * 3 / 4


def test_a_record_that_is_being_read_is_never_overwritten(new_store):
    store = new_store(2, 1500).store
    put(store, 0, b"a" * 1000)
    found = store.find(0)
    store.drop(0)
    put(store, 1, b"b" * 1000)
    assert (found.tobytes(), store.find(0)) == (b"a" * 1000, None)
    del found
    put(store, 1, b"b" * 1000)
    assert store.find(1).tobytes() == b"b" * 1000


def test_threads_and_processes_that_drop_and_put_only_find_whole_records(new_store):
    file, wrong = new_store(16, 60_000), []

    def work(seed):
        rng = random.Random(seed)
        for _ in range(1500):
            number = rng.randrange(16)
            if (found := file.store.find(number)) is None:
                put(file.store, number, bytes([number + 1]) * rng.randrange(1, 9000))
            elif rng.random() < 0.5:
                file.store.drop(number)
            if found is not None and (found != number + 1).any():
                wrong.append(number)
        assert not wrong

    jobs = [confined.started(lambda seed=seed: work(seed)) for seed in range(2)]
    for thread in (threads := [threading.Thread(target=work, args=(n,)) for n in (2, 3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert (list(map(confined.ending, jobs)), wrong) == ([0, 0], [])
    for number in range(16):
        file.store.drop(number)
    put(file.store, 0, bytes(30_000))
    assert len(file.store.find(0)) == 30_000


def test_a_store_in_memory_grows_with_its_records():
    file = stores.in_memory(stores.Dimensions(1, 8, 10**12, 8))
    put(file.store, 0, b"first")
    first = file.store.find(0)
    assert os.stat(file.address).st_size < 20 << 20

    def fill():
        for number in range(1, 8):
            put(file.store, number, bytes([number]) * (6 << 20))

    confined.run(fill)
    assert [file.store.find(number)[-1] for number in range(1, 8)] == list(range(1, 8))
    assert first.tobytes() == b"first"


def test_a_complete_cache_claims_no_more_memory(photos, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 10**9)
    monkeypatch.setattr(stores, "_in_memory", weakref.WeakSet())
    loaders = [photo_loader(photos, cache="encoded", num_workers=0) for _ in range(3)]
    assert all(map(list, loaders))
    assert [loader.stats().cache_max_bytes for loader in loaders] == [4 * 10**8] * 3


@pytest.mark.parametrize(("limit", "spare"), [("AS", 500e6), ("FSIZE", 1e9), ("FSIZE", 1e6)])
def test_a_cache_in_memory_keeps_within_ulimit(photos, limit, spare):
    def run():
        expected = frozen(photo_loader(photos, num_workers=0))
        taken = psutil.Process().memory_info().vms if limit == "AS" else 0
        confined.lower(getattr(resource, f"RLIMIT_{limit}"), taken + int(spare))
        loader = photo_loader(photos, cache="decoded", num_workers=0)
        assert frozen(loader) == expected
        assert loader.stats().cache_samples >= (23 if spare > 1e6 else 5)
        assert loader.stats().cache_max_bytes <= spare

    confined.run(run)


def test_a_stopped_job_that_has_the_files_lock_hangs_nobody(tmp_path):
    store = stores.on_disk(str(tmp_path), "stem", stores.Dimensions(1, 8, 0, 8), 10**6).store
    with open(*tmp_path.iterdir()) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        wanted = [bytes([number]) * 100 for number in range(8)]
        assert [visit(store, wanted), visit(store, wanted)] == [0, 8]


def test_a_file_in_use_is_not_emptied_or_deleted_by_another_job(tmp_path):
    def opened(token, size):
        return stores.on_disk(str(tmp_path), "stem", stores.Dimensions(token, 8, 0, 8), size)

    first, wanted = opened(1, 10**6), [bytes([number]) * 1000 for number in range(8)]
    visit(first.store, wanted)
    opened(1, 3000), opened(2, 10**6)
    assert (visit(first.store, wanted), len(os.listdir(tmp_path))) == (8, 2)
    del first
    assert (opened(1, 3000).store.records, len(os.listdir(tmp_path))) == (0, 1)


def grey(level):
    return encode(np.full((16, 16, 3), level, np.uint8)).ljust(1000, b"\0")


def disguised(path, data, by_renaming):
    """Gives a file other bytes, and its old size and modification time."""
    before, target = path.stat(), path.with_name(".new") if by_renaming else path
    while True:  # Until the clock has ticked.
        target.write_bytes(data)
        os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
        if target.stat().st_ctime_ns != before.st_ctime_ns:
            break
    target.replace(path)
    assert path.stat().st_size == before.st_size


def levels(loader):
    ((images, labels),) = loader
    return list(zip(images[:, 0, 0, 0].tolist(), labels.tolist(), strict=True))


def test_python_and_the_core_agree_on_a_files_version(tmp_path):
    (path := tmp_path / "x").write_bytes(b"a")
    versions = []
    for data, by_renaming in ((b"b", False), (b"c", True), (b"d", False)):
        disguised(path, data, by_renaming)
        versions.append(local.file_version(str(path)))
        assert versions[-1] == local.LOCAL.stat(str(path)).stamp
    assert len({*versions, local.UNREACHABLE}) == 4
    assert local.file_version(str(tmp_path / "missing")) == local.UNREACHABLE


@pytest.mark.parametrize("by_renaming", [False, True])
@pytest.mark.parametrize("form", ["folder", "tar"])
@pytest.mark.parametrize(
    ("level", "in_python"), [*((level, False) for level in LEVELS), ("transformed", True)]
)
def test_equal_size_and_time_fool_no_cache(tmp_path, level, in_python, form, by_renaming):
    def written(name, first):
        files = {"a/0.jpg": grey(first), "b/1.jpg": grey(100)}
        if form == "tar":
            return (path := w.write_tar(tmp_path / name, files)), path
        return (path := w.write_files(tmp_path / name, files)), path / "a/0.jpg"

    (path, file), (_, other) = written("old", 0), written("new", 255)
    steps = [T.PILToTensor(), *[lambda image: image] * in_python]
    loader = stoker.Loader(path, 2, transform=steps, cache=level, num_workers=0)
    assert levels(loader) == levels(loader) == [(0, 0), (100, 1)]
    disguised(file, other.read_bytes(), by_renaming)
    assert levels(loader) == levels(loader) == [(255, 0), (100, 1)]


CONTAINERS = {
    "tar": w.tar_of,
    "zip": w.zip_of,
    "parquet": lambda root, to: w.write_parquet(to, w.files_and_labels(root)),
}


@pytest.mark.slow
@pytest.mark.parametrize("by_renaming", [False, True])
@pytest.mark.parametrize("form", ["tar", "zip"])
def test_a_rewritten_container_never_gives_new_images_under_old_labels(tmp_path, form, by_renaming):
    def written(name, order):
        images = [(photos / "a/000.jpg").read_bytes(), (photos / "b/001.jpg").read_bytes()]
        members = {f"{'ab'[n]}/x.jpg": images[n].ljust(80_000, b"\0") for n in order}
        if form == "tar":
            return w.write_tar(tmp_path / name, members)
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
        return tmp_path / name

    photos = write_photos(tmp_path / "photos", 2)
    source = stoker.open(path := written("old", (0, 1)))
    list(photo_loader(source))  # Now both images have an index.
    disguised(path, written("new", (1, 0)).read_bytes(), by_renaming)
    with pytest.raises(stoker.DataError, match=f"{path}.*has changed"):
        list(photo_loader(source))


@pytest.mark.slow
@pytest.mark.parametrize("form", CONTAINERS)
def test_a_chmod_a_touch_or_a_fresh_copy_of_a_container_changes_nothing(photos, tmp_path, form):
    path = CONTAINERS[form](photos, tmp_path / "x")
    loader, reference = photo_loader(path), photo_loader(shutil.copy(path, tmp_path / "y"))
    for change in (
        lambda: path.chmod(0o600),
        lambda: os.utime(path, (0, 0)),
        lambda: os.replace(shutil.copy(path, tmp_path / "z"), path),
    ):
        change()
        assert frozen(loader) == frozen(reference)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_full_cache_refills_after_a_chmod(tmp_path, on_disk):
    root = w.write_files(tmp_path / "data", {f"a/{n}.jpg": grey(n) for n in range(20)})
    cache = stoker.Cache("encoded", size="23kB", directory=tmp_path / "kept" if on_disk else None)
    loader = stoker.Loader(root, 20, cache=cache, num_workers=0)
    list(loader)
    for path in root.glob("a/*"):
        disguised(path, path.read_bytes(), False)
    list(loader)
    before = loader.stats().cache_hits
    list(loader)
    assert (before, loader.stats().cache_hits) == (0, 20)
