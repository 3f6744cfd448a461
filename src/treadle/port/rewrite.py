"""Rewriting one module's imports and old keywords. All else, comments and layout too, stays as it is."""

import re
from collections.abc import Sequence
from typing import Any

import libcst as cst

from treadle.port import names
from treadle.port.survey import Survey, dotted, local_name, split_module

_OLD_KEYWORDS = {
    "StateGraph": {"config_schema": "context_schema", "input": "input_schema", "output": "output_schema"},
    "add_node": {"input": "input_schema", "retry": "retry_policy"},
    "task": {"retry": "retry_policy"},
    "entrypoint": {"config_schema": "context_schema", "retry": "retry_policy"},
    "create_react_agent": {"config_schema": "context_schema", "state_modifier": "prompt"},
    "create_supervisor": {"config_schema": "context_schema"},
    "create_swarm": {"config_schema": "context_schema"},
}
_PRAGMA = re.compile(r"#\s*(noqa|type:|pyright:|pylint:)")


def rewrite(module: cst.Module, survey: Survey) -> cst.Module:
    return module.visit(_Rewriter(survey))


def _expression(name: str) -> Any:
    return cst.parse_expression(name)


class _Rewriter(cst.CSTTransformer):
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._from_stars: set[str] = set()
        self._spelt_out: dict[str, str] = {}
        """The new text for each chain such as `langgraph.graph.END`, which a plain `import` allows."""
        for package, origin in survey.origins.items():
            if package == origin and survey.is_ported(package) and (homes := self._homes_of_uses(package)):
                self._spelt_out |= {old: f"{new}.{old.rpartition('.')[2]}" for old, new in homes.items()}

    def _homes_of_uses(self, module_name: str) -> dict[str, str] | None:
        """The new home of each name that is reached through an imported module, if all have one."""
        uses = {split_module(use) for use in self._survey.uses_of(module_name)}
        homes = {f"{module}.{name}": names.home_of(module, name) or "" for module, name in uses}
        return homes if all(homes.values()) else None

    def _home_of_module(self, module: str, alias: str) -> str | None:
        """The module that can stand in for one that was imported under a name."""
        homes = self._homes_of_uses(alias)
        if homes is None or any(old.rpartition(".")[0] != module for old in homes):
            return None
        only = set(homes.values()) or {names.home_of_module(module) or module}
        return only.pop() if len(only) == 1 else None

    def leave_Import(self, original_node: cst.Import, updated_node: cst.Import) -> cst.Import:
        ported = [new for alias in original_node.names for new in self._imported_modules(alias)]
        return original_node.with_changes(names=ported)

    def _imported_modules(self, alias: cst.ImportAlias) -> list[cst.ImportAlias]:
        module = alias.evaluated_name
        if not self._survey.is_ported(module):
            return [alias]
        if alias.asname:
            homes = [self._home_of_module(module, local_name(alias)) or module]
        else:
            homes = sorted(set((self._homes_of_uses(local_name(alias)) or {}).values())) or [module]
        *others, last = map(_expression, homes)
        return [*map(cst.ImportAlias, others), alias.with_changes(name=last)]

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> Any:
        new = self._spelt_out.get(dotted(original_node))
        return (
            _expression(new).with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar)
            if new
            else updated_node
        )

    def visit_ImportFrom(self, node: cst.ImportFrom) -> bool:
        return False

    def leave_ImportFrom(self, original_node: cst.ImportFrom, updated_node: cst.ImportFrom) -> Any:
        module = self._survey.source_of(updated_node)
        if module is None:
            return updated_node
        given = updated_node.names
        if isinstance(given, cst.ImportStar) and not (
            home := names.home_of_module(module) or module
        ).startswith(names.ADAPTER):
            return updated_node.with_changes(module=_expression(home))
        if not isinstance(given, cst.ImportStar) and _reaches_inside(module, given):
            return updated_node
        aliases = self._starred(module) if isinstance(given, cst.ImportStar) else given
        groups: dict[str, list[cst.ImportAlias]] = {}
        for alias in aliases:
            home, ported = self._ported(module, alias)
            groups.setdefault(home, []).append(ported)
        statements = [_import_from(updated_node, home, group) for home, group in groups.items()]
        if statements:
            return cst.FlattenSentinel(statements)
        return cst.RemoveFromParent() if self._from_stars else updated_node

    def _starred(self, module: str) -> list[cst.ImportAlias]:
        """The names that the code takes from an `import *`. The adapter has more, which could hide others."""
        survey = self._survey
        free = {chain.partition(".")[0] for chain in survey.used} - survey.defined - survey.origins.keys()
        taken = free & names.exports(names.home_of_module(module) or "") - self._from_stars
        self._from_stars |= taken
        return [cst.ImportAlias(cst.Name(name)) for name in sorted(taken)]

    def _ported(self, module: str, alias: cst.ImportAlias) -> tuple[str, cst.ImportAlias]:
        name = alias.evaluated_name
        if not names.is_module(f"{module}.{name}"):
            return names.home_of(module, name) or module, alias
        home = self._home_of_module(f"{module}.{name}", local_name(alias))
        if home is None:
            return module, alias
        package, _, last = home.rpartition(".")
        asname = alias.asname or (None if last == name else cst.AsName(cst.Name(name)))
        return package, alias.with_changes(name=cst.Name(last), asname=asname)

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> Any:
        """An import that was split gets a line for each part."""
        if len(original_node.body) > 1 or len(updated_node.body) < 2:
            return updated_node
        first, *others = updated_node.body
        ending = updated_node.trailing_whitespace
        if not (ending.comment and _PRAGMA.match(ending.comment.value)):
            ending = cst.TrailingWhitespace()
        lines = [cst.SimpleStatementLine([other], trailing_whitespace=ending) for other in others]
        return cst.FlattenSentinel([updated_node.with_changes(body=[first]), *lines])

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        renames = _OLD_KEYWORDS.get(self._called(original_node.func), {})
        given = {arg.keyword.value for arg in updated_node.args if arg.keyword}
        renames = {old: new for old, new in renames.items() if old in given and new not in given}
        if not renames:
            return updated_node
        args = [
            arg.with_changes(keyword=cst.Name(renames[arg.keyword.value]))
            if arg.keyword and arg.keyword.value in renames
            else arg
            for arg in updated_node.args
        ]
        return updated_node.with_changes(args=args)

    def _called(self, function: cst.BaseExpression) -> str:
        if not (isinstance(function, cst.Attribute) and function.attr.value == "add_node"):
            return self._survey.library_name(function)
        # Other libraries have an `add_node` too. Where it is not plain whose it is, the old keyword stays,
        # and the adapter accepts it.
        owner = function.value
        while (
            isinstance(owner, cst.Call) and isinstance(owner.func, cst.Attribute) and not dotted(owner.func)
        ):
            owner = owner.func.value
        maker = dotted(owner.func) if isinstance(owner, cst.Call) else dotted(owner)
        makers = (maker, *(self._survey.made_by.get(name, "") for name in (maker, maker.rpartition(".")[0])))
        is_builder = any(self._survey.origin(each).endswith(".StateGraph") for each in makers)
        return "add_node" if is_builder else ""


