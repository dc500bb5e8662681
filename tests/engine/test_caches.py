"""The caches of files, pixels and finished samples."""

import itertools
import os
import pickle
import random
import shutil
import signal
import warnings
import weakref
from collections import defaultdict

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageOps
from support import (
    CROP_AND_FLIP,
    MEAN,
    STD,
    Calling,
    Records,
    encode,
    eventually,
    frozen,
    ids,
    make_jpeg,
    noise,
    photo_loader,
    plain,
    resumed,
    start_python,
    write_photos,
)
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._base import host

LOSSLESS = ("encoded", "coefficients", "decoded")
LEVELS = (*LOSSLESS, "transformed")
EVALUATE = (T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize(MEAN, STD))
FROZEN = "ignore:the transform is random"


def epochs(loader, count=3):
    return [plain(list(loader)) for _ in range(count)]


def hits_in_an_epoch(loader):
    before = loader.stats().cache_hits
    list(loader)
    return loader.stats().cache_hits - before


def by_label(batches):
    return {
        label: image.numpy().tobytes()
        for images, labels in batches
        for image, label in zip(images, labels.tolist(), strict=True)
    }


@pytest.fixture(scope="module")
def mixed_files():
    """Whatever way an image is decoded, a cache has to give it back."""
    pixels = noise(61, 47)
    return [
        *(make_jpeg(90 + i, 70, kind, i) for i, kind in enumerate(("4:4:4", "4:2:0", "grey"))),
        make_jpeg(80, 64, progressive=True),
        encode(pixels, "PNG"),
        encode(Image.fromarray(pixels).convert("P"), "GIF"),
        encode(Image.fromarray(pixels).convert("CMYK")),
        noise(1, 1),
        pixels,
    ]


class Counting(Records):
    reads = 0

    def record(self, index):
        self.reads += 1
        return super().record(index)


