"""Finding the rows that only sum up other rows, and so would be counted twice.

The word is not enough, since Total is also a company's name. The arithmetic is not enough either, since
small numbers add up by chance. A row is taken for a total when both agree.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from treadle_tools.csv_files.numbers import MARKS, is_number, read_number
from treadle_tools.csv_files.rows import Row

_WORDS = (
    r"(?:sub-?)?total(?:s|e|t|es)?|sum|summa|(?:zwischen|gesamt)?summe|(?:ins)?gesamt|totaal|somme|suma|"
    r"razem|celkem|yhteensä|i alt|toplam|итого|всего|合计|合計|average|mean"
)
_TOTAL = re.compile(rf"\b(?:{_WORDS})\b", re.IGNORECASE)
_ONLY_TOTAL = re.compile(rf"(?:grand )?(?:{_WORDS}) ?:?", re.IGNORECASE)
_LONGEST_LABEL = 60


class _Sums:
    """The sum and the count of each column's numbers in some rows, under each decimal mark."""

    def __init__(self, rows: Sequence[Row] = ()) -> None:
        self.rows = 0
        self._sums: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._counts: defaultdict[tuple[int, str], int] = defaultdict(int)
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self.rows += 1
        for place, cell in enumerate(row.cells):
            for mark in MARKS:
                if number := read_number(cell, mark):
                    self._sums[place, mark] += number.value
                    self._counts[place, mark] += 1

    def match(self, row: Row) -> bool:
        """Whether a number in the row is its column's sum, or its mean if the row says so."""
        is_mean = re.search(r"average|mean", _label(row), re.IGNORECASE)
        for (place, mark), count in self._counts.items():
            number = read_number(row.cells[place], mark) if place < len(row.cells) else None
            if number and number.value:
                expected = self._sums[place, mark] / (count if is_mean else 1)
                # A spreadsheet adds up the exact values, and shows each of them rounded.
                slack = min(10.0 ** -len(number.fraction) * math.sqrt(count), abs(expected) / 50)
                if math.isclose(number.value, expected, abs_tol=slack):
                    return True
        return False


def says_total(cell: str) -> bool:
    return len(cell) <= _LONGEST_LABEL and _TOTAL.search(cell) is not None


def find_totals(body: Sequence[Row]) -> tuple[set[int], list[str]]:
    """The lines of the totals and subtotals, and a note on a last row that may be one and is kept."""
    if len(body) < 2:
        return set(), []
    labelled = {row.line for row in body if says_total(_label(row))}
    totals = _that_add_up(body, labelled) if labelled else set()
    last, above = body[-1], [row for row in body[:-1] if row.line not in totals]
    if last.line in totals or not above:
        return totals, []
    has_hole = any(
        not cell and all(other.cells[place : place + 1] != [""] for other in above)
        for place, cell in enumerate(last.cells)
    )
    is_only_total = _ONLY_TOTAL.fullmatch(_label(last)) and labelled - totals == {last.line}
    if is_only_total and has_hole:
        return totals | {last.line}, []
    if is_only_total:
        return totals, [f"line {last.line} says {_label(last)!r} but does not add up, so it counts as data"]
    if has_hole and not _label(last) and not last.cells[0] and len(above) > 1 and _Sums(above).match(last):
        return totals | {last.line}, []
    return totals, []


def _label(row: Row) -> str:
    """The row's first cell that is not a number."""
    return next((cell for cell in row.cells if cell and not is_number(cell)), "")


def _that_add_up(body: Sequence[Row], labelled: set[int]) -> set[int]:
    """The labelled rows that sum up the rows since the last total, all rows above, or all rows below."""
    totals, group, everything = set(), _Sums(), _Sums()
    for row in body:
        if row.line not in labelled:
            group.add(row)
            everything.add(row)
        elif group.match(row) or everything.match(row):
            totals.add(row.line)
            group = _Sums()
    if body[0].line in labelled and everything.rows > 1 and everything.match(body[0]):
        totals.add(body[0].line)
    return totals
