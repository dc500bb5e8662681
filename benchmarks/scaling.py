"""Several threads against one, beside what the machine itself allows.

As many separate processes, which share nothing, show that ceiling. Many short rounds are compared
within themselves, since a busy host changes speed from one second to the next.

Usage: python benchmarks/scaling.py FOLDER [--workers N]
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path

from standard import TRAIN, list_samples

import stoker
from stoker._cli.timing import empty_cache, steady_rate
from stoker._cli.workloads import Samples

ROUNDS = 80
SECONDS = 0.25
BATCH_SIZE = 64


def serve_rates(samples: Samples, connection: Connection) -> None:
    loader = TRAIN.stoker(samples, BATCH_SIZE, 0)
    while connection.recv():
        connection.send(steady_rate(loader, SECONDS))


def start_process(samples: Samples) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_rates, args=(samples, theirs), daemon=True).start()
    return ours


def rate_of_processes(connections: list[Connection]) -> float:
    for connection in connections:
        connection.send(True)
    return sum(connection.recv() for connection in connections)


def rate_of_threads(loader: stoker.Loader) -> float:
    rate = steady_rate(loader, SECONDS)
    time.sleep(0.1)  # It finishes the batches that it makes ahead.
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    samples, count = list_samples(arguments.folder), arguments.workers
    threads, processes = [], []
    with empty_cache():
        connections = [start_process(samples) for _ in range(count)]
        one, several = (TRAIN.stoker(samples, BATCH_SIZE, workers) for workers in (1, count))
        for _ in range(ROUNDS):
            threads.append(rate_of_threads(several) / rate_of_threads(one))
            processes.append(rate_of_processes(connections) / rate_of_processes(connections[:1]))
    for kind, ratios in (("threads", threads), ("processes", processes)):
        low, median, high = statistics.quantiles(ratios)
        print(f"{count} {kind} against one: {median:.2f}x (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
