"""The internal names in pickles of tunecli 0.1.0, and what they are called now.

A run from the Python API pickles its scheduler, searcher, stopper, callbacks and trainable. Those
pickles hold module paths, class names and private attributes, so renaming one needs an entry here.
"""

#: The current `module:name` of each function or class that a pickle can refer to.
_MOVED_DEFINITIONS = {
    "tunecli.api.wrappers:resources_key": "tunecli.api.wrappers:build_resources_per_trial",
    "tunecli.registry.names:register_env": "tunecli.registry:register_env",
    "tunecli.registry.names:register_trainable": "tunecli.registry:register_trainable",
    "tunecli.spec.pinning:_Reaches": "tunecli.spec.pinning:_ThresholdStopFunction",
}

#: By a class's current name, the current name of each attribute that was renamed.
_RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    "ExperimentPlateauStopper": {"_best": "_best_values", "_streak": "_plateau_length"},
    "MaximumIterationStopper": {"_results": "_result_counts"},
    "TimeoutStopper": {"_started": "_start_time"},
    "TrialPlateauStopper": {"_results": "_result_counts"},
    "AdaptiveSearch": {"blind_start": "startup_samples"},
    "AutoSearch": {"_time_attr": "_user_time_attr"},
    "Explorer": {"_resample": "_resample_probability", "_custom": "_custom_explore_fn"},
    "GeneticSearch": {
        "_generations": "_max_generation",
        "_first_size": "_population_size",
        "_decay": "_population_decay",
        "_keep": "_keep_top_ratio",
        "_selection": "_selection_bound",
        "_crossover": "_crossover_bound",
    },
    "GPSearch": {"opening_size": "n_startup_trials"},
    "OptunaSearch": {"_given_sampler": "_user_sampler", "_options": "_sampler_options"},
    "QMCSearch": {"_type": "_qmc_type"},
    "RandomSearch": {
        "_presets": "_points_to_evaluate",
        "_created": "_created_keys",
        "_upcoming": "_point_iterator",
    },
    "RankingScheduler": {"_fewest_trials": "_min_trial_count"},
}


def get_current_name(module: str, name: str) -> tuple[str, str]:
    """Return the current module and qualified name of what a pickle calls `module` and `name`."""
    outer_name, dot, inner_name = name.partition(".")
    current = _MOVED_DEFINITIONS.get(f"{module}:{outer_name}")
    if current is None:
        return module, name
    current_module, _, current_name = current.partition(":")
    return current_module, current_name + dot + inner_name


def rename_attributes(instance: object) -> None:
    """Give the attributes of the unpickled `instance` their current names."""
    for class_ in type(instance).__mro__:
        if not class_.__module__.startswith("tunecli."):
            continue
        for old_name, new_name in _RENAMED_ATTRIBUTES.get(class_.__name__, {}).items():
            attributes = vars(instance)
            if old_name in attributes:
                attributes[new_name] = attributes.pop(old_name)
