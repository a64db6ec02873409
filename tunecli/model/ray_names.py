"""What replaces the names of Ray Tune that tunecli does not have."""

_SEARCHER_HINT = "use search_alg='tpe', 'gp' or 'auto'"
_RESOURCES_HINT = "pass a mapping such as {'cpu': 2, 'gpu': 1} to with_resources"
_LOGGER_HINT = "every trial has result.json and progress.csv without a callback"
_REPLACEMENTS = {
    "track": "call tunecli.report(**metrics) instead of track.log",
    "function": "pass the function itself",
    "is_session_enabled": "report also works outside a trial",
    "get_trial_resources": "call get_context().get_trial_resources()",
    "make_checkpoint_dir": "use 'with tunecli.checkpoint_dir(step) as directory'",
    "save_checkpoint": "use 'with tunecli.checkpoint_dir(step) as directory'",
    "setup_wandb": "pass callbacks=['wandb'], or call wandb.init yourself",
    "Analysis": "use ExperimentAnalysis",
    "ProgressReporter": "set verbose, or write a Callback",
    "SyncConfig": "give upload_dir, or a URL as storage_path",
    "ResumeConfig": "pass resume=True, 'AUTO' or 'AUTO+ERRORED'",
    "PlacementGroupFactory": _RESOURCES_HINT,
    "ScalingConfig": _RESOURCES_HINT,
    "CSVLoggerCallback": _LOGGER_HINT,
    "JsonLoggerCallback": _LOGGER_HINT,
    "create_scheduler": "pass the name, or {'type': name, ...}, as scheduler",
    "create_searcher": "pass the name, or {'type': name, ...}, as search_alg",
    "Repeater": (
        "pass the searcher itself, and repeats=N to run or Tuner. num_samples then counts configs"
    ),
    "TuneBOHB": "use search_alg='auto'",
    **dict.fromkeys(
        ("AxSearch", "BayesOptSearch", "HEBOSearch", "HyperOptSearch", "NevergradSearch"),
        _SEARCHER_HINT,
    ),
}


def make_missing_name_error(module: str, name: str) -> Exception:
    """Return the error for the missing attribute `name` of `module`.

    For a name of Ray's it is an ImportError, since `from module import name` would replace an
    AttributeError, and with it the hint.
    """
    if name in _REPLACEMENTS:
        return ImportError(f"{module} does not have Ray's {name}: {_REPLACEMENTS[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
