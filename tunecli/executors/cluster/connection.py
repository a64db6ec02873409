"""Connecting to a Ray cluster, with a timeout on every wait: Ray's own calls retry for minutes."""

import logging
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from tunecli.executors.cluster import ray_internals
from tunecli.executors.cluster.runtime_env import RuntimePackage
from tunecli.model.errors import TuneError, import_extra

_CONNECT_TIMEOUT_S = 4
_INIT_TIMEOUT_S = 30
#: The head first installs the `runtime_env` and starts a server process for the client.
_CLIENT_INIT_TIMEOUT_S = 90
_SHUTDOWN_TIMEOUT_S = 5
#: HTTP/2's preface and an empty SETTINGS frame, to which any gRPC server responds.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_ADDRESS_HINT = "Give the head's HOST:PORT (the port is usually 6379), ray://HOST:10001, or auto"
_NODE_ADDRESS_HINT = (
    "HOST:PORT works only on a machine that is one of the cluster's nodes; from any other, "
    "use ray://HOST:10001"
)
#: Unless this is 0, Ray kills a dying actor's fork servers before they can kill their trials.
KILL_CHILDREN_VARIABLE = "RAY_kill_child_processes_on_worker_exit"
#: On a node, this lists the variables that Ray's processes need and trials must not inherit.
PRIVATE_NAMES_VARIABLE = "TUNECLI_PRIVATE_VARIABLES"


def call_with_timeout[Result](timeout_s: int, function: Callable[[], Result]) -> Result:
    """Return `function()`, or raise TimeoutError after `timeout_s` and leave it on its thread."""
    future: Future[Result] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=call_function, daemon=True)
    thread.start()
    for _ in range(timeout_s):  # In steps, so that time spent suspended does not count.
        thread.join(1)
    return future.result(0)


class ClusterConnection:
    """This process's Ray driver. A program that has already called `ray.init` keeps its own.

    Args:
        address: The cluster's address, as for `ray.init`.
        uploads_package: Whether nodes get tunecli from this process, instead of having it.
        init_options: Further arguments of `ray.init`.
    """

    def __init__(self, address: str, uploads_package: bool = True, **init_options: Any) -> None:
        self.address = address
        self._ray: Any = import_extra("ray", "ray", "--ray-address")
        self._package: RuntimePackage | None = None
        with ExitStack() as exit_stack:
            if uploads_package:
                self._package = RuntimePackage()
                exit_stack.callback(self._package.close)
            if not self._ray.is_initialized():
                exit_stack.enter_context(ray_internals.override_driver_defaults())
                self._init_driver(init_options)
                exit_stack.callback(self._shut_down_driver)
            self._exit_stack = exit_stack.pop_all()

    def build_runtime_env(self) -> dict[str, Any]:
        """Return the `runtime_env` for a `NodeActor`. Ray merges it with that of the job."""
        runtime_env: dict[str, Any] = {"env_vars": {KILL_CHILDREN_VARIABLE: "0"}}
        # Ray Client can upload only in `ray.init`. The actor inherits the package from there.
        if self._package and not ray_internals.is_client_connection():
            job_modules = self._ray.get_runtime_context().runtime_env.get("py_modules", [])
            runtime_env["py_modules"] = list(dict.fromkeys([self._package.upload(), *job_modules]))
        return runtime_env

    def close(self) -> None:
        """Disconnect, unless the connection is the calling program's."""
        self._exit_stack.close()

    def _init_driver(self, options: dict[str, Any]) -> None:
        if self._package and self.address.startswith("ray://"):
            # This is for the Ray Client server too, which unpickles the arguments of each call.
            options["runtime_env"] = {"py_modules": [self._package.directory]}

        def init_ray() -> None:
            self._ray.init(
                self.address, logging_level=logging.ERROR, log_to_driver=False, **options
            )

        timeout_s = _INIT_TIMEOUT_S
        hint = _NODE_ADDRESS_HINT
        if self.address.startswith("ray://"):
            timeout_s = _CLIENT_INIT_TIMEOUT_S
            hint = "See ray_client_server.err in the logs of the head"
        try:
            # Off the main thread, Ray also installs no signal handlers.
            call_with_timeout(timeout_s, init_ray)
        except TimeoutError:
            raise TuneError(
                f"{self.address} answers, but Ray could not join it in {timeout_s} s. {hint}"
            ) from None
        except Exception as error:
            cause = error.__cause__ or error
            raise TuneError(f"cannot join the Ray cluster at {self.address}: {cause}") from None

    def _shut_down_driver(self) -> None:
        with suppress(TimeoutError):
            call_with_timeout(_SHUTDOWN_TIMEOUT_S, self._ray.shutdown)


def check_address(address: str) -> None:
    """Raise TuneError unless `address` is "auto", or a gRPC server may be listening there."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.scheme not in ("", "ray") or not (url.hostname and url.port):
            raise ValueError(address)
        response = _send_preface(url.hostname, url.port)
    except ValueError:
        message = f"{address!r} is not the address of a Ray cluster. {_ADDRESS_HINT}"
        raise TuneError(message) from None
    except OSError as error:
        cause = error.strerror or f"silent for {_CONNECT_TIMEOUT_S} s"
        raise TuneError(f"no Ray cluster answers at {address} ({cause}). {_ADDRESS_HINT}") from None
    if response.startswith((b"HTTP/", b"<", b"SSH-")):
        raise TuneError(f"{address} is some other server, not Ray's head. {_ADDRESS_HINT}")


def _send_preface(host: str, port: int) -> bytes:
    with socket.create_connection((host, port), _CONNECT_TIMEOUT_S) as connection:
        connection.sendall(_HTTP2_PREFACE)
        try:
            return connection.recv(8)
        except ConnectionResetError:  # A server that requires TLS may reset the connection.
            return b""
