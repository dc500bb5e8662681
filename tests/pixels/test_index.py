"""The stored seek index speeds things up and can change nothing."""

import io
import multiprocessing
import os
import random
import resource
import shutil

import confined
import pytest
from PIL import Image
from support import (
    CROP_AND_FLIP,
    check_epoch,
    frozen,
    obey_permissions,
    photo_loader,
    write_photos,
)

from stoker._storage.cache.folder import index_budget


def run(root, **options):
    with photo_loader(root, **options) as loader:
        return frozen(loader), loader.stats()


def run_in_order(root):
    """For counting misses. Among threads, one that has gone on to the next epoch may index a file
    just before another asks for it in this one."""
    return run(root, num_workers=0)


def index_files(cache):
    return sorted(file for file in cache.rglob("*") if file.is_file())


def total_size(files):
    return sum(file.stat().st_size for file in files)


def test_it_is_kept_between_runs_outside_the_data(photos, cache):
    before = sorted(photos.rglob("*"))
    (first, cold), (second, warm) = run_in_order(photos), run(photos)
    assert first == second
    assert (cold.index_hits, cold.index_misses) == (0, 23)
    assert (warm.index_hits, warm.index_misses) == (23, 0)
    assert len(index_files(cache)) == 1
    assert total_size(index_files(cache)) <= 0.04 * total_size(photos.glob("*/*"))
    assert sorted(photos.rglob("*")) == before


def test_threads_index_every_file_in_the_first_epoch(photos):
    _, cold = run(photos)
    assert cold.index_hits + cold.index_misses == 23
    assert run(photos)[1].index_hits == 23


def test_every_instruction_set_finds_the_same_index(photos, simd, monkeypatch):
    _, ours = run_in_order(photos)
    monkeypatch.delenv("STOKER_SIMD")
    assert run(photos)[1].index_hits == ours.index_misses == 23


def test_by_default_it_is_in_the_users_cache_folder(photos, monkeypatch, tmp_path):
    monkeypatch.delenv("STOKER_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    run(photos)
    assert [file.parent.parent.name for file in index_files(tmp_path)] == ["stoker"]


def flip_bits(data, rng):
    data = bytearray(data)
    for _ in range(40):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return data


DAMAGE = {
    "emptied": lambda data, rng: b"",
    "table cut": lambda data, rng: data[:100],
    "records cut": lambda data, rng: data[: len(data) // 2],
    "zeroed": lambda data, rng: bytes(len(data)),
    "garbage": lambda data, rng: rng.randbytes(len(data)),
    "shifted": lambda data, rng: data[8:] + data[:8],
    "bits flipped": flip_bits,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_index_changes_nothing_and_heals(photos, cache, damage):
    expected, _ = run(photos)
    (file,) = index_files(cache)
    file.write_bytes(DAMAGE[damage](file.read_bytes(), random.Random(0)))
    assert run(photos)[0] == expected
    healed, stats = run(photos)
    assert (healed, stats.index_hits) == (expected, 23)


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 0)])
def test_harm_in_the_middle_of_a_run_changes_nothing(photos, cache, harm):
    expected, _ = run(photos)
    batches = iter(photo_loader(photos, num_workers=0))
    first = next(batches)
    harm(*index_files(cache))
    assert frozen([first, *batches]) == expected


def test_an_unusable_cache_folder_changes_nothing_and_is_reported(photos, cache, monkeypatch):
    expected, _ = run(photos)
    (cache / "file").touch()
    monkeypatch.setenv("STOKER_CACHE_DIR", str(cache / "file" / "below"))
    loader = photo_loader(photos)
    assert frozen(loader) == expected
    assert "not being kept: Not a directory" in loader.explain()


def test_a_read_only_index_is_still_used(photos, cache):
    run(photos)
    (file,) = index_files(cache)
    file.chmod(0o444)

    def job():
        obey_permissions()
        check_epoch(loader := photo_loader(photos), CROP_AND_FLIP)
        stats = loader.stats()
        assert (stats.index_hits, stats.index_problem) == (23, "Permission denied")

    confined.run(job)


