import ast
from graphlib import TopologicalSorter

from tests.support.project import REPOSITORY_ROOT


def read_import_graph():
    """Return the modules that each module imports, in functions and for type checking too."""
    paths = {}
    for path in REPOSITORY_ROOT.glob("tunecli/**/*.py"):
        parts = path.relative_to(REPOSITORY_ROOT).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    imported.add(submodule if submodule in paths else node.module)
        graph[module] = imported & paths.keys()
    return graph


def test_modules_have_no_import_cycle():
    graph = read_import_graph()
    order = list(TopologicalSorter(graph).static_order())  # Raises CycleError, naming the cycle.
    assert order.index("tunecli.model.trial") < order.index("tunecli.engine.engine")
