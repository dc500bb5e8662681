"""`stoker.integrations.RayExecutor`, the user's settings for the actors."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

RESERVED_OPTIONS = frozenset(
    {"name", "get_if_exists", "lifetime"}
    | {"max_restarts", "max_task_retries", "max_concurrency", "max_pending_calls"}
)


@dataclass(frozen=True)
class RayExecutor:
    """A loader's `executor`: Ray actors make its batches, and last until it is closed or dropped.

    Args:
        actors: How many. By default they take half of this rank's share of the cluster's free
            CPUs, up to 32.
        threads: Native threads in each, which reserves as many CPUs. By default up to four, or one
            if Python code has to run.
        options: Ray's own for each actor, such as `resources`, `label_selector`,
            `scheduling_strategy` or `runtime_env`. By default actors are spread over all nodes.
        start_timeout: Seconds for which a batch may wait while no actor at all is running.
    """

    actors: int | None = None
    threads: int | None = None
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    start_timeout: float = 60
