"""More threads than cores, on all that they share. scripts/test-threads looks here for races."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import writers as w
from support import CROP_AND_FLIP, encode, frozen, noise, photo_loader
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker

pytestmark = pytest.mark.filterwarnings("ignore")
THREADS = 8


@pytest.fixture(scope="module")
def mixed_files(photos, tmp_path_factory):
    """Some need Pillow, and one fails."""
    root = shutil.copytree(photos, tmp_path_factory.mktemp("mixed") / "root")
    others = {
        f"a/{n}.{kind}": encode(noise(40, 30, n), kind) for n, kind in enumerate(["bmp", "png"] * 2)
    }
    return w.write_files(root, others | {"b/bad.jpg": b"no image"})


def epochs(loader, count=3):
    """With a look at what the threads are writing, after each batch."""
    return frozen(
        batch for _ in range(count) for batch in loader if loader.stats() and loader.explain()
    )


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("level", ["encoded", "coefficients", "decoded", "transformed"])
def test_a_cache_fills_from_all_sides(mixed_files, tmp_path, level, on_disk):
    def run(workers, cache):
        options = {"on_error": "replace", "repeats": 2, "num_workers": workers, "cache": cache}
        return epochs(photo_loader(mixed_files, 9, **options))

    cache = stoker.Cache(level, size=20, directory=tmp_path if on_disk else None)
    assert run(THREADS, cache) == run(0, level if level == "transformed" else None)


def test_whichever_thread_is_last_mixes_the_batch(tmp_path):
    np.save(tmp_path / "x.npy", np.stack([noise(64, 64, seed) for seed in range(200)]))
    source = stoker.sources.Arrays(np.load(tmp_path / "x.npy", "r"), np.arange(200) % 3)
    options = {"transform": [*CROP_AND_FLIP, T.ToTensor()], "mix": v2.MixUp(num_classes=3)}
    many, none = (photo_loader(source, 100, num_workers=n, **options) for n in (THREADS, 0))
    assert epochs(many) == epochs(none)


def test_loaders_on_threads_of_their_own_share_the_files(photos, tmp_path):
    """An index, a container and a cache; and each leaves a loop with work in flight."""
    archive, cache = w.zip_of(photos, tmp_path / "x"), stoker.Cache("encoded", directory=tmp_path)

    def run(workers, cache=cache):
        with photo_loader(archive, num_workers=workers, cache=cache) as loader:
            return frozen([next(iter(loader)), loader.batch_at(5, 1), *loader])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [3] * 8)) == [run(0, None)] * 8


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the page cache cannot be emptied")
def test_cold_files_are_asked_for_ahead_by_further_threads(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "root")
    expected = epochs(photo_loader(root, num_workers=0))
    for path in root.glob("*/*"):
        with open(path) as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert epochs(photo_loader(root, num_workers=3)) == expected


def test_decode_on_many_threads(photos):
    files = sorted(photos.glob("*/*")) * 2
    with ThreadPoolExecutor(THREADS) as pool:
        images = list(pool.map(stoker.decode, files))
    assert all(map(torch.equal, images, map(stoker.decode, files)))
