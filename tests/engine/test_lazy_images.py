"""Lazy images in a loader: the same batches everywhere, and its index, caches and reports."""

import gzip
import io
import os
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from field_recipes import RECIPES, Files
from mask_recipes import Pairs, Recipes
from PIL import Image
from support import Calling, Records, encode, make_jpeg, noise, plain
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._base import host
from stoker._engine.cache import opened_files
from stoker._loader.diagnosis import Setting, Times, diagnose
from stoker._transforms.lazy import Forced, LazyCounts

# Its tensors are large enough to be rendered straight into the batch.
AUGMENT = T.Compose(
    [T.RandomResizedCrop(56), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.2])]
)


def augment(image):
    return AUGMENT(image)


def same(one, other):
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and same([*one.values()], [*other.values()])
    if isinstance(one, list | tuple):
        return type(one) is type(other) and len(one) == len(other) and all(map(same, one, other))
    return one == other


def epochs(dataset, count=2, batch_size=4, **options):
    with stoker.Loader(dataset, batch_size, **{"seed": 3, "num_workers": 0, **options}) as loader:
        return [batch for _ in range(count) for batch in loader], loader.stats()


@pytest.fixture
def paths(photos):
    return sorted(photos.glob("*/*"))[:10]


def opening(paths, transform=AUGMENT):
    return Calling(len(paths), lambda i: (transform(Image.open(paths[i]).convert("RGB")), i))


