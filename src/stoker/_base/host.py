"""What this process may use of its machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from stoker import _core

# Enough for about 100,000 photos a second, which is more than any one GPU takes.
_MAX_DEFAULT_WORKERS = 32


# For each version of cgroups: the limit, the usage, and the page cache within that.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


class Room(NamedTuple):
    """In bytes. The page cache counts as free, since the system gives it up on demand."""

    limit: int
    used: int


def local_ranks() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(ranks) if ranks.isdecimal() else 1, 1)


def default_workers() -> int:
    """This rank's share of the cores that the process is allowed."""
    return max(1, min(usable_cores() // local_ranks(), _MAX_DEFAULT_WORKERS))


def usable_cores(system: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(math.ceil(quota) for quota in _cgroup_quotas(system))])


def free_memory(system: Path = Path("/")) -> int:
    return max(0, min(room.limit - room.used for room in _rooms(system)))


def used_memory_share(system: Path = Path("/")) -> float:
    """Of the machine's memory or of a container's limit, whichever is fuller."""
    return min(1.0, max(room.used / room.limit for room in _rooms(system)))


def _rooms(system: Path) -> Iterator[Room]:
    machine = psutil.virtual_memory()
    yield Room(machine.total, machine.total - machine.available)
    for folder, is_version_1 in _cgroups(system, "memory"):
        limit_file, usage_file, caches = _MEMORY_FILES[is_version_1]
        limit = _read(folder / limit_file)
        if limit.isdecimal() and 0 < int(limit) < machine.total:
            counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            cached = sum(int(counts.get(name, 0)) for name in caches)
            yield Room(int(limit), max(0, int(_read(folder / usage_file) or 0) - cached))


def _cgroup_quotas(system: Path) -> Iterator[float]:
    """In cores."""
    for folder, is_version_1 in _cgroups(system, "cpu"):
        if is_version_1:
            limit = [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        else:
            limit = _read(folder / "cpu.max").split()
        if len(limit) == 2 and all(number.isdecimal() for number in limit):
            yield int(limit[0]) / int(limit[1])


def _cgroups(system: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's control group and those above, and if they are of version 1."""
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
