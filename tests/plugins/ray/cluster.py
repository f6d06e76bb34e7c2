"""A Ray cluster that lives until its input closes. Arguments: a file for its address, then each node's PYTHONPATH."""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    for path in sys.argv[2:]:
        os.environ["PYTHONPATH"] = path
        cluster.add_node(include_dashboard=False, node_ip_address="127.0.0.1", num_cpus=2, no_monitor=True)
    Path(sys.argv[1]).write_text(cluster.address + "\n")
    sys.stdin.read()
    cluster.shutdown()
