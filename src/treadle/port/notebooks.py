"""A notebook's code cells as one module, so that an import in one cell explains a call in another."""

import json
import re
from typing import Any

import libcst as cst

from treadle.port.leftovers import Leftover

_NEXT_CELL = "#<treadle: next cell>\n"
_MASK = "pass  #<treadle: masked>"
_MAGIC = re.compile(r"^([ \t]*)(?=[%!][%!\w]|\w+ *= *[%!]\w)", re.MULTILINE)


class Notebook:
    def __init__(self, source: bytes) -> None:
        """Raises ValueError if it is no notebook."""
        self._text = source.decode()
        self._data = json.loads(self._text)
        self._cells: list[tuple[int, dict[str, Any], str]] = []
        self.unread: list[Leftover] = []
        """The cells that speak of LangGraph and do not parse."""
        try:
            for number, cell in enumerate(self._data["cells"], 1):
                if cell["cell_type"] == "code":
                    self._read(number, cell)
        except (KeyError, TypeError):
            raise ValueError("it has no list of cells") from None

    def _read(self, number: int, cell: dict[str, Any]) -> None:
        text = "".join(cell["source"])
        for code in (text, _MAGIC.sub(rf"\1{_MASK}", text)):  # IPython's own lines are not Python.
            try:
                cst.parse_module(code)
            except cst.ParserSyntaxError:
                continue
            self._cells.append((number, cell, code))
            return
        if re.search(r"\b(?:from|import) lang(?:graph|chain)\b", text):
            self.unread.append(Leftover(1, "This cell does not parse, and was left as it is.", number))

    @property
    def code(self) -> str:
        return _NEXT_CELL.join(f"{code}\n" for _, _, code in self._cells)

    def with_code(self, code: str) -> bytes:
        """The notebook's file with this code in its cells, written as it was."""
        for (_, cell, _), ported in zip(self._cells, code.split(_NEXT_CELL), strict=True):
            text = ported.removesuffix("\n").replace(_MASK, "")
            if text != "".join(cell["source"]):
                cell["source"] = text if isinstance(cell["source"], str) else text.splitlines(keepends=True)
        indent = re.match(r"\{\r?\n([ \t]+)", self._text)
        written = json.dumps(
            self._data, indent=indent[1] if indent else None, ensure_ascii=self._text.isascii()
        )
        written = written.replace("\n", "\r\n") if "\r\n" in self._text else written
        return (written + self._text[len(self._text.rstrip()) :]).encode()

    def located(self, leftover: Leftover, code: str) -> Leftover:
        """A leftover of the joined code, by its cell and its line there."""
        line = leftover.line
        for (number, _, _), text in zip(self._cells, code.split(_NEXT_CELL), strict=True):
            if line <= (length := text.count("\n") + 1):
                return Leftover(line, leftover.advice, number)
            line -= length
        return leftover