def _reaches_inside(module: str, aliases: Sequence[cst.ImportAlias]) -> bool:
    """Code that takes a middleware's private names needs LangChain's own class too, which runs as it is."""
    is_ready_made = module.startswith("langchain.agents.middleware.") and not module.endswith(".types")
    return is_ready_made and any(alias.evaluated_name.startswith("_") for alias in aliases)


def _import_from(original: cst.ImportFrom, module: str, aliases: Sequence[cst.ImportAlias]) -> cst.ImportFrom:
    """An import of some of the original's names, laid out as it was."""
    *others, last = aliases
    ported = original.with_changes(module=_expression(module))
    if isinstance(original.names, cst.ImportStar) or last.comma is original.names[-1].comma:
        return ported.with_changes(names=aliases)
    gap = getattr(last.comma, "whitespace_after", None)
    if original.rpar and isinstance(gap, cst.ParenthesizedWhitespace):  # It may hold a comment.
        comma = cst.Comma(whitespace_after=gap.with_changes(last_line=cst.SimpleWhitespace("")))
        return ported.with_changes(names=[*others, last.with_changes(comma=comma)], rpar=cst.RightParen())
    last = last.with_changes(comma=cst.MaybeSentinel.DEFAULT)
    return ported.with_changes(names=[*others, last], rpar=original.rpar and cst.RightParen())
