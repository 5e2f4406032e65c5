"""A real Ray cluster of two nodes on loopback."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from smallfirst.models.ray_cluster import LOOPBACK_ONLY, quiet_start


@contextmanager
def two_nodes():
    """Each has one CPU. RAY_ADDRESS names it meanwhile."""
    with patch.dict(os.environ, LOOPBACK_ONLY):
        from ray.cluster_utils import Cluster

        cluster, node = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 2**28}
        try:
            with quiet_start():
                cluster.add_node(**node, include_dashboard=False)
                cluster.add_node(**node)
            with patch.dict(os.environ, RAY_ADDRESS=cluster.address):
                yield cluster
        finally:
            cluster.shutdown()
