"""`Tuner`, the class-style entry point of the Python API."""

# As strings, annotations that name late imports do not break `inspect.signature`.
from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from tunecli.api.running import run_concurrently
from tunecli.api.session import Session, pop_session_options
from tunecli.model.errors import TuneError

if TYPE_CHECKING:
    from tunecli.analysis.experiment_analysis import ExperimentAnalysis
    from tunecli.analysis.result_grid import ResultGrid
    from tunecli.api.configs import RunConfig, TuneConfig


class Tuner:
    """Holds the settings of one experiment, which `fit` runs.

    Args:
        trainable: A function, a `Trainable` class, or a name that a spec's `run` accepts.
        param_space: The search space.
        tune_config: How the search runs.
        run_config: Where results are stored, when trials stop, and what is reported.
        **keys: Any other key of a spec, or `cpus`, `gpus`, `custom_resources`, `jobs`,
            `ray_address`, `slurm`, `slurm_jobs` or `grace_period`.
    """

    def __init__(
        self,
        trainable: Callable[..., Any] | str | None = None,
        *,
        param_space: Mapping[Any, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
        **keys: Any,
    ) -> None:
        self._trainable = trainable
        self._keys: dict[str, Any] = {}
        if param_space is not None:
            self._keys["param_space"] = param_space
        self._add_config("tune_config", "TuneConfig", tune_config)
        self._add_config("run_config", "RunConfig", run_config)
        self._add_keys(keys)
        self._restored_run: _RestoredRun | None = None
        self._analysis: ExperimentAnalysis | None = None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Callable[..., Any] | str | None = None,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Mapping[Any, Any] | None = None,
        **keys: Any,
    ) -> Self:
        """Return a tuner whose `fit` resumes an earlier run.

        Args:
            path: The experiment directory, or the URL of an uploaded one.
            trainable: Replaces the stored trainable of the same name.
            resume_unfinished: False is accepted only if the run has finished.
            resume_errored: Whether failed trials are retried from their checkpoints.
            restart_errored: Like `resume_errored`, but accepted only if no failed trial has a
                checkpoint.
            param_space: A search space that extends the stored one.
            **keys: As in the constructor. Spec keys extend the run, as `--set` does.

        Raises:
            TuneError: If there is no experiment at `path`.
        """
        from tunecli.analysis.loader import resolve_location, warn_if_superseded

        if not cls.can_restore(path, keys.get("storage_filesystem")):
            raise TuneError(f"there is no tunecli experiment in {os.fspath(path)}")
        warn_if_superseded(resolve_location(path))
        tuner = cls(trainable, param_space=param_space, **keys)
        tuner._restored_run = _RestoredRun(
            resolve_location(path), resume_unfinished, resume_errored, restart_errored
        )
        return tuner

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: None = None) -> bool:
        """Return whether there is an experiment that `restore` can open.

        Args:
            path: A directory or a URL.
            storage_filesystem: Not supported: must be None.
        """
        from tunecli.analysis.loader import resolve_location
        from tunecli.api.arguments import reject_unsupported
        from tunecli.store.manifest import is_experiment

        reject_unsupported({"storage_filesystem": storage_filesystem})
        location = resolve_location(path)
        if "://" not in location:
            return is_experiment(location)
        from tunecli.store.remote.filesystem import RemoteDirectory
        from tunecli.store.remote.layout import fetch_manifest

        return fetch_manifest(RemoteDirectory(location)) is not None

    def fit(self) -> ResultGrid:
        """Run the experiment and return its results. Failed trials are listed in `errors`."""
        if self._restored_run:
            self._analysis = self._restored_run.resume_run(self._trainable, dict(self._keys))
        else:
            analyses, _ = run_concurrently(
                [self._trainable], self._keys, resume=None, raise_on_failure=False
            )
            self._analysis = analyses[0]
        return self.get_results()

    def get_results(self) -> ResultGrid:
        """Return the results of `fit` or, after `restore` alone, those that are stored."""
        from tunecli.analysis.experiment_analysis import ExperimentAnalysis
        from tunecli.analysis.result_grid import ResultGrid
        from tunecli.store.pickles import PickleStore

        if self._analysis:
            return ResultGrid(self._analysis)
        if not self._restored_run:
            raise TuneError("there are no results yet: call fit() first")
        path = self._restored_run.path
        load_object = None if "://" in path else PickleStore(path).load_object
        return ResultGrid(ExperimentAnalysis(path, fetch=load_object))

    def _add_config(self, name: str, class_name: str, config: Mapping[str, Any] | None) -> None:
        if not isinstance(config, Mapping | None):
            raise TuneError(f"{name} must be a tunecli.{class_name}, not a {type(config)}")
        self._add_keys(config or {})

    def _add_keys(self, keys: Mapping[str, Any]) -> None:
        duplicate_names = self._keys.keys() & keys.keys()
        if duplicate_names:
            raise TuneError(f"Tuner was given {', '.join(sorted(duplicate_names))} twice")
        self._keys |= keys


class _RestoredRun:
    """The arguments of `Tuner.restore` that are not spec keys."""

    def __init__(
        self, path: str, resume_unfinished: bool, resume_errored: bool, restart_errored: bool
    ) -> None:
        self.path = path
        self._resume_unfinished = resume_unfinished
        self._resume_errored = resume_errored
        self._restart_errored = restart_errored

    def resume_run(self, trainable: Any, keys: dict[str, Any]) -> ExperimentAnalysis:
        """Resume the run, extended by `keys`. `trainable`, if given, replaces the stored one."""
        with Session(pop_session_options(keys)) as session:
            # Imported here, so that these imports overlap with the fork server's start-up.
            from msgspec.structs import replace

            from tunecli.api.arguments import build_experiment, should_raise_on_failure
            from tunecli.api.resuming import check_retry_options, convert_to_spec_keys
            from tunecli.api.wrappers import get_trainable_keys
            from tunecli.runner.resume_requests import build_resume_request
            from tunecli.spec.changes import check_extension

            local_dir = keys.pop("local_dir", None)
            if local_dir and "://" not in self.path:
                raise TuneError(
                    f"local_dir={local_dir!r} applies only to a URL. A directory is resumed where "
                    "it is"
                )
            if trainable is not None:
                keys = keys | get_trainable_keys(trainable)
            build_request = partial(
                build_resume_request,
                self.path,
                retry_errored=self._resume_errored or self._restart_errored,
                local_dir=local_dir,
                get_given_keys=partial(convert_to_spec_keys, keys),
            )
            request = session.open_request(build_request)
            check_retry_options(
                request,
                "restart_errored=True" if self._restart_errored else None,
                None if self._resume_unfinished else "resume_unfinished=False",
            )
            experiment = build_experiment(request.experiment, keys, has_started=True)
            changed_keys = check_extension(request.experiment, experiment)
            changed_keys += [key for key in request.changed_keys if key not in changed_keys]
            request = replace(request, experiment=experiment, changed_keys=changed_keys)
            (analysis,) = session.run([request], should_raise_on_failure(keys))
            return analysis
