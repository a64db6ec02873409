"""The executor for a Ray cluster."""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any

from msgspec.structs import replace

from tunecli.executors.base import Executor, JobMessage, NodesChanged, PreparedJob
from tunecli.executors.cluster import transfer
from tunecli.executors.cluster.autoscaler import Autoscaler
from tunecli.executors.cluster.code_package import CodePackage, CodePackager, to_runner_paths
from tunecli.executors.cluster.connection import ClusterConnection, call_with_timeout
from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.cluster.node import Node
from tunecli.executors.cluster.node_connection import DisconnectedError, NodeConnection
from tunecli.executors.cluster.node_manager import NodeManager
from tunecli.executors.cluster.outbox import NODE_LISTENER_ID
from tunecli.executors.cluster.remote_attempt import AttemptContext, RemoteAttempt
from tunecli.executors.local import NO_GPU_NOTE
from tunecli.executors.pickling import pickle_for_trial
from tunecli.executors.source_collector import SourceCollector
from tunecli.model.commands import Command, Exited, Failure, Launch
from tunecli.model.errors import RunnerError, TuneError
from tunecli.model.plan import Resources, TrainableCapabilities
from tunecli.store import paths
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.trainable.base import SpecReview
from tunecli.worker.protocol import Job

#: In an experiment directory: what trials wrote in each node's copy of the working directory.
WORKING_DIRECTORIES = "working_dirs"
#: Longer than a pool gives its reused workers to clean up.
_ACTOR_STOP_TIMEOUT_S = 40.0
#: For each step of `close` that calls Ray, because the cluster may be gone.
_CLOSE_TIMEOUT_S = 5
_IDLE_CHECK_INTERVAL_S = 0.5
_MAX_PREPARE_ATTEMPTS = 3


