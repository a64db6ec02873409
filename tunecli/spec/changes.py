"""Checks that a changed spec extends a run, so that the existing trials stay valid."""

from collections.abc import Iterator
from typing import Any

from tunecli.model.keys import ABSENT
from tunecli.model.serialization import escape_control_characters
from tunecli.spec.diagnostics import KeyPath, SpecError, format_for_message, format_path
from tunecli.spec.domains import get_operator_name
from tunecli.spec.experiment import Experiment
from tunecli.spec.key_checks import STRATEGY_KEYS
from tunecli.spec.schema import get_key_schemas, get_searchable_keys, is_changeable
from tunecli.spec.search_space import BASE_VARIANT
from tunecli.spec.trees import (
    compute_fingerprint,
    find_operators,
    get_children,
    get_option_labels,
)

_COUNT_KEYS = ("num_samples", "repeats")
#: The path and description of each change that does not extend the run.
_InvalidChanges = Iterator[tuple[KeyPath, str]]


def keep_base_variant(old: Experiment, new: Experiment) -> Experiment:
    """Return `new` with a variant for the config of `old`, if `old` began without variants."""
    old_variants = old.spec.get("variants")
    new_variants = new.spec.get("variants")
    if not new_variants or (old_variants and BASE_VARIANT not in old_variants):
        return new
    return new.with_spec(new.spec | {"variants": {BASE_VARIANT: {}, **new_variants}})


def check_extension(old: Experiment, new: Experiment, directory: str | None = None) -> list[str]:
    """Return the top-level keys whose values differ between `old` and `new`.

    Raises SpecError with each change that does not extend the run. The message names `directory`,
    the experiment directory of `old`, if it is given.
    """
    changed_keys = []
    errors = []
    for key in dict.fromkeys([*old.spec, *new.spec]):
        old_value = _get_comparable_value(old, key)
        new_value = _get_comparable_value(new, key)
        if (key == "seed" and new_value is ABSENT) or _are_equal(old_value, new_value):
            continue
        changed_keys.append(key)
        for path, change in _find_invalid_changes(key, old_value, new_value):
            message = f"{format_path(path)} {change}, which does not extend the run"
            errors.append(new.format_error(path, message))
    if not errors and not old.space.list_zipped_values() <= new.space.list_zipped_values():
        message = "zip pairs the existing grid values differently, which does not extend the run"
        errors.append(new.format_error(("zip",), message))
    if not errors:
        return changed_keys
    if directory:
        directory = escape_control_characters(directory)
        errors[0] += f"\nThe run that it was compared with is in {directory}."
    errors[-1] += (
        "\nA run can gain samples, repeats, grid values and variants, and change its budgets, "
        "stop rules and resources. For anything else, start a new run."
    )
    raise SpecError(errors)


def _get_comparable_value(experiment: Experiment, key: str) -> Any:
    value = experiment.spec.get(key, get_key_schemas()[key].get("default", ABSENT))
    if key in STRATEGY_KEYS and isinstance(value, str):
        return {"type": value}
    if key in STRATEGY_KEYS and hasattr(value, "__dict__") and not isinstance(value, type):
        return {"type": type(value), **vars(value)}
    return value


def _are_equal(old: Any, new: Any) -> bool:
    if old is ABSENT or new is ABSENT:
        return old is new
    return compute_fingerprint(old) == compute_fingerprint(new)


def _find_invalid_changes(key: str, old: Any, new: Any) -> _InvalidChanges:
    if key in _COUNT_KEYS:
        if new != -1 and (old == -1 or new < old):
            yield (key,), f"fell from {old} to {new}"
    elif key == "variants" and new:
        for name, values in (old or {BASE_VARIANT: {}}).items():
            yield from _find_differences((key, name), values, new.get(name, ABSENT))
    elif not is_changeable(key):
        is_searchable = key == "config" or key in get_searchable_keys()
        yield from _find_differences((key,), old, new, grids_may_grow=is_searchable)
    elif key in get_searchable_keys():
        yield from _find_changed_operators(key, old, new)


def _find_changed_operators(key: str, old: Any, new: Any) -> _InvalidChanges:
    """Trials have recorded their sampled values, so even a changeable key keeps its operators."""
    old_operators = find_operators(old, (key,))
    new_operators = find_operators(new, (key,))
    for path in old_operators | new_operators:
        if path not in new_operators:
            yield path, "is no longer searched"
        elif path not in old_operators:
            yield path, "is newly searched"
        else:
            yield from _find_differences(path, old_operators[path], new_operators[path])


def _find_differences(
    path: KeyPath, old: Any, new: Any, grids_may_grow: bool = True
) -> _InvalidChanges:
    if _are_equal(old, new):
        return
    if old is ABSENT:
        yield path, "was added"
    elif new is ABSENT:
        yield path, "was removed"
    elif grids_may_grow and get_operator_name(old) == get_operator_name(new) == "grid_search":
        yield from _compare_grids(path, list(old["grid_search"]), list(new["grid_search"]))
    elif _can_compare_by_item(old, new):
        old_items = dict(get_children(old))
        new_items = dict(get_children(new))
        for key in old_items | new_items:
            old_item = old_items.get(key, ABSENT)
            new_item = new_items.get(key, ABSENT)
            yield from _find_differences((*path, key), old_item, new_item, grids_may_grow)
    else:
        yield path, f"changed from {format_for_message(old)} to {format_for_message(new)}"


def _compare_grids(
    path: KeyPath, old_options: list[Any], new_options: list[Any]
) -> _InvalidChanges:
    new_by_label = dict(zip(get_option_labels(new_options), new_options, strict=True))
    for label, option in zip(get_option_labels(old_options), old_options, strict=True):
        if label in new_by_label:
            yield from _find_differences(path, option, new_by_label[label])
        else:
            yield path, f"lost the grid value {format_for_message(option)}"


def _can_compare_by_item(old: Any, new: Any) -> bool:
    old_operator = get_operator_name(old)
    new_operator = get_operator_name(new)
    if old_operator == new_operator == "choice":
        # A grid inside a choice can grow without changing which option is sampled.
        old_fingerprint = compute_fingerprint(old, include_grids=False)
        return old_fingerprint == compute_fingerprint(new, include_grids=False)
    if old_operator or new_operator or type(old) is not type(new):
        return False
    return type(old) is dict or (type(old) in (list, tuple) and len(old) == len(new))
