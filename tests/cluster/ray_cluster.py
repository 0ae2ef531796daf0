"""A two-node Ray cluster on loopback that reaches nothing outside this machine."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the node's address
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_memory_monitor_refresh_ms": "0",
}
os.environ.update(SETTINGS)  # Ray reads some of them when it is imported


@contextmanager
def serve():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    head = {"include_dashboard": False, "no_monitor": True, "ray_client_server_port": None}
    # The paths of Ray's sockets must be short, and it writes a token into the home folder.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RAY_TMPDIR=folder, HOME=folder):
        # Even with the dashboard and usage statistics off, the dashboard's process asks the clouds' metadata
        # addresses where it runs. So it is not started.
        with mock.patch("ray._private.node.Node.start_api_server"):
            cluster = Cluster(initialize_head=True, head_node_args=node | head)
        try:
            cluster.add_node(**node)
            yield cluster
        finally:
            cluster.shutdown()
