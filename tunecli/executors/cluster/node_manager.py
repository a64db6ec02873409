"""Tracking the cluster's nodes and their available resources, and starting actors on them."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from tunecli.executors.base import JobMessage, NodesChanged
from tunecli.executors.cluster import ray_internals
from tunecli.executors.cluster.connection import ClusterConnection, call_with_timeout
from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.cluster.node import Node
from tunecli.executors.cluster.node_connection import OUT_OF_MEMORY, UNREACHABLE, NodeConnection
from tunecli.executors.cluster.reservations import from_ray_resources
from tunecli.model.commands import Note
from tunecli.model.errors import RunnerError
from tunecli.model.plan import Resources

_POLL_INTERVAL_S = 0.5
#: Ray ends a driver that has no contact with the head for a minute, so the run must stop earlier.
_HEAD_TIMEOUT_S = 30
#: From the loss of an actor to the start of another on the same node.
_RETRY_DELAY_S = 10.0
_OUT_OF_MEMORY_RETRY_DELAY_S = 1.0
_FIRST_NODE_TIMEOUT_S = 120.0
#: Once one node is ready, a run waits this long for the others before it starts without them.
_OTHER_NODES_TIMEOUT_S = 5.0
_MAX_NAME_LENGTH = 15


class NodeManager:
    """Polls the cluster on a thread, and reports changed nodes or offers as `NodesChanged`.

    Args:
        cluster: The connection to the cluster.
        message_queue: Receives the messages for the runner.
        on_poll: Called on that thread after each poll, with the nodes that are ready or starting.
    """

    def __init__(
        self,
        cluster: ClusterConnection,
        message_queue: MessageQueue,
        on_poll: Callable[[list[Node]], None],
    ) -> None:
        #: Whether the head has stopped responding.
        self.is_disconnected = False
        self._cluster = cluster
        self._message_queue = message_queue
        self._on_poll = on_poll
        self._condition = threading.Condition()
        #: By node id, including those whose first actor is starting.
        self._nodes: dict[str, Node] = {}
        #: Nodes that were removed, and whose reservations have yet to be returned.
        self._removed_nodes: list[Node] = []
        #: Includes the connections that are stopping, which belong to no node.
        self._connections: set[NodeConnection] = set()
        self._used_names: set[str] = set()
        #: By node id: the earliest time at which a removed node is added again.
        self._retry_times: dict[str, float] = {}
        self._last_failure = "no node answered"
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, daemon=True)

    def start(self) -> None:
        """Start an actor on each node. Raises RunnerError if none starts."""
        self._update_nodes(ray.nodes())
        with self._condition:
            self._condition.wait_for(
                lambda: self.get_ready_nodes() or not self._nodes, _FIRST_NODE_TIMEOUT_S
            )
            self._condition.wait_for(
                lambda: len(self.get_ready_nodes()) == len(self._nodes), _OTHER_NODES_TIMEOUT_S
            )
            if not self.get_ready_nodes():
                raise RunnerError(f"no node of the cluster can run trials: {self._last_failure}")
        self._thread.start()

    def get_ready_nodes(self) -> dict[str, Node]:
        """Return the nodes on which an actor has started, by name."""
        with self._condition:
            return {node.name: node for node in self._nodes.values() if node.name}

    def select_node(self, resources: Resources) -> Node:
        """Return a node that fits `resources`, and so should have the trial's libraries, or any."""

        def is_candidate_ready() -> bool:
            candidates = [node for node in self._nodes.values() if node.can_fit(resources)]
            return any(node.name for node in candidates or self._nodes.values())

        with self._condition:
            self._condition.wait_for(is_candidate_ready, _FIRST_NODE_TIMEOUT_S)
            nodes = self.get_ready_nodes()
            if not nodes:
                raise RunnerError(f"every node has been lost: {self._last_failure}")
            return max(nodes.values(), key=lambda node: node.can_fit(resources))

    def connect_node(self, node: Node) -> NodeConnection:
        """Return the connection of `node`, starting an actor if it has none."""
        with self._condition:
            if not node.connection:
                node.connection = NodeConnection(
                    node.node_id,
                    self._cluster.build_runtime_env,
                    self._message_queue,
                    partial(self._on_actor_ready, node),
                    partial(self._on_actor_end, node),
                )
                self._connections.add(node.connection)
            return node.connection

    def detach_connection(self, node: Node) -> None:
        """Remove the connection of `node`, so that its end is not a loss of the node."""
        with self._condition:
            node.connection = None

    def remove_node(self, node: Node, retry_delay_s: float) -> None:
        """Stop offering `node`. If it is alive after `retry_delay_s`, it gets a new name."""
        with self._condition:
            if self._nodes.get(node.node_id) is node:
                del self._nodes[node.node_id]
                self._removed_nodes.append(node)
                self._retry_times[node.node_id] = time.monotonic() + retry_delay_s
                self._condition.notify_all()

    def stop(self) -> list[NodeConnection]:
        """Stop adding nodes, and return all open connections."""
        self._stop_event.set()
        with self._condition:
            return list(self._connections)

    def close(self) -> None:
        """Wait for the polling thread, and return all reservations. Call `stop` first."""
        if self._thread.is_alive():
            self._thread.join()
        for node in [*self._nodes.values(), *self._removed_nodes]:
            with suppress(Exception):  # The cluster may be gone.
                node.reservations.close()

    def _run_thread(self) -> None:
        try:
            while not self._stop_event.wait(_POLL_INTERVAL_S):
                call_with_timeout(_HEAD_TIMEOUT_S, self._poll_cluster)
        except Exception as error:
            self.is_disconnected = True
            message = f"the Ray cluster at {self._cluster.address} is gone"
            if not isinstance(error, TimeoutError):
                message += f" ({error})"
            self._message_queue.set_error(ConnectionError(message))

    def _poll_cluster(self) -> None:
        self._update_nodes(ray.nodes())
        while self._removed_nodes:
            self._removed_nodes.pop().reservations.close()
        with self._condition:
            nodes = list(self._nodes.values())
            connections = list(self._connections)
        for connection in connections:
            connection.check_submitted_calls()
        for node in nodes:
            node.reservations.remove_idle()
        if self._update_offers(nodes):
            self._message_queue.put_messages([("", NodesChanged())])
        self._on_poll(nodes)

    def _update_offers(self, nodes: list[Node]) -> bool:
        """Set the `offer` of each of `nodes`. Return whether one changed."""
        query_time = time.monotonic()
        available_by_node_id = ray_internals.get_available_resources()
        has_changed = False
        for node in nodes:
            available = from_ray_resources(available_by_node_id.get(node.node_id, {}))
            offer = node.reservations.compute_offer(available, query_time)
            if offer is not None and offer != node.offer:
                node.offer = offer
                has_changed = True
        return has_changed

    def _update_nodes(self, descriptions: list[dict[str, Any]]) -> None:
        alive = {entry["NodeID"]: entry for entry in descriptions if entry["Alive"]}
        # A head without resources gets an actor only if no other node can load the trainable.
        usable = [entry for entry in alive.values() if _has_trial_resources(entry)]
        with self._condition:
            for node in list(self._nodes.values()):
                # A node that has an actor is removed when its connection ends.
                if node.node_id not in alive and not node.connection:
                    self.remove_node(node, _RETRY_DELAY_S)
                    self._message_queue.put_messages([("", NodesChanged())])
            for description in usable or alive.values():
                if self._should_add_node(description["NodeID"]):
                    node = Node(description)
                    self._nodes[node.node_id] = node
                    self.connect_node(node)

    def _should_add_node(self, node_id: str) -> bool:
        if node_id in self._nodes or self._stop_event.is_set():
            return False
        return self._retry_times.get(node_id, 0) <= time.monotonic()

    def _on_actor_ready(self, node: Node) -> None:
        if node.name:
            return
        self._update_offers([node])
        label = node.label[-_MAX_NAME_LENGTH:]
        with self._condition:
            name = label
            number = 1
            while name in self._used_names:
                number += 1
                name = f"{label}#{number}"
            self._used_names.add(name)
            node.last_use_time = time.monotonic()
            node.name = name
            self._condition.notify_all()
        self._message_queue.put_messages([("", NodesChanged())])

    def _on_actor_end(self, node: Node, connection: NodeConnection) -> list[JobMessage]:
        reason = connection.end_reason
        with self._condition:
            self._connections.discard(connection)
            if node.connection is not connection:
                return []
            is_first_failure = node.node_id not in self._retry_times
            self._last_failure = f"{node.label}: {reason}"
            if reason == OUT_OF_MEMORY and node.name:
                self.remove_node(node, _OUT_OF_MEMORY_RETRY_DELAY_S)
            else:
                self.remove_node(node, _RETRY_DELAY_S)
        if node.name:
            return [("", NodesChanged()), ("", Note(f"node {node.name} is lost: {reason}"))]
        # An unreachable node is usually a dead one that Ray still lists.
        if is_first_failure and reason != UNREACHABLE:
            return [("", Note(f"node {node.label} cannot run trials: {reason}"))]
        return []


def _has_trial_resources(description: dict[str, Any]) -> bool:
    names = from_ray_resources(description["Resources"])
    return any(name != "memory" and not name.startswith("node:") for name in names)
