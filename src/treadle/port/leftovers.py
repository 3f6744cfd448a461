"""Finding what the port cannot rewrite, and saying what to do about each."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from treadle.port import names
from treadle.port.survey import Survey, dotted, local_name, split_module


class Leftover(NamedTuple):
    line: int
    advice: str
    cell: int | None = None
    """The cell's number, from 1, if the file is a notebook."""


SQL = re.compile(
    r"\b(?:from|into|update|join|truncate|table(?:\s+if\s+(?:not\s+)?exists)?)\s+(?:\w+\.)?[\\\"'`]*"
    r"(checkpoints|checkpoint_(?:blobs|writes|migrations)|store_(?:vectors|migrations)|writes|store)\b",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    r"\b(?:SELECT|DELETE|INSERT|UPDATE|TRUNCATE|DROP|ALTER|CREATE)\b|\bselect\s+(?:\*|distinct|count\()"
    r"|\b(?:thread_id|checkpoint_id|prefix)\b|\bdelete from\b"
)
_TABLE_NAME = re.compile(r"checkpoint_(?:blobs|writes|migrations)")
_MODULE_NAME = re.compile(r"(?:langgraph|langchain\.(?:agents|chat_models|embeddings))(?:\.\w+)+(?::\w+)?")
_FILE_NAME = re.compile(r"langgraph\.(?:json|db|sqlite3?|log|png|md|txt|ya?ml|com|dev)")
_REQUIREMENT = re.compile(
    r"""(?:^\s*(?:- )?|["'])(langgraph(?![-_]sdk)(?:[-_][\w-]+)?|langchain)"""
    r"""(?:\[[\w, -]*\])?\s*(?:[=<>~!;@#]|["']|$)"""
)

_ON_TABLES = (
    "This names LangGraph's table {!r}, which Treadle does not have. Use the saver's list_threads, list and "
    "delete_thread, the graph's get_state_history, or the store's own methods."
)
_KEYWORDS = {
    "serde": "Treadle stores values in its own format. Drop serde=, and use register_type for your classes.",
    "transformers": "Stream transformers are absent. Read graph.stream or graph.astream_events instead.",
    "messages_modifier": "Give prompt= instead. As a function, it takes the state and not its messages.",
}
_METHODS = {
    **dict.fromkeys(
        ("put_writes", "aput_writes", "get_next_version"),
        "A saver is written only by its graph. Use graph.update_state.",
    ),
    "stream_events": "Use astream_events(version='v2'), or stream.",
}
_BASES = ("BaseCheckpointSaver", "Saver", "Store")


def in_python(module: cst.Module, survey: Survey) -> list[Leftover]:
    finder = _Finder(survey)
    MetadataWrapper(module, unsafe_skip_copy=True).visit(finder)
    return sorted(set(finder.found))


def in_sql(text: str) -> list[Leftover]:
    return [Leftover(line + 1, advice) for line, advice in _tables_in(text)]


def in_requirements(text: str) -> list[Leftover]:
    advice = "The ported code does not need {}. Depend on treadle[langchain] in its place."
    return [
        Leftover(number, advice.format(found[1]))
        for number, line in enumerate(text.splitlines(), 1)
        if not line.lstrip().startswith(("#", "keywords", "name", "description"))
        for found in _REQUIREMENT.finditer(line)
    ]


def _tables_in(text: str) -> Iterator[tuple[int, str]]:
    """Each use of one of LangGraph's tables, with how many lines down it is."""
    line = place = 0
    for found in SQL.finditer(text) if _STATEMENT.search(text) else ():
        line, place = line + text.count("\n", place, found.start()), found.start()
        yield line, _ON_TABLES.format(found[1])


class _Finder(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, survey: Survey) -> None:
        self.found: list[Leftover] = []
        self._survey = survey

    def _add(self, node: cst.CSTNode, advice: str, lines_down: int = 0) -> None:
        self.found.append(Leftover(self.get_metadata(PositionProvider, node).start.line + lines_down, advice))

    def _unported(self, node: cst.CSTNode, name: str) -> None:
        self._add(node, f"{name} was not ported. {names.advice(name)}")

    def _module(self, alias: cst.ImportAlias, module: str) -> None:
        uses = map(split_module, self._survey.uses_of(local_name(alias)))
        missing = [f"{place}.{name}".rstrip(".") for place, name in uses if not names.home_of(place, name)]
        for name in missing:
            self._unported(alias, name)
        if not missing:
            self._add(
                alias, f"Import the names that you use from {module}, and port again; or drop the import."
            )

    def visit_Import(self, node: cst.Import) -> None:
        for alias in node.names:
            if self._survey.is_ported(alias.evaluated_name):
                self._module(alias, alias.evaluated_name)

    def visit_ImportFrom(self, node: cst.ImportFrom) -> None:
        module = self._survey.source_of(node)
        if module is None:
            return
        if isinstance(node.names, cst.ImportStar):
            self._add(node, f"Import the names that you use from {module}, and port again.")
            return
        for alias in node.names:
            name = f"{module}.{alias.evaluated_name}"
            if names.is_module(name):
                self._module(alias, name)
            else:
                self._unported(alias, name)

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        for base in node.bases:
            if (name := self._survey.library_name(base.value)).endswith(_BASES):
                self._add(node, f"Treadle's {name} has other methods to override. Follow docs/extending.md.")

    def visit_Call(self, node: cst.Call) -> None:
        method = node.func.attr.value if isinstance(node.func, cst.Attribute) else ""
        if method in _METHODS:
            self._add(node, f"{method} is absent. {_METHODS[method]}")
        if method == "compile" or self._survey.library_name(node.func):
            for arg in node.args:
                if advice := _KEYWORDS.get(dotted(arg.keyword)):
                    self._add(arg, advice)

    def visit_Expr(self, node: cst.Expr) -> bool:
        """A docstring is prose."""
        return not isinstance(node.value, cst.SimpleString)

    def visit_SimpleString(self, node: cst.SimpleString) -> None:
        text = node.raw_value
        if _MODULE_NAME.fullmatch(text) and not _FILE_NAME.fullmatch(text):
            self._add(node, f"This text names {text}. If it is patched or imported, name treadle.langchain.")
        elif _TABLE_NAME.fullmatch(text):
            self._add(node, _ON_TABLES.format(text))
        self._sql(node)

    def visit_FormattedString(self, node: cst.FormattedString) -> None:
        self._sql(node)

    def visit_ConcatenatedString(self, node: cst.ConcatenatedString) -> None:
        self._sql(node)

    def _sql(self, node: cst.CSTNode) -> None:
        for lines_down, advice in _tables_in(cst.Module([]).code_for_node(node)):
            self._add(node, advice, lines_down)
