"""Translating a W&B sweep file to a spec."""

import os
import re
from typing import Any

from tunecli.spec.diagnostics import Diagnostics, format_for_message, suggest_name
from tunecli.spec.schema import get_key_schemas
from tunecli.spec.wandb_parameters import ParameterTranslator

_METHODS = ("grid", "random", "bayes")
_MODES = {"minimize": "min", "maximize": "max"}
_TRANSLATED_KEYS = {
    *("method", "parameters", "program", "command", "metric", "run_cap", "early_terminate"),
}
#: These only label the sweep on W&B's server, or say where it is controlled.
_LABEL_KEYS = {"name", "description", "project", "entity", "apiVersion", "kind", "controller"}
#: Sweep files use these spec keys with another meaning, or tunecli derives them.
_FOREIGN_KEYS = {"config", "mode", "scheduler", "run", "env"}
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_DEFAULT_PROGRAM = "train.py"
_MACRO_OR_BRACE = re.compile(r"\$\{([^{}]*)\}|[{}]")
_PLACEHOLDER_BY_MACRO = {
    "args": "{wandb_args}",
    "args_no_boolean_flags": "{wandb_args_no_boolean_flags}",
    "args_no_hyphens": "{wandb_args_no_hyphens}",
    "args_no_equals": "{wandb_args_no_equals}",
    "args_append_hydra": "{wandb_args_append_hydra}",
    "args_override_hydra": "{wandb_args_override_hydra}",
    "args_json": "{wandb_args_json}",
    "args_json_file": "{config_file}",
    "env": "/usr/bin/env",
    "interpreter": "python",
}
#: With `min_iter`, W&B's bands have no upper limit, but `asha` needs one.
_MAX_BAND = 1_000_000
#: For each spec key, the sweep file's key at which its errors are reported.
_ORIGINS = {
    "config": ("parameters",),
    "search_alg": ("method",),
    "scheduler": ("early_terminate",),
    "max_trials": ("run_cap",),
    "num_samples": ("run_cap",),
    "metric_target": ("metric", "target"),
}


def is_sweep(root: Any) -> bool:
    """Return whether `root`, the content of a file, is a W&B sweep and not a spec."""
    if not isinstance(root, dict):
        return False
    has_sweep_key = "parameters" in root or "program" in root
    return has_sweep_key and any(isinstance(root.get(key), str) for key in ("method", "program"))


def translate_sweep(
    sweep: dict[Any, Any], base_dir: str, diagnostics: Diagnostics
) -> dict[str, Any]:
    """Return the spec that is equivalent to `sweep`, a file in the directory `base_dir`.

    Notes and the origin of each key are added to `diagnostics`.

    Raises:
        SpecError: With all errors in `sweep`.
    """
    sweep = {key: value for key, value in sweep.items() if value is not None}
    method = str(sweep.get("method")).lower()
    if method not in _METHODS:
        message = f"method must be grid, random or bayes, not {sweep.get('method')!r}"
        diagnostics.add_error(("method",), message)
        diagnostics.raise_errors()
    spec = _translate_command(sweep, base_dir, diagnostics)
    spec["metrics_from"] = "wandb"
    spec |= _translate_metric(sweep.get("metric", {}), diagnostics)
    for key, needs_metric in (("method", method == "bayes"), ("early_terminate", True)):
        if needs_metric and key in sweep and "metric" not in spec:
            diagnostics.add_error((key,), f"this {key} needs metric.name")
    if method == "bayes":
        spec["search_alg"] = "gp"
    if "run_cap" in sweep:
        spec["max_trials" if method == "grid" else "num_samples"] = sweep["run_cap"]
    elif method != "grid":
        spec["num_samples"] = -1
        message = "without run_cap, the sweep runs until Ctrl-C, or up to --set num_samples=N"
        diagnostics.add_note(("method",), message)
    if "early_terminate" in sweep:
        spec["scheduler"] = _translate_early_terminate(sweep["early_terminate"], diagnostics)
    translator = ParameterTranslator(method, diagnostics)
    spec["config"] = translator.translate_group(sweep.get("parameters", {}), ("parameters",))
    diagnostics.raise_errors()
    for key in sweep:
        if key not in _TRANSLATED_KEYS and key not in _LABEL_KEYS:
            diagnostics.add_note((key,), _describe_ignored_key(key))
    for key, origin in _ORIGINS.items():
        diagnostics.record_origin((key,), origin)
    return spec


def _describe_ignored_key(key: Any) -> str:
    message = f"{format_for_message(key)} is ignored in a sweep file."
    if key in get_key_schemas() and key not in _FOREIGN_KEYS:
        return f"{message} To apply it, pass --set {key}=..."
    return message + suggest_name(key, _TRANSLATED_KEYS).replace("\n", " ")


