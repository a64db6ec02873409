"""Requesting nodes for waiting trials: the interface, and its implementation for Ray's own."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from ray.util import placement_group, remove_placement_group

from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.cluster.node import Node
from tunecli.executors.cluster.reservations import NODE_ID_LABEL, build_bundle
from tunecli.model.plan import Resources

_MAX_PENDING_GROUP_COUNT = 64
#: After the nodes have changed, the runner gets this long to use them before more are requested.
_REQUEST_DELAY_S = 5.0


class Autoscaler(ABC):
    """Adds nodes to the cluster of a `RayExecutor`. No method may block for long."""

    #: A node that has had no trial for this long loses its actor.
    idle_timeout_s: float
    #: Whether the nodes exist only for this run. Then idle ones are released, and the head runs no
    #: trials.
    owns_nodes = False

    @abstractmethod
    def update_demand(self, demand: list[Resources], nodes: list[Node]) -> None:
        """Request capacity, beyond the current `nodes`, for one trial with each of `demand`."""

    @abstractmethod
    def close(self) -> None:
        """Withdraw all requests."""

    def check_resources(self, resources: Resources) -> None:  # noqa: B027
        """Raise TuneError if no node that this can add fits a trial with `resources`."""

    def open_directory(self, directory: str, message_queue: MessageQueue) -> None:  # noqa: B027
        """Report on the added nodes in the experiment `directory` and through `message_queue`."""

    def drain_node(self, node: Node) -> None:  # noqa: B027
        """Keep the idle `node` until `release_node`. Both are called only with `owns_nodes`."""

    def release_node(self, node: Node) -> None:  # noqa: B027
        """Shut down `node`, whose actor has returned its files."""


class RayAutoscaler(Autoscaler):
    """Shows the demand to Ray's autoscaler as pending placement groups.

    Unlike `ray.autoscaler.sdk.request_resources`, these end with the driver, even a killed one, and
    do not replace other jobs' requests. They exclude the current nodes, so that they never compete
    with the reservations of trials, and are removed as soon as a node joins.
    """

    idle_timeout_s = 10.0

    def __init__(self) -> None:
        #: Each placement group, with the items of its bundle.
        self._groups: list[tuple[frozenset[tuple[str, float]], Any]] = []
        self._node_ids: set[str] = set()
        self._next_request_time = 0.0

    def update_demand(self, demand: list[Resources], nodes: list[Node]) -> None:
        node_ids = {node.node_id for node in nodes}
        if node_ids != self._node_ids:
            self._node_ids = node_ids
            self._next_request_time = time.monotonic() + _REQUEST_DELAY_S
        if time.monotonic() < self._next_request_time:
            demand = []
        bundles = [build_bundle(resources) for resources in demand[:_MAX_PENDING_GROUP_COUNT]]
        self._set_groups(Counter(frozenset(bundle.items()) for bundle in bundles if bundle))

    def close(self) -> None:
        self._set_groups(Counter())

    def _set_groups(self, missing_counts: Counter[frozenset[tuple[str, float]]]) -> None:
        kept_groups = []
        for items, group in self._groups:
            if missing_counts[items]:
                missing_counts[items] -= 1
                kept_groups.append((items, group))
            else:
                remove_placement_group(group)
        self._groups = kept_groups
        selectors = None
        if self._node_ids:
            selectors = [{NODE_ID_LABEL: f"!in({','.join(sorted(self._node_ids))})"}]
        for items in missing_counts.elements():
            group = placement_group([dict(items)], bundle_label_selector=selectors)
            self._groups.append((items, group))
