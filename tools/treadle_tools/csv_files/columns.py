"""What the cells of a column mean. Where that is in doubt, they stay text and a note says why."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from treadle_tools.csv_files import dates
from treadle_tools.csv_files.names import names_births, names_dates, names_labels, names_quantities
from treadle_tools.csv_files.numbers import MARKS, Number, is_missing, is_number, read_number

Value = int | float | str | None

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*( ?(Z|UTC|[-+][\d:]+))?)?")
_SPELT_DATE = re.compile(r"\d\d?\.? (de )?[^\W\d]{3,10}\.? (de )?\d{4}")
_TELEPHONE_OR_IP = re.compile(r"\+\d{9,}|[12]?\d?\d(\.[12]\d\d){3}")
_STARTS_AS_A_NUMBER = re.compile(r"[-+<>~]? ?\d[\d., ']*( ?\D{1,12})")
_PRICE = re.compile(r"-?\D{1,4}\d[\d., ']*[.,]\d\d")
_HAS_A_DIGIT = re.compile(r"\d")
_SORTS_BY_DATE = re.compile(r"\d{4}(\D\d\d(\D.*)?|-?[QW]\d+)?")
_UNSAFE_SUMS = "Sums and comparisons will be wrong without cleaning"
_UNSORTED = "It will not sort by date"


class Column(NamedTuple):
    type: str
    values: Sequence[Value]
    notes: Sequence[str] = ()


class Cells:
    """The cells of one column, and the ways in which all of them are numbers."""

    def __init__(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> None:
        self.name, self._cells, self._lines = name, cells, lines
        self.present = [cell for cell in dict.fromkeys(cells) if not is_missing(cell)]
        """The distinct cells that hold a value."""
        self.numbers = {mark: found for mark in MARKS if (found := _numbers(self.present, mark))}
        """Those cells as numbers, under each decimal mark that fits them all."""

    def example(self, cell: str) -> str:
        return f"{cell[:60]!r} on line {self._lines[self._cells.index(cell)]}"

    def as_text(self, *notes: str) -> Column:
        return Column("TEXT", [cell or None for cell in self._cells], notes)

    def doubts_about_last(self, numbers: Mapping[str, float]) -> list[str]:
        """A total under a label that is not known stays in the table, so it is pointed out."""
        *above, last = (numbers.get(cell, 0) for cell in self._cells)
        if sum(map(bool, above)) < 3 or not last or not math.isclose(last, math.fsum(above)):
            return []
        return [f"line {self._lines[-1]} is the sum of the lines above. If it is a total, leave it out"]

    def converted(self, kind: str, values: Mapping[str, Value], notes: Sequence[str]) -> Column:
        missing = [cell for cell in dict.fromkeys(self._cells) if cell and cell not in values]
        nulls = [f"{self.example(cell)} is read as NULL" for cell in missing[:5]]
        return Column(kind, [values.get(cell) for cell in self._cells], [*nulls, *notes])


def read_columns(columns: Sequence[Cells], separator: str | None) -> list[Column]:
    """Give each column its type. Alone, 1.234 could be two numbers, so columns free of doubt settle it."""
    proven = {
        mark
        for column in columns
        for mark, numbers in column.numbers.items()
        if len(column.numbers) == 1 and not _why_not_numbers(column, numbers, separator == "," == mark)
    }
    usual = proven or ({"."} if separator == "," else set())
    return [_read(column, usual, separator == "," and "," not in proven) for column in columns]


def _numbers(cells: Sequence[str], mark: str) -> dict[str, Number] | None:
    found = {}
    for cell in cells:
        if (number := read_number(cell, mark)) is None:
            return None
        found[cell] = number
    return found


def _read(column: Cells, usual_marks: Collection[str], commas_separate: bool) -> Column:
    if not column.present:
        return column.as_text()
    if column.numbers:
        marks = [mark for mark in column.numbers if mark in usual_marks] or list(column.numbers)
        return _as_numbers(
            column, [column.numbers[mark] for mark in marks], commas_separate and marks == [","]
        )
    return _as_dates(column) or column.as_text(*_doubts_about_text(column))


def _as_numbers(column: Cells, readings: Sequence[dict[str, Number]], may_be_lists: bool) -> Column:
    numbers = readings[0]
    if unclear := next((cell for cell in numbers if numbers[cell].value != readings[-1][cell].value), None):
        return column.as_text(
            f"kept as text: {column.example(unclear)} may have decimals or thousands. Ask which"
        )
    if reason := _why_not_numbers(column, numbers, may_be_lists):
        return column.as_text(f"kept as text, because {reason}")
    values = {cell: number.value for cell, number in numbers.items()}
    notes = [f"its unit is {unit}" for unit in {number.unit for number in numbers.values()} if unit]
    if names_dates(column.name) and all(20_000 < value < 80_000 for value in values.values()):
        sql = f'date("{column.name}" + 2415018.5)'
        notes.append(f"it looks like spreadsheet day numbers, which {sql} makes dates")
    notes += column.doubts_about_last(values)
    whole = all(isinstance(value, int) for value in values.values())
    return column.converted("INTEGER" if whole else "REAL", values, notes)


def _why_not_numbers(column: Cells, numbers: dict[str, Number], may_be_lists: bool) -> str | None:
    """What would be lost or guessed if these cells became numbers."""
    units = {number.unit for number in numbers.values()}
    if len(units - {""}) > 1:
        return f"it mixes the units {', '.join(sorted(units - {''}))}"
    if units == {"", "%"} and any(number.value and not number.unit for number in numbers.values()):
        return "it mixes percentages and plain numbers"
    has_fractions = any(isinstance(number.value, float) for number in numbers.values())
    for cell, number in numbers.items():
        if not number.is_exact or (
            has_fractions and isinstance(number.value, int) and abs(number.value) > 2**53
        ):
            return f"{column.example(cell)} has more digits than a number can hold"
    if units != {""} or names_quantities(column.name):
        return None
    return _why_labels(column, numbers) or (_why_lists(column, numbers) if may_be_lists else None)


def _why_labels(column: Cells, numbers: dict[str, Number]) -> str | None:
    """Versions, sections and telephone numbers look like numbers, but their spelling is their meaning."""
    is_named = names_labels(column.name)
    # A program pads every amount to the same number of decimals, or pads none. 3.9 beside 3.10 is neither.
    is_uneven = all(number.is_bare for number in numbers.values()) and any(
        len(number.fraction) == 1 for number in numbers.values()
    )
    for cell, number in numbers.items():
        shorter = cell.rstrip("0")
        is_padded = number.fraction.strip("0") and shorter != cell
        if is_uneven and is_padded and (number.fraction in ("10", "20") or shorter in numbers):
            return f"{column.example(cell)} may be a version or a list, and a number would drop its last zero"
        if (is_named and cell != str(number.value)) or _TELEPHONE_OR_IP.fullmatch(cell):
            return f"{column.example(cell)} looks like a label or a list, which a number would change"
    return None


def _why_lists(column: Cells, numbers: dict[str, Number]) -> str | None:
    """Where commas separate cells, a comma inside a cell needs some sign that it marks decimals."""
    if any(
        not each.is_bare or each.fraction.startswith("0") or 0 < each.value < 1 for each in numbers.values()
    ):
        return None
    cell = next(cell for cell in numbers if "," in cell)
    return f"{column.example(cell)} may be a list or have a decimal comma. Ask which"


def _as_dates(column: Cells) -> Column | None:
    if all(map(_ISO_DATE.fullmatch, column.present)):
        return column.converted("TEXT", {cell: cell for cell in column.present}, ())
    written = {}
    for cell in column.present:
        if (parts := dates.split_date(cell)) is None:
            return None
        written[cell] = parts
    if _are_versions(column.name, written.values()):
        return None
    if not (readings := dates.readings(written, are_past=names_births(column.name))):
        return None
    reading = readings[0]
    for other in readings[1:]:
        if unclear := next((cell for cell in written if reading.days[cell] != other.days[cell]), None):
            orders = f"{reading.order} first or {other.order} first"
            return column.as_text(f"kept as written: {column.example(unclear)} may be {orders}. Ask which")
    years = reading.short_years
    far = next((cell for cell in years if not dates.is_near(years[cell])), None)
    if far and not names_births(column.name):
        choice = f"{years[far]} or {years[far] + 100}"
        return column.as_text(f"kept as written: {column.example(far)} may be in {choice}. Ask which")
    notes = []
    if any(not 2000 <= year <= date.today().year for year in years.values()) or (
        years and names_births(column.name)
    ):
        notes.append(f"its two-digit years are read as {min(years.values())} to {max(years.values())}")
    values = {cell: f"{day.isoformat()}{written[cell].clock}" for cell, day in reading.days.items()}
    return column.converted("TEXT", values, notes)


def _are_versions(name: str, cells: Collection[dates.Written]) -> bool:
    """1.2.10 is a date only in a column named for dates, and 10.11.12 is one unless named for labels."""
    short = [
        "".join(cell.parts) for cell in cells if max(map(len, cell.parts)) <= 2 and cell.separator == "."
    ]
    if names_dates(name) or names_births(name):
        return False
    return names_labels(name) or any(len(digits) < 6 for digits in short)


def _doubts_about_text(column: Cells) -> list[str]:
    """Why a column that mostly looks like numbers or dates is text, or that it spells a value in two ways."""
    cells = column.present
    if not names_labels(column.name) and (doubt := _nearly_numbers(column) or _nearly_dates(column)):
        return [doubt]
    spellings: dict[str, str] = {}
    for cell in cells:
        first = spellings.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if first != cell:
            return [f"{column.example(first)} and {column.example(cell)} count as different values"]
    return []


def _nearly_numbers(column: Cells) -> str | None:
    sample = column.present[:1000]
    endings = {
        found[1].strip() if (found := _STARTS_AS_A_NUMBER.fullmatch(cell)) else None for cell in sample
    }
    is_measured = None not in endings and (len(endings) == 1 or names_quantities(column.name))
    is_measured |= all(map(_PRICE.fullmatch, sample))
    is_measured |= names_quantities(column.name) and all(map(_HAS_A_DIGIT.search, sample))
    if sum(map(is_number, sample)) * 2 < len(sample) and not is_measured:
        return None
    odd = next((cell for cell in column.present if not is_number(cell)), None)
    if odd and odd.isdecimal():
        return None  # Codes with leading zeros are rightly text.
    cause = f"{column.example(odd)} is not a number" if odd else "it mixes decimal points and commas"
    return f"kept as text, because {cause}. {_UNSAFE_SUMS}"


def _nearly_dates(column: Cells) -> str | None:
    sample = column.present[:1000]
    if all(map(_SPELT_DATE.fullmatch, sample)):
        return f"kept as written, because not all are dates with English month names. {_UNSORTED}"
    shaped = [parts for cell in sample if (parts := dates.split_date(cell))]
    is_dated = names_dates(column.name) and all(map(_HAS_A_DIGIT.search, sample))
    if is_dated and not shaped and not all(map(_SORTS_BY_DATE.fullmatch, sample)):
        return (
            f"kept as written, because {column.example(sample[0])} is not a known form of date. {_UNSORTED}"
        )
    if len(shaped) * 2 < len(sample) or _are_versions(column.name, shaped):
        return None
    odd = next((cell for cell in column.present if not dates.split_date(cell)), None)
    cause = f"{column.example(odd)} is not a date" if odd else "no one order of day and month fits its dates"
    return f"kept as written, because {cause}. {_UNSORTED}"
