"""Builds the engine's `Plan` and `TrialSettings` from a spec that satisfies the schema.

A field takes the value of the spec key with the same name, unless this module derives it.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tunecli.model.keys import ABSENT, normalize_key
from tunecli.model.objectives import Objective
from tunecli.model.plan import Plan, Resources, TrialSettings
from tunecli.model.stopping import Plateau, StopRules, Threshold
from tunecli.registry import is_reference
from tunecli.spec.diagnostics import Diagnostics, format_for_message, format_path
from tunecli.spec.domains import get_operator_name
from tunecli.spec.schema import get_searchable_keys, get_setting
from tunecli.spec.script_settings import build_script
from tunecli.spec.trees import as_list, is_mapping

_LOSS_WORD = (
    r"[a-z]*loss(es)?|err(ors?)?|r?ms[l]?e|mae|s?mape|nll|perplexity|ppl|wer|cer|entropy|xent"
)


def build_plan(
    spec: dict[str, Any],
    name: str,
    seed: int,
    get_settings: Callable[[dict[str, Any]], TrialSettings],
    diagnostics: Diagnostics,
) -> Plan:
    """Return the plan of `spec`, and add its errors to `diagnostics`.

    `name`, `seed` and `get_settings` become the plan's fields of those names.
    """
    objectives = _build_objectives(spec, diagnostics)
    num_samples = get_setting(spec, "num_samples")
    if num_samples == -1:
        num_samples = None
    pass_criteria = spec.get("pass_criteria", {})
    constraints = spec.get("constraints", {})
    return _build_struct(
        Plan,
        spec,
        name=name,
        seed=seed,
        get_settings=get_settings,
        objectives=objectives,
        num_samples=num_samples,
        has_explicit_num_samples="num_samples" in spec,
        max_concurrent_trials=spec.get("max_concurrent_trials") or None,
        pass_criteria=_build_thresholds("pass_criteria", pass_criteria, objectives, diagnostics),
        constraints=_build_thresholds("constraints", constraints, objectives, diagnostics),
        warm_start=tuple(spec.get("warm_start", ())),
    )


def build_trial_settings(
    spec: dict[str, Any], base_dir: str, diagnostics: Diagnostics
) -> TrialSettings:
    """Return the trial settings of `spec`, and add their errors to `diagnostics`.

    `spec` must have no operators outside its config. `restore` is relative to `base_dir`.
    """
    objectives = _build_objectives(spec, diagnostics)
    restore = spec.get("restore")
    if restore and "://" not in restore:
        restore = os.path.normpath(os.path.join(base_dir, os.path.expanduser(restore)))
    if spec.get("fail_fast") and spec.get("max_failures"):
        diagnostics.add_error(
            ("max_failures",),
            "fail_fast stops all trials at the first error, so no retry could happen\n"
            "Set max_failures to 0, or remove fail_fast.",
        )
    run: Any = spec.get("run")
    if "command" in spec:
        run = build_script(spec, diagnostics)
        if run.records_checkpoints:  # They are copies, which the script did not ask to keep.
            spec = {"keep_checkpoints_num": 1, **spec}
    score_attr = spec.get("checkpoint_score_attr")
    return _build_struct(
        TrialSettings,
        spec,
        run=run,
        stop=_build_stop_rules(spec.get("stop", {}), objectives, diagnostics),
        resources=_build_resources(spec.get("resources_per_trial", {})),
        checkpoint_score=_build_checkpoint_score(score_attr, objectives, diagnostics),
        export_formats=tuple(spec.get("export_formats", ())),
        max_failures=max(get_setting(spec, "max_failures"), -1),
        restore=restore,
    )


def _build_struct[StructType: Struct](
    struct_type: type[StructType], spec: dict[str, Any], **derived_fields: Any
) -> StructType:
    spec_fields = {field: spec[field] for field in struct_type.__struct_fields__ if field in spec}
    return struct_type(**spec_fields | derived_fields)


def apply_point_overrides(spec: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `spec` with the operators outside its config replaced by a point's `overrides`."""
    searchable = {key: spec[key] for key in get_searchable_keys() if key in spec}
    resolved: dict[str, Any] = _substitute_values(searchable, overrides)
    return spec | resolved


def _substitute_values(base: Any, override: Any) -> Any:
    if get_operator_name(base) == "literal":
        return base["literal"]
    if override is ABSENT:
        if not is_mapping(base):
            return base
        override = {}
    if not is_mapping(base) or type(override) is not dict:
        return override
    return {
        key: _substitute_values(base.get(key, ABSENT), override.get(key, ABSENT))
        for key in base | override
    }