def _translate_command(
    sweep: dict[Any, Any], base_dir: str, diagnostics: Diagnostics
) -> dict[str, Any]:
    """Return the spec keys `command` and, if necessary, `working_dir` and `env_vars`."""
    words = sweep.get("command", _DEFAULT_COMMAND)
    if not isinstance(words, list) or any(isinstance(word, dict | list) for word in words):
        diagnostics.add_error(("command",), "command must be a list with one item per argument")
        return {}
    words = [str(word) for word in words]
    if "program" not in sweep and any("${program}" in word for word in words):
        diagnostics.add_note(("method",), f"there is no program, so {_DEFAULT_PROGRAM} is run")
    program = str(sweep.get("program", _DEFAULT_PROGRAM)).replace("\\", "/")
    # Without `env`, tunecli recognises `python`, and forks the script with its libraries loaded.
    if len(words) > 1 and words[0] == "${env}" and not re.match(r"-|\w+=", words[1]):
        del words[0]
    env_vars = {}

    def replace_match(match: re.Match[str]) -> str:
        macro = match[1]
        if macro is None:
            return match[0] * 2
        if macro == "program":
            return program.replace("{", "{{").replace("}", "}}")
        if macro.startswith("envvar:"):
            name = macro.removeprefix("envvar:")
            env_vars[name] = f"${{{name}}}"  # Keeps the value out of the experiment's files.
            return f"{{{macro}}}"
        return _PLACEHOLDER_BY_MACRO.get(macro, match[0])

    spec: dict[str, Any] = {"command": [_MACRO_OR_BRACE.sub(replace_match, word) for word in words]}
    if env_vars:
        spec["env_vars"] = env_vars
    # `wandb agent` runs in the current directory, which is often above the sweep file's.
    scripts = [program, *(word for word in words if word.endswith((".py", ".sh")))]
    is_runnable_here = any(map(os.path.isfile, scripts))
    if "-m" in words:
        package = [*words[words.index("-m") + 1 :], ""][0].partition(".")[0]
        is_runnable_here |= os.path.isdir(package) or os.path.isfile(f"{package}.py")
    working_directory = os.path.relpath(os.curdir, base_dir or os.curdir)
    if is_runnable_here and working_directory != os.curdir:
        spec["working_dir"] = os.getcwd()
    return spec


def _translate_metric(metric: Any, diagnostics: Diagnostics) -> dict[str, Any]:
    if not metric:
        return {}
    if not isinstance(metric, dict) or not metric.get("name"):
        diagnostics.add_error(("metric",), "metric must be a mapping with name and goal")
        return {}
    goal = str(metric.get("goal") or "minimize").lower()
    mode = _MODES.get(goal)
    if mode is None:
        mode = "max" if goal.startswith("max") else "min"
        message = f"goal {goal!r} is neither minimize nor maximize. It is read as mode {mode}"
        diagnostics.add_note(("metric", "goal"), message)
    spec = {"metric": str(metric["name"]), "mode": mode}
    if metric.get("target") is not None:
        spec["metric_target"] = metric["target"]
    for key in metric:
        if key not in ("name", "goal", "target"):
            diagnostics.add_note(("metric", key), f"metric.{key} is ignored")
    return spec


def _translate_early_terminate(options: Any, diagnostics: Diagnostics) -> dict[str, Any]:
    """Return the `asha` scheduler whose rungs are the bands of `options`."""
    path = ("early_terminate",)
    if not isinstance(options, dict) or options.get("type") != "hyperband":
        diagnostics.add_error(path, "early_terminate needs type: hyperband")
        return {}
    numbers = {"eta": 3}
    for key, value in options.items():
        minimum = 2 if key == "eta" else 1
        if key in ("eta", "min_iter", "max_iter", "s"):
            if type(value) not in (int, float) or not minimum <= value <= _MAX_BAND:
                message = f"{key} must be a number from {minimum} to {_MAX_BAND:,}, not {value!r}"
                diagnostics.add_error((*path, key), message)
                return {}
            numbers[key] = value
        elif key != "type" and (key, value) != ("strict", True):
            message = f"{key} is ignored: a trial is compared by its value at each band"
            diagnostics.add_note((*path, key), message)
    eta = numbers["eta"]
    if "max_iter" in numbers and "s" in numbers:
        last_band = max(1, int(numbers["max_iter"] / eta))
        first_band = last_band
        for _ in range(1, int(numbers["s"])):
            if first_band >= eta:
                first_band = int(first_band / eta)
    elif "min_iter" in numbers:
        first_band = numbers["min_iter"]
        last_band = _MAX_BAND
    else:
        diagnostics.add_error(path, "early_terminate needs min_iter, or max_iter and s")
        return {}
    return {
        "type": "asha",
        "grace_period": first_band,
        "reduction_factor": eta,
        "max_t": last_band,
        "stop_last_trials": False,
    }
