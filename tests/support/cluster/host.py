"""Runs a `ray.cluster_utils` cluster inside the namespaces that `sandbox.Cluster` has created.

Arguments: directories to hide. Each input line is a request with a one-line response.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
#: Otherwise Ray lists a dead node for 15 s, and the next test would wait for it.
FAST_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


def main(hidden_directories):
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    for directory in hidden_directories:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "hidden", directory], check=True)

    from ray.cluster_utils import Cluster

    head = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True}
    head |= {"include_log_monitor": False, "_system_config": {}}
    head |= json.loads(os.environ["TEST_HEAD_OPTIONS"])
    head["_system_config"] |= FAST_HEALTH_CHECKS
    cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = {}
    try:
        print(json.dumps(cluster.address), file=responses)
        for line in sys.stdin:
            name, options = json.loads(line)
            if options is None:
                node = cluster.head_node if name == "head" else nodes.pop(name)
                cluster.remove_node(node, allow_graceful=False)
            else:
                nodes[name] = cluster.add_node(node_name=name, **options)
            print("null", file=responses)
    finally:
        for node in reversed(cluster.list_all_nodes()):
            cluster.remove_node(node, allow_graceful=False)


if __name__ == "__main__":
    main(sys.argv[1:])
