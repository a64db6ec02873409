"""`Callback` and `LoggerCallback`, with Ray's hooks."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunecli.runner.callbacks.trials import TrialInfo as Trial
    from tunecli.trainable.checkpoint import Checkpoint

#: A `Trainable` whose result has this key set to True is checkpointed there.
SHOULD_CHECKPOINT = "should_checkpoint"


class Callback:
    """Receives the events of a run in order, shortly after they are written to the journal.

    Override the hooks that you need. They run one at a time on a background thread, cannot control
    trials, and are called with keyword arguments. An exception is shown once; the run continues.

    Hook arguments:
        iteration: The number of completed steps. A step is one batch of events.
        trials: The trials created so far.
        trial: The trial that the event is about, in its state at that event.
        info: Any further keyword arguments.
    """

    def setup(self, **info: Any) -> None:
        """Prepare for a run or a resume, before any other hook.

        Args:
            info: Has `stop`, `num_samples` and `total_num_samples`.
        """

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Handle the start of a batch of events."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Handle the end of a batch of events."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a start of `trial`, also after a pause, a failure or an interruption."""

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle the restore of `trial` from a checkpoint. Later results are reported again."""

    def on_trial_result(
        self,
        iteration: int,
        trials: list[Trial],
        trial: Trial,
        result: dict[str, Any],
        **info: Any,
    ) -> None:
        """Handle `result`, which `trial` reported. Nested values also have `a/b` keys."""

    def on_checkpoint(
        self,
        iteration: int,
        trials: list[Trial],
        trial: Trial,
        checkpoint: Checkpoint,
        **info: Any,
    ) -> None:
        """Handle `checkpoint`, which `trial` saved. Retention may have deleted it since."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Handle a new checkpoint of `trial`, after `on_checkpoint`."""

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle the successful end of `trial`."""

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a failure of `trial` that will be retried."""

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Handle a failure of `trial` that will not be retried."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Handle the end or interruption of the run, with all its `trials`."""

    def get_state(self) -> dict[str, Any] | None:
        """Return the picklable state that `set_state` receives on a resume, or None."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `get_state` returned. On a resume, this follows `setup`."""


class LoggerCallback(Callback):
    """A `Callback` with simpler `log_trial_*` hooks, each about a single trial."""

    def log_trial_start(self, trial: Trial) -> None:
        """Log a start of `trial`, also after a pause, a failure or an interruption."""

    def log_trial_restore(self, trial: Trial) -> None:
        """Log the restore of `trial` from a checkpoint."""

    def log_trial_save(self, trial: Trial) -> None:
        """Log a new checkpoint of `trial`."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """Log the `result` of `trial`. `iteration` counts batches of events, not results."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """Log the end of `trial`. `failed` is true if its last attempt failed."""

    def on_trial_start(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: Any, trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)
