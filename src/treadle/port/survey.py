"""A first reading of a module: what its names were imported as, and how they are used."""

from collections.abc import Collection

import libcst as cst
from libcst.helpers import get_full_name_for_node

from treadle.port import names


def dotted(node: cst.CSTNode | None) -> str:
    """The text of `a.b.c`, looking through subscripts. It is empty for any other expression."""
    if isinstance(node, cst.Subscript):
        return dotted(node.value)
    if isinstance(node, cst.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def local_name(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


class Survey(cst.CSTVisitor):
    """Scopes are not told apart: a name that is imported anywhere counts as imported everywhere."""

    def __init__(self, module: cst.Module, own_packages: Collection[str]) -> None:
        self.origins: dict[str, str] = {}
        """Each imported name's full name."""
        self.used: set[str] = set()
        """Every name and chain of attributes outside imports, such as `lg.StateGraph`."""
        self.defined: set[str] = set()
        self.made_by: dict[str, str] = {}
        """The function or class whose call a variable was assigned."""
        self._own_packages = own_packages
        module.visit(self)

    def is_ported(self, module: str) -> bool:
        """A package that is itself in the folder is ported there, so imports of it stay."""
        return names.is_ported(module) and module.partition(".")[0] not in self._own_packages

    def source_of(self, node: cst.ImportFrom) -> str | None:
        """The module of a `from` import, if it is one to port."""
        module = "" if node.relative else dotted(node.module)
        return module if self.is_ported(module) else None

    def origin(self, chain: str) -> str:
        """The full name behind a chain whose first name was imported, or else the empty string."""
        first, dot, rest = chain.partition(".")
        return f"{self.origins[first]}{dot}{rest}" if first in self.origins else ""

    def library_name(self, node: cst.CSTNode) -> str:
        """The last part of a name that comes from LangGraph, LangChain or Treadle, such as `StateGraph`."""
        origin = self.origin(dotted(node))
        return origin.rpartition(".")[2] if names.is_ported(origin) or origin.startswith("treadle.") else ""

    def uses_of(self, name: str) -> list[str]:
        """The full name behind each use of an imported name."""
        return sorted(self.origin(chain) for chain in self.used if chain.partition(".")[0] == name)

    def visit_Import(self, node: cst.Import) -> bool:
        for alias in node.names:
            self.origins[local_name(alias)] = alias.evaluated_name if alias.asname else local_name(alias)
        return False

    def visit_ImportFrom(self, node: cst.ImportFrom) -> bool:
        module = "." * len(node.relative) + dotted(node.module)
        if not isinstance(node.names, cst.ImportStar):
            self.origins.update({local_name(each): f"{module}.{each.evaluated_name}" for each in node.names})
        return False

    def visit_Attribute(self, node: cst.Attribute) -> bool:
        if chain := dotted(node):
            self.used.add(chain)
        node_below = node.value
        while isinstance(node_below, cst.Attribute):
            node_below = node_below.value
        if not isinstance(node_below, cst.Name):
            node_below.visit(self)
        return False

    def visit_Name(self, node: cst.Name) -> None:
        self.used.add(node.value)

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self.defined.add(node.name.value)

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self.defined.add(node.name.value)

    def visit_Assign(self, node: cst.Assign) -> None:
        for target in node.targets:
            self.defined.add(dotted(target.target))
            if isinstance(node.value, cst.Call):
                self.made_by[dotted(target.target)] = get_full_name_for_node(node.value.func) or ""


def split_module(full_name: str) -> tuple[str, str]:
    """`langgraph.graph.StateGraph.compile` as its module and the name in it: `StateGraph`."""
    module, *rest = full_name.split(".")
    while rest and names.is_module(f"{module}.{rest[0]}"):
        module += f".{rest.pop(0)}"
    return module, rest[0] if rest else ""
