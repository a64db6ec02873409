"""The private names of Ray that `ray_internals` uses still exist."""

from pkgutil import resolve_name

import pytest

pytestmark = pytest.mark.slow

PRIVATE_NAMES = (
    "ray._common.utils:get_system_memory",
    "ray._private.auto_init_hook:enable_auto_connect",
    "ray._private.node:Node.start_api_server",
    "ray._private.parameter:RayParams",
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "ray._private.runtime_env.py_modules:upload_py_modules_if_needed",
    "ray._private.state:available_resources_per_node",
    "ray._private.state:state.get_system_config",
    "ray._private.utils:get_dashboard_dependency_error",
    "ray._private.utils:get_used_memory",
    "ray._private.worker:_worker_logs_enabled",
    "ray._raylet:AuthenticationTokenLoader.reset_cache",
    "ray._raylet:Config.initialize",
)


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_private_name_exists(name):
    pytest.importorskip("ray")
    assert resolve_name(name) is not None
