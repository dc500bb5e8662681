"""The time that no other core can share, and so the number of threads at which it would bind.

Usage: python benchmarks/serial.py FOLDER [--rounds N]
"""

import statistics
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

from compare import parse_arguments
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

import stoker
from stoker.cli.timing import empty_cache
from stoker.cli.workloads import TRAIN, Samples, list_samples

EPOCH = 4096
# A thread that spins and is held up for longer than this has lost the GIL.
GAP_SECONDS = 5e-6


def seconds_a_sample(loader: stoker.Loader) -> tuple[float, float]:
    """The consumer's CPU time, which is nearly all under the GIL; and the worker's time."""
    before, start = loader.stats().stage_seconds, time.thread_time()
    count = sum(len(labels) for _, labels in loader)
    own, after = time.thread_time() - start, loader.stats().stage_seconds
    stages = after.keys() - {"source", "pillow"}
    return own / count, sum(after[name] - before.get(name, 0) for name in stages) / count


def median_times(loader: stoker.Loader, rounds: int) -> list[float]:
    seconds_a_sample(loader)
    each = [seconds_a_sample(loader) for _ in range(rounds)]
    return [statistics.median(column) * 1e6 for column in zip(*each, strict=True)]


def lock_time(scratch: Path, rounds: int) -> float:
    """An upper bound: all that a worker does for a cached sample of one pixel."""
    Image.new("RGB", (1, 1)).save(scratch / "dot.png")
    with zipfile.ZipFile(scratch / "dot.zip", "w") as archive:
        archive.write(scratch / "dot.png", "a/dot.png")
    data = stoker.repeat(stoker.open(scratch / "dot.zip"), 1 << 17)
    steps = TRAIN.steps[-1:]
    options = {"transform": [T.CenterCrop(1), *steps], "cache": "transformed"}
    with stoker.Loader(data, 1024, num_workers=1, **options) as loader:
        start = time.process_time() - time.thread_time()
        count = sum(len(labels) for _ in range(rounds) for _, labels in loader)
        return (time.process_time() - time.thread_time() - start) / count * 1e6


def pillow_gil_time(samples: Samples, scratch: Path) -> tuple[float, float]:
    """For photos saved as WebP: what a spinning Python thread loses, and the time in all."""
    copies = [(str(scratch / f"{i}.webp"), 0) for i in range(64)]
    for (original, _), (copy, _) in zip(samples, copies, strict=False):
        pil_loader(original).save(copy, method=0)
    loader = TRAIN.stoker(copies * 4, 64, 0)
    _, whole = seconds_a_sample(loader)
    sys.setswitchinterval(1e-5)
    worker = threading.Thread(target=list, args=(loader,))
    worker.start()
    lost, last = 0.0, time.perf_counter()
    while worker.is_alive():
        gap = (now := time.perf_counter()) - last
        lost, last = lost + gap * (gap > GAP_SECONDS), now
    return lost / len(loader.dataset) * 1e6, whole * 1e6


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    samples = list_samples(arguments.folder)
    many = (samples * EPOCH)[:EPOCH]
    print("| Work | Serial, microseconds a sample | In all | Binds at |\n|---|--:|--:|--:|")

    def report(title: str, serial: float, whole: float) -> None:
        print(f"| {title} | {serial:.1f} | {whole:.0f} | {whole / serial:.0f} threads |")

    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        for size in (64, 256, 1024):
            with TRAIN.stoker(many, size, 1) as loader:
                serial, whole = median_times(loader, arguments.rounds)
            report(f"Python, batches of {size}", serial, whole)
        report("The queue's lock, at most", lock_time(Path(scratch), arguments.rounds), whole)
        report("WebP through Pillow", *pillow_gil_time(samples, Path(scratch)))


if __name__ == "__main__":
    main()
