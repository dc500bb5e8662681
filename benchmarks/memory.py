"""The loader's peak resident memory, beyond the imports and the batches in flight.

Usage: python benchmarks/memory.py FOLDER [--workers N]
"""

import argparse
from pathlib import Path

import psutil
from standard import TRAIN

import stoker
from stoker._cli.timing import empty_cache

EPOCHS = 40
# Two are made ahead, one is being delivered, and the loop still holds the one before.
BATCHES_IN_FLIGHT = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    process = psutil.Process()
    before = peak = process.memory_info().rss
    batch_bytes = 0
    options = {"transform": TRAIN.steps, "num_workers": arguments.workers}
    with empty_cache(), stoker.Loader(arguments.folder, 64, True, **options) as loader:
        for _ in range(EPOCHS):
            for images, _ in loader:
                peak = max(peak, process.memory_info().rss)
                batch_bytes = max(batch_bytes, images.nbytes)
    total, batches = (peak - before) / 1e6, BATCHES_IN_FLIGHT * batch_bytes / 1e6
    print(
        f"{total:.0f} MB beyond the imports: {batches:.0f} of batches, {total - batches:.0f} more"
    )


if __name__ == "__main__":
    main()
