"""What every source promises, whatever its format and wherever it is."""

import functools
import io
import multiprocessing
import pickle
import random
import shutil
import zipfile
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pytest
import servers
import torch
import writers as w
from annotated_data import LAYOUTS, write_layout
from PIL import Image
from support import CROP_AND_FLIP, Records, noise, photo_loader, pillow_image, plain, resumed
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._storage.local import LocalStorage

PIXELS = np.stack([noise(32, 32, seed) for seed in range(23)])
LABELS = [i % 3 for i in range(23)]


def listed(photos, path):
    lines = [f"{name},{label}" for name, label in ImageFolder(photos).samples]
    path.write_text("\n".join(["path,label", *lines]))
    return path


def packed(source, path):
    stoker.pack(source, path)
    return path


def dataset_of(samples):
    import datasets

    images, labels = map(list, zip(*samples, strict=True))
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list("abc"))}
    columns = {"image": images, "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def saved(samples, path):
    dataset_of(samples).save_to_disk(path, num_shards=2)
    return path


def frame_of(photos):
    import pandas as pd

    return pd.DataFrame(ImageFolder(photos).samples, columns=["path", "label"])


# Each takes the folder, its files with their labels, and a path to write to.
OF_PHOTOS = {
    "folder": lambda root, _, to: shutil.copytree(root, to),
    "list": lambda root, _, to: listed(root, to),
    "pack": lambda root, _, to: packed(root, to),
    "imagefolder lmdb": lambda root, _, to: w.write_faster_imagefolder(
        root, to.with_suffix(".lmdb")
    ),
    "lmdb 1.0": lambda root, s, to: w.write_lmdb(
        to, {f"/x/{'abc'[y]}/{i:03}.jpg": data for i, (data, y) in enumerate(s)}, lib_version=1
    ),
    "folder2lmdb": lambda _, s, to: w.write_folder2lmdb(to, [((d,), np.array([y])) for d, y in s]),
    "msgpack lmdb": lambda _, s, to: w.write_msgpack_lmdb(to, s),
    "datums": lambda _, s, to: w.write_datums(
        to, [w.Datum(data=d, label=y, encoded=True) for d, y in s]
    ),
    "convnet jpegs": lambda _, s, to: w.write_convnet_jpegs(to, s),
    "shards": lambda _, s, to: w.write_shards(to, s),
    "compressed shards": lambda _, s, to: w.write_shards(to, s, ending="tar.gz"),
    "tar": lambda root, _, to: w.tar_of(root, to),
    "stored zip": lambda root, _, to: w.zip_of(root, to),
    "deflated zip": lambda root, _, to: w.zip_of(root, to, zipfile.ZIP_DEFLATED),
    "parquet": lambda _, s, to: w.write_parquet(to, s),
    "saved dataset": lambda _, s, to: saved(s, to),
    "compressed parquet": lambda _, s, to: w.write_parquet(to, s, compression="zstd"),
}
# Each takes the folder, and returns a function that opens what a program holds in memory.
IN_MEMORY = {
    "Files": lambda root: functools.partial(
        stoker.sources.Files, *zip(*ImageFolder(root).samples, strict=True)
    ),
    "DataFrame": lambda root: functools.partial(stoker.open, frame_of(root)),
    "Hugging Face": lambda root: functools.partial(
        stoker.open, dataset_of(w.files_and_labels(root)[::-1]).select(range(22, -1, -1))
    ),
}
OF_PIXELS = {
    "cifar": lambda to: w.write_cifar10(to, PIXELS, LABELS),
    "binary cifar": lambda to: w.write_cifar10(to, PIXELS, LABELS, binary=True),
    "cifar archive": lambda to: w.tar_of(
        w.write_cifar10(to / "cifar-10-batches-py", PIXELS, LABELS), to / "x", "w:gz"
    ),
    "mnist": lambda to: w.write_mnist(to, PIXELS[..., 0], LABELS),
    "convnet pixels": lambda to: w.write_convnet_pixels(to, PIXELS, LABELS),
    "packed pixels": lambda to: packed(stoker.sources.Arrays(PIXELS, LABELS), to),
}
REMOTE = ["s3 folder", "s3 pack", "s3 shards", "s3 stored zip", "s3 parquet", "s3 folder2lmdb"]
REMOTE += ["s3 cifar", "s3 convnet jpegs", "http folder", "http pack", "http deflated zip"]
REMOTE += ["s3 masks", "http yolo"]


@dataclass
class Case:
    open: functools.partial
    expected: object  # a source with the same samples, which shares no code with the format
    path: object = None

    @property
    def has_labels(self):
        return isinstance(self.expected.record(0).target, int)


class Labelled(Records):
    def __init__(self, samples):
        super().__init__(image for image, _ in samples)
        self.labels = [label for _, label in samples]

    def record(self, index):
        return super().record(index)._replace(target=self.labels[index])


def frozen(batches):
    """Batches as plain values, which are the same for a stack and for a list."""

    def each(target):
        return plain(target) if isinstance(target, dict) else np.asarray(target).tolist()

    return [(np.stack(images).tobytes(), list(map(each, targets))) for images, targets in batches]


def write_case(name, photos, path):
    if name in LAYOUTS:
        path, samples = write_layout(name, [data for data, _ in w.files_and_labels(photos)], path)
        return path, Labelled(samples)
    if name in OF_PHOTOS:
        samples = w.files_and_labels(photos)
        return OF_PHOTOS[name](photos, samples, path), Labelled(samples)
    pixels = PIXELS[..., 0] if name == "mnist" else PIXELS
    return OF_PIXELS[name](path), stoker.sources.Arrays(pixels, LABELS)


CASES = [*OF_PHOTOS, *OF_PIXELS, *LAYOUTS, *IN_MEMORY, *REMOTE, "synthetic"]


@pytest.fixture(scope="module", params=CASES)
def case(request, photos, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        if request.param == "synthetic":
            opener = functools.partial(stoker.open, "dummy-labeled-3x32x32", length=23, classes=3)
            images, labels = zip(*opener(), strict=True)
            return Case(opener, stoker.sources.Arrays(np.stack(images), labels))
        if request.param in IN_MEMORY:
            return Case(IN_MEMORY[request.param](photos), Labelled(w.files_and_labels(photos)))
        if request.param not in REMOTE:
            path, expected = write_case(
                request.param, photos, tmp_path_factory.mktemp("x") / "data"
            )
            return Case(functools.partial(stoker.open, path), expected, path)
        (protocol, name), (root, s3, http) = (
            request.param.split(" ", 1),
            request.getfixturevalue("served"),
        )
        (bucket := root / request.param.replace(" ", "-")).mkdir(exist_ok=True)
        shutil.rmtree(bucket), bucket.mkdir()
        _, expected = write_case(name, photos, bucket / "da ta")
    if protocol == "http":
        return Case(
            functools.partial(stoker.open, f"http://127.0.0.1:{http}/{bucket.name}/da%20ta"),
            expected,
        )
    options = servers.s3_options(s3)
    return Case(
        functools.partial(stoker.open, f"s3://{bucket.name}/da ta", storage_options=options),
        expected,
    )


def same_image(ours, theirs):
    return ours == theirs if isinstance(theirs, bytes) else np.array_equal(ours, theirs)


@pytest.mark.slow
def test_length_order_and_random_access(case):
    for source in (case.open(), case.open()):  # The second finds what the first has saved.
        assert isinstance(source, stoker.Source)
        assert len(source) == 23
        for index in [*random.Random(0).sample(range(23), 23), -1]:
            ours, theirs = source.record(index), case.expected.record(index)
            assert same_image(ours.image, theirs.image)
            assert type(ours.target) is type(theirs.target)
            assert plain(ours.target) == plain(theirs.target)
        assert not case.has_labels or source.classes in (["a", "b", "c"], ["0", "1", "2"], [])
    for outside in (23, -24):
        with pytest.raises(IndexError):
            source.record(outside)


@pytest.mark.slow
def test_it_is_a_dataset(case):
    source = case.open()
    assert isinstance(source, torch.utils.data.Dataset)
    for index, (image, label) in enumerate(source):
        expected = case.expected.record(index)
        assert isinstance(image, Image.Image)
        pixels = (
            pillow_image(expected.image) if isinstance(expected.image, bytes) else expected.image
        )
        assert np.array_equal(image, np.squeeze(pixels))
        assert plain(label) == plain(expected.target)
    assert index == 22


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_native_and_the_same(case, workers):
    loader, expected = photo_loader(case.open(), num_workers=workers), photo_loader(case.expected)
    assert "Python" not in loader.explain()
    for _ in range(2):
        assert frozen(loader) == frozen(expected)
    assert not loader.stats().pillow_reasons
    assert [t.draws for t in loader.trace(1, 2)] == [t.draws for t in expected.trace(1, 2)]


@pytest.mark.slow
def test_python_steps_in_worker_processes(case):
    steps = [*CROP_AND_FLIP, (lambda image: image) if case.has_labels else lambda *pair: pair]
    assert frozen(photo_loader(case.open(), transform=steps)) == frozen(photo_loader(case.expected))


@pytest.mark.slow
def test_resuming_loses_and_repeats_nothing(case):
    whole = photo_loader(case.expected)
    assert frozen(resumed(lambda: photo_loader(case.open()), after=2)) == frozen(whole) + frozen(
        whole
    )


def test_ranks_share_every_sample_once(case):
    source = case.open()
    ranks = [list(photo_loader(source, 3, distributed=(rank, 2))) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    joined = [(torch.cat([a, b]), [*x, *y]) for (a, x), (b, y) in zip(*ranks, strict=True)]
    assert frozen(joined) == frozen(photo_loader(case.expected, 6))


@pytest.mark.slow
def test_it_pickles_after_use(case):
    source = case.open()
    list(photo_loader(source))
    copy = pickle.loads(pickle.dumps(source))
    assert copy.classes == source.classes
    assert frozen(photo_loader(copy)) == frozen(photo_loader(case.expected))


def sizes(samples):
    return [(image.size, plain(label)) for image, label in samples]


@pytest.mark.slow
def test_it_survives_a_fork_after_use(case):
    source, fork = case.open(), multiprocessing.get_context("fork")
    source.record(0)
    loader = DataLoader(
        source, 23, collate_fn=sizes, num_workers=1, multiprocessing_context=fork, timeout=60
    )
    assert list(loader) == [sizes(source)]


@pytest.mark.slow
def test_parts_and_concatenations(case):
    def mixed(source):
        return ConcatDataset([*stoker.split(source, [20, 3])[::-1], stoker.repeat(source, 30)])

    assert frozen(photo_loader(mixed(case.open()))) == frozen(photo_loader(mixed(case.expected)))


@pytest.mark.slow
def test_it_can_be_blended_and_put_in_aspect_buckets(case):
    def batches(source):
        blended = stoker.blend([source, Subset(source, [5, 20])], [3, 1], length=16)
        buckets = stoker.AspectBuckets(4, [(28, 32), (24, 32), (20, 32)])
        steps = [stoker.ops.ResizeToBucket("random"), v2.RandomHorizontalFlip()]
        return frozen(photo_loader(blended, buckets, transform=steps))

    assert batches(case.open()) == batches(case.expected)


@pytest.mark.slow
def test_it_can_be_packed(case, tmp_path):
    source = case.open()
    if not case.has_labels:
        with pytest.raises(stoker.DataError, match="a pack cannot hold the"):
            stoker.pack(source, tmp_path / "pack")
        return
    pack = stoker.pack(source, tmp_path / "pack")
    assert pack.classes == source.classes
    assert [pack.record(i)[1:] for i in range(23)] == [source.record(i)[1:] for i in range(23)]
    assert frozen(photo_loader(pack)) == frozen(photo_loader(case.expected))


def largest_file(path):
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    return max(files, key=lambda file: file.stat().st_size)


def snapshot(folder):
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in folder.rglob("*")}


@pytest.mark.parametrize("name", [*OF_PHOTOS, *OF_PIXELS, *LAYOUTS])
def test_the_data_is_never_written_to(name, photos, tmp_path):
    path, _ = write_case(name, photos, tmp_path / "data")
    before = snapshot(tmp_path)
    assert len(list(photo_loader(path))) == 6
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
@pytest.mark.parametrize("name", [name for name in [*OF_PHOTOS, *OF_PIXELS] if name != "list"])
def test_a_cut_off_file_is_named(name, kept, photos, tmp_path):
    path, _ = write_case(name, photos, tmp_path / "data")
    stoker.open(path)
    file = largest_file(path)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    with pytest.raises(stoker.DataError) as caught:
        list(photo_loader(path))
    assert str(file.parent if file.name == "data.mdb" else file) in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in [*OF_PHOTOS, *OF_PIXELS] if name != "list"])