@pytest.mark.parametrize("level", LOSSLESS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("on_disk", [False, True])
def test_files_and_pixels_change_no_byte(photos, tmp_path, level, workers, on_disk):
    cache = stoker.Cache(level, directory=tmp_path if on_disk else None)
    cached = photo_loader(photos, cache=cache, num_workers=workers)
    made = epochs(cached)
    assert made == epochs(photo_loader(photos))
    assert made[1] != made[2]
    assert cached.stats().cache_samples == 23
    assert hits_in_an_epoch(cached) == 23


@pytest.mark.parametrize("level", LOSSLESS)
def test_a_source_is_read_once_whatever_its_images_are(mixed_files, level, simd):
    source = Counting(mixed_files)
    loader = photo_loader(source, cache=level, num_workers=0)
    assert epochs(loader) == epochs(photo_loader(Records(mixed_files)))
    assert source.reads <= len(source) + 1


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_python_steps_in_processes_share_one_copy(photos, level):
    steps = [T.Resize((20, 24)), lambda image: ImageOps.invert(image)]
    cached = photo_loader(photos, transform=steps, cache=level)
    assert "2 process(es)" in cached.explain()
    assert epochs(cached, 2) == epochs(photo_loader(photos, transform=steps, num_workers=0), 2)
    assert (cached.stats().cache_hits, cached.stats().cache_samples) == (23, 23)


@pytest.mark.parametrize("level", LOSSLESS)
def test_exif_data_survives(tmp_path, level):
    (tmp_path / "a").mkdir()
    for orientation, options in ((6, {}), (3, {}), (8, {"progressive": True})):
        (exif := Image.Exif())[0x0112] = orientation
        data = make_jpeg(70, 50, exif=exif, **options)
        (tmp_path / "a" / f"{orientation}.jpg").write_bytes(data)
    size = T.Resize((9, 8))
    upright = epochs(photo_loader(tmp_path, transform=size, exif_orientation=True), 2)
    turned = photo_loader(tmp_path, transform=size, exif_orientation=True, cache=level)
    by_hand = [ImageOps.exif_transpose, size]
    in_python = photo_loader(tmp_path, transform=by_hand, cache=level, num_workers=0)
    assert epochs(turned, 2) == epochs(in_python, 2) == upright


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("size", [0, 9])
def test_the_hit_rate_is_the_share_held(photos, level, size):
    loader = photo_loader(photos, transform=EVALUATE, cache=stoker.Cache(level, size=size))
    assert epochs(loader, 2) == epochs(photo_loader(photos, transform=EVALUATE), 2)
    assert [hits_in_an_epoch(loader) for _ in range(3)] == [size] * 3
    assert loader.stats().cache_samples == size


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("place", ["memory", "disk", "python"])
def test_a_budget_in_bytes_holds(photos, tmp_path, level, place):
    cache = stoker.Cache(level, size="150kB", directory=tmp_path if place == "disk" else None)
    same = (lambda label: label) if place == "python" else None
    loader = photo_loader(
        photos, transform=EVALUATE, cache=cache, target_transform=same, num_workers=0
    )
    epochs(loader, 2)
    stats = loader.stats()
    assert 0 < stats.cache_samples == hits_in_an_epoch(loader) < 23
    assert 75_000 < stats.cache_bytes <= stats.cache_max_bytes == 150_000
    assert sum(file.stat().st_blocks * 512 for file in tmp_path.iterdir()) <= 150_000 + 8192


def test_the_default_size_is_a_share_of_what_is_free(photos, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1_000_000)
    monkeypatch.setattr("stoker._engine.cache.stores._in_memory", set())
    first, second = (photo_loader(photos, cache="decoded") for _ in range(2))
    next(iter(first))
    list(second)
    sizes = [loader.stats().cache_max_bytes for loader in (first, second)]
    assert sizes[0] == 400_000 >= sizes[1] > 0
    greedy = photo_loader(photos, cache=stoker.Cache("decoded", size="1GB"))
    with pytest.warns(UserWarning, match="more than the .* free"):
        list(greedy)
    assert greedy.stats().cache_max_bytes <= 400_000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16, "channels_last": True},
        {"mix": v2.MixUp(num_classes=3)},
        {"mix": v2.CutMix(num_classes=3), "target_transform": lambda label: 2 - label},
        {"collate_fn": list},
        {"batch_size": None},
        {"transform": T.Resize(20), "batch_size": 1},
        {"transform": [T.Resize(40), T.FiveCrop(16)]},
        {"device": "cpu"},
    ],
)
def test_finished_samples_are_what_would_have_been_made(photos, options):
    options = {"transform": EVALUATE, "num_workers": 0, **options}
    cached = photo_loader(photos, cache="transformed", **options)
    assert epochs(cached, 2) == epochs(photo_loader(photos, **options), 2)
    assert cached.stats().cache_hits == 23


@pytest.mark.parametrize(
    ("options", "cache"),
    [
        *(({}, level) for level in LEVELS),
        ({"target_transform": lambda label: torch.tensor([label])}, "transformed"),
        ({"collate_fn": lambda samples: samples[0], "batch_size": 1}, "transformed"),
        ({"batch_size": None}, "transformed"),
        ({}, stoker.Cache("transformed", device="cpu")),
        ({"batch_size": None}, stoker.Cache("transformed", device="cpu")),
    ],
)
def test_editing_a_batch_never_alters_the_cache(photos, options, cache):
    options = {"transform": EVALUATE, "num_workers": 0, **options}
    loader = photo_loader(photos, cache=cache, **options)
    for expected in epochs(photo_loader(photos, **options)):
        for batch, wanted in zip(loader, expected[1:], strict=True):
            assert plain(batch) == wanted
            for field in batch:
                field += 1


