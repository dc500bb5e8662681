"""Whatever happens to the machine or the files, nothing is lost and nothing hangs."""

import contextlib
import gc
import multiprocessing
import os
import pathlib
import re
import resource
import shutil
import signal
from functools import partial

import confined
import numpy as np
import psutil
import pytest
import writers as w
from support import (
    CROP_AND_FLIP,
    frozen,
    ids,
    loader_threads,
    make_jpeg,
    noise,
    obey_permissions,
    photo_loader,
)

import stoker
from stoker._engine.native.threads import NativeThreads
from stoker._sources.packing.database import Database
from stoker._storage.cache.copies import Copies

IN_PYTHON = [*CROP_AND_FLIP, lambda image: image]
PLACES = {"threads": CROP_AND_FLIP, "processes": IN_PYTHON}


@pytest.fixture(scope="module")
def expected(photos, tmp_path_factory):
    """The first two epochs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        with photo_loader(photos, num_workers=0) as loader:
            return frozen(loader), frozen(loader)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")


def on_disk(level, folder):
    return {"cache": stoker.Cache(level, directory=folder / "kept")}


@pytest.mark.parametrize("level", ["encoded", "decoded"])
def test_kill_9_while_threads_write_the_index_and_a_cache(photos, tmp_path, expected, level):
    def die_after(batches):
        for _ in zip(range(batches), photo_loader(photos, 1, **on_disk(level, tmp_path))):  # noqa: B905
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    for batches in (1, 2, 5):
        assert confined.ending(confined.started(lambda n=batches: die_after(n))) == -signal.SIGKILL
    loader = photo_loader(photos, **on_disk(level, tmp_path))
    assert frozen(loader) == expected[0]
    assert loader.stats().cache_hits >= 5
    assert len(files_in(tmp_path)) == 1


@pytest.mark.parametrize("at_byte", [100, 300, 50_000])
def test_a_kill_in_the_middle_of_a_caches_record(photos, tmp_path, expected, monkeypatch, at_byte):
    def run():
        loader = photo_loader(photos, num_workers=0, **on_disk("encoded", tmp_path))
        return frozen(loader), loader.stats().cache_hits

    monkeypatch.setenv("STOKER_INDEX_BUDGET", "0")
    confined.kill_while_writing(run, at_byte)
    assert run()[0] == expected[0]
    assert run() == (expected[0], 23)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_kill_while_saving_offsets_or_unpacking(photos, tmp_path, cache, expected, mode):
    archive = w.tar_of(photos, tmp_path / "x", mode)
    confined.kill_while_writing(lambda: stoker.open(archive), 1000)
    assert frozen(photo_loader(archive)) == expected[0]
    kept = {file.suffix for file in files_in(cache / "tables") if file.parent.name == "tables"}
    assert len(files_in(cache / "tables")) == len(kept) == 1 + (mode == "w:gz")
    assert kept <= {".npz", ".unpacked"}


def test_a_kill_while_copying_a_remote_sample():
    def keep():
        (copies := Copies("x")).keep(copies.path("key"), bytes(5000))

    confined.kill_while_writing(keep, 1000)
    assert not (copies := Copies("x")).has(path := copies.path("key"), -1)
    keep()
    assert copies.has(path, 5000)


def test_a_copy_is_whole_though_the_system_takes_it_in_parts(monkeypatch):
    data, write = bytes(range(250)) * 20, os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda descriptor, rest: write(descriptor, rest[:999]))
        (copies := Copies("x")).keep(path := copies.path("key"), data)
    assert Copies.read(path) == data


def test_a_kill_in_the_middle_of_a_pack(photos, tmp_path, expected):
    def die_after_the_images():
        put = Database.put
        Database.put = lambda *a, **k: (put(*a, **k), os.kill(os.getpid(), signal.SIGKILL))
        stoker.pack(photos, tmp_path / "x")

    assert confined.ending(confined.started(die_after_the_images)) == -signal.SIGKILL
    assert not (tmp_path / "x").exists()
    assert frozen(photo_loader(stoker.pack(photos, tmp_path / "x"))) == expected[0]
    assert os.listdir(tmp_path) == ["x"]


@contextlib.contextmanager
def full_disk(at_byte):
    """No file can grow beyond that. Python ignores the signal, so a write fails."""
    before = confined.lower(resource.RLIMIT_FSIZE, at_byte)
    try:
        yield
    finally:
        confined.lower(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("at_byte", [200, 50_000])
def test_a_full_disk_under_the_caches_changes_nothing(photos, tmp_path, cache, expected, at_byte):
    archive = w.tar_of(photos, tmp_path / "x")

    def run():
        with full_disk(at_byte):
            loader = photo_loader(archive, **on_disk("encoded", tmp_path))
            batches = frozen(loader), frozen(loader)
        assert batches == expected
        assert "File too large" in str(loader.stats())

    confined.run(run)
    assert frozen(photo_loader(archive, **on_disk("encoded", tmp_path))) == expected[0]


def test_a_full_disk_under_what_has_to_be_written_is_named(photos, tmp_path, cache, expected):
    archive, pack = w.tar_of(photos, tmp_path / "x.tgz", "w:gz"), tmp_path / "out" / "pack"

    def run():
        with full_disk(50_000), pytest.raises(stoker.DataError, match="STOKER_CACHE_DIR"):
            stoker.open(archive)
        with full_disk(50_000), pytest.raises(stoker.DataError, match=f"cannot write {pack}"):
            stoker.pack(photos, pack)

    confined.run(run)
    assert files_in(cache) == files_in(pack.parent) == []
    assert frozen(photo_loader(stoker.pack(archive, pack))) == expected[0]


def test_a_read_only_disk_under_a_cache_or_a_pack(photos, tmp_path, expected):
    def run():
        obey_permissions()
        with pytest.warns(UserWarning, match="kept.*Permission denied.*goes on without"):
            assert frozen(photo_loader(photos, **on_disk("decoded", tmp_path))) == expected[0]
        with pytest.raises(PermissionError, match=str(tmp_path)):
            stoker.pack(photos, tmp_path / "x")

    tmp_path.chmod(0o555)
    confined.run(run)
    assert os.listdir(tmp_path) == []


def replace(file):
    file.with_name(".new").write_bytes(file.read_bytes()[512:] + bytes(512))
    file.with_name(".new").replace(file)


HARMS = {
    "deleted": os.remove,
    "replaced": replace,
    "truncated": lambda file: os.truncate(file, 700),
}
CAUSES = {"deleted": "No such file", "replaced": "has changed", "truncated": "has changed"}
FOLDER_CAUSES = CAUSES | {"replaced": "identif|image", "truncated": "truncated|cut off"}
# Each returns what to open, and the files to harm.
FORMS = {
    "folder": lambda root, to: (shutil.copytree(root, to), files_in(to)),
    "tar": lambda root, to: (w.tar_of(root, to), [to]),
    "zip": lambda root, to: (w.zip_of(root, to), [to]),
    "pack": lambda root, to: (stoker.pack(root, to).root, [to / "data.mdb"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("form", "place"), [*((form, "threads") for form in FORMS), ("tar", "processes")]
)
def test_data_that_is_harmed_in_an_epoch(photos, tmp_path, expected, form, place, harm):
    """The batches are right, an error names the file, and the state resumes once that is fixed."""
    path, files = FORMS[form](photos, tmp_path / "x")
    sound = list(map(pathlib.Path.read_bytes, files))
    loader = photo_loader(path, transform=PLACES[place], prefetch_factor=1)
    batches, message = [next(loop := iter(loader))], ""
    for file in files:
        HARMS[harm](file)
    try:
        batches.extend(loop)
    except stoker.DataError as error:
        message = str(error)
    assert str(path) in message
    assert re.search(CAUSES[harm] if form != "folder" else FOLDER_CAUSES[harm], message)
    for file, data in zip(files, sound, strict=True):
        file.write_bytes(data)
    state, loader = loader.state_dict(), photo_loader(path)
    loader.load_state_dict(state)
    assert frozen([*batches, *(loader if message else ())]) == expected[0]


@pytest.mark.parametrize("harm", HARMS)
def test_a_caches_file_that_is_harmed_in_an_epoch(photos, tmp_path, expected, harm):
    loader = photo_loader(photos, prefetch_factor=1, **on_disk("decoded", tmp_path))
    assert frozen(loader) == expected[0]
    first = next(loop := iter(loader))
    HARMS[harm](*files_in(tmp_path))
    assert frozen([first, *loop]) == expected[1]


PIXELS = np.stack([noise(40, 40, seed) for seed in range(64)])


def mapped(path):
    np.save(path, PIXELS)
    return stoker.sources.Arrays(np.load(path, "r"), range(64))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("harm", HARMS)
def test_a_mapped_file_that_is_harmed_in_an_epoch(tmp_path, harm, place):
    whole = frozen(photo_loader(stoker.sources.Arrays(PIXELS, range(64))))

    def run():
        source = mapped(tmp_path / "x.npy")
        loader = photo_loader(source, transform=PLACES[place], prefetch_factor=1)
        batches = [next(loop := iter(loader))]
        HARMS[harm](tmp_path / "x.npy")
        if harm == "truncated":
            for read in (lambda: batches.extend(loop), lambda: source[63]):
                with pytest.raises(stoker.DataError, match=r"x\.npy: the file is cut off"):
                    read()
            np.save(tmp_path / "x.npy", PIXELS)
            loader.load_state_dict(loader.state_dict())
            loop = iter(loader)
        assert frozen([*batches, *loop]) == whole

    confined.run(run)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can copy from a mapping and merely fail")
def test_a_mapped_file_that_is_cut_under_the_threads(tmp_path, monkeypatch):
    def cut_and_wait(*arguments, wait=NativeThreads.wait_for):
        os.truncate(tmp_path / "x.npy", 0)
        wait(*arguments)

    def run():
        # With no threads, the core starts on a batch only when that is waited for.
        monkeypatch.setattr(NativeThreads, "wait_for", cut_and_wait)
        with pytest.raises(stoker.DataError, match="cut off"):
            list(photo_loader(mapped(tmp_path / "x.npy"), num_workers=0))

    confined.run(run)


def test_mapped_pixels_in_any_layout(tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    for view in [
        lambda x: x[..., ::-1],
        lambda x: x[::-2, ::-1, 3:],
        lambda x: x[..., 1],
        lambda x: x.transpose(1, 0, 2, 3),
        lambda x: x.reshape(64, 3, 40, 40),
    ]:
        sources = (
            stoker.sources.Arrays(view(x)) for x in (np.load(tmp_path / "x.npy", "r"), PIXELS)
        )
        ours, theirs = (frozen(stoker.Loader(source, 64)) for source in sources)
        assert ours == theirs


def test_jobs_share_a_cache_folder_and_a_caches_directory(photos, tmp_path, cache, expected):
    """Each has a budget of its own."""
    archive = w.tar_of(photos, tmp_path / "x", "w:gz")
    barrier = multiprocessing.get_context("fork").Barrier(4)

    def job(size):
        kept = stoker.Cache("encoded", size=size, directory=tmp_path / "kept")
        barrier.wait()
        for _ in range(3):
            loader = photo_loader(archive, cache=kept)
            assert (frozen(loader), frozen(loader)) == expected

    jobs = [confined.started(lambda size=size: job(size)) for size in (None, None, "60kB", 3)]
    assert list(map(confined.ending, jobs)) == [0] * 4
    assert len(files_in(tmp_path / "kept")) == len(list(cache.rglob("*.unpacked*"))) == 1


@pytest.mark.parametrize("place", PLACES)
def test_a_fork_in_an_epoch_with_a_cache(photos, tmp_path, expected, place):
    loader = photo_loader(photos, transform=PLACES[place], **on_disk("decoded", tmp_path))
    next(loop := iter(loader))

    def go_on():
        assert frozen(loop) == expected[0][1:]
        assert frozen(loader) == expected[1]

    children = [confined.started(work) for work in (go_on, loader.close)]
    go_on()
    assert list(map(confined.ending, children)) == [0, 0]


@pytest.mark.parametrize(("form", "place"), [("tar", "threads"), ("folder", "processes")])
@pytest.mark.slow
def test_few_descriptors(photos, tmp_path, expected, monkeypatch, form, place):
    """It works or says why not, and goes on from there once there are more."""
    monkeypatch.setattr("stoker._engine.error_policy._RETRY_SECONDS", (0, 0, 0))
    path, _ = FORMS[form](photos, tmp_path / "x")

    def fails_with(spare):
        loader, batches, message = photo_loader(path, transform=PLACES[place]), [], ""
        with contextlib.ExitStack() as stack:
            stack.callback(
                confined.lower, resource.RLIMIT_NOFILE, confined.lower(resource.RLIMIT_NOFILE, 256)
            )
            stack.enter_context(all_descriptors_but(spare))
            try:
                batches.extend(loader)
            except (stoker.DataError, OSError) as error:
                message = str(error)
        if message:
            assert "too many open files" in message.lower()
            loader.load_state_dict(loader.state_dict())
            batches.extend(loader)
        assert frozen(batches) == expected[0]
        loader.close()
        return bool(message)

    def run():
        gc.collect()  # Earlier tests' garbage would free some.
        outcomes = list(map(fails_with, (0, 1, 2, 3, 4, 6, 9, 13, 24)))
        assert (outcomes[0], outcomes[-1]) == (True, False)

    confined.run(run)


@contextlib.contextmanager
def all_descriptors_but(spare):
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(held.pop())
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)


@pytest.mark.slow
def test_many_loaders_at_once(photos, expected):
    before = psutil.Process().num_fds(), len(loader_threads()), psutil.Process().children()
    loaders = [photo_loader(photos, transform=IN_PYTHON) for _ in range(3)]
    loaders += [photo_loader(photos, cache=("encoded", None)[n % 2]) for n in range(60)]
    for batches in zip(*zip(*loaders, strict=True), strict=True):
        assert frozen(batches) == expected[0]
    for loader in loaders:
        loader.close()
    assert psutil.Process().num_fds() <= before[0]
    assert len(loader_threads()) <= before[1]
    assert set(psutil.Process().children()) <= set(before[2])


@pytest.mark.parametrize("place", PLACES)
def test_two_iterators_fill_one_cache(photos, tmp_path, expected, place):
    options = {"persistent_workers": True, **on_disk("encoded", tmp_path)}
    loader = photo_loader(photos, transform=PLACES[place], **options)
    assert tuple(map(frozen, zip(*zip(loader, loader, strict=True), strict=True))) == expected


@pytest.mark.filterwarnings("ignore:.* is (skipped|replaced)")
@pytest.mark.parametrize(
    "write", [w.write_shards, partial(w.write_parquet, names="abcdefgh"), w.write_folder2lmdb]
)
def test_an_empty_image_in_a_container_on_two_ranks(tmp_path, write):
    path = write(tmp_path / "x", [(make_jpeg(8, 8) if n != 5 else b"", n) for n in range(8)])
    with pytest.raises(stoker.DataError, match=rf"{path}.*\(sample 5\): the file is empty"):
        list(stoker.Loader(path))
    for policy, count in (("skip", 7), ("replace", 8)):
        ranks = [stoker.Loader(path, 2, distributed=(r, 2), on_error=policy) for r in range(2)]
        first, second = map(list, ranks)
        assert (len(first), len(second), len(ids(first + second))) == (2, 2, count)
        assert set(ids(first + second)) == set(range(8)) - {5}
        assert "(sample 5)" in str(ranks[0].stats().failures)