def test_any_damage_gives_a_data_error_or_a_data_set(name, photos, tmp_path):
    path, _ = write_case(name, photos, tmp_path / "data")
    file, rng, errors = largest_file(path), random.Random(0), []
    sound = file.read_bytes()
    # Most of what describes a file is at its two ends.
    for start in [
        0,
        *(rng.choice([1, -1]) * rng.randrange(9, 1 << rng.randrange(4, 14)) for _ in range(5)),
    ]:
        at = start % len(sound)
        file.write_bytes(sound[:at] + rng.randbytes(40) + sound[at + 40 :])
        try:
            list(photo_loader(path, num_workers=0))
        except stoker.DataError as error:
            errors.append(str(error))
    assert errors
    assert all(str(tmp_path) in error for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["pack", "imagefolder lmdb", "datums", "shards", "stored zip", "parquet", "saved dataset"],
)
def test_a_file_that_changes_under_a_source_gives_no_wrong_sample(name, photos, tmp_path):
    path, _ = write_case(name, photos, tmp_path / "data")
    loader, file = photo_loader(path), largest_file(path)
    list(loader)
    file.write_bytes(file.read_bytes()[512:] + bytes(512))
    with pytest.raises(stoker.DataError, match=r"sample \d+.* has changed"):
        list(chain(loader, loader))  # The first may have been read ahead, before the change.