@pytest.mark.parametrize("size", [None, 5])
@pytest.mark.parametrize("steps", [CROP_AND_FLIP, [T.Resize((8, 8)), T.ToTensor(), "jitter"]])
def test_a_random_transform_is_frozen_with_one_warning(size, steps):
    steps = [(lambda x: x + random.random()) if step == "jitter" else step for step in steps]
    source = Records(make_jpeg(50, 40, seed=i) for i in range(11))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cache = stoker.Cache("transformed", size=size)
        loader = photo_loader(source, transform=steps, cache=cache, num_workers=0)
        made = [list(loader) for _ in range(3)]
    assert ["frozen" in str(warning.message) for warning in caught] == [True]
    first = by_label(photo_loader(source, transform=steps, num_workers=0))
    assert [by_label(epoch) for epoch in made] == [first] * 3
    assert ids(made[0]) != ids(made[1])


@pytest.mark.filterwarnings(FROZEN)
def test_frozen_samples_resume_replay_and_trace(photos):
    def make():
        return photo_loader(photos, cache="transformed")

    loader = make()
    whole = [*loader, *loader]
    assert frozen(resumed(make, 3)) == frozen(whole)
    assert frozen([make().batch_at(1, 2)]) == frozen([whole[8]])
    first, later = (
        {trace.index: trace for step in range(6) for trace in each.trace(epoch, step)}
        for each, epoch in ((photo_loader(photos), 0), (loader, 4))
    )
    assert first == later


@pytest.mark.filterwarnings("error")
def test_a_few_samples_are_replayed_to_time_a_model():
    made = []
    data = Calling(3, lambda i: made.append(i) or (torch.full((2, 2), i), {"name": f"n{i}"}))
    loader = stoker.Loader(stoker.repeat(data, 30), 2, cache="transformed", num_workers=0)
    batches = list(loader)
    assert sorted(made) == [0, 1, 2]
    assert plain(batches) == plain(list(stoker.Loader(stoker.repeat(data, 30), 2, num_workers=0)))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("in_python", [False, True])
def test_a_changed_file_is_read_again(tmp_path, level, in_python):
    root = write_photos(tmp_path, 6)
    options = {"transform": EVALUATE, "target_transform": int if in_python else None}
    loader, fresh = (photo_loader(root, cache=c, num_workers=0, **options) for c in (level, None))
    assert epochs(loader, 2) == epochs(fresh, 2)
    (root / "a/000.jpg").write_bytes(make_jpeg(70, 90, seed=99))
    assert epochs(loader, 2) == epochs(fresh, 2)
    assert hits_in_an_epoch(loader) == 6


@pytest.mark.parametrize("level", LEVELS)
def test_changes_between_loops_take_effect(photos, level):
    def run(cache):
        folder = ImageFolder(photos, T.Compose(EVALUATE))
        part = Subset(folder, [0, 1, 2, 3, 4])
        loader = stoker.Loader(ConcatDataset([part, part]), 4, cache=cache)
        made = epochs(loader, 2)
        part.indices[:2] = [20, 21]
        made += epochs(loader, 1)
        folder.samples[2], folder.samples[3] = folder.samples[15], (folder.samples[3][0], 2)
        made += epochs(loader, 1)
        folder.transform = T.Compose([*EVALUATE[:3], T.Normalize(STD, MEAN)])
        made += epochs(loader, 1)
        folder.transform = T.Resize((5, 7))
        return made + epochs(loader, 1)

    assert run(level) == run(None)


@pytest.mark.filterwarnings("ignore:.*lists any further")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("in_python", [False, True])
def test_bad_samples_are_never_kept(tmp_path, level, policy, in_python):
    root = write_photos(tmp_path, 7)
    (root / "b/001.jpg").write_bytes(make_jpeg(90, 90)[:900])
    options = {"transform": EVALUATE, "on_error": policy, "num_workers": 0}
    options["target_transform"] = int if in_python else None
    loader = photo_loader(root, cache=level, **options)
    assert epochs(loader) == epochs(photo_loader(root, **options))
    assert (loader.stats().cache_samples, loader.stats().failed_samples) == (6, 3)


