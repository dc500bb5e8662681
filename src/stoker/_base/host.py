"""What this process may use of its machine."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from stoker import _core

# Enough for about 100,000 photos a second, which is more than any one GPU takes.
_MAX_DEFAULT_WORKERS = 32

# torchrun, Open MPI and MPICH set these. Lightning and torch.multiprocessing.spawn set none.
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


# For each version of cgroups: the limit, the usage, and the page cache within that.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


class MemoryUsage(NamedTuple):
    """A memory limit and its use, in bytes. The page cache counts as free."""

    limit: int
    used: int


def local_ranks() -> int:
    """Returns the number of ranks on this machine. Without a launcher's word, it is an estimate."""
    if stated := next(filter(None, map(_number, _LOCAL_SIZE_VARIABLES)), 0):
        return stated
    import torch

    distributed = torch.distributed
    has_group = distributed.is_available() and distributed.is_initialized()
    world_size = distributed.get_world_size() if has_group else _number("WORLD_SIZE")
    if world_size <= 1 or os.environ.get("MASTER_ADDR") in _THIS_MACHINE:
        return max(world_size, 1)
    nodes = _number("SLURM_NNODES")
    if nodes and _number("SLURM_NTASKS") == world_size:
        return -(-world_size // nodes)
    return min(world_size, torch.cuda.device_count() or world_size)


def default_workers() -> int:
    """Returns this rank's share of the cores that the process is allowed."""
    cores = usable_cores()
    # SLURM may have bound each rank to its own cores already, and dividing would waste those.
    is_slurm_task = _number("SLURM_NTASKS") > 1 and not _number("LOCAL_WORLD_SIZE")
    own = _number("SLURM_CPUS_PER_TASK") if is_slurm_task else 0
    return max(1, min(own or cores // local_ranks(), cores, _MAX_DEFAULT_WORKERS))


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def usable_cores(system: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cores_by_quota(system)])


@functools.cache  # Each epoch asks, and reading the files takes as long as loading an image.
def _cores_by_quota(system: Path) -> tuple[int, ...]:
    return tuple(math.ceil(quota) for quota in _cgroup_quotas(system))


def free_memory(system: Path = Path("/")) -> int:
    return max(0, min(usage.limit - usage.used for usage in _memory_usages(system)))


def used_memory_share(system: Path = Path("/")) -> float:
    """Returns the used share of the machine's memory or a container's, whichever is fuller."""
    return min(1.0, max(usage.used / usage.limit for usage in _memory_usages(system)))


def _memory_usages(system: Path) -> Iterator[MemoryUsage]:
    machine = psutil.virtual_memory()
    yield MemoryUsage(machine.total, machine.total - machine.available)
    for folder, is_version_1 in _cgroups(system, "memory"):
        limit_file, usage_file, caches = _MEMORY_FILES[is_version_1]
        limit = _read(folder / limit_file)
        if limit.isdecimal() and 0 < int(limit) < machine.total:
            counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            cached = sum(int(counts.get(name, 0)) for name in caches)
            yield MemoryUsage(int(limit), max(0, int(_read(folder / usage_file) or 0) - cached))


def _cgroup_quotas(system: Path) -> Iterator[float]:
    """Yields each CPU quota that applies to this process, in cores."""
    for folder, is_version_1 in _cgroups(system, "cpu"):
        if is_version_1:
            limit = [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        else:
            limit = _read(folder / "cpu.max").split()
        if len(limit) == 2 and all(number.isdecimal() for number in limit):
            yield int(limit[0]) / int(limit[1])


def _cgroups(system: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yields the folders of this process's cgroup and its parents, and if each is of version 1."""
    mount = system / "sys/fs/cgroup"
    for line in _read(system / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group, top = Path(name.lstrip("/")), mount / controller if controllers else mount
            yield from ((top / level, bool(controllers)) for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def instruction_set() -> str:
    available = _core.instruction_sets()
    wanted = os.environ.get("STOKER_SIMD", "").strip().lower() or available[0]
    wanted = "plain" if wanted == "scalar" else wanted
    if wanted not in available:
        raise ValueError(f"STOKER_SIMD is {wanted!r}, but this CPU runs: {', '.join(available)}")
    return wanted
