"""A validated spec, in the form that the engine and the trials use."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from tunecli.model.objectives import Objective
from tunecli.model.stopping import StopRules, Threshold

#: Amounts by name: "cpu", "gpu", "memory" (bytes) and custom names. Zero amounts are omitted.
Resources = dict[str, float]
#: The `rl_backend` of an experiment that tunecli 0.1.0 began: SB3, with that version's meanings.
RELEASED_RL_BACKEND = "sb3-0.1.0"

#: The `metrics_from` names that have an adapter in the script's process.
LIBRARY_READERS = ("wandb", "tensorboard", "mlflow", "transformers", "lightning", "keras", "hydra")
READERS = (*LIBRARY_READERS, "text")


class Script(Struct, frozen=True):
    """Holds a spec's `command`, split into shell words, with unexpanded placeholders."""

    words: tuple[str, ...]
    #: The patterns of `metrics_from`.
    metrics_from: tuple[str, ...] = ()
    bool_args: str | None = None
    resume_args: tuple[str, ...] = ()
    #: The value of `metrics_from`, if it is one of `READERS`.
    reader: str | None = None
    #: Whether what the script saves in `{checkpoint_dir}` is copied to checkpoints.
    records_checkpoints: bool = False
    #: Whether the spec has a retention key, which then applies to `{checkpoint_dir}` too.
    limits_checkpoints: bool = False
    #: Whether files leave `{checkpoint_dir}` once a checkpoint has them and the script has exited.
    moves_checkpoints: bool = False


class TrialSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds the spec keys, other than `config`, that a search space may vary by trial."""

    #: A name, a `file.py:name` or `module:name` reference, a `Script`, or a function or class.
    run: Any
    stop: StopRules = StopRules()
    resources: Resources = {}
    checkpoint_freq: int = 0
    checkpoint_at_end: bool = False
    keep_checkpoints_num: int | None = None
    #: The objective that ranks checkpoints. If None, newer is better.
    checkpoint_score: Objective | None = None
    export_formats: tuple[str, ...] = ()
    #: The number of retries. -1 is unlimited.
    max_failures: int = 0
    #: A checkpoint to start from, as an absolute path.
    restore: str | None = None
    trial_timeout_s: float | None = None
    #: How long a trial that has reached its full length may take to exit before it is killed.
    finish_timeout_s: float = 600.0
    #: The runner replaces "auto" with the library that the review of the spec selected.
    rl_backend: str = "auto"


class TrainableCapabilities(Struct, frozen=True):
    """Describes a trainable, as determined by loading it once before the first trial."""

    kind: Literal["class", "function", "script"]
    #: True for a class that can save on request, and for a function that saves checkpoints.
    can_checkpoint: bool
    #: For a built-in RL algorithm, the library that supports all of the spec's configs.
    rl_backend: str | None = None
    #: The function takes an Optuna trial instead of a config.
    is_optuna_objective: bool = False


class Plan(Struct, frozen=True, kw_only=True):
    """Holds the settings that apply to the entire experiment. Most fields are spec keys."""

    name: str
    seed: int
    #: Returns the settings for a point's `overrides`. Equal overrides return one cached object.
    get_settings: Callable[[dict[str, Any]], TrialSettings]
    objectives: tuple[Objective, ...] = ()
    #: None is unlimited.
    num_samples: int | None = 1
    #: Whether the spec sets `num_samples`. If not, a searcher may run until a budget is exhausted.
    has_explicit_num_samples: bool = False
    repeats: int = 1
    #: The config keys that define tasks: the spec's `tasks`, or its default.
    task_keys: tuple[str, ...] = ()
    time_budget_s: float | None = None
    iteration_budget: int | None = None
    max_trials: int | None = None
    metric_target: float | None = None
    max_concurrent_trials: int | None = None
    fail_fast: bool = False
    keep_checkpoints_of_best: int | None = None
    pass_criteria: tuple[Threshold, ...] = ()
    constraints: tuple[Threshold, ...] = ()
    #: URLs, or paths relative to the spec's directory.
    warm_start: tuple[str, ...] = ()

    @property
    def objective(self) -> Objective | None:
        """The objective if there is exactly one, and otherwise None."""
        if len(self.objectives) != 1:
            return None
        return self.objectives[0]
