"""Migrates a recorded spec on reading, so that a run resumes even if a new one would be rejected.

Three constructs are errors in a new spec, but a format-1 run may have begun with them:

- a mapping that looks like another tool's search range, such as `{min: 0, max: 1}`;
- a variant key with a bracket index, such as `layers[0]`, which added a key of that name;
- `+` or `*` on an `np.random` array in an `eval`, which concatenated or repeated a list.

They cannot be rewritten in current syntax. The text of a grid or choice option is hashed into its
points' keys and seeds, so adding `literal` would give the run different trials. Instead, the
migration replaces their strings with equal `MigratedString`s, for which the checks keep the
recorded meaning. Values that `resume --set` adds are unmarked, and so are checked as usual.
"""

from typing import Any

from tunecli.spec.domains import get_operator_name
from tunecli.spec.foreign_spaces import find_foreign_ranges
from tunecli.spec.schema import get_searchable_keys
from tunecli.spec.trees import MigratedString, get_children, replace_value_at


def migrate_recorded_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a spec equal to the manifest's `spec`, with the constructs above marked."""
    spec = dict(spec)
    for key in ("config", "variants", *get_searchable_keys()):
        if key in spec:
            spec[key] = _mark_expressions(spec[key])
    for path, mapping, _ in find_foreign_ranges(spec):
        spec = replace_value_at(spec, path, {MigratedString(key): mapping[key] for key in mapping})
    for name, values in get_children(spec.get("variants")):
        marked_values = {_mark_bracket_key(key): value for key, value in get_children(values)}
        spec["variants"] = spec["variants"] | {name: marked_values}
    return spec


def remove_migration_marks(value: Any) -> Any:
    """Return the spec or subtree `value` with built-in strings again, as a manifest stores it."""
    if type(value) is MigratedString:
        return str(value)
    if type(value) is dict:
        return {remove_migration_marks(key): remove_migration_marks(value[key]) for key in value}
    if type(value) in (list, tuple):
        return type(value)(map(remove_migration_marks, value))
    return value


def _mark_bracket_key(key: Any) -> Any:
    if type(key) is str and "[" in key:
        return MigratedString(key)
    return key


def _mark_expressions(value: Any) -> Any:
    operator_name = get_operator_name(value)
    if operator_name == "literal":
        return value
    if operator_name == "eval" and type(value["eval"]) is str:
        return {"eval": MigratedString(value["eval"])}
    if type(value) is dict:
        return {key: _mark_expressions(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_mark_expressions, value))
    return value
