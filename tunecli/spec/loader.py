"""Loads experiments from spec files, without importing user code."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tunecli.spec import wandb_sweep
from tunecli.spec.diagnostics import (
    Diagnostics,
    KeyPath,
    SourceLocation,
    SpecError,
    format_for_message,
    map_collecting_errors,
    suggest_name,
)
from tunecli.spec.experiment import Experiment
from tunecli.spec.key_aliases import normalise_spec_key
from tunecli.spec.overrides import parse_overrides
from tunecli.spec.parser import Document
from tunecli.spec.schema import get_key_schemas
from tunecli.spec.trees import is_mapping
from tunecli.spec.validation import import_jsonschema_without_formats

_TRAINABLE_KEYS = ("run", "command", "alg")


class _Entry(NamedTuple):
    """One experiment of a file, before validation."""

    name: str
    #: Where the experiment is in the file; empty if the file is a single spec.
    path: KeyPath
    spec: Any


def load_experiments(
    paths: Iterable[str | os.PathLike[str]], overrides: Iterable[str] = (), only: Iterable[str] = ()
) -> list[Experiment]:
    """Return the experiments in the files `paths`, with the `--set` strings `overrides` applied.

    If `only` has names, the other experiments are skipped. Raises SpecError with the errors of
    all files.
    """
    import_jsonschema_without_formats()
    parsed_overrides = parse_overrides(overrides)
    requested_names = list(only)
    experiments: dict[str, Experiment] = {}
    all_names: list[str] = []

    def load_file(path: str) -> None:
        document = Document.read_file(path)
        entries = list(_iterate_entries(document))
        all_names.extend(entry.name for entry in entries)
        if requested_names:
            entries = [entry for entry in entries if entry.name in requested_names]
        loaded = map_collecting_errors(partial(load_entry, document), entries)
        if loaded:
            loaded[0].notes[:0] = document.notes

    def load_entry(document: Document, entry: _Entry) -> Experiment:
        diagnostics = Diagnostics(entry.name, partial(_locate_key, document, entry.path))
        base_dir = os.path.dirname(document.label)
        spec = entry.spec
        is_sweep = not entry.path and wandb_sweep.is_sweep(spec)
        if is_sweep:
            spec = wandb_sweep.translate_sweep(spec, base_dir, diagnostics)
        experiment = Experiment.from_diagnostics(spec, base_dir, diagnostics, parsed_overrides)
        experiment.is_from_sweep = is_sweep
        if experiment.name in experiments:
            message = f"two experiments are named {experiment.name!r}\nGive one another 'name'."
            raise SpecError([experiment.format_error(("name",), message)])
        experiments[experiment.name] = experiment
        return experiment

    map_collecting_errors(load_file, [os.fspath(path) for path in paths])
    _check_requested_names(requested_names, all_names)
    return list(experiments.values())


def apply_resume_overrides(experiment: Experiment, overrides: Iterable[str]) -> Experiment:
    """Return the recorded `experiment` with the `--set` strings `overrides` applied."""
    return experiment.with_changes({}, parse_overrides(overrides), is_resume=True)


def _check_requested_names(requested_names: list[str], all_names: list[str]) -> None:
    errors = []
    for name in requested_names:
        if name in all_names:
            continue
        hint = suggest_name(name, all_names) or f"\nThe names are {format_for_message(all_names)}."
        errors.append(
            SourceLocation("--only").format_error(f"no experiment is named {name!r}{hint}")
        )
    if errors:
        raise SpecError(errors)


def _locate_key(document: Document, prefix: KeyPath, path: KeyPath) -> SourceLocation:
    return document.locate_key(prefix + path)


def _iterate_entries(document: Document) -> Iterator[_Entry]:
    root = document.value
    if not isinstance(root, dict) or not root.keys() - {"$schema"}:
        description = f"contains {format_for_message(root)}"
        if root in (None, {}):
            description = "is empty"
        message = f"the file {description}, but a spec is a mapping with 'run' or 'command'"
        raise SpecError([document.locate_key(()).format_error(message)])
    root = {key: value for key, value in root.items() if key != "$schema"}
    if wandb_sweep.is_sweep(root) or _is_single_spec(root):
        stem = os.path.splitext(os.path.basename(document.label))[0]
        yield _Entry(_get_name(root, default=stem), (), root)
    else:
        for key, spec in root.items():
            yield _Entry(_get_name(spec, default=str(key)), (key,), spec)


def _get_name(spec: Any, default: str) -> str:
    if isinstance(spec, dict):
        for key, value in spec.items():
            if normalise_spec_key(key) == "name" and value is not None:
                return str(value)
    return default


def _has_trainable(spec: Any) -> bool:
    return isinstance(spec, dict) and any(
        normalise_spec_key(key) in _TRAINABLE_KEYS and not is_mapping(value)
        for key, value in spec.items()
    )


def _is_single_spec(root: dict[Any, Any]) -> bool:
    """Return whether `root` is one spec rather than a mapping of names to specs.

    If there is no `run` or `command` at either level, the answer only selects the error message.
    """
    if _has_trainable(root):
        return True
    if all(map(_has_trainable, root.values())):
        return False
    if any(_has_trainable(root[key]) for key in root if normalise_spec_key(key) != "config"):
        return False
    return any(
        normalise_spec_key(key) in get_key_schemas() or not is_mapping(value)
        for key, value in root.items()
    )
