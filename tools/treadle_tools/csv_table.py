"""Finding the table in a CSV file as people save them: its separator, its header and its rows."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from treadle import cut_text
from treadle_tools.csv_columns import Column, decimal_marks, is_number, read_column

MAX_CSV_BYTES = 20_000_000

_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 100
_NOT_DATA = re.compile(r'"?sep=.\W*|```\w*\s*')
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Table(NamedTuple):
    columns: dict[str, Column]
    notes: list[str]
    """Whatever was left out or is in doubt."""


def read_csv(path: Path) -> Table:
    if path.stat().st_size > MAX_CSV_BYTES:
        raise ValueError(
            f"{path.name} is over {MAX_CSV_BYTES // 10**6} MB. Import it into a SQLite file first."
        )
    try:
        lines = (
            unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).replace("\0", "").split("\n")
        )
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is neither SQLite nor UTF-8 text. Save it as 'CSV UTF-8'.") from None
    lines = ["\n" if _NOT_DATA.fullmatch(line) else f"{line}\n" for line in lines]
    separator = max(_SEPARATORS, key=lambda candidate: _regularity(lines, candidate))
    if not _regularity(lines, separator):
        separator = ","
    rows = list(_rows(lines, separator))
    if not rows:
        raise ValueError(f"{path.name} is empty.")

    start = _header_index(rows[:_SAMPLE_ROWS])
    header, body = rows[start], rows[start + 1 :]
    left_out = [(row, "above the header") for row in rows[:start]]
    if len(body) > 1 and _is_units(body[0], body[1]):
        left_out.append((body.pop(0), "as units"))
    if len(body) > 1 and _is_total(body[-1], body[:-1]):
        left_out.append((body.pop(), "as a total"))
    notes = [
        f"line {row.line} is left out, {why}: {cut_text(' '.join(row.filled), 80)}" for row, why in left_out
    ]
    if any(map(is_number, header.filled)):
        notes.append(f"line {header.line} is taken as the column names, although it has numbers")

    columns = _columns(header, body, separator)
    notes += [f"column {name}: {note}" for name, column in columns.items() for note in column.notes]
    notes += [
        f'column {name} looks like spreadsheet day numbers, which date("{name}" + 2415018.5) makes dates'
        for name, column in columns.items()
        if _has_day_numbers(name, column)
    ]
    return Table(columns, notes)


def _rows(lines: Sequence[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.replace("\u00a0", " ").strip() for cell in cells]):
                yield Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} is not valid CSV ({error}). Check its quotation marks.") from None


def _regularity(lines: Sequence[str], separator: str) -> int:
    """How many of the first rows this separator splits into the same number of cells."""
    widths: Counter[int] = Counter()
    with suppress(ValueError):
        widths.update(len(row.cells) for row in islice(_rows(lines, separator), _SAMPLE_ROWS))
    return max((count for width, count in widths.items() if width > 1 and count >= widths[1]), default=0)


def _header_index(rows: Sequence[Row]) -> int:
    """Titles, export details and group names come before the header, and fill fewer cells than it does."""
    widths = [len(row.filled) for row in rows]
    has_numbers = [any(map(is_number, row.filled)) for row in rows]
    fullest = widths.index(max(widths))
    if not has_numbers[fullest] and any(has_numbers[fullest + 1 : fullest + 3]):
        return fullest
    # The header may have gaps, as when a data frame's export leaves its first column unnamed.
    return next(
        index for index, row in enumerate(rows) if (widths[index] + (not row.cells[0])) * 2 > max(widths)
    )


def _is_units(row: Row, below: Row) -> bool:
    """Whether the row has no numbers, and says something only above numbers or in brackets."""
    pairs = [(cell, under) for cell, under in zip(row.cells, below.cells, strict=False) if cell]
    return not any(map(is_number, row.filled)) and all(
        is_number(under) or cell.startswith(("(", "[")) for cell, under in pairs
    )


def _is_total(row: Row, above: Sequence[Row]) -> bool:
    label, *rest = row.filled
    is_repeated = any(label in other.cells for other in above)
    return bool(_TOTAL.fullmatch(label)) and all(map(is_number, rest)) and not is_repeated


def _has_day_numbers(name: str, column: Column) -> bool:
    days = (
        [value for value in column.values if isinstance(value, int | float)] if "date" in name.lower() else []
    )
    return bool(days) and min(days) > 20_000 and max(days) < 80_000


def _columns(header: Row, body: Sequence[Row], separator: str) -> dict[str, Column]:
    width = len(header.cells)
    for row in body:
        if any(row.cells[width:]):
            raise ValueError(
                f"Line {row.line} has {len(row.cells)} cells, but the header on line {header.line} "
                f"has {width}. Put quotation marks around a value that contains {separator!r}."
            )
        row.cells.extend([""] * (width - len(row.cells)))
    cells: dict[str, list[str]] = {}
    taken: set[str] = set()
    for index, title in enumerate(header.cells):
        column = [row.cells[index] for row in body]
        if title or any(column):
            name = " ".join(title.split()) or f"column_{index + 1}"
            while name.lower() in taken:
                name += f"_{index + 1}"
            taken.add(name.lower())
            cells[name] = column
    marks = {name: decimal_marks(column) for name, column in cells.items()}
    # Alone, 1.234 could be either. Columns that leave no doubt speak for the rest, or else the separator.
    usual = {mark for own in marks.values() if len(own) == 1 for mark in own}
    usual = usual or ({"."} if separator == "," else set())
    lines = [row.line for row in body]
    return {name: read_column(cells[name], lines, marks[name] & usual or marks[name]) for name in cells}
