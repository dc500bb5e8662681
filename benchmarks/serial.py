"""The time that no other core can share, and so the number of threads at which it would bind.

Usage: python benchmarks/serial.py FOLDER [--rounds N]
"""

import os
import statistics
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

from compare import parse_arguments
from PIL import Image
from standard import TRAIN, list_samples
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

import stoker
from stoker._cli.timing import empty_cache
from stoker._cli.workloads import Samples, Workload

EPOCH = 4096
DOT = Workload("one pixel", (T.CenterCrop(1), T.PILToTensor()))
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
    options = {"transform": DOT.steps, "cache": "transformed"}
    with stoker.Loader(data, 1024, num_workers=1, **options) as loader:
        start = time.process_time() - time.thread_time()
        count = sum(len(labels) for _ in range(rounds) for _, labels in loader)
        return (time.process_time() - time.thread_time() - start) / count * 1e6


def saved_again(samples: Samples, scratch: Path, suffix: str, **options: Any) -> Samples:
    copies = [(str(scratch / f"{i}.{suffix}"), 0) for i in range(32)]
    for (original, _), (copy, _) in zip(samples, copies, strict=False):
        pil_loader(original).save(copy, **options)
    return copies


def python_time(scratch: Path, batch_size: int, rounds: int) -> float:
    """Where it binds, the consumer never sleeps. So here the worker gets next to nothing."""
    Image.new("RGB", (1, 1)).save(path := str(scratch / "dot.jpg"))
    data = DOT.dataset([(path, 0)] * 8 * EPOCH)
    with stoker.Loader(data, batch_size, True, num_workers=1, cache="transformed") as loader:
        return median_times(loader, rounds)[0]


def pillow_gil_time(copies: Samples) -> tuple[float, float]:
    """What a spinning Python thread loses, and the time in all."""
    loader = TRAIN.stoker(copies * 4, 64, 0)
    _, whole = seconds_a_sample(loader)
    sys.setswitchinterval(1e-5)
    first, *_, last_core = cores = sorted(os.sched_getaffinity(0))
    worker = threading.Thread(target=list, args=(loader,))
    os.sched_setaffinity(0, [last_core])  # A new thread inherits this.
    worker.start()
    os.sched_setaffinity(0, [first])
    lost, last = 0.0, time.perf_counter()
    while worker.is_alive():
        gap = (now := time.perf_counter()) - last
        lost, last = lost + gap * (gap > GAP_SECONDS), now
    os.sched_setaffinity(0, cores)
    return lost / len(loader.dataset) * 1e6, whole * 1e6


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3)
    samples = list_samples(arguments.folder)
    many, rounds = (samples * EPOCH)[:EPOCH], arguments.rounds
    print("| Work | Serial, microseconds a sample | In all | Binds at |\n|---|--:|--:|--:|")

    def report(title: str, serial: float, whole: float) -> None:
        print(f"| {title} | {serial:.1f} | {whole:.0f} | {whole / serial:.0f} threads |")

    with empty_cache(), tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with TRAIN.stoker(many, 64, 1) as loader:
            _, whole = median_times(loader, rounds)
        for size in (32, 64, 256, 1024):
            report(f"Python, batches of {size}", python_time(scratch, size, rounds), whole)
        report("The queue's lock, at most", lock_time(scratch, rounds), whole)
        for suffix in ("png", "webp"):
            copies = saved_again(samples, scratch, suffix, compress_level=1, method=0)
            report(f"Pillow, for {suffix}", *pillow_gil_time(copies))


if __name__ == "__main__":
    main()
