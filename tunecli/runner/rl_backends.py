"""Gives all trials of a built-in RL algorithm one back end, which a resume does not change."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.model.plan import RELEASED_RL_BACKEND, Plan, TrainableCapabilities, TrialSettings
from tunecli.model.serialization import get_callable_name
from tunecli.spec.experiment import Experiment
from tunecli.store.manifest import Manifest


def get_recorded_backends(experiment: Experiment, manifest: Manifest | None) -> dict[str, str]:
    """Return the back ends, by `run`, in the `manifest` of `experiment`. A new run has none."""
    if manifest is None:
        return {}
    if manifest.rl_backends is not None:
        return manifest.rl_backends
    names = [_get_run_name(settings) for settings in experiment.get_distinct_settings()]
    return {name: RELEASED_RL_BACKEND for name in names if name in registry.SB3_ALGORITHMS}


def collect_backends(
    experiment: Experiment, get_capabilities: Callable[[TrialSettings], TrainableCapabilities]
) -> dict[str, str]:
    """Return the back ends, by `run`, that `get_capabilities` reports for `experiment`.

    Raises:
        TuneError: If the spec sets `rl_backend` but has no built-in RL algorithm.
    """
    backends = {}
    for settings in experiment.get_distinct_settings():
        backend = get_capabilities(settings).rl_backend
        if backend:
            backends[_get_run_name(settings)] = backend
    if not backends and experiment.spec.get("rl_backend", "auto") != "auto":
        message = "rl_backend applies only to a built-in algorithm, such as run: PPO"
        raise TuneError(experiment.format_error(("rl_backend",), message))
    return backends


def apply_backends(plan: Plan, backends: dict[str, str]) -> Plan:
    """Return `plan` with each trial's `rl_backend` set from `backends`, which is by `run`."""
    if not backends:
        return plan
    # Each entry holds the original too, so that its id is not reused.
    cache: dict[int, tuple[TrialSettings, TrialSettings]] = {}

    def get_settings(overrides: dict[str, Any]) -> TrialSettings:
        settings = plan.get_settings(overrides)
        if id(settings) not in cache:
            backend = backends.get(_get_run_name(settings), settings.rl_backend)
            cache[id(settings)] = (settings, replace(settings, rl_backend=backend))
        return cache[id(settings)][1]

    return replace(plan, get_settings=get_settings)


def _get_run_name(settings: TrialSettings) -> str:
    if isinstance(settings.run, str):
        return settings.run
    return get_callable_name(settings.run)
