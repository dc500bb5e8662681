"""Where one thread's time goes, in microseconds an image.

Usage: python benchmarks/stages.py FOLDER
"""

import argparse
import statistics
from contextlib import nullcontext
from pathlib import Path

from standard import EVALUATE, TRAIN, TRAIN_FLOAT, list_samples

from stoker._cli.timing import empty_cache
from stoker._cli.workloads import Samples, Workload

ROUNDS = 15


def stage_times(workload: Workload, samples: Samples, indexed: bool) -> dict[str, float]:
    with nullcontext() if indexed else empty_cache(), workload.stoker(samples, 64, 0) as loader:
        for _ in loader:
            pass
        before = loader.stats().stage_seconds if indexed else {}
        for _ in loader if indexed else ():
            pass
        after = loader.stats().stage_seconds
    stages = [stage for stage in after if stage not in ("source", "pillow")]  # parts of "python"
    return {stage: (after[stage] - before.get(stage, 0)) / len(samples) * 1e6 for stage in stages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    samples = list_samples(parser.parse_args().folder)
    cases = {
        "uint8": (TRAIN, True),
        "float32": (TRAIN_FLOAT, True),
        "First epoch": (TRAIN, False),
        "Centre crop": (EVALUATE, True),
    }
    with empty_cache():
        rounds = [
            [stage_times(w, samples, indexed) for w, indexed in cases.values()]
            for _ in range(ROUNDS)
        ]
    columns = [
        {stage: statistics.median(run[stage] for run in runs) for stage in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]
    print(f"| Stage | {' | '.join(cases)} |\n|---|{'--:|' * len(cases)}")
    for stage in columns[0]:
        print(f"| {stage} | {' | '.join(f'{column[stage]:.0f}' for column in columns)} |")
    print(f"| total | {' | '.join(f'{sum(column.values()):.0f}' for column in columns)} |")


if __name__ == "__main__":
    main()
