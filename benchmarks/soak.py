"""Millions of samples, millions of names, and a cold page cache. For Linux.

Usage: python benchmarks/soak.py {soak,lazy,scale,cold} FOLDER
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import psutil
from field_recipes import Photos
from standard import CROP_AND_FLIP, list_samples
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

import stoker
from stoker._cli.timing import empty_cache, medians
from stoker._cli.workloads import Samples

IMAGENET = 1_281_167


def soak(samples: Samples, scratch: Path, count: int = 5_000_000) -> None:
    """Small copies and small crops, so that it takes minutes. Every loop is a new epoch."""
    (scratch / "a").mkdir()
    for number, (path, _) in enumerate(samples):
        kind = "png" if number == 0 else "jpg"
        small = pil_loader(path).resize((96, 72))
        small.save(scratch / f"a/{number}.{kind}", quality=90, progressive=number % 20 == 1)
    steps = [type(CROP_AND_FLIP[0])(32), CROP_AND_FLIP[1]]
    data, process = stoker.repeat(stoker.open(scratch), count // 500), psutil.Process()
    with stoker.Loader(data, 250, shuffle=True, transform=steps) as loader:
        for epoch in range(1, 501):
            for _ in loader:
                loader.state_dict()
            if epoch in (10, 50, 100, 250, 500):
                stats = loader.stats()
                counts = f"{process.num_threads()} threads, {process.num_fds()} descriptors"
                print(
                    f"{stats.samples:,}: {stats.process_bytes / 1e6:.1f} MB, {counts}", flush=True
                )


def lazy(samples: Samples, scratch: Path, count: int = 200_000) -> None:
    """A Dataset that opens small copies itself, in this process and then in a worker."""
    copies = [(str(scratch / f"{number}.jpg"), label) for number, (_, label) in enumerate(samples)]
    for number, ((path, _), (copy, _)) in enumerate(zip(samples, copies, strict=True)):
        kind = "JPEG" if number % 50 else "PNG"
        pil_loader(path).resize((96, 72)).save(copy, kind, progressive=number % 20 == 1)
    steps = [T.RandomResizedCrop(56), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.2)]
    data = Photos([copies[i % len(copies)] for i in range(count // 10)], T.Compose(steps))
    for workers in (0, 1):
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        with stoker.Loader(data, 100, shuffle=True, **options) as loader:
            for _ in range(10):
                sum(1 for _ in loader)
                process = psutil.Process().children()[-1] if workers else psutil.Process()
                held = f"{process.memory_info().rss / 1e6:.1f} MB, {process.num_fds()} descriptors"
                print(f"{workers} worker(s), {loader.stats().samples:,}: {held}", flush=True)


def start_up(listing: Path) -> str:
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    loader = stoker.Loader(listing, 64, shuffle=True, transform=CROP_AND_FLIP)
    next(iter(loader))
    loader.state_dict()
    seconds, held = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return f"{seconds:.2f} s, {held / 1e6:.0f} MB held, {peak / 1e6:.0f} MB at the peak"


def scale(samples: Samples, scratch: Path) -> None:
    """A list of ImageNet's length, and ten times that, with names of the same length."""
    names = [f"n{i % 1000:08}_{i:018}.JPEG" for i in range(len(samples))]
    for name, (path, _) in zip(names, samples, strict=True):
        shutil.copy(path, scratch / name)
    for count in (IMAGENET, 10 * IMAGENET):
        with open(listing := scratch / f"{count}.txt", "w") as file:
            file.writelines(f"{names[i % len(names)]} {i % 1000}\n" for i in range(count))
        for opening in ("first", "later"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(f"{count:,} names, {opening}: {pool.submit(start_up, listing).result()}")


def forget(paths: list[Path]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold(samples: Samples, scratch: Path, copies: int = 12) -> None:
    (scratch / "a").mkdir()
    paths = [scratch / f"a/{number}.jpg" for number in range(copies * len(samples))]
    for path, (original, _) in zip(paths, samples * copies, strict=True):
        shutil.copy(original, path)
    os.sync()
    Random(0).shuffle(paths)

    def rate(run: "partial[None]", is_cold: bool) -> float:
        forget(paths if is_cold else [])
        start = time.perf_counter()
        run()
        return len(paths) / (time.perf_counter() - start)

    def load() -> None:
        with stoker.Loader(scratch, 64, shuffle=True, transform=CROP_AND_FLIP) as loader:
            sum(1 for _ in loader)

    def read(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            sum(map(len, pool.map(Path.read_bytes, paths)))

    load()
    runs = {
        "stoker, cold": partial(rate, partial(load), True),
        "reading alone, 2 at a time, cold": partial(rate, partial(read, 2), True),
        "reading alone, 32 at a time, cold": partial(rate, partial(read, 32), True),
        "stoker, warm": partial(rate, partial(load), False),
    }
    for title, files in medians(runs, 7).items():
        print(f"{title}: {files:,.0f} files a second")


def main() -> None:
    parts = {"soak": soak, "lazy": lazy, "scale": scale, "cold": cold}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, help="of class folders")
    arguments = parser.parse_args()
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](list_samples(arguments.folder), Path(scratch))


if __name__ == "__main__":
    main()
