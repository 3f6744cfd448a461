"""Rules of the source's shape that ruff and import-linter cannot state."""

import ast
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
PACKAGES = {"src": "treadle", "agents": "treadle_agents", "tools": "treadle_tools"}
OF_THE_STANDARD_LIBRARY = {"_replace", "_make", "_asdict", "_fields", "_exit"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


@cache
def private_names(source):
    """The private names that some code defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                defined.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name):
                used.add(name)
    return set(filter(is_private, defined)), set(filter(is_private, used))


def borrowed(sources):
    """Each private name that a package uses, does not define, and could only have from another."""
    defined, used = defaultdict(set), defaultdict(set)
    for package, source in sources:
        own, wanted = private_names(source)
        defined[package] |= own
        used[package] |= wanted
    ours = set().union(*defined.values()) - OF_THE_STANDARD_LIBRARY
    return sorted((package, name) for package in used for name in (used[package] - defined[package]) & ours)


def test_no_package_uses_a_private_name_of_another():
    sources = [
        (path.relative_to(ROOT / folder).parts[: 2 if name == "treadle" else 1], path.read_text())
        for folder, name in PACKAGES.items()
        for path in (ROOT / folder / name).rglob("*.py")
    ]
    assert borrowed(sources) == []
    assert borrowed([*sources, ("newcomer", "graph._program")]) == [("newcomer", "_program")]


def test_no_module_imports_itself_through_others():
    """Imports inside functions count, and so do those that only type checkers see."""
    graph = grimp.build_graph(*PACKAGES.values(), cache_dir=None)
    # The top package only lists the public names, and loads each when it is asked for.
    imports = {
        module: graph.find_modules_directly_imported_by(module) - {"treadle"} for module in graph.modules
    }
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)
