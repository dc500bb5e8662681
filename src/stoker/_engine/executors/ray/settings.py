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

    The actors start with the first epoch, which goes ahead as soon as one is running. Each has
    three batches ahead, or `prefetch_factor`. The dataset and the transforms are pickled at the
    start of each epoch. With `persistent_workers=True`, actors instead keep their copies until a
    transform is replaced or the length changes. Relative paths start from this process's directory,
    and memory maps are read-only there. Arrays in memory go through Ray's object store, once for
    each node.

    `worker_init_fn` and `get_worker_info()` work as in a worker process. Samplers, `batch_hook`, a
    `mix` function of your own, `batch_at`, `trace` and a "transformed" cache run on this host, and
    a list or a `TensorDataset` with nothing to apply is batched here too.

    If an actor or its node is lost, there is one warning, the others make its batches again, and a
    new actor starts once there is room. If an actor hangs, the loop waits unless `timeout` is set.
    It is a RuntimeError if three actors in turn are lost on one batch, or if a node has another
    release of stoker, torch, torchvision or Pillow. A file that a node cannot read while this host
    can, or that has another size there, is a DataError that `on_error` never skips. A container
    also needs the same modification time. That check covers failed samples and each batch's first.
    After any of these errors, a further `next` tries the same batch again.

    Args:
        actors: How many each loader, and so each rank, has. By default they take half of this
            rank's share of the cluster's free CPUs, up to 32.
        threads: Native threads in each, which reserves as many CPUs. By default up to four, or one
            if Python code has to run.
        options: Ray's own for each actor, such as `resources`, `label_selector`,
            `scheduling_strategy` or `runtime_env`. By default actors are spread over all nodes.
        start_timeout: Seconds to wait while no actor at all is running, before a RuntimeError.
            Raise it if an autoscaler has to bring nodes up.
    """

    actors: int | None = None
    threads: int | None = None
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    start_timeout: float = 60
