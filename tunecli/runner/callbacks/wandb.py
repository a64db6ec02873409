"""Logs each trial as a W&B run. Its id derives from the trial, so a resume continues the run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.seeds import derive
from tunecli.model.serialization import to_json_value
from tunecli.model.trial import Status, Trial
from tunecli.runner.callbacks.consumer import EventConsumer
from tunecli.runner.callbacks.tracker import StepSequence, Tracker, get_scalars
from tunecli.runner.observer import RunContext

#: Has a line with a trial's index and a journal offset each time that a W&B run is finished.
_PROGRESS_FILE = ".callbacks/wandb_offsets"
_EXIT_EVENTS = (events.Finished, events.Failed, events.Paused, events.Requeued)


class WandbLoggerCallback(Tracker):
    """Logs each trial's config and results as one W&B run.

    Args:
        project: The W&B project. Default: `WANDB_PROJECT`, else the experiment's name.
        group: The group of the runs. Default: the experiment's name.
        entity: The user or team. Default: W&B's configuration.
        tags: Tags for every run.
        mode: "online" or "offline". Default: `WANDB_MODE`, else online.
        excludes: Result keys that are not logged.
        api_key: Must be None, since options are stored. Set `WANDB_API_KEY`.

    Raises:
        TuneError: If `api_key` is set or `mode` is invalid.
    """

    name = "wandb"

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        *,
        entity: str | None = None,
        tags: Sequence[str] | None = None,
        mode: str | None = None,
        excludes: Sequence[str] | None = None,
        api_key: None = None,
    ) -> None:
        if api_key is not None:
            raise TuneError(
                "api_key is not supported, since it would be stored with the results. "
                "Set WANDB_API_KEY, or run 'wandb login'"
            )
        if mode not in (None, "online", "offline"):
            raise TuneError(f"mode must be 'online' or 'offline', not {mode!r}")
        self.project = project
        self.group = group
        self.entity = entity
        self.tags = _to_strings(tags)
        self.mode = mode
        self.excludes = _to_strings(excludes)

    def create_consumer(self, run: RunContext) -> EventConsumer:
        return _WandbConsumer(run, self)

    def is_transient_error(self, error: Exception) -> bool:
        return isinstance(error, OSError) or type(error).__name__ == "CommError"


class _WandbConsumer(EventConsumer):
    def __init__(self, run: RunContext, options: WandbLoggerCallback) -> None:
        super().__init__(run)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_module("wandb")
        mode = options.mode or self._wandb.setup().settings.mode
        # `init` would prompt for a key, on this thread and under the status table.
        if mode == "online" and not self._wandb.login(prompt=False, verify=False):
            raise TuneError("W&B has no credentials. Set WANDB_API_KEY, or run 'wandb login'")
        self._options = options
        self._steps = StepSequence()
        #: By trial index, as are the creation times and the offsets.
        self._open_runs: dict[int, Any] = {}
        self._creation_times: dict[int, float] = {}
        #: W&B has every event of the trial up to this journal offset.
        self._delivered_offsets: dict[int, int] = {}
        self._offset = 0
        self._progress_path = os.path.join(run.writer.path, _PROGRESS_FILE)
        with suppress(FileNotFoundError), open(self._progress_path) as file:
            for line in file:
                with suppress(ValueError):  # A kill has truncated the line.
                    index, offset = map(int, line.split())
                    self._delivered_offsets[index] = offset

    def handle_event(self, event: events.Event, offset: int) -> None:
        self._offset = offset
        if not isinstance(event, events.TrialEvent):
            return
        trial = self.state.trials[event.trial]
        is_new = offset > self._delivered_offsets.get(trial.index, 0)
        if isinstance(event, events.Created):
            self._creation_times[trial.index] = event.time
        elif isinstance(event, events.Reported):
            step = self._steps.assign_step(trial)
            if is_new:
                self._log_result(trial, step)
        elif isinstance(event, _EXIT_EVENTS) and is_new:
            if trial.status is Status.ERROR:
                self._open_run(trial)  # A trial that failed before any result is shown too.
            self._finish_run(trial)

    def flush(self) -> None:
        pass  # W&B's own process sends what has been logged.

    def close(self) -> None:
        for index in list(self._open_runs):
            self._finish_run(self.state.trials[index])

    def _log_result(self, trial: Trial, step: int) -> None:
        wandb_run = self._open_run(trial)
        if step < wandb_run.step:  # A restored trial repeats it, and W&B cannot replace a step.
            return
        scalars = get_scalars(trial.last_result)
        for key in self._options.excludes:
            scalars.pop(key, None)
        wandb_run.log(scalars, step=step, commit=True)

    def _open_run(self, trial: Trial) -> Any:
        if trial.index in self._open_runs:
            return self._open_runs[trial.index]
        options = self._options
        name = self.run.plan.name
        settings = self._wandb.Settings(
            console="off",
            silent=True,
            # These would describe the runner and not the trial.
            x_disable_stats=True,
            x_disable_meta=True,
            disable_git=True,
        )
        run_id = derive(trial.seed, trial.index, repr(self._creation_times[trial.index]))
        self._open_runs[trial.index] = self._wandb.init(
            id=f"{run_id:016x}",
            resume="allow",
            reinit="create_new",
            name=trial.name,
            project=options.project or os.environ.get("WANDB_PROJECT") or name.replace("/", "_"),
            group=options.group or name,
            entity=options.entity,
            tags=options.tags or None,
            mode=options.mode,
            config=to_json_value(trial.config),
            allow_val_change=True,
            dir=self.run.writer.path,
            settings=settings,
        )
        return self._open_runs[trial.index]

    def _finish_run(self, trial: Trial) -> None:
        wandb_run = self._open_runs.pop(trial.index, None)
        if wandb_run is None:
            return
        wandb_run.config.update(to_json_value(trial.config), allow_val_change=True)
        wandb_run.finish(exit_code=int(trial.status is Status.ERROR))
        os.makedirs(os.path.dirname(self._progress_path), exist_ok=True)
        with open(self._progress_path, "a") as file:
            file.write(f"\n{trial.index} {self._offset}")


def _to_strings(values: str | Sequence[str] | None) -> list[str]:
    if isinstance(values, str):
        return [values]
    return [str(value) for value in values or ()]
