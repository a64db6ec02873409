"""Resolves one point of a compiled search space. Each operator is evaluated on first use."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.spec.compiler import (
    ChoiceNode,
    Compiler,
    ComputedNode,
    ConstantNode,
    ContainerNode,
    Node,
    SampledNode,
)
from tunecli.spec.diagnostics import Diagnostics, SpecError, format_path
from tunecli.spec.domains import Domain, Sampled
from tunecli.spec.trees import MigratedString, compute_digest, compute_fingerprint, copy_tree
from tunecli.spec.views import ListView, RandomArray, SpecOrConfigView, View, materialise_views

#: Takes an operator's name and domain, and returns its value; for a `Choice`, the option's index.
DrawFunction = Callable[[str, Domain], Any]
_MAX_NESTED_RESULTS = 20


class PointResolver:
    """Computes the values of one point.

    Args:
        root: The compiled spec.
        option_indices: The selected option of some grids and choices, by operator name.
        draw: Samples every other distribution, grid and choice.
        make_rng: Returns the generator for an `eval` or `sample_from`, given the operator's name.
        diagnostics: Provides the source locations for errors.
        discovered_grids: If given, a grid that is not in `option_indices` takes its first option
            instead of being sampled, and is appended to this list for the caller to expand.
    """

    def __init__(
        self,
        root: Node,
        option_indices: dict[str, int],
        draw: DrawFunction,
        make_rng: Callable[[str], random.Random],
        diagnostics: Diagnostics,
        discovered_grids: list[ChoiceNode] | None = None,
    ) -> None:
        #: The value of each resolved operator, by column.
        self.varied: dict[str, Any] = {}
        self._root = root
        self._option_indices = option_indices
        self._draw = draw
        self._make_rng = make_rng
        self._diagnostics = diagnostics
        self._discovered_grids = discovered_grids
        self._results_by_name: dict[str, Node] = {}
        self._evaluation_stack: list[ComputedNode] = []

    def resolve_node(self, node: Node) -> Any:
        """Return the value of `node`, and record the values of its operators in `varied`."""
        if isinstance(node, ConstantNode):
            return node.value
        if not isinstance(node, ContainerNode):
            value = self.resolve_node(self._evaluate_operator(node))
            self.varied[node.column] = value
            return value
        container = dict(node.base) if type(node.base) is dict else list(node.base)
        keys = list(node.varying_children)
        if self._discovered_grids is not None:
            # The grid that is discovered first varies slowest. In Ray, that is the last by path.
            keys.reverse()
        for key in keys:
            container[key] = self.resolve_node(node.varying_children[key])
        if type(node.base) is tuple:
            return tuple(container)
        return container

    def get_lazy_value(self, node: Node) -> Any:
        """Return the value of `node` as an expression reads it.

        Mappings are lazy views, so that an expression depends only on the keys that it reads.
        """
        while not isinstance(node, ConstantNode | ContainerNode):
            node = self._evaluate_operator(node)
        if isinstance(node, ConstantNode):
            if type(node.value) is dict:
                return self._make_view(node.value, {})
            return node.value
        if type(node.base) is dict:
            return self._make_view(node.base, node.varying_children)
        if any(active.path[: len(node.path)] == node.path for active in self._evaluation_stack):
            return ListView(self._make_view(dict(enumerate(node.base)), node.varying_children))
        return self.resolve_node(node)

    def _make_view(self, base: dict[Any, Any], varying_children: dict[Any, Node]) -> View:
        def load_value(key: Any) -> Any:
            return self.get_lazy_value(varying_children.get(key) or ConstantNode(base[key]))

        return View(base, load_value)

    def _evaluate_operator(self, node: SampledNode | ComputedNode | ChoiceNode) -> Node:
        """Return the cached result of `node`, which may contain further operators."""
        result = self._results_by_name.get(node.name)
        if result is not None:
            return result
        if isinstance(node, SampledNode):
            result = ConstantNode(self._draw(node.name, node.domain))
        elif isinstance(node, ChoiceNode):
            result = node.options[self._select_option_index(node)]
        else:
            result = self._compile_result(node, self._compute_value(node))
        self._results_by_name[node.name] = result
        return result

    def _select_option_index(self, node: ChoiceNode) -> int:
        if node.name in self._option_indices:
            return min(self._option_indices[node.name], len(node.options) - 1)
        if node.is_grid and self._discovered_grids is not None:
            self._discovered_grids.append(node)
            return 0
        return int(self._draw(node.name, node.domain))

    def _compute_value(self, node: ComputedNode) -> Any:
        if any(active.name == node.name for active in self._evaluation_stack):
            cycle = [format_path(active.path) for active in [*self._evaluation_stack, node]]
            raise self._make_error(node, f"it depends on itself: {' -> '.join(cycle)}")
        if node.scope.count("@eval") >= _MAX_NESTED_RESULTS:
            raise self._make_error(node, f"its results nest more than {_MAX_NESTED_RESULTS} deep")
        self._evaluation_stack.append(node)
        try:
            return copy_tree(materialise_views(self._call_source(node)))
        except SpecError:
            raise
        except RecursionError:
            raise self._make_error(node, "its chain of dependencies is too long") from None
        except TuneError as error:
            raise self._make_error(node, str(error)) from error
        except Exception as error:
            raise self._make_error(node, f"{type(error).__name__}: {error}") from error
        finally:
            self._evaluation_stack.pop()

    def _compile_result(self, node: ComputedNode, value: Any) -> Node:
        if type(value) not in (dict, list, tuple):
            return ConstantNode(value)
        diagnostics = self._diagnostics.copy_without_messages()
        scope = f"{node.scope}@eval={compute_digest(compute_fingerprint(value))}"
        result = Compiler(diagnostics).compile_value(value, node.path, scope)
        diagnostics.raise_errors()
        return result

    def _call_source(self, node: ComputedNode) -> Any:
        spec = self.get_lazy_value(self._root)
        rng = self._make_rng(node.name)
        if isinstance(node.source, str):
            from tunecli.spec.expressions import evaluate_expression  # Imports simpleeval.

            array_type: type[list[Any]] = RandomArray
            if type(node.source) is MigratedString:
                array_type = list
            return evaluate_expression(node.source, spec, rng, array_type)
        function = partial(Sampled(node.source).sample, SpecOrConfigView(spec))
        return call_with_seeded_globals(function, rng)

    def _make_error(self, node: ComputedNode, reason: str) -> SpecError:
        kind = "eval" if isinstance(node.source, str) else "sample_from"
        message = f"the {kind} of {format_path(node.path)} failed: {reason}"
        location = self._diagnostics.get_location((*node.path, "eval"))
        return SpecError([location.format_error(message)])


def call_with_seeded_globals(function: Callable[[], Any], rng: random.Random) -> Any:
    """Call `function` with the global generators of `random` and numpy seeded from `rng`.

    Users' functions sample from those generators, so this makes them follow the spec's `seed`.
    The generators' states are restored afterwards.
    """
    numpy_random = getattr(sys.modules.get("numpy"), "random", None)
    python_state = random.getstate()
    numpy_state = numpy_random and numpy_random.get_state()
    random.seed(rng.getrandbits(64))
    numpy_seed = [rng.getrandbits(32), rng.getrandbits(32)]
    try:
        if numpy_random:
            numpy_random.seed(numpy_seed)
        return function()
    finally:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
