"""The runner's handle on one `NodeActor`, from its creation until it stops or is lost."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tunecli.executors.base import JobMessage
from tunecli.executors.cluster import node_actor, ray_internals, transfer
from tunecli.executors.cluster.arguments import NodeInfo
from tunecli.executors.cluster.memory_monitor import MemoryUser
from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.cluster.outbox import NODE_LISTENER_ID, MessageBatch
from tunecli.executors.cluster.transfer import FileChunk, FileMessage

UNREACHABLE = "it stopped answering"
OUT_OF_MEMORY = "it ran out of memory, and Ray's memory monitor killed tunecli's actor"
#: How long Ray gets to determine why an actor is unavailable.
_DIAGNOSIS_TIMEOUT_S = 1.0
_MAX_BATCH_MESSAGE_COUNT = 1000


class DisconnectedError(Exception):
    """The actor was lost, or the attempt for which it was called has ended."""


class Listener(Protocol):
    """Receives the messages with one id, on the connection's thread. It returns the runner's."""

    def handle_message(self, message: Any) -> list[JobMessage]:
        """Process one `message` from the actor."""

    def handle_node_loss(self, reason: str) -> list[JobMessage]:
        """Process the end of the actor, for `reason`."""


class NodeConnection:
    """Creates an actor on the node `node_id`, and receives its messages on a new thread.

    Args:
        node_id: Ray's id of the node.
        build_runtime_env: Returns the actor's `runtime_env`.
        message_queue: Receives the listeners' messages for the runner.
        on_ready: Called when the actor has started.
        on_end: Called with this connection when the actor has stopped or is lost. The messages
            that it returns precede those of the listeners.
    """

    def __init__(
        self,
        node_id: str,
        build_runtime_env: Callable[[], dict[str, Any]],
        message_queue: MessageQueue,
        on_ready: Callable[[], None],
        on_end: Callable[[NodeConnection], list[JobMessage]],
    ) -> None:
        #: Set once the actor has started.
        self.info: NodeInfo | None = None
        #: Set once the actor has stopped or is lost.
        self.end_reason: str | None = None
        #: Whether the actor has been asked to stop.
        self.is_stopping = False
        self.memory_user = MemoryUser()
        self._node_id = node_id
        self._build_runtime_env = build_runtime_env
        self._message_queue = message_queue
        self._on_ready = on_ready
        self._on_end = on_end
        self._actor: Any = None
        self._condition = threading.Condition()
        self._listeners: dict[int, Listener] = {}
        #: The results of the calls for which nobody waits.
        self._unchecked_results: list[Any] = []
        self._failed_call_reason: str | None = None
        self._is_closed = False
        self._send_once_lock = threading.Lock()
        self._sent_keys: set[object] = set()
        self._batch_count = 0
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> NodeInfo:
        """Return `info` once the actor has started. Raises DisconnectedError if it has ended."""
        with self._condition:
            self._condition.wait_for(lambda: self.info or self.end_reason)
            if self.end_reason or not self.info:
                raise DisconnectedError
            return self.info

    def add_listener(self, listener_id: int, listener: Listener) -> None:
        """Pass the messages with `listener_id`, and the actor's end, to `listener`."""
        with self._condition:
            if not self.end_reason:
                self._listeners[listener_id] = listener
                return
        self._message_queue.put_messages(listener.handle_node_loss(self.end_reason))

    def remove_listener(self, listener_id: int) -> bool:
        """Remove the listener. Return False if it is notified of the actor's end instead."""
        with self._condition:
            return self._listeners.pop(listener_id, None) is not None

    def submit_call(self, method_name: str, *arguments: object) -> None:
        """Call a method of the started actor without waiting. If the call fails, it is lost."""
        if self.info and not self.end_reason:
            with self._condition:
                self._unchecked_results.append(getattr(self._actor, method_name).remote(*arguments))

    def call_method(self, method_name: str, *arguments: object) -> Any:
        """Return the result of an actor method. Raises DisconnectedError if the actor is lost."""
        self.wait_until_ready()
        try:
            return ray.get(getattr(self._actor, method_name).remote(*arguments))
        except ray.exceptions.RayError as error:
            self._handle_failed_call(error)
            with self._condition:
                self._condition.wait_for(lambda: self.end_reason)
            raise DisconnectedError from error

    def check_submitted_calls(self) -> None:
        """Kill the actor if a submitted call failed, since a trial would wait for it forever."""
        with self._condition:
            results = self._unchecked_results
            self._unchecked_results = []
        if not results:
            return
        finished, unfinished = ray.wait(results, num_returns=len(results), timeout=0)
        with self._condition:
            self._unchecked_results += unfinished
        try:
            ray.get(finished)
        except ray.exceptions.RayError as error:
            self._handle_failed_call(error)

    def send_once(self, key: object, send_files: Callable[[], None]) -> None:
        """Call `send_files`, unless a call for `key` has completed or does so while this waits."""
        with self._send_once_lock:
            if key not in self._sent_keys:
                send_files()
                self._sent_keys.add(key)

    def send_code(self, archives: list[BinaryIO]) -> None:
        """Have the actor extract those of `archives` that it has not received yet."""
        for index, archive in enumerate(archives):
            if archive not in self._sent_keys:
                self.send_once(archive, partial(self._send_archive, archive, f"{index}.tar"))

    def wait_for_end(self, timeout_s: float) -> None:
        """Wait for the actor to stop, or to send nothing for `timeout_s`."""
        previous_count = -1
        while self._thread.is_alive() and previous_count != self._batch_count:
            previous_count = self._batch_count
            self._thread.join(timeout_s)

    def close(self) -> None:
        """Kill the actor, and return once this connection's thread has stopped using Ray."""
        self._is_closed = True
        self._kill_actor()
        self._thread.join()

    def _send_archive(self, archive: BinaryIO, name: str) -> None:
        batch = FileBatch(self)
        for chunk in transfer.read_chunks(archive, os.fstat(archive.fileno()), name):
            batch.add_message(chunk)
        batch.flush()
        self.call_method("extract_code", name)

    def _handle_failed_call(self, error: Exception) -> None:
        self._failed_call_reason = self._failed_call_reason or self._describe_error(error)
        self._kill_actor()

    def _kill_actor(self) -> None:
        if self._actor:
            with suppress(Exception):  # The cluster itself may be gone.
                ray.kill(self._actor)

    def _run_thread(self) -> None:
        reason = "it was stopped"
        try:
            self._start_actor()
            self._receive_messages()
        except ray.exceptions.RayError as error:
            reason = self._failed_call_reason or self._describe_error(error)
        except Exception as error:  # Such as a full disk on the runner's machine.
            self._message_queue.set_error(error)
        with self._condition:
            self.end_reason = reason
            listeners = self._listeners
            self._listeners = {}
            messages = self._on_end(self)
            for listener in listeners.values():
                messages += listener.handle_node_loss(reason)
            self._message_queue.put_messages(messages)
            self._condition.notify_all()
        self._kill_actor()

    def _start_actor(self) -> None:
        try:
            actor_class = ray_internals.define_actor(
                node_actor.NodeActor,
                num_cpus=0,
                concurrency_groups=dict(node_actor.CONCURRENCY_GROUPS),  # Ray adds to it.
                enable_task_events=False,
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._node_id, soft=False),
                runtime_env=self._build_runtime_env(),
            )
            self._actor = actor_class.remote()
        except ImportError as error:  # From the Ray Client server of the calling program.
            raise ray.exceptions.RayError(f"the cluster's head lacks a module: {error}") from error
        if self._is_closed:
            self._kill_actor()
        info = ray.get(self._actor.get_info.remote())
        with self._condition:
            self.info = info
            self._condition.notify_all()
        self._on_ready()

    def _receive_messages(self) -> None:
        while True:
            batch = ray.get(self._actor.get_messages.remote())
            if not batch:
                return
            self._batch_count += 1
            self._deliver_batch(batch)
            self._message_queue.wait_for_capacity()

    def _deliver_batch(self, batch: MessageBatch) -> None:
        messages: list[JobMessage] = []
        try:
            for listener_id, message in batch:
                listener = self._listeners.get(listener_id)
                if listener:
                    messages += listener.handle_message(message)
                elif isinstance(message, MemoryUser):
                    self.memory_user = message
                elif listener_id == NODE_LISTENER_ID:
                    messages.append(message)
        finally:
            self._message_queue.put_messages(messages)

    def _describe_error(self, error: Exception) -> str:
        """Return why the actor is lost, given the `error` of a call."""
        exceptions = ray.exceptions
        if isinstance(error, exceptions.ActorUnavailableError):
            # The connection closes before Ray knows the cause. Trials cannot wait much longer.
            try:
                ray.get(self._actor.get_info.remote(), timeout=_DIAGNOSIS_TIMEOUT_S)
            except exceptions.RayError as later_error:
                error = later_error
        if isinstance(error, exceptions.RayTaskError):
            return str(error.cause)
        if isinstance(error, exceptions.OutOfMemoryError) or "low on memory" in str(error):
            return OUT_OF_MEMORY
        is_setup_error = isinstance(error, exceptions.RuntimeEnvSetupError)
        if is_setup_error or getattr(error, "actor_init_failed", False):
            return str(error).strip().rpartition("\n")[2]
        if type(error) is exceptions.RayError:
            return str(error)
        return UNREACHABLE


class FileBatch:
    """Collects file messages for the actor of `connection`, and writes them in large calls."""

    def __init__(self, connection: NodeConnection) -> None:
        #: The messages that have not been written yet.
        self.messages: list[FileMessage] = []
        self._connection = connection
        self._size_bytes = 0

    def add_message(self, message: FileMessage) -> None:
        """Add `message`, and `flush` if the batch is then full."""
        self.messages.append(message)
        if isinstance(message, FileChunk):
            self._size_bytes += len(message.data)
        is_too_long = len(self.messages) >= _MAX_BATCH_MESSAGE_COUNT
        if is_too_long or self._size_bytes >= transfer.MAX_BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Return once the actor has written `messages`."""
        if self.messages:
            self._connection.call_method("write_files", self.messages)
        self.messages = []
        self._size_bytes = 0