class Stream(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        for number, path in enumerate(self.paths):
            image = Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
            sample = AUGMENT(image), number
            yield sample


def seed_all(dataset, seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    transform = getattr(dataset, "transform", None)
    transform = getattr(transform, "keywords", {}).get("transform", transform)
    if hasattr(transform, "set_random_seed"):
        transform.set_random_seed(seed)


class SeededStream(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        seed_all(None, 0)
        for number, sample in enumerate(self.inner, 1):
            yield sample
            seed_all(None, number)


def seeded_alike(dataset):
    if isinstance(dataset, IterableDataset):
        return SeededStream(dataset)
    return Calling(len(dataset), lambda index: seed_all(dataset, index) or dataset[index])


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    (root / "a").mkdir()
    for number in range(4):
        (root / f"a/{number}.jpg").write_bytes(
            make_jpeg(420 + number, 400, seed=number, quality=95)
        )
    return root


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_gives_the_bytes_of_data_loader(name, large_photos, tmp_path):
    needs = {"webdataset": "webdataset", "huggingface": "datasets", "opencv": "albumentations"}
    pytest.importorskip(needs.get(name, name if name == "albumentations" else "torch"))
    job = RECIPES[name].build(Files(large_photos, ImageFolder(large_photos).samples, tmp_path))
    options = {"collate_fn": job.options.get("collate_fn")}
    dataset = seeded_alike(job.dataset)
    batches, stats = epochs(dataset, **options)
    assert same(batches, list(DataLoader(dataset, 4, **options)) * 2)
    assert (stats.index_misses, stats.index_hits) == ((0, 0) if name == "no-images" else (4, 4))
    assert not stats.lazy_problem
    if isinstance(job.dataset, ImageFolder):  # The wrapper has hidden that it is a known dataset.
        on, off = (epochs(job.dataset, 1, lazy_images=lazy)[0] for lazy in (True, False))
        assert same(on, off)


@pytest.mark.parametrize("workers", [None, 0, 2])
@pytest.mark.parametrize("kind", ["own", "known", "prefix", "collate_fn", "getitems"])
def test_batches_are_the_same_with_and_without(kind, workers, paths, photos, monkeypatch):
    monkeypatch.setattr(host, "default_workers", lambda: 2)
    own = opening(paths)
    together = type("Together", (Calling,), {"__getitems__": lambda _, ids: [own[i] for i in ids]})
    folder = Subset(ImageFolder(photos), range(10))
    dataset, options = {
        "own": (own, {}),
        "known": (folder, {"transform": [augment]}),
        "prefix": (folder, {"transform": [T.RandomResizedCrop(64), augment]}),
        "collate_fn": (folder, {"collate_fn": lambda pairs: [AUGMENT(x) for x, _ in pairs]}),
        "getitems": (together(10, pytest.fail), {}),
    }[kind]
    batches, stats = epochs(dataset, num_workers=workers, shuffle=True, **options)
    assert same(batches, epochs(dataset, shuffle=True, lazy_images=False, **options)[0])
    # With num_workers unset, other cores decode a known dataset's files.
    is_decoded_first = kind == "prefix" or (dataset is folder and workers is None)
    assert stats.lazy_stayed == (0 if is_decoded_first else 20)
    assert stats.workers == (2 if is_decoded_first and workers is None else workers or 0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cache", [None, "decoded"])
def test_a_stream(paths, workers, cache):
    batches, stats = epochs(Stream(paths), num_workers=workers, cache=cache)
    assert same(batches, epochs(Stream(paths), lazy_images=False)[0])
    assert (stats.lazy_stayed, stats.cache_hits) == (20, 10 if cache else 0)


@pytest.mark.parametrize("kind", ["own", "known", "stream"])
def test_resuming_is_exact(kind, paths, photos):
    dataset = {
        "own": opening(paths),
        "known": ImageFolder(photos, augment),
        "stream": Stream(paths),
    }
    make = partial(stoker.Loader, dataset[kind], 4, seed=3, num_workers=0)
    first = make()
    batches = iter(first)
    next(batches)
    later = make(lazy_images=False)
    later.load_state_dict(first.state_dict())
    assert same(list(later), list(batches))


@pytest.mark.parametrize("workers", [0, 2])
def test_images_that_leave_the_worker_are_ordinary(paths, workers):
    dataset = opening(paths, lambda image: image.crop((1, 2, 20, 21)))
    batches, _ = epochs(dataset, 1, num_workers=workers, collate_fn=list)
    assert plain(batches) == plain(list(DataLoader(dataset, 4, collate_fn=list)))
    assert vars(batches[0][0][0]).keys() == vars(Image.new("RGB", (1, 1))).keys()


def test_a_known_dataset_names_its_bad_and_declined_files():
    source = Records([make_jpeg(60, 60), b"no image", encode(noise(60, 60), "BMP")])
    with pytest.warns(UserWarning, match="record 1"):
        batches, stats = epochs(source, 1, transform=augment, on_error="skip")
    assert batches[0][1].tolist() == [0, 2]
    assert stats.pillow_files == {"record 2": "not a JPEG or PNG"}


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(opened_files, "seconds_to_settle", lambda status: 0)


@pytest.mark.parametrize("place", ["memory", "processes", "disk"])
@pytest.mark.parametrize("level", ["encoded", "coefficients", "decoded"])
def test_caches_keep_the_files_that_a_dataset_opens(level, place, paths, tmp_path, settled):
    one = opening(paths)
    mosaic = Calling(10, lambda index: [one[index][0], one[random.randrange(10)][0]])
    cache = stoker.Cache(level, directory=tmp_path if place == "disk" else None)
    batches, stats = epochs(mosaic, cache=cache, num_workers=int(place == "processes"))
    assert same(batches, epochs(mosaic, lazy_images=False)[0])
    assert (stats.cache_samples, stats.cache_misses, stats.cache_hits) == (10, 10, 30)


@pytest.mark.parametrize("level", ["encoded", "coefficients", "decoded"])
def test_a_cache_never_serves_a_file_that_has_changed(level, paths, tmp_path, settled):
    path = shutil.copy(paths[0], tmp_path)
    dataset = opening([path], T.ToTensor())
    with stoker.Loader(dataset, cache=level) as loader:
        list(loader)
        status = os.stat(path)
        with open(path, "r+b") as file:
            file.write(make_jpeg(16, 16))  # The file keeps its inode and its size.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert same(list(loader), list(DataLoader(dataset)))


def test_a_wrapped_file_is_not_taken_for_the_one_under_it(paths, tmp_path, settled):
    (path := tmp_path / "photo.gz").write_bytes(gzip.compress(paths[0].read_bytes()))

    def load(_):
        with gzip.open(path) as file:
            return T.ToTensor()(Image.open(file))

    batches, stats = epochs(Calling(1, load), cache="encoded")
    assert same(batches, list(DataLoader(Calling(1, load))) * 2)
    assert stats.cache_samples == 0


@pytest.mark.parametrize("level", ["encoded", "decoded"])
def test_decode_uses_the_loaders_cache(level, paths, settled):
    dataset = Calling(10, lambda index: stoker.decode(paths[index], AUGMENT))
    batches, stats = epochs(dataset, cache=level)
    assert same(batches, epochs(dataset, lazy_images=False)[0])
    assert (stats.cache_misses, stats.cache_hits) == (10, 10)


def test_reports_name_the_line_that_needed_the_pixels(paths):
    def load(index):
        image = Image.open(paths[index]).convert("RGB")
        return np.array(image)[:8, :8] if index < 3 else np.array(image.crop((0, 0, 8, 8)))

    loader = stoker.Loader(Calling(10, load), 5)
    list(loader)
    (forced,) = loader.stats().as_dict()["lazy_forced"]
    line = load.__code__.co_firstlineno + 2
    assert (forced["file"], forced["line"], forced["images"]) == (__file__, line, 3)
    for text in (loader.explain(), str(loader.stats())):
        assert "70% of 10 images stayed lazy" in text
        assert f"numpy.array at {__file__}:{line}" in text
        assert forced["advice"] in text


def test_the_verdict_advises_on_the_call_that_needs_the_pixels():
    counts = LazyCounts(10)
    counts.forced[Forced("Image.paste", "data.py", 7, "pad it")] = 9
    times = Times(10, 8, 1, {"huffman": 4}, {"the dataset": 14}, {}, 4, counts)
    verdict = diagnose(times, Setting(2, 2, 2, has_lazy_images=True))
    assert "Image.paste at data.py:7 needs the pixels early: pad it" in str(verdict)


def test_tensors_that_a_dataset_keeps_are_no_part_of_a_batch(paths):
    kept = {}

    def load(index):
        if index not in kept:
            kept[index] = AUGMENT(Image.open(paths[index]).convert("RGB"))
        return kept[index]

    loader = stoker.Loader(Calling(10, load), 5)
    first = [batch.clone() for batch in loader if batch.add_(1) is batch]
    assert same([batch + 1 for batch in loader], first)


@pytest.mark.parametrize("way", Recipes().ways)
def test_batches_of_images_and_masks_equal_dataloaders(paths, way, tmp_path):
    def work(image, mask):
        torch.manual_seed(image.width)
        random.seed(image.width)
        return recipe(image, mask)

    recipe, pairs = Recipes((100, 400), 211).ways[way], []
    for number, path in enumerate(paths[:6]):
        pairs.append((path, tmp_path / f"mask {number}.png"))
        Image.open(path).convert("P").save(pairs[-1][1])
    dataset = Pairs(pairs, work)
    assert same(epochs(dataset, 1, 3)[0], list(DataLoader(dataset, 3)))


@pytest.mark.parametrize("change", ["swap", "twice", "keep and replace", "view"])
def test_stacking_follows_a_dataset_that_changes_its_ways(paths, change):
    kept = []

    def load(index):
        torch.manual_seed(index)
        one, other = (AUGMENT(Image.open(paths[index]).convert("RGB")) for _ in range(2))
        if index % 3 == 0:
            return one, other
        if change == "keep and replace":
            kept.append((one, one.clone()))
            return one + 1, other
        return {"swap": (other, one), "twice": (one, one), "view": (one.mT, other)}[change]

    assert same(epochs(Calling(6, load), 1, 3)[0], list(DataLoader(Calling(6, load), 3)))
    assert all(torch.equal(*pair) for pair in kept)


def test_a_sample_that_the_next_one_changes_is_stacked_as_by_data_loader(paths):
    last = []

    def load(index):
        torch.manual_seed(index)
        if index % 3:
            last.pop().add_(1)
        last.append(AUGMENT(Image.open(paths[index]).convert("RGB")))
        return last[-1]

    assert same(epochs(Calling(6, load), 1, 3)[0], list(DataLoader(Calling(6, load), 3)))


def test_kept_tensors_hold_the_memory_of_one_batch_at_most(paths):
    images, kept = opening(paths), []
    epochs(Calling(9, lambda i: kept.append(images[i][0]) or kept[-1]), 1, 3)
    # A row of a batch is memory that torch does not own.
    assert [tensor.untyped_storage().resizable() for tensor in kept[3:]] == [True] * 6


@pytest.mark.parametrize("keeps", [False, True])
def test_large_tensors_that_a_collate_fn_passes_on(paths, keeps):
    images, kept = opening(paths, T.Compose([T.Resize((220, 210)), T.ToTensor()])), {}
    dataset = Calling(10, lambda i: kept.setdefault(i, images[i][0]) if keeps else images[i][0])
    expected = list(DataLoader(Calling(10, lambda i: images[i][0]), 2, collate_fn=list))
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": list}
    with stoker.Loader(dataset, 2, **options) as loader:
        for _ in range(2):
            batches = list(loader)
            assert same(batches, expected)
            for batch in batches:
                batch[0].zero_()
