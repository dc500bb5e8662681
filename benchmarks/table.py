"""Every workload on stoker and on each rival that is installed, as a Markdown table.

Usage: python benchmarks/table.py FOLDER [--workers N] [--rounds N] [--save JSON] [--chart SVG]
       python benchmarks/table.py --load JSON [--chart SVG]

W1 is a random resized crop to 224 and a flip, as uint8, and W1f is the same, normalised. W2 resizes
to 256 and crops the centre. W3 is a bicubic W1 with RandAugment, and W4 is W1f with colour jitter.
W5 pads, crops, flips and normalises 32 x 32 images in memory.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import chart
from rivals import RIVALS, Rival
from rivals.job import WORKLOADS, Job
from rivals.trial import pillows_pixels, trial
from rivals.turns import Failed, Turns
from standard import list_samples

from stoker._cli.timing import empty_cache

# A row has a loader's name, version and "distance", whether it is "decoded", and its "rates": for
# each workload, those of the rounds or a word for why there are none.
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


def measure_all(arguments: argparse.Namespace) -> dict[str, Any]:
    rows = {rival: blank_row(rival) for rival in RIVALS if rival.file in arguments.loaders}
    results = {name: getattr(arguments, name) for name in ("workers", "rounds", "workloads")}
    results["rows"] = list(rows.values())
    files = list_samples(arguments.folder, arguments.images)
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch  # Killed loaders leave their temporary files.
        for workload in arguments.workloads:
            count = epoch_length(workload, arguments.images)
            samples = list(itertools.islice(itertools.cycle(files), count))
            job, start = Job(workload, samples, arguments.workers, Path(scratch)), time.monotonic()
            measure(job, rows, arguments.rounds, arguments.timeout)
            print(f"{workload} took {time.monotonic() - start:.0f} s", file=sys.stderr)
            if arguments.save:
                arguments.save.write_text(json.dumps(results, indent=1) + "\n")
    tempfile.tempdir = None
    return results


def epoch_length(workload: str, images: int) -> int:
    """W3 and W4 cost twice as much an image. They get about half, in pairs of whole batches."""
    return max(images // 256, 1) * 128 if workload in ("W3", "W4") else images


def blank_row(rival: Rival) -> Row:
    about = {"name": rival.name, "version": rival.version, "decoded": rival.decoded}
    missing = {workload: "not run" for workload in WORKLOADS if rival.can_do(workload)}
    return about | {"rates": missing, "distance": None}


def median_rate(row: Row, workload: str) -> float | None:
    rates = row["rates"].get(workload)
    return statistics.median(rates) if isinstance(rates, list) else None


def cell(row: Row, workload: str, rows: list[Row]) -> str:
    """Bold if no loader that starts from the same kind of data is faster."""
    rate = median_rate(row, workload)
    if rate is None:
        return row["rates"].get(workload, "-")
    # In W5 all start from pixels.
    peers = [each for each in rows if workload == "W5" or each["decoded"] == row["decoded"]]
    is_best = all(rate >= (median_rate(peer, workload) or 0) for peer in peers)
    return f"**{rate:,.0f}**" if is_best else f"{rate:,.0f}"


def markdown(results: dict[str, Any]) -> str:
    rows, workloads = results["rows"], results["workloads"]
    titles = [f"{workload}: {WORKLOADS[workload]}" for workload in workloads]
    lines = [["Loader", "Version", *titles, "W2 from Pillow: mean / most"]]
    lines.append(["---", "---", *["--:"] * (len(workloads) + 1)])
    for row in rows:
        cells = [cell(row, workload, rows) if row["version"] else "" for workload in workloads]
        distance = "{:.2g} / {}".format(*row["distance"]) if row["distance"] else ""
        lines.append([row["name"], row["version"] or "not installed", *cells, distance])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + (
        "\n\nImages a second with {workers} workers, the median of {rounds} rounds. A dash is work"
        " that the loader cannot do.\nBold is the fastest from JPEGs, and the fastest from stored"
        " pixels. Distances are in levels of 255."
    ).format(**results)


def draw(results: dict[str, Any]) -> str:
    groups: dict[str, list[chart.Bar]] = {}
    for row in results["rows"]:
        if rate := median_rate(row, "W1"):
            bar = chart.Bar(row["name"], rate, highlighted=row["name"].startswith("stoker"))
            heading = "From stored pixels" if row["decoded"] else "From JPEGs"
            groups.setdefault(heading, []).append(bar)
    if not groups:
        sys.exit("There is no rate of W1 to draw.")
    title = f"Images a second on {results['workers']} cores: random resized crop to 224, and flip"
    return chart.bar_chart(title, groups)


def parse_arguments() -> argparse.Namespace:
    loaders = list(dict.fromkeys(rival.file for rival in RIVALS))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", type=Path, help="of class folders")
    source.add_argument("--load", type=Path, help="rates that --save wrote, in place of measuring")
    parser.add_argument("--save", type=Path, help="for the measured rates, as JSON")
    parser.add_argument("--chart", type=Path, help="for a bar chart of W1, as SVG")
    parser.add_argument("--workers", type=int, default=2, help="and cores")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=896, help="an epoch; files are repeated")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one loader's turn")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--loaders", nargs="+", choices=loaders, default=loaders)
    arguments = parser.parse_args()
    if min(arguments.workers, arguments.rounds) < 1 or arguments.images < 128:
        parser.error("it takes at least one worker, one round and 128 images")
    if arguments.folder and arguments.workers > len(os.sched_getaffinity(0)):
        parser.error(f"there are fewer cores than {arguments.workers} workers")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.load:
        results = json.loads(arguments.load.read_text())
    else:
        # Some loaders use every core that they are allowed, whatever they are told.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.workers])
        results = measure_all(arguments)
    print(markdown(results))
    if arguments.chart:
        arguments.chart.write_text(draw(results))


if __name__ == "__main__":
    main()