def _build_objectives(spec: dict[str, Any], diagnostics: Diagnostics) -> tuple[Objective, ...]:
    metrics = as_list(spec.get("metric", []))
    modes = as_list(spec.get("mode", []))
    if len(modes) == 1:
        modes = modes * len(metrics)
    if modes and metrics and len(modes) != len(metrics):
        diagnostics.add_error(("mode",), f"there are {len(metrics)} metrics but {len(modes)} modes")
    return tuple(map(Objective, metrics, modes, strict=False))


def _build_thresholds(
    section: str, rules: dict[str, Any], objectives: tuple[Objective, ...], diagnostics: Diagnostics
) -> tuple[Threshold, ...]:
    """Return the thresholds in `rules`, the value of `section`, such as `stop`."""
    thresholds = []
    for key, rule in rules.items():
        if isinstance(rule, dict):
            for side in ("above", "below"):
                if side in rule:
                    thresholds.append(Threshold(key, rule[side], below=side == "below"))
        elif rule is True:
            thresholds.append(Threshold(key, 1.0))
        elif rule is not False:
            thresholds.append(Threshold(key, rule))
            _check_bare_threshold(section, key, rule, objectives, diagnostics)
    return tuple(thresholds)


def _check_bare_threshold(
    section: str, key: str, limit: Any, objectives: tuple[Objective, ...], diagnostics: Diagnostics
) -> None:
    if _get_mode(key, objectives) == "min":
        reason = "is minimised"
    elif _is_loss_like(key):
        reason = "is named like a loss or an error"
    else:
        return
    diagnostics.add_error(
        (section, key),
        f"{format_path((section, key))} is ambiguous: a bare number means 'at least', "
        f"but this metric {reason}\nWrite {{below: {limit}}} or {{above: {limit}}}.",
    )


def _get_mode(key: str, objectives: tuple[Objective, ...]) -> Any:
    for objective in objectives:
        if normalize_key(objective.metric) == normalize_key(key):
            return objective.mode
    return None


def _is_loss_like(key: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
    if "entropy" in words and "cross" not in words:
        words.remove("entropy")
    is_negated = "neg" in words or "negative" in words
    return not is_negated and any(re.fullmatch(_LOSS_WORD, word) for word in words)


def _build_stop_rules(
    stop: Any, objectives: tuple[Objective, ...], diagnostics: Diagnostics
) -> StopRules:
    if not isinstance(stop, dict):
        for function in as_list(stop):
            if not (callable(function) or is_reference(function)):
                diagnostics.add_error(
                    ("stop",),
                    "stop takes rules, or a function as file.py:name, "
                    f"not {format_for_message(function)}\n"
                    "For example: stop: {training_iteration: 100}",
                )
        return StopRules(functions=tuple(as_list(stop)))
    plateaus = []
    for key, rule in stop.items():
        if isinstance(rule, dict) and "plateau" in rule:
            options = {"mode": _get_mode(key, objectives)} | rule["plateau"]
            if "metric_threshold" in options and not options["mode"]:
                path = ("stop", key, "plateau")
                message = f"{format_path(path)}: metric_threshold needs a mode, max or min"
                diagnostics.add_error(path, message)
            plateaus.append(Plateau(key, **options))
    return StopRules(_build_thresholds("stop", stop, objectives, diagnostics), tuple(plateaus))


def _build_resources(requested: dict[str, Any]) -> Resources:
    totals: Resources = {}
    if "cpu" not in requested:
        totals["cpu"] = 1.0
    for key, value in requested.items():
        name = key.removeprefix("extra_")
        amounts = value if name == "custom_resources" else {name: value}
        for resource, amount in amounts.items():
            if resource == "object_store_memory":
                resource = "memory"
            totals[resource] = totals.get(resource, 0.0) + amount
    return {name: amount for name, amount in totals.items() if amount}


def _build_checkpoint_score(
    score_attr: str | None, objectives: tuple[Objective, ...], diagnostics: Diagnostics
) -> Objective | None:
    if score_attr is None:
        return objectives[0] if len(objectives) == 1 else None
    score = Objective.from_score_attr(score_attr)
    mode = _get_mode(score.metric, objectives)
    if mode and mode != score.mode:
        diagnostics.add_error(
            ("checkpoint_score_attr",),
            f"checkpoint_score_attr {score_attr!r} ranks by {score.mode}, but mode is {mode}\n"
            f"Write {f'{mode}-{score.metric}'!r}, or remove it to follow metric and mode.",
        )
    elif score.metric == score_attr and not mode and _is_loss_like(score_attr):
        diagnostics.add_error(
            ("checkpoint_score_attr",),
            f"checkpoint_score_attr {score_attr!r} would keep the checkpoints where it is highest\n"
            f"Write {'min-' + score_attr!r} or {'max-' + score_attr!r}.",
        )
    return score
