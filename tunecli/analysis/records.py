"""The in-memory records of an experiment and its trials, independent of the directory format."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct

from tunecli.model.eligibility import Eligibility
from tunecli.model.keys import ABSENT, get_nested
from tunecli.model.objectives import Objective, get_number
from tunecli.model.serialization import escape_control_characters
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Status, format_status_label

#: The attributes of `TrialRecord` that `--group-by`, `--filter` and `--sort` accept as keys.
LABEL_NAMES = (
    "id",
    "experiment",
    "status",
    "status_label",
    "reason",
    "variant",
    "repeat",
    "seed",
    "iterations",
    "code_version",
)

#: Wraps an iteration over trials to display its progress.
ProgressTracker = Callable[[Collection[Any]], Iterable[Any]]
#: Loads a pickled config value, given its name and description in the journal.
ObjectLoader = Callable[[str, object], object] | None


class AnalysisWarning(UserWarning):
    """Reports data that the analysis skipped or replaced, or a result that may be misleading."""


def emit_warning(message: str) -> None:
    """Issue `message` as an `AnalysisWarning`, with its control characters escaped."""
    warnings.warn(escape_control_characters(message), AnalysisWarning, stacklevel=2)


def join_truncated(items: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `items` with commas, and append the number omitted."""
    text = ", ".join(items[:max_count])
    if len(items) > max_count:
        text += f" and {len(items) - max_count} more"
    return text


def find_differing_keys(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys whose values differ among the flattened `configs`, in order of appearance."""
    differing_keys = []
    for key in dict.fromkeys(key for config in configs for key in config):
        first_value = configs[0].get(key)
        if any(config.get(key) != first_value for config in configs):
            differing_keys.append(key)
    return differing_keys


class SchedulePhase(Struct, frozen=True):
    """Describes the iterations in which PBT trained a model in one trial with one config.

    The field names are keys of the JSON output.
    """

    #: The id of the trial that trained the model in this phase.
    trial: str
    config: dict[Any, Any]
    #: The first and last iteration of the phase, inclusive, as that trial numbers them.
    first: int
    last: int


class TrialRecord(Struct, eq=False, kw_only=True):
    """Holds a trial's metadata and last result. The other results are read on demand."""

    id: str
    #: The name of the trial's experiment, unique among the experiments that were read together.
    experiment: str = ""
    #: The local directory that holds the trial's files.
    directory: Path
    #: The trial's URL in object storage, if `directory` is a local copy.
    url: str | None = None
    status: Status
    reason: str = ""
    config: dict[Any, Any]
    #: Identifies the search point. All repeats of a config have the same key.
    point_key: str
    #: With tasks: equal for the points that random search gave one config on different tasks.
    config_key: str | None = None
    #: The config values that the search varied, by key path.
    varied: dict[str, Any] = {}
    variant: str | None = None
    repeat: int = 0
    seed: int | None = None
    #: The versions of the source that produced the results, in order of last use.
    code_versions: tuple[str, ...] = ()
    #: Whether a budget ended this trial while another repeat of its config ran to completion.
    is_truncated: bool = False
    #: Whether a scheduler, a budget or the user ended the trial early. False without a journal.
    stopped_early: bool = False
    #: That of the trial's point. Without a journal, every trial is eligible.
    eligibility: Eligibility = Eligibility.ELIGIBLE
    #: The stop rule that ended the trial, if it was a threshold. None without a journal.
    stop_threshold: Threshold | None = None
    #: Whether a plateau rule ended the trial.
    has_plateaued: bool = False
    last_result: dict[str, Any] = {}
    #: The results from the journal. Empty unless result.json was deleted or modified.
    journaled_results: list[dict[str, Any]] = []
    #: The phases that trained the model, oldest first. Empty if no trial exploited another.
    schedule: tuple[SchedulePhase, ...] = ()
    #: The trial's entry in Ray 2's state file, which is the only record of the iteration at which
    #: a class trainable saved each checkpoint.
    ray_run_state: Raw | None = None

    @property
    def path(self) -> str:
        """The location to show to the user: `url` if there is one, otherwise `directory`."""
        return self.url or str(self.directory)

    @property
    def code_version(self) -> str | None:
        """The digest of the source that the latest attempt ran, or None if none was recorded."""
        if not self.code_versions:
            return None
        return self.code_versions[-1]

    @property
    def iterations(self) -> int:
        """The `training_iteration` of the last result, or 0."""
        iteration = get_number(self.last_result, "training_iteration")
        if iteration is None or not math.isfinite(iteration):
            return 0
        return int(iteration)

    def get_setting(self, key: str) -> Any:
        """Return the config value or label at `key`, or `ABSENT`.

        A config key takes precedence over a label of the same name, such as `seed`. `key` may have
        the prefix `config/`.
        """
        for source in (self.config, self.varied, {"config": self.config}):
            value = get_nested(source, key, ABSENT)
            if value is not ABSENT:
                return value
        if key in LABEL_NAMES:
            return self.get_label(key)
        return ABSENT

    @property
    def status_label(self) -> str:
        """The status in a terminal table, which distinguishes PRUNED and STOPPED trials."""
        return format_status_label(self.status, self.stopped_early, self.reason)

    def get_label(self, name: str) -> Any:
        """Return the value of the label `name`, which is one of `LABEL_NAMES`."""
        if name == "status":
            return self.status.value
        return getattr(self, name)


class ExperimentRecord(Struct, eq=False, kw_only=True):
    """Holds an experiment's metadata and the trials that were read from it."""

    name: str
    path: str
    trials: list[TrialRecord]
    objectives: tuple[Objective, ...] = ()
    #: The metrics of `objectives`, or the metric in Ray's state file, which has no mode.
    metrics: tuple[str, ...] = ()
    repeats: int = 1
    #: The config keys that define tasks.
    task_keys: tuple[str, ...] = ()
    #: The name and creation time in the manifest. `name` is changed to make it unique.
    recorded_name: str | None = None
    created: float = 0.0
    #: Whether the user selected exactly one trial directory instead of the experiment directory.
    is_single_trial: bool = False
    #: The path of a later run with the same experiment name.
    newer_run_path: str | None = None
    #: Set if the trainable is a built-in RL algorithm.
    rl_backend: str | None = None
