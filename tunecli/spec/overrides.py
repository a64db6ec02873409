"""Overrides of spec values: `--set path=value`, and keyword arguments from Python."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT, normalize_key
from tunecli.spec.diagnostics import (
    Diagnostics,
    KeyPath,
    SourceLocation,
    SpecError,
    format_for_message,
    format_path,
    map_collecting_errors,
    suggest_name,
)
from tunecli.spec.domains import get_operator_name
from tunecli.spec.key_aliases import (
    ENV_NEEDS_MAPPING_MESSAGE,
    KEY_ALIASES,
    normalise_spec_key,
    translate_aliases,
)
from tunecli.spec.key_checks import STRATEGY_KEYS
from tunecli.spec.trees import (
    compute_fingerprint,
    copy_tree,
    get_options,
    get_value_at,
    is_mapping,
    parse_key_path,
    reject_bracket_index,
    replace_value_at,
)

#: What may follow the result key in the path of a stop rule or pass criterion.
_RULE_SUFFIX = r"[./](above|below|plateau(?:[./]\w+)?|grid_search)\Z"


class Override(Struct, frozen=True):
    """A parsed `--set key=value`."""

    location: SourceLocation
    key: str
    value: Any
    #: The YAML parser's notes about the value.
    notes: list[str]


def parse_overrides(texts: Iterable[str]) -> list[Override]:
    """Parse the `PATH=VALUE` strings `texts`. Raises SpecError with the errors of all of them."""
    return map_collecting_errors(_parse_override, texts)


def _parse_override(text: str) -> Override:
    from tunecli.spec.parser import Document  # Imports PyYAML, which the Python API does not need.

    key, separator, value = text.partition("=")
    location = SourceLocation(f"--set {key[:80]}")
    if not separator or "" in normalize_key(key.strip()).split("/"):
        message = "this is not of the form PATH=VALUE\nFor example: --set config.lr=0.1"
        raise SpecError([location.format_error(message)])
    document = Document(location.label, value, is_file=False)
    if document.is_empty and value.strip():
        message = "YAML parses this value as empty\nPut quotes around a string."
        raise SpecError([location.format_error(message)])
    return Override(location, key.strip(), document.value, document.notes)


def apply_overrides(
    spec: dict[str, Any], overrides: Iterable[Override], diagnostics: Diagnostics
) -> dict[str, Any]:
    """Return `spec`, which has canonical keys, with `overrides` applied in order.

    Notes and origins are added to `diagnostics`. Raises SpecError for a path that cannot be set.
    """
    for override in overrides:
        diagnostics.notes += override.notes
        try:
            spec = _apply_override(spec, override, diagnostics)
        except TuneError as error:
            raise SpecError([override.location.format_error(str(error))]) from None
    return spec


def _apply_override(
    spec: dict[str, Any], override: Override, diagnostics: Diagnostics
) -> dict[str, Any]:
    section, *nested_keys = re.split("[./]", override.key, maxsplit=1)
    section = normalise_spec_key(section)
    path: KeyPath = (section,)
    if nested_keys:
        alias = KEY_ALIASES.get((section,))
        if alias and alias.kind != "removed":
            section = alias.canonical_key or section
        if section in STRATEGY_KEYS and isinstance(spec.get(section), str):
            spec = spec | {section: {"type": spec[section]}}
        path = (section, *_parse_nested_key(section, spec.get(section), nested_keys[0]))
    diagnostics.record_origin(path, override.location)
    _warn_ineffective_override(spec, path, diagnostics)
    value = override.value
    if value is None and section not in ("config", "variants"):
        value = ABSENT
    changed_spec = copy_tree(replace_value_at(spec, path, value))
    if section not in spec:
        diagnostics.record_origin((section,), override.location)
    return replace_keys(spec, {section: changed_spec.get(section)}, diagnostics)


def replace_keys(
    spec: dict[str, Any], keys: dict[str, Any], diagnostics: Diagnostics
) -> dict[str, Any]:
    """Return `spec`, which has canonical keys, updated with `keys`, which may be aliases.

    If `diagnostics.keeps_env` is true, a new config without an `env` inherits the previous one.
    """
    changed_spec = translate_aliases(spec | keys, diagnostics, replace=True)
    distinct_envs = {compute_fingerprint(env): env for env in _collect_envs(spec.get("config"))}
    if diagnostics.keeps_env and len(distinct_envs) == 1:
        [env] = distinct_envs.values()
        if env is not ABSENT:
            config = changed_spec.get("config", {})
            changed_spec["config"] = _set_default_env(config, env, diagnostics)
    return changed_spec


def _collect_envs(config: Any) -> list[Any]:
    """Return the env, or ABSENT, of each mapping that `config` can resolve to."""
    options = get_options(config)
    if not options:
        return [get_value_at(config, ("env",))]
    envs = []
    for option in options:
        envs += _collect_envs(option)
    return envs


def _set_default_env(config: Any, env: Any, diagnostics: Diagnostics) -> Any:
    if is_mapping(config):
        return config | {"env": config.get("env", env)}
    operator_name = get_operator_name(config)
    options = get_options(config)
    if options:
        return {operator_name: [_set_default_env(option, env, diagnostics) for option in options]}
    if operator_name:
        diagnostics.add_error(("config",), ENV_NEEDS_MAPPING_MESSAGE)
    return config


def _parse_nested_key(section: str, tree: Any, key: str) -> KeyPath:
    """Return the path that `key` names in `tree`, the value of the top-level key `section`."""
    has_result_keys = section in ("stop", "pass_criteria", "constraints")
    if not has_result_keys or not (tree is None or is_mapping(tree)):
        path = parse_key_path(tree, key)
        reject_bracket_index(tree, path)
        return path
    # In these sections, a nested result key such as `eval/loss` is a single key.
    metric = key
    rule_path = []
    suffix = re.search(_RULE_SUFFIX, key)
    if suffix:
        metric = key[: suffix.start()]
        rule_path = normalize_key(suffix[1]).split("/")
    for existing_key in tree or ():
        if normalize_key(str(existing_key)) == normalize_key(metric):
            return (existing_key, *rule_path)
    return (metric, *rule_path)


def _warn_ineffective_override(
    spec: dict[str, Any], path: KeyPath, diagnostics: Diagnostics
) -> None:
    """Warn if the config key at `path` looks misspelled, or if variants replace its value."""
    if path[0] != "config" or len(path) < 2:
        return
    parent = get_value_at(spec, path[:-1])
    if is_mapping(parent) and path[-1] not in parent:
        hint = suggest_name(path[-1], parent)
        if hint:
            diagnostics.add_note(path, f"{format_path(path)} is a new key. {hint.strip()}")
    variants: Any = spec.get("variants")
    if not is_mapping(variants):
        return
    config_path = path[1:]
    names = [
        str(name) for name in variants if get_value_at(variants[name], config_path) is not ABSENT
    ]
    if names:
        diagnostics.add_note(
            path,
            f"these variants keep their own {format_path(config_path)}: "
            f"{format_for_message(names)}",
        )
