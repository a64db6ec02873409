"""The `tasks` key: its default, and the checks that each of its config keys can define tasks."""

from collections.abc import Sequence
from typing import Any

from tunecli.model.keys import ABSENT, flatten_dict, get_nested, normalize_key
from tunecli.model.tasks import is_task_key
from tunecli.spec.compiler import ChoiceNode, OperatorNode
from tunecli.spec.diagnostics import Diagnostics, suggest_name
from tunecli.spec.grids import Selection
from tunecli.spec.zipped_grids import GridGroup

_DEFAULT_TASK_KEY = "env"


def resolve_task_keys(
    spec: dict[str, Any],
    configs: Sequence[Any],
    operators: Sequence[OperatorNode],
    diagnostics: Diagnostics,
) -> tuple[str, ...]:
    """Return the config keys that define the tasks of `spec`.

    Args:
        spec: A spec that satisfies the schema.
        configs: The unresolved config of each variant.
        operators: The operators of all variants.
        diagnostics: Receives an error for each key that is unknown or sampled.
    """
    if "tasks" not in spec:
        has_env_grid = any(
            _is_grid(node) and node.path == ("config", _DEFAULT_TASK_KEY) for node in operators
        )
        return (_DEFAULT_TASK_KEY,) if has_env_grid else ()
    if "config" in diagnostics.get_rejected_keys():
        return ()
    task_keys = []
    for index, key in enumerate(spec["tasks"]):
        if all(get_nested(config, key, ABSENT) is ABSENT for config in configs):
            key = key.removeprefix("config.").removeprefix("config/")
        problem = _find_problem(key, configs, operators)
        if problem:
            diagnostics.add_error(("tasks", index), f"tasks: {key!r} {problem}")
        task_keys.append(key)
    return tuple(dict.fromkeys(task_keys))


def remove_task_grids(
    selection: Selection, task_keys: Sequence[str], zipped_groups: Sequence[GridGroup]
) -> Selection:
    """Return `selection` without the grids in `task_keys`, or in `zipped_groups` with one."""
    task_grids = {
        node for node, _ in selection if is_task_key(_get_config_path(node) or "", task_keys)
    }
    for group in zipped_groups:
        if task_grids.intersection(group):
            task_grids.update(group)
    return [(node, index) for node, index in selection if node not in task_grids]


def _get_config_path(node: OperatorNode) -> str | None:
    """Return the path of `node` in the config, as `a/b`, or None if it is outside the config."""
    if node.path[0] != "config":
        return None
    return normalize_key("/".join(map(str, node.path[1:])))


def _is_grid(node: OperatorNode) -> bool:
    return isinstance(node, ChoiceNode) and node.is_grid


def _find_problem(
    key: str, configs: Sequence[Any], operators: Sequence[OperatorNode]
) -> str | None:
    prefix = normalize_key(key) + "/"
    for node in operators:
        path = _get_config_path(node)
        if path is None:
            continue
        if (path + "/").startswith(prefix):
            if not _is_grid(node):
                return "is sampled, but every config must run on every task\nUse grid_search."
        elif path and prefix.startswith(path + "/"):
            return f"is inside the searched value {path!r}\nName that value as the task instead."
    if any(get_nested(config, key, ABSENT) is not ABSENT for config in configs):
        return None
    known_keys = {name for config in configs for name in (*config, *flatten_dict(config))}
    return f"is not a key of the config{suggest_name(key, known_keys)}"
