"""The runner's record of one Ray node."""

import time
from typing import Any

from tunecli.executors.cluster.node_connection import NodeConnection
from tunecli.executors.cluster.ray_internals import HEAD_RESOURCE
from tunecli.executors.cluster.reservations import ReservationPool, from_ray_resources
from tunecli.model.plan import Resources


class Node:
    """The node that `description`, an entry of `ray.nodes()`, describes."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.node_id: str = description["NodeID"]
        self.address: str = description["NodeManagerAddress"]
        #: Ray's name of the node, which may not be unique.
        self.label: str = description["NodeName"]
        #: The unique name that users see. It is empty until the node's first actor has started.
        self.name = ""
        self.capacity = from_ray_resources(description["Resources"])
        self.is_head = HEAD_RESOURCE in self.capacity
        #: The part of `capacity` that other jobs do not hold.
        self.offer: Resources = {}
        self.reservations = ReservationPool(self.node_id, self.capacity)
        #: None while the node is idle and has no actor.
        self.connection: NodeConnection | None = None
        # Only the runner's thread changes these two after the node has a name.
        self.attempt_count = 0
        self.last_use_time = time.monotonic()

    def can_fit(self, resources: Resources) -> bool:
        """Return whether `capacity` covers `resources`."""
        return all(self.capacity.get(name, 0) >= amount for name, amount in resources.items())
