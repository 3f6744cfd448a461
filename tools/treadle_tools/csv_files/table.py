"""A CSV file as named, typed columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle import cut_text, decode_text
from treadle_tools.csv_files.columns import Cells, Column, read_columns
from treadle_tools.csv_files.layout import find_table
from treadle_tools.csv_files.rows import Row, split_rows

MAX_CSV_BYTES = 20_000_000
MAX_CELLS = 20_000_000
MAX_COLUMNS = 2000  # This is SQLite's own limit.

_MOST_LINES_NAMED = 8


class Table(NamedTuple):
    columns: dict[str, Column]
    notes: list[str]
    """Whatever was left out or is in doubt."""


def read_csv(path: Path) -> Table:
    if (size := path.stat().st_size) > MAX_CSV_BYTES:
        raise ValueError(
            f"{path.name} is over {MAX_CSV_BYTES // 10**6} MB. Import it into a SQLite file first."
        )
    rows, separator = split_rows(decode_text(path.read_bytes(), path.name) if size else "")
    if not rows:
        raise ValueError(f"{path.name} is empty.")
    header, body, left_out, doubts = find_table(rows)
    _check_widths(header, body, separator)
    cells = list(_cells(header, body))
    columns = {each.name: column for each, column in zip(cells, read_columns(cells, separator), strict=True)}
    notes = [*_left_out_notes(left_out), *doubts]
    notes += [f"column {name}: {note}" for name, column in columns.items() for note in column.notes]
    return Table(columns, notes)


def _left_out_notes(left_out: Sequence[tuple[Row, str]]) -> Iterator[str]:
    for row, why in left_out[:_MOST_LINES_NAMED]:
        yield f"line {row.line} is left out, {why}: {cut_text(' '.join(' '.join(row.filled).split()), 80)}"
    if rest := left_out[_MOST_LINES_NAMED:]:
        yield f"{len(rest)} more lines are left out, {' or '.join(dict.fromkeys(why for _, why in rest))}"


def _check_widths(header: Row, body: Sequence[Row], separator: str | None) -> None:
    width = len(header.cells)
    for row in body:
        if any(row.cells[width:]):
            raise ValueError(
                f"Line {row.line} has {len(row.cells)} cells, but the header on line {header.line} "
                f"has {width}. Put quotation marks around a value that contains {separator!r}."
            )


def _cells(header: Row, body: Sequence[Row]) -> Iterator[Cells]:
    """The columns that have a name or a value, under distinct names."""
    lines = [row.line for row in body]
    used = {place for row in (header, *body) for place, cell in enumerate(row.cells) if cell}
    if len(used) > MAX_COLUMNS or len(used) * len(body) > MAX_CELLS:
        raise ValueError(
            f"The table has {len(used)} columns and {len(body)} rows. "
            f"The limits are {MAX_COLUMNS} columns and {MAX_CELLS // 10**6} million cells."
        )
    taken: set[str] = set()
    for place in sorted(used):
        name = " ".join(header.cells[place].split()) or f"column_{place + 1}"
        while name.lower() in taken:
            name += f"_{place + 1}"
        taken.add(name.lower())
        yield Cells(name, [row.cells[place] if place < len(row.cells) else "" for row in body], lines)
