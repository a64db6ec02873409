"""Loading a trainable, and checking before any trial that it supports the spec's settings."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from tunecli import registry
from tunecli.model.errors import TuneError, import_extra
from tunecli.model.plan import Script, TrainableCapabilities, TrialSettings
from tunecli.model.serialization import describe_object, get_callable_name
from tunecli.trainable.base import DurableTrainable, SpecReview, Trainable, overrides_method
from tunecli.trainable.parameters import bind_parameters
from tunecli.worker.checkpoint_detection import can_function_checkpoint
from tunecli.worker.optuna_detection import is_optuna_objective
from tunecli.worker.protocol import Inspection, Job, Probe, TrainableSource, WorkerConfig

#: `inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR`. That module is slow to import.
_ASYNC_CODE_FLAGS = 0x80 | 0x200
#: The unpickler that has loaded the shared data. A process serves one source. It is never
#: released: that would write to every object in its memo, and so copy the data in each fork.
_shared_data_unpicklers: list[pickle.Unpickler] = []


def preload_shared_data(source: TrainableSource) -> None:
    """Load the shared data of `source` now, unless it needs a library that is not preloaded."""
    libraries = source.shared_data_libraries
    if libraries is not None and libraries <= sys.modules.keys():
        _open_trainable_pickle(source)


def _open_trainable_pickle(source: TrainableSource) -> pickle.Unpickler:
    """Return an unpickler whose next value is the trainable with what it needs."""
    if _shared_data_unpicklers:
        return _shared_data_unpicklers[0]
    unpickler = pickle.Unpickler(io.BytesIO(source.pickled or b""), buffers=source.buffers)
    if source.shared_data_libraries is not None:
        unpickler.load()
        _shared_data_unpicklers.append(unpickler)
    return unpickler


def load_trainable(source: TrainableSource, spec_dir: str) -> Callable[..., Any]:
    """Return the function or class of `source`. A reference is resolved from `spec_dir`.

    Raises:
        TuneError: It is neither a function nor a `Trainable` subclass.
    """
    assert not isinstance(source.run, Script)
    trainable = None
    keywords = {}
    if source.argv:
        sys.argv = list(source.argv)
    if source.pickled:
        trainable, environments, keywords = _open_trainable_pickle(source).load()
        registry.environments.update(environments)
    if source.run:
        trainable = registry.load_reference(source.run, spec_dir)
    is_other_class = isinstance(trainable, type) and not is_trainable_class(trainable)
    if not callable(trainable) or is_other_class:
        raise TuneError(
            f"{describe_object(trainable)} is neither a function nor a subclass of "
            "tunecli.Trainable"
        )
    if keywords:
        trainable = bind_parameters(trainable, keywords)
    loaded: Callable[..., Any] = trainable
    return loaded


def check_extras_installed(source: TrainableSource) -> None:
    """Raise TuneError if `source` is a built-in RL algorithm and the `rl` extra is missing."""
    if source.run in registry.BUILT_INS.values():
        algorithm = str(source.run).rpartition(":")[2]
        extra = "rl" if algorithm in registry.SB3_ALGORITHMS else "rllib"
        import_extra("stable_baselines3", extra, f"'run: {algorithm}'")


def is_trainable_class(trainable: object) -> bool:
    """Return whether `trainable` is a subclass of `Trainable`."""
    return isinstance(trainable, type) and issubclass(trainable, Trainable)


def inspect_trainable(trainable: Any, probe: Probe, config: WorkerConfig) -> Inspection:
    """Return the capabilities of `trainable`, or raise TuneError if it cannot run the spec.

    Args:
        trainable: A function or a `Trainable` subclass.
        probe: Holds the trial settings to check.
        config: The configuration of this worker.
    """
    if getattr(trainable, "_resources", None) is not None:
        raise TuneError(
            "with_resources applies only to the trainable that is passed to tunecli.run or Tuner. "
            "Remove it here, and set 'resources_per_trial'"
        )
    review: SpecReview = pickle.loads(probe.review)
    if is_trainable_class(trainable):
        return _inspect_class(trainable, review, config.job)
    return _inspect_function(trainable, review.settings, config)


def _inspect_function(function: Any, settings: TrialSettings, config: WorkerConfig) -> Inspection:
    name = get_callable_name(function)
    code_flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    if code_flags & _ASYNC_CODE_FLAGS:
        raise TuneError(f"{name} is async. Wrap it: def train(config): asyncio.run(...)")
    can_checkpoint = can_function_checkpoint(function, config)
    checkpoint_key = _find_class_checkpoint_key(settings)
    if checkpoint_key:
        raise TuneError(
            f"{checkpoint_key!r} is for Trainable classes. A function saves its checkpoints "
            f"with report(metrics, checkpoint=...). Remove {checkpoint_key!r}"
        )
    if settings.export_formats:
        raise TuneError("'export_formats' needs a Trainable class with _export_model")
    if settings.restore and not can_checkpoint:
        raise TuneError(f"'restore' is set, but {name} never calls get_checkpoint()")
    return Inspection(
        TrainableCapabilities(
            "function", can_checkpoint, is_optuna_objective=is_optuna_objective(function)
        )
    )


def _inspect_class(class_: type[Trainable], review: SpecReview, job: Job) -> Inspection:
    name = get_callable_name(class_)
    settings = review.settings
    if issubclass(class_, DurableTrainable) and (job.sync_to_driver or not job.upload_dir):
        raise TuneError(
            f"{name}, a DurableTrainable, needs 'upload_dir' and 'sync_to_driver: false'"
        )
    if overrides_method(class_, "train") and not overrides_method(class_, "step"):
        raise TuneError(
            f"{name} overrides train, which tunecli calls to count iterations. "
            "Override step instead: it trains for one iteration and returns the metrics"
        )
    required_methods = {"step": "every Trainable"}
    checkpoint_key = _find_class_checkpoint_key(settings)
    if checkpoint_key:
        required_methods["save_checkpoint"] = repr(checkpoint_key)
    if settings.restore:
        required_methods["load_checkpoint"] = "'restore'"
    if settings.export_formats:
        required_methods["_export_model"] = "'export_formats'"
    for method, required_by in required_methods.items():
        if not overrides_method(class_, method):
            raise TuneError(f"{name} has no {method} method, which {required_by} needs")
    if hasattr(class_, "review_rl_spec"):
        outcome = class_.review_rl_spec(review)
        capabilities = TrainableCapabilities("class", True, rl_backend=outcome.backend)
        return Inspection(capabilities, tuple(outcome.notes))
    capabilities = TrainableCapabilities("class", overrides_method(class_, "save_checkpoint"))
    return Inspection(capabilities, tuple(class_.review_spec(review)))


def _find_class_checkpoint_key(settings: TrialSettings) -> str | None:
    """Return the first spec key in `settings` that makes the runner request checkpoints."""
    for key in ("checkpoint_freq", "checkpoint_at_end"):
        if getattr(settings, key):
            return key
    return None
