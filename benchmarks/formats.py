"""Containers beside the folder, reopening a large tree, and an object store.

Usage: python benchmarks/formats.py FOLDER [--workers N] [--rounds N]

The object store needs rclone, and is left out without it.
"""

import contextlib
import io
import multiprocessing
import os
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import s3fs
import servers
import torch
from compare import BATCH_SIZE, HEADER, parse_arguments, report
from PIL import Image
from standard import TRAIN, list_samples
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose

import stoker
from stoker._cli.timing import empty_cache, medians, steady_rate
from stoker._cli.workloads import Samples

_DELAY = 0.03
_OBJECTS = 2000
_FILES, _CLASSES = 1_000_000, 1000


def write_tar(samples: Samples, path: Path) -> None:
    with tarfile.open(path, "w") as archive:
        for number, (file, label) in enumerate(samples):
            archive.add(os.path.realpath(file), f"{number:08}.jpg")
            info = tarfile.TarInfo(f"{number:08}.cls")
            info.size = len(text := str(label).encode())
            archive.addfile(info, io.BytesIO(text))


def write_zip(samples: Samples, path: Path, compression: int = zipfile.ZIP_STORED) -> None:
    with zipfile.ZipFile(path, "w", compression, strict_timestamps=False) as archive:
        for number, (file, label) in enumerate(samples):
            archive.write(file, f"class{label:06}/{number:08}.jpg")


def write_parquet(samples: Samples, path: Path, compression: str = "none") -> None:
    rows = [
        {"image": {"bytes": Path(f).read_bytes(), "path": None}, "label": y} for f, y in samples
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100, compression=compression)


def loader(source: Any, workers: int) -> stoker.Loader:
    return stoker.Loader(
        source, BATCH_SIZE, True, transform=TRAIN.steps, num_workers=workers, seed=0
    )


def compare_containers(folder: Path, workers: int, rounds: int, scratch: Path) -> None:
    samples = list_samples(folder)
    writers: dict[str, Callable[[Samples, Path], object]] = {
        "packed LMDB": lambda _, path: stoker.pack(folder, path),
        "tar": write_tar,
        "stored zip": write_zip,
        "deflated zip": partial(write_zip, compression=zipfile.ZIP_DEFLATED),
        "Parquet": write_parquet,
        "Parquet with Snappy": partial(write_parquet, compression="snappy"),
    }
    loaders = {"folder": loader(folder, workers)}
    for name, write in writers.items():
        write(samples, scratch / name)
        loaders[name] = loader(scratch / name, workers)
        for step in range(min(4, len(loaders[name]))):
            pairs = zip(*(loaders[n].batch_at(0, step) for n in (name, "folder")), strict=True)
            assert all(torch.equal(*pair) for pair in pairs), f"{name} gives other batches"
    rates = medians({name: partial(steady_rate, each) for name, each in loaders.items()}, rounds)
    for name in writers:
        report(name, "the folder", rates["folder"], rates[name])


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare_reopening(rounds: int, root: Path) -> None:
    for label in range(_CLASSES):
        (folder := root / f"n{label:08}").mkdir(parents=True)
        (first := folder / f"{folder.name}_0.JPEG").touch()
        for number in range(1, _FILES // _CLASSES):
            os.link(first, folder / f"{folder.name}_{number}.JPEG")
    openers = {"theirs": ImageFolder, "ours": stoker.open}
    first = seconds(partial(stoker.open, root))
    taken = medians({k: partial(seconds, partial(v, root)) for k, v in openers.items()}, rounds)
    print(
        f"\nOpening {_FILES:,} files: ImageFolder {taken['theirs']:.2f} s; stoker {first:.2f} s, "
        f"and then {taken['ours']:.3f} s ({taken['theirs'] / taken['ours']:.0f}x)"
    )


class Objects(Dataset[Any]):
    """One request for each image, which is the fewest that s3fs can make."""

    def __init__(self, samples: Samples, options: dict[str, Any]) -> None:
        self.samples, self.options, self.transform = samples, options, Compose(TRAIN.steps)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        key, label = self.samples[index]
        data = s3fs.S3FileSystem(**self.options).cat_file(key, max_concurrency=1)
        return self.transform(Image.open(io.BytesIO(data)).convert("RGB")), label


def _serve_with_delay(upstream: int, ports: Any) -> None:
    ports.put(servers.Proxy(upstream, _DELAY).port)
    time.sleep(24 * 3600)


@contextlib.contextmanager
def slow_s3(root: Path) -> Iterator[dict[str, Any]]:
    """The proxy gets a process of its own, so that it does not share the loader's GIL."""
    with servers.rclone("s3", root) as port:
        ports: Any = multiprocessing.Queue()
        proxy = multiprocessing.Process(target=_serve_with_delay, args=(port, ports), daemon=True)
        proxy.start()
        yield servers.s3_options(ports.get())
        proxy.kill()


def first_epoch(source: Callable[[], Any], workers: int) -> float:
    with empty_cache(), loader(source(), workers) as batches:
        return len(batches.dataset) / seconds(lambda: sum(1 for _ in batches))


def compare_remote(folder: Path, workers: int, rounds: int, root: Path) -> None:
    """A byte after each image's end makes it another file, so that none finds another's index."""
    photos, samples = list_samples(folder), []
    for number in range(_OBJECTS):
        samples.append((f"bucket/class{number % 10}/{number}.jpg", number % 10))
        (path := root / samples[-1][0]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(photos[number % len(photos)][0]).read_bytes() + b"%d" % number)
    with slow_s3(root) as options:
        remote = partial(stoker.open, "s3://bucket", storage_options=options)
        some = Objects(samples[:: _OBJECTS // (2 * BATCH_SIZE)][: 2 * BATCH_SIZE], options)
        theirs = DataLoader(some, BATCH_SIZE, True, num_workers=2, persistent_workers=True)
        measurements = {
            "theirs": partial(steady_rate, theirs),
            "first": partial(first_epoch, remote, workers),
            "later": partial(steady_rate, loader(remote(), workers), 2),
            "local": partial(steady_rate, loader(root / "bucket", workers), 2),
        }
        rates = medians(measurements, rounds)
    report("S3 with 30 ms added, first epoch", "DataLoader", rates["theirs"], rates["first"])
    report("S3, later epochs", "the folder", rates["local"], rates["later"])


def main() -> None:
    arguments = parse_arguments(__doc__)
    settings = (arguments.folder, arguments.workers, arguments.rounds)
    print(HEADER)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        compare_containers(*settings, Path(scratch))
        if servers.has_rclone():
            compare_remote(*settings, Path(scratch, "s3"))
        compare_reopening(min(arguments.rounds, 5), Path(scratch, "tree"))


if __name__ == "__main__":
    main()