def test_a_disk_that_fills_up_changes_nothing(photos):
    def job():
        confined.lower(resource.RLIMIT_FSIZE, 4000)
        loader = photo_loader(photos)
        for _ in range(2):
            check_epoch(loader, CROP_AND_FLIP)
        assert 0 < loader.stats().index_hits < 23
        assert loader.stats().index_problem

    confined.run(job)


def rewrite_in_disguise(file, data):
    before = file.stat()
    file.write_bytes(data.ljust(before.st_size, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


@pytest.mark.parametrize("same_loader", [False, True])
def test_a_changed_file_with_the_same_size_and_time_is_never_stale(photos, tmp_path, same_loader):
    root = shutil.copytree(photos, tmp_path / "copy")
    loader = photo_loader(root)
    list(loader)
    for file in root.glob("*/*"):
        replacement = io.BytesIO()
        Image.open(file).rotate(180).save(replacement, "JPEG", quality=85)
        rewrite_in_disguise(file, replacement.getvalue())
    check_epoch(loader if same_loader else photo_loader(root), CROP_AND_FLIP)


def test_one_changed_bit_is_a_new_file(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    run(root)
    rng = random.Random(0)
    for file in root.glob("*/*"):
        data = bytearray(file.read_bytes())
        data[rng.randrange(1000, len(data) - 100)] ^= 1
        rewrite_in_disguise(file, bytes(data))
    assert run_in_order(root)[1].index_hits == 0


@pytest.mark.slow
def test_concurrent_jobs_share_one_file(tmp_path, cache):
    root = write_photos(tmp_path, 60)
    barrier = multiprocessing.get_context("fork").Barrier(3)

    def job():
        barrier.wait()
        check_epoch(photo_loader(root, 60), CROP_AND_FLIP)

    assert list(map(confined.ending, [confined.started(job) for _ in range(3)])) == [0] * 3
    assert len(index_files(cache)) == 1
    run(root)  # A write that lost a race is made again.
    assert run(root)[1].index_hits == 60


def test_the_budget_is_kept(photos, cache, monkeypatch):
    monkeypatch.setenv("STOKER_INDEX_BUDGET", "5kB")
    (first, _), (second, stats) = run(photos), run(photos)
    assert first == second
    assert 0 < stats.index_hits < 23
    assert "budget" in stats.index_problem
    assert total_size(index_files(cache)) <= 5000


def test_a_budget_of_nothing_writes_nothing(photos, cache, monkeypatch):
    monkeypatch.setenv("STOKER_INDEX_BUDGET", "0")
    run(photos)
    assert index_files(cache) == []


@pytest.mark.slow
def test_the_least_recently_used_index_makes_room_but_never_one_in_use(
    photos, cache, tmp_path, monkeypatch
):
    in_use, old, recent, new = (shutil.copytree(photos, tmp_path / name) for name in "abcd")
    held = photo_loader(in_use)
    list(held)
    run(old), run(recent)
    for age, file in enumerate(sorted(index_files(cache), key=os.path.getmtime)):
        os.utime(file, (age, age))
    monkeypatch.setenv("STOKER_INDEX_BUDGET", str(total_size(index_files(cache)) + 3000))
    run(new)
    hits = [run_in_order(root)[1].index_hits for root in (in_use, recent, new, old)]
    assert hits == [23, 23, 23, 0]


@pytest.mark.parametrize(
    ("text", "size"), [("12", 12), ("1.5 GB", 15 * 10**8), ("2MiB", 2 << 20), ("3g", 3 * 10**9)]
)
def test_ways_to_write_a_budget(text, size, monkeypatch):
    monkeypatch.setenv("STOKER_INDEX_BUDGET", text)
    assert index_budget() == size


def test_a_budget_that_is_no_size_is_refused(photos, monkeypatch):
    monkeypatch.setenv("STOKER_INDEX_BUDGET", "plenty")
    with pytest.raises(ValueError, match="STOKER_INDEX_BUDGET"):
        run(photos)
