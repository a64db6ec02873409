"""The class form of a trainable."""

import copy
import os
import time
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.plan import TrialSettings
from tunecli.store import checkpoint_payloads, checkpoints
from tunecli.trainable import context
from tunecli.trainable.results import ResultCounters, to_result_value

_LEGACY_NAMES = {
    "_setup": "setup",
    "_train": "step",
    "_save": "save_checkpoint",
    "_restore": "load_checkpoint",
    "_stop": "cleanup",
    "_log_result": "log_result",
}


class SpecReview(Struct, frozen=True):
    """Holds the parts of a spec that `Trainable.review_spec` can inspect."""

    #: A few resolved configs that together use every grid value and variant.
    configs: list[dict[Any, Any]]
    #: The paths that the search space varies, as "a/b".
    varied: list[str]
    settings: TrialSettings
    spec_dir: str


class Trainable:
    """The base class of class trainables.

    Override `setup` and `step`. For checkpoints, also override `save_checkpoint` and
    `load_checkpoint`.

    Args:
        config: The trial's config. `setup` receives a deep copy.
    """

    #: False if `load_checkpoint` gives other results in a trained instance than in a new one.
    _can_keep_process = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Only a class with `_train` is in Ray's oldest style. In any other, `_save` is a helper.
        if not hasattr(cls, "_train"):
            return
        for legacy_name, name in _LEGACY_NAMES.items():
            if legacy_name in vars(cls) and name not in vars(cls) and not _defines_step(cls):
                setattr(cls, name, vars(cls)[legacy_name])

    def __init__(self, config: dict[Any, Any] | None = None) -> None:
        self._begin_trial(config or {})
        if hasattr(type(self), "config_spec"):
            validate_declared_spec(self, "config_spec", self.config)
        self.setup(copy.deepcopy(self.config))

    def setup(self, config: dict[Any, Any]) -> None:
        """Initialise the instance. This is called once, before any checkpoint is loaded.

        Args:
            config: A copy of the trial's config.
        """

    def step(self) -> Mapping[str, Any]:
        """Train for one iteration and return its metrics."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def save_checkpoint(self, checkpoint_dir: str) -> Any:
        """Save the training state.

        Args:
            checkpoint_dir: The directory in which to write the checkpoint's files.

        Returns:
            `checkpoint_dir`, a path inside it, a dict to be pickled, or None.
        """
        raise NotImplementedError(f"{type(self).__name__} has no save_checkpoint method")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Restore the training state.

        Args:
            checkpoint: The dict or path that `save_checkpoint` returned, or the checkpoint
                directory if it returned None.
        """
        raise NotImplementedError(f"{type(self).__name__} has no load_checkpoint method")

    def reset_config(self, new_config: dict[Any, Any]) -> bool:
        """Apply a new config to this instance, under PBT or `reuse_actors`.

        Args:
            new_config: The config to continue with.

        Returns:
            True if the config was applied. After False, a new instance replaces this one.
        """
        return False

    def cleanup(self) -> None:
        """Release resources before the instance is discarded, which a pause need not cause."""

    def log_result(self, result: dict[str, Any]) -> None:
        """Receive each result, for custom logging.

        Args:
            result: The metrics from `step`, with the automatic fields.
        """

    def _export_model(self, export_formats: list[str], export_dir: str) -> dict[str, str]:
        """Export the model at the end of the trial.

        Args:
            export_formats: The spec's `export_formats`.
            export_dir: The directory in which to write the files.

        Returns:
            The path of the exported model, by format.
        """
        raise NotImplementedError(f"{type(self).__name__} has no _export_model method")

    @classmethod
    def review_spec(cls, review: SpecReview) -> list[str]:
        """Check the spec once, before any trial starts. Raise TuneError to reject it.

        Args:
            review: Sample configs and the trial settings.

        Returns:
            Notes to show to the user.
        """
        if hasattr(cls, "default_resource_request"):
            return ["default_resource_request is not called: set resources_per_trial instead"]
        return []

    def train(self) -> dict[str, Any]:
        """Call `step` once, and return its metrics with the automatic fields."""
        start_time = time.perf_counter()
        metrics = self.step()
        if not isinstance(metrics, Mapping):
            raise TuneError(
                f"{type(self).__name__}.step returned {type(metrics).__name__}, "
                "but a result must be a dict"
            )
        result = self._counters.add_automatic_fields(metrics, time.perf_counter() - start_time)
        self._last_result = result
        result["config"] = self.config
        self.log_result(result)
        return result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> str:
        """Save a checkpoint in a new directory, and return the path of that directory.

        Args:
            checkpoint_dir: The parent of the new directory. The default is `logdir`.
        """
        if checkpoint_dir is None:
            checkpoint_dir = self.logdir
        parent_directory = os.path.abspath(checkpoint_dir)
        partial_directory = checkpoints.create_partial_checkpoint(parent_directory)
        result = to_result_value(
            {key: item for key, item in self._last_result.items() if key != "config"}
        )
        payload = self.save_checkpoint(partial_directory)
        metadata = checkpoint_payloads.build_metadata(payload, partial_directory, result)
        return os.path.join(
            parent_directory, checkpoints.commit_checkpoint(partial_directory, metadata)
        )

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """Load a checkpoint and continue from its iteration.

        Args:
            checkpoint_path: A checkpoint directory, or a file in it.
        """
        directory, metadata = checkpoint_payloads.locate_checkpoint(checkpoint_path)
        self._resume_from(directory, metadata, metadata.result)

    def stop(self) -> None:
        """Call `cleanup`."""
        self.cleanup()

    def get_config(self) -> dict[Any, Any]:
        """Return the trial's config."""
        return self.config

    @property
    def context(self) -> context.TrialContext:
        """The trial's context, as `tunecli.get_context` returns it."""
        return self._trial_context

    @property
    def iteration(self) -> int:
        """The number of completed iterations."""
        return self._counters.iteration

    @property
    def training_iteration(self) -> int:
        """Ray's other name for `iteration`."""
        return self._counters.iteration

    @property
    def logdir(self) -> str:
        """The trial directory."""
        return self._trial_context.trial_dir

    @property
    def trial_id(self) -> str:
        """The id of the trial, such as "00003"."""
        return self._trial_context.trial_id

    @property
    def trial_name(self) -> str:
        """The name of the trial, such as "Agent_00003"."""
        return self._trial_context.trial_name

    def _begin_trial(self, config: dict[Any, Any]) -> None:
        self.config = config
        self._trial_context = context.current or context.TrialContext(trial_dir=os.getcwd())
        self._counters = ResultCounters(self._trial_context)
        self._last_result = {}

    def _resume_from(
        self, directory: str, metadata: checkpoints.CheckpointMetadata, result: dict[str, Any]
    ) -> None:
        self._counters.restore_from_result(result)
        self._last_result = result
        self.load_checkpoint(checkpoint_payloads.load_payload(directory, metadata))


class DurableTrainable(Trainable):
    """Makes each cluster node upload the trial's checkpoints directly to `upload_dir`."""


def _defines_step(trainable: type[Trainable]) -> bool:
    """Return whether `trainable` has a `step` that is not an alias of a legacy `_train`."""
    legacy_steps = [vars(base).get("_train") for base in trainable.__mro__]
    return overrides_method(trainable, "step") and trainable.step not in legacy_steps


def overrides_method(trainable: type[Trainable], method: str) -> bool:
    """Return whether `trainable` overrides the `Trainable` method whose name is `method`."""
    return getattr(trainable, method) is not getattr(Trainable, method)


def validate_declared_spec(owner: object, attribute: str, data: Mapping[Any, Any]) -> None:
    """Validate `data` against `attribute` (`config_spec` or `result_spec`), if `owner` has it."""
    if hasattr(owner, attribute):
        from tunecli.contracts import enforce_declared

        enforce_declared(owner, attribute, data)
