"""Rules for the package as a whole, read from its source. `lint-imports` checks the order of its layers."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

import jaxel

ROOT = Path(jaxel.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in ROOT.rglob("*.py")
}


def imports(node):
    """The modules imported at run time, within functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield name if (name := f"{node.module}.{alias.name}") in TREES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_imports_make_no_cycle():
    graph = {module: set(imports(tree)) & set(TREES) - {module} for module, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(TREES)


@pytest.mark.parametrize(
    ("name", "allowed"),
    [("__version_info__", {"jaxel.runtime.compat"}), ("_src", set()), ("clear_caches", set())],
)
def test_parts_of_jax_that_are_kept_out(name, allowed):
    def uses(tree):
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        return name in attributes or any(name in module.split(".") for module in imports(tree))

    assert {module for module, tree in TREES.items() if uses(tree)} == allowed
