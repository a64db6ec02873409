"""Every use of a private name of RLlib, and every function of Ray that is replaced.

tests/rl/test_rllib_backend.py exercises each of them.
"""

import threading
from typing import Any

import ray
from ray._private import auto_init_hook
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer

#: The learner's tensors, by policy, that change in training but are not in its saved state.
ADAPTIVE_TENSORS = ("curr_log_alpha", "curr_kl_coeffs_per_module")

_put_in_object_store = ray.put
_get_from_object_store = ray.get


def avoid_ray_instance() -> None:
    """Make RLlib in this process run without a Ray instance and without network calls.

    With no remote worker, RLlib still passes values to itself through Ray's object store, which
    would start an instance, and it finds its IP address by routing to a public resolver.
    """
    if ray.is_initialized():  # The user's code has started or joined one.
        return
    auto_init_hook.enable_auto_connect = False
    ray.put = _put_value
    ray.get = _get_value
    ray.get_gpu_ids = list  # The trial sees only its own GPUs, so RLlib may use the first.
    ray.util.get_node_ip_address = lambda *_: "127.0.0.1"


def _put_value(value: Any, **options: Any) -> Any:
    if ray.is_initialized():
        return _put_in_object_store(value, **options)
    return value


def _get_value(reference: Any, **options: Any) -> Any:
    if ray.is_initialized():
        return _get_from_object_store(reference, **options)
    return reference


def create_algorithm(config: Any, log_directory: str) -> Any:
    """Build the algorithm of `config`, with `log_directory` instead of one in ~/ray_results."""

    def set_log_directory(algorithm: Any) -> None:
        algorithm._logdir = log_directory

    def create_replay_buffer(_algorithm: Any, config: Any) -> Any:
        return from_config(ReplayBuffer, config.replay_buffer_config)

    methods: dict[str, Any] = {"_setup_logdir": set_log_directory}
    if not config.enable_rl_module_and_learner:
        # In the old API stack, RLlib's method fails on the class that `validate` has resolved.
        methods["_create_local_replay_buffer_if_necessary"] = create_replay_buffer
    algorithm_class = type(config.algo_class.__name__, (config.algo_class,), methods)
    return algorithm_class(config=config)


def has_env_connector(config: Any) -> bool:
    """Return whether `config` has an `env_to_module_connector`."""
    return config._env_to_module_connector is not None


def get_env_connector(env_runner: Any) -> Any:
    """Return the pipeline that converts the observations of `env_runner`."""
    return env_runner._env_to_module


def get_learner(algorithm: Any) -> Any:
    """Return the only `Learner` of `algorithm`, which is on the new API stack."""
    return algorithm.learner_group._learner


def list_optimizers(algorithm: Any) -> list[Any]:
    """Return the torch optimisers of all policies of `algorithm`."""
    if algorithm.learner_group is None:
        return list(algorithm.get_policy()._optimizers)
    return list(get_learner(algorithm)._named_optimizers.values())


def has_rate_schedule(algorithm: Any, optimizer: Any) -> bool:
    """Return whether the learning rate of `optimizer` follows a schedule."""
    if algorithm.learner_group is None:
        return algorithm.config.lr_schedule is not None
    scheduler = get_learner(algorithm)._optimizer_lr_schedules.get(optimizer)
    return scheduler is not None and bool(scheduler.use_schedule)


def get_counters(algorithm: Any) -> dict[str, Any]:
    """Return the iteration and the step counters of `algorithm`, for `set_counters`."""
    return {"iteration": algorithm._iteration, "counters": dict(algorithm._counters)}


def set_counters(algorithm: Any, state: dict[str, Any]) -> None:
    """Restore the `state` from `get_counters` in `algorithm`."""
    algorithm._iteration = state["iteration"]
    algorithm._counters.update(state["counters"])


def set_env_seed(env_runner: Any, seed: int) -> None:
    """Make `env_runner`, which has not sampled yet, reset its environments with `seed`."""
    env_runner._seed = seed


def propagate_learner_thread_errors(algorithm: Any) -> None:
    """Make an exception in the learner thread of IMPALA or APPO fail `algorithm.train`.

    RLlib would otherwise wait for that thread forever.
    """
    learner = get_learner(algorithm)
    previous_hook = threading.excepthook

    def handle_exception(arguments: threading.ExceptHookArgs) -> None:
        if arguments.thread is not learner._learner_thread:
            previous_hook(arguments)
            return

        def raise_error(*_: Any, **__: Any) -> None:
            raise arguments.exc_value or RuntimeError("RLlib's learner thread failed")

        learner.update = raise_error
        learner._agg_event.set()

    threading.excepthook = handle_exception
