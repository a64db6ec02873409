"""The built-in schedulers. An entry here defines a spec type name and a package export."""

from typing import Any

from tunecli.plugins import Catalog
from tunecli.schedulers.base import Scheduler

BUILT_IN = {
    "fifo": "tunecli.schedulers.base:Scheduler",
    "asha": "tunecli.schedulers.asha:ASHAScheduler",
    "hyperband": "tunecli.schedulers.hyperband:HyperBandScheduler",
    "median": "tunecli.schedulers.median:MedianStoppingRule",
    "pbt": "tunecli.schedulers.pbt:PopulationBasedTraining",
    "pbt_replay": "tunecli.schedulers.replay:ScheduleReplay",
}
RAY_ALIASES = {
    "async_hyperband": "asha",
    "asynchyperband": "asha",
    "median_stopping_rule": "median",
    "medianstopping": "median",
}

CATALOG = Catalog(
    "scheduler",
    Scheduler,
    BUILT_IN,
    ray_methods=(
        *(f"on_trial_{event}" for event in ("result", "add", "complete", "error", "remove")),
        "choose_trial_to_run",
    ),
    replacement_hint="observe and decide instead: see docs/schedulers.md",
    aliases=RAY_ALIASES,
)


def build_scheduler(value: Any, base_dir: str) -> Scheduler:
    """Return a new scheduler for the spec value `value`, resolving references from `base_dir`."""
    scheduler = CATALOG.build_plugin(value, base_dir)
    scheduler.base_dir = base_dir
    return scheduler
