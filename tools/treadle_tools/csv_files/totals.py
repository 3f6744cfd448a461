"""Finding the rows that only sum up other rows, and so would be counted twice.

The word is not enough, since Total is also a company's name. The arithmetic is not enough either, since
small numbers add up by chance. A row is taken for a total when both agree.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from treadle_tools.csv_files.numbers import MARKS, Number, is_number, read_number
from treadle_tools.csv_files.rows import Row

_WORDS = (
    r"(?:sub-?)?total(?:s|e|t|es)?|sum|summa|(?:zwischen|gesamt)?summe|(?:ins)?gesamt|totaal|somme|suma|"
    r"razem|celkem|yhteensä|i alt|toplam|итого|всего|合计|合計|average|mean|"
    r"(?:gesamt)?ergebnis|(?:total|del)summa|subtotaal|eindtotaal|összesen|ukupno|σύνολο|разом|总计|小计|総計|小計|"
    r"합계"
)
_TOTAL = re.compile(rf"\b(?:{_WORDS})\b", re.IGNORECASE)
_ONLY_TOTAL = re.compile(rf"(?:grand )?(?:{_WORDS}) ?:?", re.IGNORECASE)
_LONGEST_LABEL = 60
_MOST_TRAILING_ROWS = 3

Reading = tuple[int, str]
"""A column's place, and a decimal mark to read it with."""


class _Sums:
    """The sum and the count of each column's numbers in some rows, under each decimal mark."""

    def __init__(self) -> None:
        self._sums: defaultdict[Reading, float] = defaultdict(float)
        self._counts: defaultdict[Reading, int] = defaultdict(int)

    def add(self, numbers: Mapping[Reading, Number]) -> None:
        for reading, number in numbers.items():
            self._sums[reading] += number.value
            self._counts[reading] += 1

    def match(self, row: Row) -> bool:
        """Whether a number in the row is its column's sum, or its mean if the row says so."""
        is_mean = re.search(r"average|mean", _label(row), re.IGNORECASE)
        for reading, number in _numbers(row).items():
            if number.value and (count := self._counts.get(reading)):
                expected = self._sums[reading] / (count if is_mean else 1)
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
    labelled = {row.line for row in body if _TOTAL.search(" ".join(row.cells)) and says_total(_label(row))}
    totals = _that_add_up(body, labelled) if labelled else set()
    last, above = body[-1], [row for row in body[:-1] if row.line not in totals]
    if last.line in totals or not above:
        return totals, []
    trailing = [row for row in body if row.line > min(totals)] if len(totals) == 1 else []
    if 0 < len(trailing) <= _MOST_TRAILING_ROWS and body[0].line not in totals and not labelled - totals:
        return totals, [
            f"line {trailing[0].line} comes after the total, and counts as data. Check that it is"
        ]
    has_hole = any(
        not cell and all(other.cells[place : place + 1] != [""] for other in above)
        for place, cell in enumerate(last.cells)
    )
    is_only_total = _ONLY_TOTAL.fullmatch(_label(last)) and labelled - totals == {last.line}
    if is_only_total and has_hole:
        return totals | {last.line}, []
    if is_only_total:
        return totals, [f"line {last.line} says {_label(last)!r} but does not add up, so it counts as data"]
    if has_hole and not _label(last) and not last.cells[0] and len(above) > 1:
        totals |= _that_add_up([*above, last], {last.line})
    return totals, []


def _label(row: Row) -> str:
    """The row's first cell that is not a number."""
    return next((cell for cell in row.cells if cell and not is_number(cell)), "")


def _numbers(row: Row, readings: Iterable[Reading] | None = None) -> dict[Reading, Number]:
    return {
        (place, mark): number
        for place, mark in (product(range(len(row.cells)), MARKS) if readings is None else readings)
        if place < len(row.cells) and (number := read_number(row.cells[place], mark))
    }


def _that_add_up(body: Sequence[Row], labelled: set[int]) -> set[int]:
    """The labelled rows that sum up the rows since the last total, all rows above, or all rows below."""
    readings = {reading for row in body if row.line in labelled for reading in _numbers(row)}
    totals, group, everything = set(), _Sums(), _Sums()
    for row in body:
        if row.line not in labelled:
            numbers = _numbers(row, readings)
            group.add(numbers)
            everything.add(numbers)
        elif group.match(row) or everything.match(row):
            totals.add(row.line)
            group = _Sums()
    if body[0].line in labelled and len(body) > 2 and everything.match(body[0]):
        totals.add(body[0].line)
    return totals