def test_a_file_that_changes_during_a_read_gives_no_wrong_sample(photos, tmp_path, monkeypatch):
    path, _ = write_case("datums", photos, tmp_path / "data")
    source, file = stoker.open(path), largest_file(path)
    pending = [file.read_bytes()[512:] + bytes(512)]

    class RewrittenAtTheRead(io.FileIO):
        def read(self, size):
            if pending:
                file.write_bytes(pending.pop())
            return super().read(size)

    monkeypatch.setattr(LocalStorage, "open", lambda _, blob: RewrittenAtTheRead(blob.path))
    with pytest.raises(stoker.DataError, match=r"sample 0.* has changed"):
        source[0]


@pytest.mark.slow
def test_a_spawned_process_can_use_every_source(photos, tmp_path):
    names = [
        "imagefolder lmdb",
        "folder2lmdb",
        "datums",
        "pack",
        "compressed shards",
        "convnet pixels",
        "saved dataset",
    ]
    sources = [
        stoker.open(write_case(n, photos, tmp_path / f"data{i}")[0]) for i, n in enumerate(names)
    ]
    loader = DataLoader(
        ConcatDataset(sources), 23, collate_fn=len, num_workers=1, multiprocessing_context="spawn"
    )
    assert list(loader) == [23] * len(names)
