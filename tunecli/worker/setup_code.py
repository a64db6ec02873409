"""Detecting set-up: code whose effects a library that is imported after it could observe.

Setting a variable, seeding a generator, configuring `logging` and patching a module are examples.
They cannot all be listed, so every call counts as set-up unless it is known to have no such effect,
and so does every assignment to an attribute or an item.
"""

import ast
import re
from collections.abc import Iterator

type Function = ast.FunctionDef | ast.AsyncFunctionDef

#: Qualified names of calls that only compute or declare a value.
_PURE_CALLS = re.compile(
    r"""
    abs|all|any|bool|bytes|callable|dict|dir|enumerate|float|format|frozenset|getattr|hasattr|int
    |isinstance|issubclass|len|list|max|min|object|print|property|range|repr|reversed|round|set
    |slice|sorted|str|sum|super|tuple|type|vars|zip|globals
    |(argparse|collections|dataclasses|datetime|enum|functools|itertools|math|operator|re|string
      |typing|typing_extensions|os\.path|platform)\..+
    |pathlib\.Path(\.cwd|\.home)?|logging\.getLogger|time\.(time|monotonic|perf_counter)
    |os\.(getenv|getcwd|getpid|cpu_count|environ\.get)|importlib\.util\.find_spec|json\.(load|dump)s
    |torch\.(device|cuda\.is_available)|numpy\.(array|arange|linspace|zeros|ones)
    |tunecli\.get_\w+
    """,
    re.VERBOSE,
)
#: Methods of strings, mappings, paths and argument parsers, whose owner's type is not known.
_PURE_METHODS = re.compile(
    r"get|items|keys|values|format|join|r?split|[lr]?strip|lower|upper|(starts|ends)with"
    r"|resolve|absolute|expanduser|exists|add_argument(_group)?|parse(_known)?_args"
)
_CONSTRUCTORS = ("__init__", "setup", "_setup")


class SetupDetector:
    """Classifies the statements of `module` as set-up or not."""

    def __init__(self, module: ast.Module) -> None:
        self._module = module
        self._qualified_names: dict[str, str] = {}
        self._functions: dict[str, Function] = {}
        self._classes: set[str] = set()
        self._function_has_setup: dict[Function, bool] = {}
        for node in walk_executed_nodes(module):
            self._record_binding(node)

    def is_setup(self, node: ast.AST) -> bool:
        """Return whether `node` itself, apart from its children, may be set-up."""
        if isinstance(node, ast.Call):
            return not self._is_pure_call(node.func)
        if isinstance(node, ast.Attribute | ast.Subscript):
            return not isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.AugAssign):  # `path += [...]` changes a list in place.
            return not isinstance(node.value, ast.Constant)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return any(map(self._is_setup_decorator, node.decorator_list))
        return False

    def has_setup_before(self, line: int) -> bool:
        """Return whether set-up may have run before `line`, in the innermost scope around it."""
        scope, is_method = _find_scope(self._module, line)
        if is_method and getattr(scope, "name", None) not in _CONSTRUCTORS:
            return True  # Other methods have run on the instance.
        last_line = line - 1
        nodes = [node for statement in scope.body for node in walk_executed_nodes(statement)]
        for node in nodes:
            if isinstance(node, ast.For | ast.While) and _contains_line(node, line):
                last_line = max(last_line, node.end_lineno or line)
        for node in nodes:
            end_line = getattr(node, "end_lineno", None)
            if end_line is not None and end_line <= last_line and self.is_setup(node):
                return True
        # Statements that `;` puts before an import on its own line.
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        if any(node.lineno == line for node in imports):
            return any(self.is_setup(node) for node in nodes if getattr(node, "lineno", 0) == line)
        return False

    def _record_binding(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top_name = alias.name.partition(".")[0]
                if alias.asname:
                    self._qualified_names[alias.asname] = alias.name
                else:
                    self._qualified_names[top_name] = top_name
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                self._qualified_names[alias.asname or alias.name] = f"{module}.{alias.name}"
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            self._functions[node.name] = node
        elif isinstance(node, ast.ClassDef):
            self._classes.add(node.name)

    def _is_pure_call(self, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Name) and callee.id in self._functions:
            return not self._has_setup_inside(self._functions[callee.id])
        if isinstance(callee, ast.Name) and callee.id in self._classes:
            return False
        first_name, dot, attributes = ast.unparse(callee).partition(".")
        qualified_name = self._qualified_names.get(first_name, first_name) + dot + attributes
        if _PURE_CALLS.fullmatch(qualified_name):
            return True
        return isinstance(callee, ast.Attribute) and bool(_PURE_METHODS.fullmatch(callee.attr))

    def _is_setup_decorator(self, decorator: ast.expr) -> bool:
        """An imported decorator is taken to wrap its target and do nothing else."""
        if isinstance(decorator, ast.Call):
            decorator = decorator.func
        if isinstance(decorator, ast.Name) and decorator.id in self._functions:
            return self._has_setup_inside(self._functions[decorator.id])
        return False

    def _has_setup_inside(self, function: Function) -> bool:
        if function not in self._function_has_setup:
            self._function_has_setup[function] = True  # The answer for a recursive call.
            self._function_has_setup[function] = any(
                self.is_setup(node) or isinstance(node, ast.Import | ast.ImportFrom)
                for statement in function.body
                for node in walk_executed_nodes(statement)
            )
        return self._function_has_setup[function]


def get_executed_children(node: ast.AST) -> list[ast.AST]:
    """Return the children that run when `node` runs: no function body, annotation or decorator."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        defaults = [*node.args.defaults, *node.args.kw_defaults]
        return [default for default in defaults if default is not None]
    if isinstance(node, ast.ClassDef):
        return [*node.bases, *node.keywords, *node.body]
    if isinstance(node, ast.AnnAssign):
        if node.value is None:
            return []
        return [node.target, node.value]
    return list(ast.iter_child_nodes(node))


def walk_executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its executed descendants, in source order."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(get_executed_children(current))


def _contains_line(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _find_scope(module: ast.Module, line: int) -> tuple[ast.Module | Function, bool]:
    """Return the innermost function around `line`, or `module`, and whether it is a method."""
    scope: ast.Module | Function = module
    methods: list[ast.stmt] = []
    for node in ast.walk(module):  # Breadth first, so the last match is the innermost.
        if isinstance(node, ast.ClassDef):
            methods += node.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _contains_line(node, line):
            scope = node
    return scope, scope in methods