class _WorkingDirectoryReceiver:
    """The `Listener` that writes a node's changes to its working directory into `directory`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def handle_message(self, message: Any) -> list[JobMessage]:
        transfer.apply_message(self._directory, message)
        return []

    def handle_node_loss(self, reason: str) -> list[JobMessage]:
        transfer.remove_path(os.path.join(self._directory, transfer.STAGING_DIRECTORY))
        return []


class RayExecutor(Executor):
    """Runs trials on the nodes of `cluster`, and asks `autoscaler` for more. It closes both."""

    is_elastic = True

    def __init__(self, cluster: ClusterConnection, autoscaler: Autoscaler) -> None:
        self._cluster = cluster
        self._autoscaler = autoscaler
        self._message_queue = MessageQueue()
        self.wakeup_pipe = self._message_queue.wakeup_pipe
        self._packager = CodePackager()
        self._listener_ids = count(NODE_LISTENER_ID + 1)
        #: By job name and `TrialSettings.run`.
        self._trainables: dict[tuple[str, Any], tuple[CodePackage, TrainableCapabilities]] = {}
        # These two are keyed by job name.
        self._experiment_directories: dict[str, str] = {}
        self._guards: dict[str, DirectoryGuard] = {}
        #: By job name and trial index.
        self._attempts: dict[tuple[str, int], RemoteAttempt] = {}
        self._demand: list[Resources] = []
        #: Requested for a trial whose resources are not known yet.
        self._default_resources: Resources = {}
        #: The nodes to release, each once its actor has stopped.
        self._stopping_nodes: dict[Node, NodeConnection] = {}
        self._next_idle_check_time = 0.0
        self._node_manager = NodeManager(cluster, self._message_queue, self._update_autoscaler)
        try:
            self._node_manager.start()
        except BaseException:
            self.close()
            raise

    def get_nodes(self) -> dict[str, Resources]:
        nodes = self._node_manager.get_ready_nodes().values()
        return {node.name: node.offer for node in nodes if self._can_run_trials(node)}

    def prepare_job(self, job: Job, review: SpecReview) -> PreparedJob:
        self._autoscaler.check_resources(review.settings.resources)
        self._default_resources = review.settings.resources
        package = self._packager.build_package(job, review.settings)
        self._message_queue.set_bounded(False)
        try:
            prepared = self._prepare_on_any_node(package, review)
        finally:
            self._message_queue.set_bounded(True)
        self._trainables[job.name, review.settings.run] = (package, prepared.capabilities)
        notes = list(prepared.notes)
        has_gpus = any("gpu" in offer for offer in self.get_nodes().values())
        if has_gpus and "gpu" not in review.settings.resources:
            notes.append(NO_GPU_NOTE)
        if not (job.sync_to_driver or job.upload_dir):
            notes.append(
                "without upload_dir, checkpoints come to this machine despite sync_to_driver"
            )
        return replace(prepared, notes=tuple(notes), source_digests=package.file_digests)

    def get_source(self, job: Job) -> SourceCollector:
        return self._packager.sources[job.name]

    def open_job(self, job: Job, directory: str, lock: int) -> None:
        # Only this process writes to `directory`, so trials that outlive it need no lock.
        self._experiment_directories[job.name] = directory
        self._guards[job.name] = DirectoryGuard(directory)
        self._autoscaler.open_directory(directory, self._message_queue)

    def request_resources(self, demand: list[Resources]) -> None:
        self._demand = [resources or self._default_resources for resources in demand]

    def send_command(self, job: Job, command: Command) -> None:
        if isinstance(command, Launch):
            self._launch_attempt(job, command)
        elif (job.name, command.trial) in self._attempts:
            self._attempts[job.name, command.trial].send_command(command)

    def wait_for_messages(self, timeout_s: float | None) -> list[JobMessage]:
        messages = self._message_queue.get_messages(timeout_s)
        now = time.monotonic()
        for job_name, message in messages:
            if isinstance(message, Exited) and (job_name, message.trial) in self._attempts:
                node = self._attempts.pop((job_name, message.trial)).node
                node.attempt_count -= 1
                node.last_use_time = now
        if now >= self._next_idle_check_time:
            self._next_idle_check_time = now + _IDLE_CHECK_INTERVAL_S
            # On this thread, so that no trial is placed on a node that is being released.
            messages += self._stop_idle_nodes(now)
        return messages

    def close(self) -> None:
        self._demand = []
        connections = self._node_manager.stop()
        self._message_queue.set_bounded(False)
        with ExitStack() as exit_stack:  # Its callbacks run in reverse order.
            exit_stack.callback(self._message_queue.close)
            exit_stack.callback(self._packager.close)
            exit_stack.callback(self._cluster.close)
            exit_stack.callback(_call_unless_timeout, self._autoscaler.close)
            exit_stack.callback(_call_unless_timeout, self._node_manager.close)
            exit_stack.callback(_call_unless_timeout, lambda: _close_connections(connections))
            # Before the first trial, an actor has no files to return, and may be in a long import.
            if self._experiment_directories:
                self._stop_all_actors(connections)

    def _can_run_trials(self, node: Node) -> bool:
        return not (node.is_head and self._autoscaler.owns_nodes)

    def _update_autoscaler(self, nodes: list[Node]) -> None:
        trial_nodes = [node for node in nodes if self._can_run_trials(node)]
        self._autoscaler.update_demand(self._demand, trial_nodes)

    def _prepare_on_any_node(self, package: CodePackage, review: SpecReview) -> PreparedJob:
        for _ in range(_MAX_PREPARE_ATTEMPTS):
            node = self._node_manager.select_node(review.settings.resources)
            connection = self._node_manager.connect_node(node)
            with suppress(DisconnectedError):
                return self._prepare_on_node(node, connection, package, review)
        raise RunnerError(
            f"nodes were lost while they loaded the trainable: {connection.end_reason}"
        )

    def _prepare_on_node(
        self, node: Node, connection: NodeConnection, package: CodePackage, review: SpecReview
    ) -> PreparedJob:
        node_info = connection.wait_until_ready()
        connection.send_code(self._packager.archives)
        node_job = package.get_node_job(node_info)
        node_review = replace(
            review,
            configs=pickle_for_trial(review.configs),
            settings=package.get_node_settings(node_info, review.settings),
            spec_dir=node_job.spec_dir,
        )
        prepared: PreparedJob | str = connection.call_method("prepare_job", node_job, node_review)
        node.last_use_time = time.monotonic()
        if isinstance(prepared, str):
            message = to_runner_paths(node_info.scratch_directory, prepared)
            raise TuneError(f"{message}\n(on node {node.name})")
        notes = [to_runner_paths(node_info.scratch_directory, note) for note in prepared.notes]
        return replace(prepared, notes=tuple(notes))

    def _launch_attempt(self, job: Job, launch: Launch) -> None:
        trial = launch.trial
        node = self._node_manager.get_ready_nodes().get(launch.placement.node)
        if not node:
            reason = f"node {launch.placement.node} was lost"
            failure = Failure(reason, reason)
            exited = Exited(trial.index, time.time(), trial.attempt, failure, lost=True)
            # The connection's own `NodesChanged` may come later, and the trial must not return.
            self._message_queue.put_messages([("", NodesChanged()), (job.name, exited)])
            return
        package, capabilities = self._trainables[job.name, launch.settings.run]
        context = AttemptContext(
            job,
            self._packager,
            package,
            capabilities,
            self._experiment_directories[job.name],
            self._guards[job.name],
            self._message_queue,
        )
        connection = self._node_manager.connect_node(node)
        attempt = RemoteAttempt(next(self._listener_ids), context, launch, node, connection)
        self._attempts[job.name, trial.index] = attempt
        node.attempt_count += 1
        attempt.start()

    def _stop_idle_nodes(self, now: float) -> list[JobMessage]:
        """Stop idle nodes' actors, since Ray's autoscaler keeps any node that has an actor."""
        messages: list[JobMessage] = []
        for node in self._node_manager.get_ready_nodes().values():
            if node.attempt_count or now < node.last_use_time + self._autoscaler.idle_timeout_s:
                continue
            connection = self._stop_actor(node)
            if connection and self._autoscaler.owns_nodes and not node.is_head:
                self._autoscaler.drain_node(node)
                self._node_manager.remove_node(node, retry_delay_s=math.inf)
                self._stopping_nodes[node] = connection
                messages.append(("", NodesChanged()))
        for node, connection in list(self._stopping_nodes.items()):
            if connection.end_reason:
                del self._stopping_nodes[node]
                self._autoscaler.release_node(node)
        return messages

    def _stop_all_actors(self, connections: list[NodeConnection]) -> None:
        for node in self._node_manager.get_ready_nodes().values():
            self._stop_actor(node)
        stopping = [connection for connection in connections if connection.is_stopping]
        for connection in stopping:
            timeout_s = _ACTOR_STOP_TIMEOUT_S
            if self._node_manager.is_disconnected:
                timeout_s = _CLOSE_TIMEOUT_S / len(stopping)
            connection.wait_for_end(timeout_s)

    def _stop_actor(self, node: Node) -> NodeConnection | None:
        """Ask the started actor of `node`, if any, to return its files and stop."""
        connection = node.connection
        if not (connection and connection.info):
            return None
        self._node_manager.detach_connection(node)
        working_directories = {}
        for (job_name, _), (package, _) in self._trainables.items():
            node_directory = package.get_node_working_directory(connection.info)
            if node_directory and job_name in self._guards and not self._guards[job_name].is_lost():
                target_directory = os.path.join(
                    self._experiment_directories[job_name],
                    WORKING_DIRECTORIES,
                    paths.sanitise_name(node.name),
                )
                listener_id = next(self._listener_ids)
                connection.add_listener(listener_id, _WorkingDirectoryReceiver(target_directory))
                working_directories[listener_id] = node_directory
        connection.is_stopping = True
        with suppress(ConnectionError):  # A Ray Client connection that is broken raises this.
            connection.submit_call("stop", working_directories)
        return connection


def _close_connections(connections: list[NodeConnection]) -> None:
    for connection in connections:
        connection.close()


def _call_unless_timeout(function: Callable[[], None]) -> None:
    with suppress(TimeoutError, ConnectionError):
        call_with_timeout(_CLOSE_TIMEOUT_S, function)
