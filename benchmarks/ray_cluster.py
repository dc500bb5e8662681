"""What an image costs on a Ray cluster: CPU time at each end, and bytes on the network.

It starts two nodes on this host, one for the consumer and one for the actor, so every batch goes
through Ray's transfer over loopback. CPU time is counted by process, Ray's own included, and so
does not depend on how many cores the two have to share. Linux only.

Usage: python benchmarks/ray_cluster.py FOLDER [--threads N] [--images N]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
from local_ray import add_node, local_cluster
from standard import TRAIN, TRAIN_FLOAT, list_samples

import stoker
from stoker._cli.timing import empty_cache

BATCH_SIZE = 256
ROUNDS = 3
STORE_BYTES = 2 << 30

Meters = dict[str, Callable[[], float]]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def raylet_of(node: Any) -> psutil.Process:
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


def meters_of(consumer_node: Any, actor_node: Any) -> Meters:
    ours, theirs = raylet_of(consumer_node), raylet_of(actor_node)
    return {
        "consumer, us": lambda: 1e6 * cpu_seconds([psutil.Process()]),
        "its raylet, us": lambda: 1e6 * cpu_seconds([ours]),
        "actor, us": lambda: 1e6 * cpu_seconds(theirs.children(recursive=True)),
        "actor's raylet, us": lambda: 1e6 * cpu_seconds([theirs]),
        "bytes": lambda: psutil.net_io_counters(pernic=True)["lo"].bytes_sent,
        "wall, us": lambda: 1e6 * time.perf_counter(),
    }


def epoch_costs(loader: stoker.Loader, meters: Meters) -> dict[str, float]:
    """For each image."""
    before = {name: meter() for name, meter in meters.items()}
    count = sum(len(images) for images, _ in loader)
    return {name: (meter() - before[name]) / count for name, meter in meters.items()}


def show(title: str, rounds: list[dict[str, float]], maker: list[str]) -> None:
    costs = {name: statistics.median(own[name] for own in rounds) for name in rounds[0]}
    rate = 1e6 / sum(costs[name] for name in maker)
    figures = ", ".join(f"{name} {cost:,.0f}" for name, cost in costs.items())
    print(f"{title}: {rate:,.0f} images a second for each core\n    {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--images", type=int, default=24 * BATCH_SIZE, help="in an epoch")
    arguments = parser.parse_args()
    listed = list_samples(arguments.folder.resolve())
    samples = [listed[i % len(listed)] for i in range(arguments.images)]
    executor = stoker.integrations.RayExecutor(actors=1, threads=arguments.threads)
    with empty_cache(), local_cluster(STORE_BYTES) as cluster:
        node = add_node(cluster, store_bytes=STORE_BYTES, num_cpus=arguments.threads)
        meters, actor = meters_of(cluster.head_node, node), ["actor, us", "actor's raylet, us"]
        data = TRAIN.dataset(samples[:1])
        with stoker.Loader(data, BATCH_SIZE, True, seed=0, executor=executor) as loader:
            epoch_costs(loader, meters)  # The actor starts.
            data.samples = listed
            show("first visits, uint8", [epoch_costs(loader, meters)], actor)
            for workload in (TRAIN, TRAIN_FLOAT):
                data.samples, data.transform = samples, workload.dataset([]).transform
                rounds = [epoch_costs(loader, meters) for _ in range(ROUNDS + 1)]
                show(workload.title, rounds[1:], actor)
        with TRAIN.stoker(samples, BATCH_SIZE, arguments.threads) as loader:
            rounds = [epoch_costs(loader, meters) for _ in range(ROUNDS + 1)]
            show("without Ray, uint8", rounds[1:], ["consumer, us"])


if __name__ == "__main__":
    main()
