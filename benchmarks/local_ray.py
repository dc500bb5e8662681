"""A Ray cluster of several nodes on this host, which contacts nothing beyond loopback."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

_ENVIRONMENT = {
    # On any system, this binds to loopback, and stops Ray asking for a route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
_SETTINGS = {
    # A dead node is noticed in a second or so, and a busy one is not taken for dead.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 20_000,
    "enable_worker_prestart": False,
}
# With no TPUs to count, Ray does not ask a cloud's metadata server about them.
_NO_TPUS = {"TPU": 0}


@contextmanager
def local_cluster(store_bytes: int = 100 << 20, **head: Any) -> Iterator[Any]:
    """Connects to a head node that has no CPUs unless `head` says so. `add_node` adds others."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        stack.enter_context(mock.patch.dict(os.environ, _ENVIRONMENT | own))
        import ray
        from ray.cluster_utils import Cluster

        # Some other library may have imported Ray already, and so had it read that variable.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        cluster = Cluster(shutdown_at_exit=True)
        stack.callback(_shut_down, cluster)
        stack.callback(ray.shutdown)
        # Even with the dashboard and usage statistics off, this server would ask three clouds'
        # metadata addresses where it is, and tell Ray's makers that statistics are off.
        with mock.patch("ray._private.node.Node.start_api_server"):
            alone = {"include_dashboard": False, "no_monitor": True, "_system_config": _SETTINGS}
            add_node(cluster, **{"num_cpus": 0, **head}, store_bytes=store_bytes, **alone)
        ray.init(address=cluster.address, logging_level="ERROR")
        yield cluster


def add_node(
    cluster: Any,
    resources: dict[str, float] | None = None,
    store_bytes: int = 100 << 20,
    **more: Any,
) -> Any:
    return cluster.add_node(
        node_ip_address="127.0.0.1",
        resources=_NO_TPUS | (resources or {}),
        object_store_memory=store_bytes,
        **more,
    )


def _shut_down(cluster: Any) -> None:
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node, allow_graceful=False)
    cluster.shutdown()
