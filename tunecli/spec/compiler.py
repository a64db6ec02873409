"""Compiles a spec into a tree of nodes, in which each subtree without operators is one constant."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT
from tunecli.spec.diagnostics import Diagnostics, KeyPath, format_for_message, format_path
from tunecli.spec.domains import Choice, Domain, get_operator_name, parse_domain, to_option_list
from tunecli.spec.operator_checks import (
    LITERAL_HINT,
    check_misspelled_operator,
    find_called_operator,
)
from tunecli.spec.trees import (
    MigratedString,
    get_children,
    get_option_labels,
    get_value_at,
    has_migrated_key,
)


class ConstantNode(Struct, eq=False):
    """A value that is the same for every trial."""

    value: Any


class ContainerNode(Struct, eq=False):
    """The dict, list or tuple `base`, in which `varying_children` replace some items."""

    path: KeyPath
    base: Any
    varying_children: dict[Any, Node]


class OperatorNode(Struct, eq=False):
    """The base class of the nodes that a search-space operator compiles to."""

    path: KeyPath
    #: The operator's key in `Point.varied`.
    column: str
    #: Identifies the variant, and the options of enclosing grids and choices, that contain it.
    scope: str
    #: `column + scope`. It is unique in the search space, and seeds the operator's samples.
    name: str


class SampledNode(OperatorNode, eq=False):
    """A numeric distribution."""

    domain: Domain


class ComputedNode(OperatorNode, eq=False):
    """An `eval` expression or a `sample_from` function."""

    source: str | Callable[..., Any]


class ChoiceNode(OperatorNode, eq=False):
    """A grid or a choice."""

    is_grid: bool
    domain: Choice
    options: list[Node]
    labels: list[str]
    #: For each option, the outermost grids and choices inside it.
    nested_choices: list[list[ChoiceNode]]
    contains_grid: bool


Node = ConstantNode | ContainerNode | SampledNode | ComputedNode | ChoiceNode


class Compiler:
    """Compiles one variant of a spec, and adds malformed operators to `diagnostics`.

    `overlay` is the part of the config that comes from the variant named `variant`.
    """

    def __init__(
        self, diagnostics: Diagnostics, variant: str | None = None, overlay: Any = ABSENT
    ) -> None:
        #: Every operator compiled so far, including nested ones.
        self.operators: list[OperatorNode] = []
        self._diagnostics = diagnostics
        self._variant = variant
        self._overlay = overlay
        self._paths_by_column: dict[str, KeyPath] = {}

    def compile_value(self, value: Any, path: KeyPath = (), scope: str = "") -> Node:
        """Return the node for `value`, which is at `path` in `scope` (see `OperatorNode`)."""
        operator_name = get_operator_name(value)
        if operator_name is None:
            return self._compile_container(value, path, scope)
        try:
            return self._compile_operator(operator_name, value, path, scope)
        except TuneError as error:
            message = f"{format_path(path)}: {error}"
            if type(value[operator_name]) is not list and operator_name != "grid_search":
                message += f"\n{LITERAL_HINT}"
            self._diagnostics.add_error(self._get_source_path(path), message)
            return ConstantNode(value)

    def _compile_container(self, value: Any, path: KeyPath, scope: str) -> Node:
        if type(value) is dict:
            if has_migrated_key(value):  # A trial's config must have built-in strings only.
                value = {_unmark_key(key): item for key, item in value.items()}
            check_misspelled_operator(value, path, self._get_source_path(path), self._diagnostics)
        varying_children = {}
        unescaped_items = {}
        for key, item in get_children(value):
            if type(item) in (dict, list, tuple):
                node = self.compile_value(item, (*path, key), scope)
                if not isinstance(node, ConstantNode):
                    varying_children[key] = node
                elif node.value is not item:  # The item is or contains a `literal` operator.
                    unescaped_items[key] = node.value
            elif type(item) is str:
                self._check_string(item, (*path, key))
        base = _replace_items(value, unescaped_items)
        if not varying_children:
            return ConstantNode(base)
        sorted_keys = sorted(varying_children, key=_get_sort_key)
        return ContainerNode(path, base, {key: varying_children[key] for key in sorted_keys})

    def _check_string(self, text: str, path: KeyPath) -> None:
        operator_name = find_called_operator(text)
        if operator_name:
            self._diagnostics.add_note(
                self._get_source_path(path),
                f"{format_path(path)} is a string, and is not searched. "
                f"Write {{{operator_name}: [...]}}",
            )

    def _compile_operator(self, operator_name: str, value: Any, path: KeyPath, scope: str) -> Node:
        argument = value[operator_name]
        if operator_name == "literal":
            return ConstantNode(argument)
        if not scope and self._get_source_path(path) != path:
            scope = f"@variant={self._variant}"
        column = self._assign_column(path)
        node: SampledNode | ComputedNode | ChoiceNode
        if operator_name in ("grid_search", "choice"):
            node = self._compile_choice(operator_name, argument, path, column, scope)
        elif operator_name == "eval":
            _check_eval_source(argument)
            node = ComputedNode(path, column, scope, column + scope, argument)
        else:
            domain = parse_domain(value)
            assert domain is not None
            node = SampledNode(path, column, scope, column + scope, domain)
        self.operators.append(node)
        return node

    def _compile_choice(
        self, operator_name: str, argument: Any, path: KeyPath, column: str, scope: str
    ) -> ChoiceNode:
        values = to_option_list(operator_name, argument)
        labels = get_option_labels(values)
        options = []
        nested_choices = []
        contains_grid = False
        for value, label in zip(values, labels, strict=True):
            option = self.compile_value(value, path, f"{scope}@{column}={label}")
            choices = find_choice_nodes(option)
            options.append(option)
            nested_choices.append(choices)
            contains_grid |= any(choice.is_grid or choice.contains_grid for choice in choices)
        return ChoiceNode(
            path=path,
            column=column,
            scope=scope,
            name=column + scope,
            is_grid=operator_name == "grid_search",
            domain=Choice(tuple(values)),
            options=options,
            labels=labels,
            nested_choices=nested_choices,
            contains_grid=contains_grid,
        )

    def _assign_column(self, path: KeyPath) -> str:
        """Return `path` as `a/b`. The prefix `config/` is kept only to resolve a name collision."""
        keys = path
        if _is_inside_config(path):
            keys = path[1:]
        column = "/".join(map(str, keys))
        while self._paths_by_column.setdefault(column, path) != path:
            column = f"config/{column}"
        return column

    def _get_source_path(self, path: KeyPath) -> KeyPath:
        """Return the path at which the value at `path` was written: in the variant, or `path`."""
        if _is_inside_config(path) and get_value_at(self._overlay, path[1:]) is not ABSENT:
            return ("variants", self._variant, *path[1:])
        return path


def find_choice_nodes(node: Node) -> list[ChoiceNode]:
    """Return the outermost grids and choices under `node`, in path order."""
    if isinstance(node, ChoiceNode):
        return [node]
    choices = []
    if isinstance(node, ContainerNode):
        for child in node.varying_children.values():
            choices += find_choice_nodes(child)
    return choices


def count_combinations(choices: list[ChoiceNode]) -> int:
    """Return the number of combinations of the grids among `choices` and nested in those grids."""
    grids = [choice for choice in choices if choice.is_grid]
    return math.prod(sum(map(count_combinations, grid.nested_choices)) for grid in grids)


def get_path_sort_key(node: OperatorNode) -> list[tuple[bool, Any]]:
    """Return a key that sorts `node` by its path, with numeric keys before the others."""
    return [_get_sort_key(key) for key in node.path]


def _get_sort_key(key: Any) -> tuple[bool, Any]:
    if isinstance(key, int | float):
        return False, key
    return True, str(key)


def _is_inside_config(path: KeyPath) -> bool:
    return len(path) > 1 and path[0] == "config"


def _unmark_key(key: Any) -> Any:
    if type(key) is MigratedString:
        return str(key)
    return key


def _replace_items(container: Any, replacements: dict[Any, Any]) -> Any:
    if not replacements:
        return container
    if type(container) is dict:
        return container | replacements
    return type(container)(replacements.get(index, item) for index, item in enumerate(container))


def _check_eval_source(source: Any) -> None:
    if isinstance(source, str):
        from tunecli.spec.expressions import parse_expression  # Imports simpleeval.

        parse_expression(source)
    elif not callable(source):
        raise TuneError(f"eval takes an expression as a string, not {format_for_message(source)}")
