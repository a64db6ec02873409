"""Replacing the objects of a recorded spec that another Python version pickled by value."""

import shlex
from typing import Any

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT
from tunecli.model.serialization import escape_control_characters, to_json_value
from tunecli.registry import is_reference
from tunecli.spec.diagnostics import KeyPath, format_path
from tunecli.spec.schema import is_changeable
from tunecli.spec.trees import get_children, get_value_at, replace_value_at
from tunecli.store.bytecode import PYTHON_VERSION
from tunecli.store.pickles import ForeignObject, normalize_description
from tunecli.store.writer import ExperimentWriter

#: Under these keys a string is a value, never a `file.py:name` reference.
_VALUE_KEYS = ("config", "variants")


def find_foreign_objects(value: Any, path: KeyPath = ()) -> dict[KeyPath, ForeignObject]:
    """Return each `ForeignObject` in the nested containers of `value`, by its path."""
    if isinstance(value, ForeignObject):
        return {path: value}
    found: dict[KeyPath, ForeignObject] = {}
    for key, item in get_children(value):
        found.update(find_foreign_objects(item, (*path, key)))
    return found


def replace_foreign_objects(
    recorded: dict[str, Any], requested: dict[str, Any], writer: ExperimentWriter
) -> dict[str, Any]:
    """Return the spec `recorded` with its foreign objects replaced by those of `requested`.

    `writer` then gives the same replacements for the configs in its journal. Raises TuneError,
    with instructions, if `requested` has no replacement for some object.
    """
    spec = recorded
    missing: dict[str, ForeignObject] = {}
    rewritten_keys = set()
    for path, foreign in find_foreign_objects(recorded).items():
        key = str(path[0])
        replacement = _find_replacement(foreign, path, requested)
        if replacement is not ABSENT:
            spec = replace_value_at(spec, path, replacement)
            writer.pickle_store.replace_foreign(foreign, replacement)
        elif _can_rewrite_key(key, requested.get(key, ABSENT)):
            rewritten_keys.add(key)
        else:
            missing[format_path(path)] = foreign
    if missing:
        raise TuneError(_format_missing_objects(missing, writer.path))
    for key in rewritten_keys:
        spec = replace_value_at(spec, (key,), requested.get(key, ABSENT))
    return spec


def check_names_registered(foreign: ForeignObject, spec: dict[str, Any], path: str) -> None:
    """Raise TuneError unless this process has registered names in place of `foreign`.

    `foreign` stands for the names that the experiment in `path`, whose spec is `spec`, stored.
    """
    run = spec.get("run")
    is_registered_name = isinstance(run, str) and not (
        is_reference(run) or run in registry.BUILT_INS
    )
    if is_registered_name and run not in registry.trainables:
        call = f"tunecli.register_trainable({run!r}, ...)"
    elif not (registry.trainables or registry.environments):
        call = "tunecli.register_env or tunecli.register_trainable"
    else:
        return
    raise TuneError(
        f"cannot resume {escape_control_characters(path)} on Python {PYTHON_VERSION}: its "
        f"registered trainables or environments were pickled by Python {foreign.python_version}.\n"
        f"Resume with that version, or call {call} again and then "
        f"tunecli.Tuner.restore({path!r}).fit()"
    )


def _find_replacement(foreign: ForeignObject, path: KeyPath, requested: dict[str, Any]) -> Any:
    """Return the same-named object at `path`, or else the only one under that top-level key.

    The path changes when a resume adds grid values.
    """
    candidate = get_value_at(requested, path)
    if _has_same_name(foreign, candidate):
        return candidate
    leaves = _list_leaves(requested.get(str(path[0])))
    matches = {id(leaf): leaf for leaf in leaves if _has_same_name(foreign, leaf)}
    if len(matches) == 1:
        return matches.popitem()[1]
    return ABSENT


def _list_leaves(value: Any) -> list[Any]:
    if type(value) not in (dict, list, tuple):
        return [value]
    leaves = []
    for _, item in get_children(value):
        leaves += _list_leaves(item)
    return leaves


def _has_same_name(foreign: ForeignObject, candidate: Any) -> bool:
    if candidate is ABSENT or isinstance(candidate, ForeignObject | str):
        return False
    description = normalize_description(to_json_value(candidate))
    return description == normalize_description(foreign.description)


def _can_rewrite_key(key: str, value: Any) -> bool:
    """Return whether `value` may replace all of `key`, although its objects have other names."""
    if find_foreign_objects(value):
        return False
    if is_changeable(key):
        return True
    reference = value.get("type") if isinstance(value, dict) else value
    return key not in _VALUE_KEYS and is_reference(reference)


def _format_missing_objects(missing: dict[str, ForeignObject], path: str) -> str:
    lines = [
        f"cannot resume {escape_control_characters(path)} on Python {PYTHON_VERSION}: these "
        "objects hold functions or classes that another Python version pickled."
    ]
    for key, foreign in missing.items():
        lines.append(
            escape_control_characters(f"  {key}: {foreign!r} (Python {foreign.python_version})")
        )
    lines += [
        "Resume with that version, or pass the objects again under the same names:",
        "  in the program that started the run: tunecli.run(..., resume=True)",
        f"  or: tunecli.Tuner.restore({path!r}, trainable, param_space=..., stop=...).fit()",
    ]
    if list(missing) == ["run"]:
        command = f"tunecli resume {shlex.quote(path)} --set run=FILE.py:NAME"
        lines.append(
            escape_control_characters(f"  or, if the trainable can be imported: {command}")
        )
    return "\n".join(lines)
