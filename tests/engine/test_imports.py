"""What the engine imports, directly or through our other modules, and even inside a function."""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import trl_ext

ROOT = Path(trl_ext.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(module, for_typing):
    tree = ast.parse(MODULES[module].read_text(encoding="utf-8"))
    if not for_typing:
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def import_graph(for_typing):
    """The imports of each module of the engine, and of each of our other modules that those reach."""
    graph, waiting = {}, [name for name in MODULES if name.startswith("trl_ext.engine")]
    while waiting:
        module = waiting.pop()
        if module in MODULES and module not in graph:
            graph[module] = set(imports_of(module, for_typing))
            waiting += graph[module]
    return graph


def test_the_engine_has_no_import_cycle_even_for_typing():
    TopologicalSorter(import_graph(for_typing=True)).prepare()  # raises a CycleError that lists the modules


def test_the_engine_needs_only_the_libraries_that_it_names():
    packages = {name.partition(".")[0] for names in import_graph(for_typing=False).values() for name in names}
    assert packages - sys.stdlib_module_names == {"trl_ext", "torch", "transformers", "numpy", "psutil", "triton"}
