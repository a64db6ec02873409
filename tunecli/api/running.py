"""`run` and `run_experiments`, the function-style entry points of the Python API."""

# As strings, annotations that name late imports do not break `inspect.signature`.
from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tunecli.api.session import Session, pop_session_options
from tunecli.model.errors import TuneError

if TYPE_CHECKING:
    from tunecli.analysis.experiment_analysis import ExperimentAnalysis
    from tunecli.analysis.trial_view import TrialView
    from tunecli.spec.experiment import Experiment


def run(
    run_or_experiment: Callable[..., Any] | str | Experiment,
    name: str | None = None,
    metric: str | Sequence[str] | None = None,
    mode: str | Sequence[str] | None = None,
    stop: Any = None,
    time_budget_s: float | timedelta | None = None,
    config: Mapping[Any, Any] | None = None,
    resources_per_trial: Mapping[str, Any] | None = None,
    num_samples: int | None = None,
    local_dir: str | os.PathLike[str] | None = None,
    *,
    search_alg: Any = None,
    scheduler: Any = None,
    callbacks: Sequence[Any] | None = None,
    verbose: int | None = None,
    resume: bool | str | None = None,
    raise_on_failed_trial: bool = True,
    **keys: Any,
) -> ExperimentAnalysis:
    """Run one experiment and return its results. After Ctrl-C, return the results so far.

    Args:
        run_or_experiment: A function, a `Trainable` class, a name that a spec's `run` accepts, or
            an `Experiment`, whose keys the other arguments override.
        name: The name of the experiment. Default: the trainable's name.
        metric: The result key to optimise, or several.
        mode: "min" or "max", or one of them for each metric.
        stop: Stop rules, a function of `(trial_id, result)`, a `Stopper`, or a list of functions
            and stoppers.
        time_budget_s: The time limit of the experiment, over all resumes.
        config: The search space.
        resources_per_trial: What each trial reserves, such as `{"cpu": 2, "gpu": 0.5}`.
        num_samples: How many times the search space, with all its grids, is sampled.
        local_dir: The parent of the experiment directory.
        search_alg: A searcher, or its name or options as in a spec.
        scheduler: A scheduler, or its name or options as in a spec.
        callbacks: Callback instances, or their names or options as in a spec.
        verbose: 0 shows only notes and failures, 1 and 2 the table, and 3 every result too.
        resume: True resumes the newest run of this name. "AUTO" also starts a run if there is
            none, and "AUTO+ERRORED" also retries failed trials.
        raise_on_failed_trial: Whether a failed trial or a missed pass criterion raises TuneError
            at the end.
        **keys: Any other key of a spec, or `cpus`, `gpus`, `custom_resources`, `jobs`,
            `ray_address`, `slurm`, `slurm_jobs` or `grace_period`.

    Raises:
        TuneError: If an argument is invalid, or as `raise_on_failed_trial` specifies.
    """
    if isinstance(run_or_experiment, list | tuple):
        raise TuneError(
            "run takes one experiment. To run several concurrently, use run_experiments"
        )
    keys |= {
        "name": name,
        "metric": metric,
        "mode": mode,
        "stop": stop,
        "time_budget_s": time_budget_s,
        "config": config,
        "resources_per_trial": resources_per_trial,
        "num_samples": num_samples,
        "local_dir": local_dir,
        "search_alg": search_alg,
        "scheduler": scheduler,
        "callbacks": callbacks,
        "verbose": verbose,
    }
    analyses, _ = run_concurrently([run_or_experiment], keys, resume, raise_on_failed_trial)
    return analyses[0]


def run_experiments(
    experiments: Experiment | Sequence[Experiment] | Mapping[str, Any] | None,
    scheduler: Any = None,
    verbose: int | None = None,
    *,
    resume: bool | str | None = None,
    raise_on_failed_trial: bool = True,
    concurrent: bool = True,
    **keys: Any,
) -> list[TrialView]:
    """Run several experiments and return all their trials.

    Args:
        experiments: An `Experiment`, a list of them, or a mapping of names to specs.
        scheduler: As in `run`. It overrides the scheduler of every experiment.
        verbose: As in `run`.
        resume: As in `run`.
        raise_on_failed_trial: As in `run`.
        concurrent: Whether the experiments share the resources at once, or run in sequence.
        **keys: As in `run`. They override the keys of every experiment.
    """
    from tunecli.spec.experiment import convert_to_experiment_list

    keys |= {"scheduler": scheduler, "verbose": verbose}
    experiment_list = convert_to_experiment_list(experiments)
    groups = [experiment_list]
    if not concurrent:
        groups = [[experiment] for experiment in experiment_list]
    trials: list[TrialView] = []
    for group in groups:
        analyses, interrupted = run_concurrently(group, keys, resume, raise_on_failed_trial)
        for analysis in analyses:
            trials += analysis.trials
        if interrupted:
            break
    return trials


def run_concurrently(
    trainables: Sequence[Any],
    arguments: Mapping[str, Any],
    resume: bool | str | None,
    raise_on_failure: bool,
) -> tuple[list[ExperimentAnalysis], bool]:
    """Run `trainables` in one session. Return their analyses, and whether a signal interrupted it.

    The keywords `arguments` apply to each. `resume` and `raise_on_failure` are as in `run`.
    """
    keys = dict(arguments)
    with Session(pop_session_options(keys)) as session:
        # Imported here, so that these imports overlap with the fork server's start-up.
        from tunecli.api.arguments import build_experiment, should_raise_on_failure
        from tunecli.api.resuming import build_run_request

        experiments = [build_experiment(trainable, keys) for trainable in trainables]
        names = [experiment.name for experiment in experiments]
        for name in names:
            if names.count(name) > 1:
                raise TuneError(f"two experiments are named {name!r}. Give each a different name")
        requests = [build_run_request(session, experiment, resume) for experiment in experiments]
        analyses = session.run(requests, raise_on_failure or should_raise_on_failure(keys))
        return analyses, session.interrupted