@pytest.mark.parametrize("level", LEVELS)
def test_a_directory_serves_a_later_run(photos, tmp_path, level):
    def make(**options):
        cache = stoker.Cache(level, directory=tmp_path / "new folder")
        return photo_loader(photos, cache=cache, **{"transform": EVALUATE, **options})

    with make() as first:
        expected = epochs(first, 1)
    second = make()
    assert epochs(second, 1) == expected
    assert second.stats().cache_misses == 0
    other = {"transform": T.Resize((8, 8))}
    assert epochs(make(**other), 1) == epochs(photo_loader(photos, **other), 1)


@pytest.mark.parametrize("level", LOSSLESS)
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_rewritten_container_is_not_served_from_a_directory(tmp_path, level, kind):
    for seed in (0, 1):
        root = write_photos(tmp_path / "photos", 5, seed)
        archive = shutil.make_archive(tmp_path / "data", kind, root)
        loader = photo_loader(archive, cache=stoker.Cache(level, directory=tmp_path / "kept"))
        assert epochs(loader, 2) == epochs(photo_loader(root), 2)
        assert loader.stats().cache_hits == 5


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_remote_samples_are_fetched_once(served, level, monkeypatch):
    monkeypatch.setenv("STOKER_COPY_BUDGET", "0")
    root, _, port = served
    folder = write_photos(root / f"cached-{level}", 6)
    archive = shutil.make_archive(folder, "tar", folder)
    expected = epochs(photo_loader(folder, transform=EVALUATE))
    url = f"http://127.0.0.1:{port}/cached-{level}.tar"
    loader = photo_loader(url, transform=EVALUATE, cache=level)
    made = epochs(loader, 2)
    os.remove(archive)
    assert made + epochs(loader, 1) == expected


@pytest.mark.parametrize("level", LEVELS)
def test_ranks_on_a_host_share_one_copy(photos, level):
    ranks = [
        photo_loader(photos, transform=EVALUATE, cache=level, distributed=(rank, 2))
        for rank in range(2)
    ]
    for loader in ranks:
        list(loader)
    eventually(lambda: [loader.stats().cache_samples for loader in ranks] == [23, 23])
    ranks[0].close()
    list(ranks[1])
    assert hits_in_an_epoch(ranks[1]) == 11


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_in_shared_memory(photos):
    code = """
        loader = support.photo_loader(sys.argv[1], cache="decoded", distributed=(0, 2),
                                      target_transform=lambda n: n, persistent_workers=True)
        list(loader)
        print(loader.stats().cache_samples, flush=True)
        support.time.sleep(100)
    """
    before = set(os.listdir("/dev/shm"))
    process = start_python(code, photos)
    try:
        assert process.stdout.readline() == "12\n"
        joined = photo_loader(photos, cache="decoded", distributed=(0, 2), num_workers=0)
        assert hits_in_an_epoch(joined) == 12
        joined.close()
        workers = psutil.Process(process.pid).children()
    finally:
        process.send_signal(signal.SIGKILL)
        process.communicate()
    eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "stoker" in name]
    assert hits_in_an_epoch(joined) == 0


def test_closing_frees_it_and_a_copy_starts_empty(photos):
    def open_caches():
        paths = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        return sum("stoker-cache" in os.path.realpath(path) for path in paths)

    before, loader = open_caches(), photo_loader(photos, cache="decoded")
    list(loader)
    next(kept_loop := iter(loader))
    assert open_caches() > before
    assert pickle.loads(pickle.dumps(loader)).stats().cache_samples == 0
    loader.close()
    assert open_caches() <= before
    assert not kept_loop.is_last


def test_an_outdated_cache_is_freed_before_the_next_is_sized(photos, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1_000_000)
    monkeypatch.setattr("stoker._engine.cache.stores._in_memory", weakref.WeakSet())
    folder = ImageFolder(photos)
    loader = stoker.Loader(folder, 4, cache="transformed", num_workers=2)
    for side in (8, 9):
        folder.transform = T.Resize((side, side))
        list(loader)
        assert loader.stats().cache_max_bytes == 400_000


