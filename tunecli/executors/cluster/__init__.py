"""The executor for a Ray cluster whose nodes need not share a disk with the runner.

    runner:     RayExecutor - NodeManager - NodeConnection - RemoteAttempt
    each node:  NodeActor - HostedAttempt - LocalExecutor

Ray distributes tunecli (`runtime_env`), runs the actors, orders their calls and reserves resources.
This package adds what Ray lacks: copying files in step with results, and per-trial memory checks.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunecli.executors.base import Executor


def connect(address: str) -> Executor:
    """Return an executor on the cluster at `address`. Raises TuneError if there is none."""
    from tunecli.executors.cluster.connection import ClusterConnection, check_address

    check_address(address)
    connection = ClusterConnection(address)
    # These modules import Ray, which `ClusterConnection` has found to be installed.
    from tunecli.executors.cluster.autoscaler import RayAutoscaler
    from tunecli.executors.cluster.executor import RayExecutor

    return RayExecutor(connection, RayAutoscaler())
