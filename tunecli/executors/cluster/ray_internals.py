"""Every use of a private name of Ray. A test fails if one of these names is removed.

Each function imports Ray itself, so that this module can be imported without it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: A resource that only the head node has.
HEAD_RESOURCE = "node:__internal_head__"


@contextmanager
def override_driver_defaults() -> Iterator[None]:
    """Disable, until exit, the behaviours of Ray's driver that have no public option."""
    from ray._private import auto_init_hook, ray_constants, worker

    # Ray would start a cluster of its own for a call that a thread makes after `ray.shutdown`.
    auto_init_hook.enable_auto_connect = False
    with (
        # Ray would announce dead nodes on standard output, which may be JSON.
        _override_attribute(worker, "_worker_logs_enabled", False),
        # Under `uv run`, Ray would upload the whole current directory and run uv on each node.
        _override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        yield


def is_client_connection() -> bool:
    """Return whether this process is connected through Ray Client, to a `ray://` address."""
    from ray.util import client

    return bool(client.ray.is_connected())


def define_actor(actor_class: type, **options: Any) -> Any:
    """Return `ray.remote(**options)(actor_class)` for the current connection."""
    import ray
    from ray.util import client

    if is_client_connection():  # Ray's own conversion for a client drops `concurrency_groups`.
        return client.ray.remote(**options)(actor_class)
    return ray.remote(**options)(actor_class)


def upload_module(directory: str) -> str:
    """Upload the package in `directory` unless the cluster has it. Return its `py_modules` URI.

    The public way is `ray.init`, which the calling program may have called already.
    """
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed

    runtime_env = upload_py_modules_if_needed(
        {"py_modules": [directory]}, include_gitignore=False, scratch_dir=os.path.dirname(directory)
    )
    return str(runtime_env["py_modules"][0])


def get_available_resources() -> dict[str, dict[str, float]]:
    """Return the resources that no job has reserved, by node id."""
    import ray

    def query_resources() -> dict[str, dict[str, float]]:
        from ray._private.state import available_resources_per_node

        return dict(available_resources_per_node())

    if not is_client_connection():
        return query_resources()
    # A ray:// client has no access to the cluster's state, but a task has.
    task = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(query_resources)
    return dict(ray.get(task.remote()))


def get_memory_kill_threshold() -> int | None:
    """Return the bytes in use on this node at which Ray kills workers, or None if it never does."""
    from ray._private.state import state

    config = state.get_system_config()

    def get_setting(name: str, default: float) -> float:
        return float(config.get(name, os.environ.get(f"RAY_{name}", default)))

    if not get_setting("memory_monitor_refresh_ms", 250):
        return None
    total_bytes = get_total_memory()
    threshold = total_bytes * get_setting("memory_usage_threshold", 0.95)
    min_free_bytes = get_setting("min_memory_free_bytes", -1)
    if min_free_bytes >= 0:
        threshold = max(threshold, total_bytes - min_free_bytes)
    return int(threshold)


def get_total_memory() -> int:
    """Return the bytes of memory of this machine or container, as Ray measures them."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def get_used_memory() -> int:
    """Return the bytes in use on this machine or in this container, as Ray measures them."""
    from ray._private import utils

    # isort: split
    import psutil  # type: ignore[import-untyped]  # Importing Ray adds it to the path.

    used_bytes = int(utils.get_used_memory())
    machine_memory = psutil.virtual_memory()
    if get_total_memory() < machine_memory.total:
        return used_bytes
    # Without a container's limit, the monitor may use the machine's figure, which is higher.
    return max(used_bytes, int(machine_memory.total - machine_memory.available))


def reload_authentication() -> None:
    """Make Ray read RAY_AUTH_MODE and RAY_AUTH_TOKEN again. It caches both."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def start_node(head_address: str | None, **parameters: Any) -> Any:
    """Start a node with the `RayParams` in `parameters`. Its processes end with this process.

    It joins `head_address`, or is a head if that is None. `ray start` is not used because it also
    starts servers that need no token (metrics), and asks cloud metadata addresses where it runs.
    """
    from ray._private import utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ray_parameters = RayParams(
        gcs_address=head_address,
        no_monitor=True,
        include_log_monitor=False,
        include_dashboard=False,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        **parameters,
    )
    with (
        _override_attribute(Node, "start_api_server", lambda *_, **__: None),
        # Without the dashboard's libraries, the node's agent opens no port.
        _override_attribute(utils, "get_dashboard_dependency_error", ImportError),
    ):
        return Node(ray_parameters, head=head_address is None, shutdown_at_exit=False)


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)
