"""An experiment runner. Public names are imported on first use, so a trial starts quickly.

`__init__.pyi` declares the same names for editors and type checkers.
"""

from importlib import import_module as _import_module

__version__ = "0.1.0"

_SUBPACKAGES = ["contracts", "schedulers", "searchers"]
_NAMES_BY_MODULE = {
    "tunecli.analysis.experiment_analysis": ["ExperimentAnalysis"],
    "tunecli.analysis.result_grid": ["Result", "ResultGrid"],
    "tunecli.api.configs": ["CheckpointConfig", "FailureConfig", "RunConfig", "TuneConfig"],
    "tunecli.api.reporters": ["CLIReporter", "JupyterNotebookReporter"],
    "tunecli.api.control": [
        "add_config",
        "clean_checkpoints",
        "find_differences",
        "list_experiments",
        "rerun_trial",
        "stop_experiment",
        "update_experiment",
    ],
    "tunecli.api.running": ["run", "run_experiments"],
    "tunecli.api.serialization": ["diagnose_serialization"],
    "tunecli.api.stoppers": [
        "CombinedStopper",
        "ExperimentPlateauStopper",
        "MaximumIterationStopper",
        "Stopper",
        "TimeoutStopper",
        "TrialPlateauStopper",
    ],
    "tunecli.api.tuner": ["Tuner"],
    "tunecli.api.wrappers": ["with_parameters", "with_resources"],
    "tunecli.model.errors": ["TuneError"],
    "tunecli.registry": ["register_env", "register_trainable"],
    "tunecli.runner.callbacks.base": ["SHOULD_CHECKPOINT", "Callback", "LoggerCallback"],
    "tunecli.runner.callbacks.mlflow": ["MLflowLoggerCallback", "setup_mlflow"],
    "tunecli.runner.callbacks.tensorboard": ["TBXLoggerCallback"],
    "tunecli.runner.callbacks.wandb": ["WandbLoggerCallback"],
    "tunecli.spec.conversion": ["load_sweep"],
    "tunecli.spec.domains": [
        "choice",
        "grid_search",
        "lograndint",
        "loguniform",
        "qlograndint",
        "qloguniform",
        "qrandint",
        "qrandn",
        "quniform",
        "randint",
        "randn",
        "sample_from",
        "uniform",
    ],
    "tunecli.spec.experiment": ["Experiment", "convert_to_experiment_list"],
    "tunecli.trainable.base": ["DurableTrainable", "Trainable"],
    "tunecli.trainable.calls": [
        "checkpoint_dir",
        "get_checkpoint",
        "get_context",
        "get_trial_dir",
        "get_trial_id",
        "get_trial_name",
        "report",
    ],
    "tunecli.trainable.checkpoint": ["Checkpoint"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = [*_SUBPACKAGES, *_MODULE_BY_NAME]


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return _import_module(f"tunecli.{name}")
    if name not in _MODULE_BY_NAME:
        raise _import_module("tunecli.model.ray_names").make_missing_name_error(__name__, name)
    value = getattr(_import_module(_MODULE_BY_NAME[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
