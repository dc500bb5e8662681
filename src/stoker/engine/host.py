"""What this process may use of its machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# Enough for about 100,000 photos a second, which is more than any one GPU takes.
_MAX_DEFAULT_WORKERS = 32


def default_workers() -> int:
    """This rank's share of the cores that the process is allowed."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = usable_cores() // max(int(ranks) if ranks.isdecimal() else 1, 1)
    return max(1, min(share, _MAX_DEFAULT_WORKERS))


def usable_cores(system: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(math.ceil(quota) for quota in _cgroup_quotas(system))])


def _cgroup_quotas(system: Path) -> Iterator[float]:
    """The limits, in cores, of this process's control group and of those above it."""
    mount = system / "sys/fs/cgroup"
    for line in _read(system / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                limit = _read(mount / level / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                folder = mount / "cpu" / level
                limit = [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
            else:
                break
            if len(limit) == 2 and all(number.isdecimal() for number in limit):
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
