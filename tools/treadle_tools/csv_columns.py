"""What the cells of a CSV column mean. Where that is in doubt, they stay text and a note says why."""

import math
import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

Value = int | float | str | None

_MISSING = re.compile(r"n/?a|nan|null|none|[-+]?inf(inity)?|-+|\u2014|#[a-z/0]+[!?]?", re.IGNORECASE)
_MONEY = r"[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CAD|AUD"
_UNIT = re.compile(rf"{_MONEY}|(?:%|°[CF]|(?<= )(?:[km]?g|[kcm]?m|ml|lbs?|kWh|pcs))$")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?((0|[1-9]\d*|[1-9]\d{{0,2}}([{groups} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, groups in ((".", ","), (",", "."))
}
_DAY_FIRST = [f"%d{mark}%m{mark}{year}" for mark in "/-." for year in ("%Y", "%y")]
_MONTH_FIRST = [f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]
_NAMED = ["%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y"]
_DATES = [
    day + clock
    for day in ("%Y/%m/%d", *_DAY_FIRST, *_MONTH_FIRST, *_NAMED)
    if day != "%d.%m.%y"  # Version numbers look like this.
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]


class Column(NamedTuple):
    type: str
    values: Sequence[Value]
    notes: Sequence[str] = ()


def is_number(cell: str) -> bool:
    return any(_number(cell, mark) is not None for mark in _NUMBERS)


def decimal_marks(cells: Sequence[str]) -> set[str]:
    """The decimal marks under which all of these cells are numbers."""
    present = [cell for cell in set(cells) if not _is_missing(cell)]
    return {mark for mark in _NUMBERS if all(_number(cell, mark) is not None for cell in present)}


def read_column(cells: Sequence[str], lines: Sequence[int], marks: set[str]) -> Column:
    """Type a column. `marks` are the decimal marks that it may be using."""

    def example(cell: str) -> str:
        return f"{cell[:60]!r} on line {lines[cells.index(cell)]}"

    def as_text(*notes: str) -> Column:
        return Column("TEXT", [cell or None for cell in cells], notes)

    distinct = [cell for cell in dict.fromkeys(cells) if cell]
    present = [cell for cell in distinct if not _is_missing(cell)]
    if not present:
        return as_text()
    notes = [f"{example(cell)} is read as NULL" for cell in distinct if _is_missing(cell)]
    readings = [{cell: _number(cell, mark) for cell in present} for mark in marks]
    if readings:
        units = {"".join(_UNIT.findall(cell)) for cell in present} - {""}
        if len(units) > 1:
            return as_text(f"kept as text, because it mixes the units {', '.join(sorted(units))}")
        if unclear := next((cell for cell in present if readings[0][cell] != readings[-1][cell]), None):
            return as_text(f"kept as text: {example(unclear)} may have decimals or thousands. Ask which")
        whole = all(isinstance(number, int) for number in readings[0].values())
        notes += [f"its unit is {unit}" for unit in units]
        return Column("INTEGER" if whole else "REAL", [readings[0].get(cell) for cell in cells], notes)
    if dates := [found for form in _DATES if (found := _dates(present, form))]:
        if unclear := next((cell for cell in present if dates[0][cell] != dates[-1][cell]), None):
            return as_text(f"kept as written: {example(unclear)} may be day first or month first. Ask which")
        return Column("TEXT", [dates[0].get(cell) for cell in cells], notes)
    odd = [cell for cell in present if not is_number(cell)]
    if len(odd) * 2 <= len(present) and not any(cell.isdigit() for cell in odd):
        cause = f"{example(odd[0])} is not a number" if odd else "it mixes decimal points and commas"
        return as_text(f"kept as text, because {cause}. Sums and comparisons will be wrong without cleaning")
    spellings: dict[str, str] = {}
    for cell in present:
        first = spellings.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if first != cell:
            return as_text(f"{example(first)} and {example(cell)} count as different values")
    return as_text()


def _is_missing(cell: str) -> bool:
    return not cell or _MISSING.fullmatch(cell) is not None


def _number(cell: str, mark: str) -> int | float | None:
    """None also for digits that a number would spoil: a leading zero, or more than SQLite can hold."""
    text = _UNIT.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-").strip()
    if text.endswith("-") or (text.startswith("(") and text.endswith(")")):
        text = "-" + text.strip("() ").removesuffix("-")
    if not _NUMBERS[mark].fullmatch(text):
        return None
    text = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
    if text.lstrip("-+").isdigit():
        return int(text) if len(text) <= 20 and abs(int(text)) < 2**63 else None
    number = float(text)
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _dates(cells: Sequence[str], form: str) -> dict[str, str] | None:
    iso = "%Y-%m-%d %H:%M:%S" if "%M" in form else "%Y-%m-%d"
    try:
        return {cell: datetime.strptime(cell, form).strftime(iso) for cell in cells}
    except ValueError:
        return None
