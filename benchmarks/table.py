"""Every workload on stoker and on each rival that is installed, as a Markdown table.

Usage: python benchmarks/table.py FOLDER [--workers N] [--rounds N]

W1 is a random resized crop to 224 and a flip, as uint8, and W1f is the same, normalised. W2 resizes
to 256 and crops the centre. W3 is a bicubic W1 with RandAugment, and W4 is W1f with colour jitter.
W5 pads, crops, flips and normalises 32 x 32 images in memory.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rivals import RIVALS, Rival
from rivals.job import WORKLOADS, Job
from rivals.trial import pillows_pixels, trial
from rivals.turns import Failed, Turns
from standard import list_samples

from stoker._cli.timing import empty_cache

# A row has a loader's "distance" and its "rates": for each workload, those of the rounds or a word
# for why there are none.
Row = dict[str, Any]


def measure(job: Job, rows: dict[Rival, Row], rounds: int, timeout: float) -> None:
    """Fills in one workload. Loaders take turns, so that a slow spell hits them all."""
    reference = pillows_pixels(job) if job.workload == "W2" else None
    running: dict[Rival, Turns] = {}

    def turn(rival: Rival) -> Any:
        try:
            return running[rival].take()
        except Failed as failure:
            print(f"{rival.name} {failure} on {job.workload}", file=sys.stderr)
            rows[rival]["rates"][job.workload] = str(failure)
            running.pop(rival).close()

    # Setting up is not timed, and is mostly one thread's work: FFCV compiling, above all.
    with ThreadPoolExecutor(job.workers) as pool, ExitStack() as stack:
        for rival in rows:
            if rival.version and rival.can_do(job.workload):
                running[rival] = Turns(trial(rival, job, rounds, reference), timeout)
                stack.callback(running[rival].close)
        list(pool.map(turn, sorted(running, key=lambda rival: rival.file != "ffcv")))
        rates = [{rival: turn(rival) for rival in list(running)} for _ in range(rounds)]
        for rival in list(running):
            rows[rival]["rates"][job.workload] = [each[rival] for each in rates]
            rows[rival]["distance"] = turn(rival) or rows[rival]["distance"]


def measure_all(arguments: argparse.Namespace) -> dict[Rival, Row]:
    wanted = {"ours", *arguments.loaders}
    rows = {rival: blank_row(rival) for rival in RIVALS if rival.file in wanted}
    files = list_samples(arguments.folder, arguments.images)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch  # Killed loaders leave their temporary files.
        for workload in arguments.workloads:
            count = epoch_length(workload, arguments.images)
            samples = list(itertools.islice(itertools.cycle(files), count))
            job, start = Job(workload, samples, arguments.workers, Path(scratch)), time.monotonic()
            measure(job, rows, arguments.rounds, arguments.timeout)
            print(f"{workload} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    tempfile.tempdir = None
    return rows


def epoch_length(workload: str, images: int) -> int:
    """W3 and W4 cost twice as much an image. They get about half, in pairs of whole batches."""
    return max(images // 256, 1) * 128 if workload in ("W3", "W4") else images


def blank_row(rival: Rival) -> Row:
    missing = {workload: "not run" for workload in WORKLOADS if rival.can_do(workload)}
    return {"rates": missing, "distance": None}


def median_rate(row: Row, workload: str) -> float | None:
    rates = row["rates"].get(workload)
    return statistics.median(rates) if isinstance(rates, list) else None


def cell(rival: Rival, workload: str, rows: dict[Rival, Row]) -> str:
    """For stoker, its rate. For another loader, how many times as fast stoker is."""
    rate = median_rate(rows[rival], workload)
    if rate is None:
        return rows[rival]["rates"].get(workload, "-") if rival.version else ""
    if rival.file == "ours":
        return f"{rate:,.0f}"
    decoded = rival.decoded and workload != "W5"  # In W5 all start from pixels.
    (ours,) = (each for each in rows if each.file == "ours" and each.decoded == decoded)
    our_rate = median_rate(rows[ours], workload)
    return f"{our_rate / rate:.1f}x" if our_rate else ""


def markdown(rows: dict[Rival, Row], workloads: list[str]) -> str:
    titles = [f"{workload}: {WORKLOADS[workload]}" for workload in workloads]
    lines = [["Loader", "Version", *titles, "W2 from Pillow: mean / most"]]
    lines.append(["---", "---", *["--:"] * (len(workloads) + 1)])
    for rival, row in rows.items():
        cells = [cell(rival, workload, rows) for workload in workloads]
        distance = "{:.2g} / {}".format(*row["distance"]) if row["distance"] else ""
        lines.append([rival.name, rival.version or "not installed", *cells, distance])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + (
        "\n\nstoker's rows are images a second. The others say how many times as fast stoker is"
        " from the same kind of data,\nand a dash is work that the loader cannot do. Distances are"
        " in levels of 255."
    )


def parse_arguments() -> argparse.Namespace:
    loaders = list(dict.fromkeys(rival.file for rival in RIVALS))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of class folders")
    parser.add_argument("--workers", type=int, default=2, help="and cores")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=896, help="an epoch; files are repeated")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one loader's turn")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--loaders", nargs="+", choices=loaders, default=loaders)
    arguments = parser.parse_args()
    if min(arguments.workers, arguments.rounds) < 1 or arguments.images < 128:
        parser.error("it takes at least one worker, one round and 128 images")
    if arguments.workers > len(os.sched_getaffinity(0)):
        parser.error(f"there are fewer cores than {arguments.workers} workers")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Some loaders use every core that they are allowed, whatever they are told.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.workers])
    print(markdown(measure_all(arguments), arguments.workloads))


if __name__ == "__main__":
    main()