def test_ranks_may_use_their_loaders_in_different_orders(monkeypatch):
    monkeypatch.setattr("stoker._engine.cache.sample_cache.job_token", lambda: "job")
    loaders = []
    for rank, order in enumerate([(0, 1), (1, 0)]):
        monkeypatch.setattr(
            "stoker._engine.cache.sample_cache._made_so_far", defaultdict(itertools.count)
        )
        options = {"cache": "transformed", "distributed": (rank, 2), "num_workers": 0}
        data = [Calling(8, lambda i, n=n: n) for n in (0, 1)]
        loaders.append([stoker.Loader(each, 4, True, **options) for each in data])
        for n in order:
            assert set(ids([*loaders[rank][n], *loaders[rank][n]])) == {n}
    assert loaders[0][0].stats().cache_samples == loaders[1][0].stats().cache_samples > 4


def test_pixels_in_memory_are_not_kept_twice():
    data = stoker.sources.Arrays(np.stack([noise(8, 8, i) for i in range(4)]), range(4))
    loader = stoker.Loader(data, 2, cache="decoded")
    assert epochs(loader) == epochs(stoker.Loader(data, 2))
    assert loader.stats().cache_samples == 0
    assert "not used" in loader.explain()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_results_of_both_hooks_are_kept(photos, device):
    calls = []

    def for_sample(image, label):
        calls.append("sample")
        return {"label": label, "mean": image.mean(), "name": f"class {label}"}

    def for_batch(batch):
        calls.append("batch")
        return [batch[0], batch[1] | {"corner": batch[0][:, :, 0, 0] * 2}]

    options = {"transform": EVALUATE, "sample_hook": for_sample, "batch_hook": for_batch}
    expected = epochs(photo_loader(photos, num_workers=0, **options))
    calls.clear()
    cache = stoker.Cache("transformed", device=device)
    assert epochs(photo_loader(photos, num_workers=0, cache=cache, **options)) == expected
    assert (calls.count("sample"), calls.count("batch")) == (23, 6)


@pytest.mark.parametrize("batch_size", [3, 4])
@pytest.mark.parametrize("collate_fn", [None, stoker.detection.Collate(images="list")])
def test_a_list_of_three_fields_is_not_taken_for_three_samples(photos, batch_size, collate_fn):
    def hook(batch):
        corners = torch.stack([image.mul_(2)[:, 0, 0] for image in batch[0]])
        return [*batch, [corners * level for level in (1, 2, 3)]]

    options = {"transform": EVALUATE, "batch_hook": hook, "collate_fn": collate_fn}
    cached = photo_loader(photos, batch_size, cache="transformed", **options)
    assert epochs(cached, 2) == epochs(photo_loader(photos, batch_size, **options), 2)


def test_a_random_batch_hook_is_frozen_with_a_warning():
    loader = stoker.Loader([1.0], cache="transformed", batch_hook=lambda b: b + random.random())
    with pytest.warns(UserWarning, match="frozen"):
        list(loader)


def test_batches_are_gathered_on_the_cache_s_device(photos):
    cache = stoker.Cache("transformed", device="meta", size=10)
    loader = photo_loader(photos, transform=EVALUATE, cache=cache)
    for _ in range(2):
        assert {(f.device.type, len(f)) for b in loader for f in b} == {("meta", 4), ("meta", 3)}
    assert (loader.device, loader.stats().cache_hits) == (torch.device("meta"), 10)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: stoker.Cache("pixels"), ValueError, "one of"),
        (lambda: stoker.Cache("decoded", size="much"), ValueError, "such as"),
        (lambda: stoker.Cache("decoded", size=0.5), TypeError, "20GB"),
        (lambda: stoker.Cache("decoded", size=-1), ValueError, "0 or more"),
        (lambda: stoker.Cache("decoded", device="cpu"), ValueError, "'transformed'"),
        (lambda: stoker.Cache("decoded", directory=__file__), NotADirectoryError, "is a file"),
        (lambda: stoker.Loader([1], cache=True), TypeError, "a level"),
        (
            lambda: stoker.Loader(Calling(2, int), cache="decoded", lazy_images=False),
            ValueError,
            "needs lazy_images",
        ),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
