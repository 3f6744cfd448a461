"""Finding the table among a file's rows: its header, and which rows are titles, units or footers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle_tools.csv_files.dates import split_date
from treadle_tools.csv_files.numbers import is_missing, is_number, is_unit
from treadle_tools.csv_files.rows import SAMPLE_ROWS, Row
from treadle_tools.csv_files.totals import find_totals, says_total

_MOST_FOOTER_ROWS = 10
_MOST_TITLE_ROWS = 20
_FOOTER = re.compile(
    r"[#*©(†]|-{2}|\d+ (rows?|records?)\b|\w[\w ]*: |"
    r"(source|notes?|page|end of|created|report) |(generated|exported|printed|copyright|confidential)\b",
    re.IGNORECASE,
)


class Layout(NamedTuple):
    header: Row
    body: list[Row]
    left_out: list[tuple[Row, str]]
    """The other rows, each with the reason."""
    notes: list[str]


def find_table(rows: Sequence[Row]) -> Layout:
    if sum(row.follows_gap for row in rows[:SAMPLE_ROWS]) > max(2, len(rows[:SAMPLE_ROWS]) // 2):
        rows = [row._replace(follows_gap=False) for row in rows]  # In a double-spaced file, gaps say nothing.
    start = _header_index(rows[:SAMPLE_ROWS])
    header, body = rows[start], rows[start + 1 :]
    left_out = [(row, "above the header") for row in rows[:start]]
    if len(body) > 1 and _is_units(body[0], body[1]):
        left_out.append((body[0], "as units"))
        body = body[1:]
    end = _footer_index(header, body)
    left_out += [(row, "below the table") for row in body[end:]]
    repeats = {row.line for row in body[:end] if row.cells == header.cells and len(header.filled) > 1}
    totals, notes = find_totals([row for row in body[:end] if row.line not in repeats])
    reasons = dict.fromkeys(repeats, "as the header again") | dict.fromkeys(totals, "as a total")
    left_out += [(row, reasons[row.line]) for row in body if row.line in reasons]
    if any(map(_is_value, header.filled)):
        notes.append(f"line {header.line} is taken as the column names, although it has numbers")
    kept = [row for row in body[:end] if row.line not in reasons]
    return Layout(header, kept, sorted(left_out), notes)


def _is_value(cell: str) -> bool:
    return is_number(cell) or split_date(cell) is not None


def _places(row: Row) -> set[int]:
    return {index for index, cell in enumerate(row.cells) if cell}


def _header_index(rows: Sequence[Row]) -> int:
    """Titles, export details and group names come before the header, and name fewer of the columns in use."""
    wide = [row for row in rows if len(row.filled) > 1]
    if not wide:
        return _lone_header_index(rows)
    uses = Counter(place for row in wide for place in _places(row))
    used = {place for place, count in uses.items() if count * 2 > len(wide)} or set(uses)
    covers = [len(_places(row) & used) for row in rows]
    # A header may leave its first column unnamed, as a data frame's export does.
    fits = (index for index, row in enumerate(rows) if (covers[index] + (not row.cells[0])) * 2 > len(used))
    first = next(fits, 0)
    for index in range(first + 1, min(first + _MOST_TITLE_ROWS, len(rows) - 1)):
        if _outranks(rows[index:], rows[first:index], covers[index] - max(covers[first:index])):
            return index
    return first


def _outranks(table: Sequence[Row], above: Sequence[Row], more_columns: int) -> bool:
    """Whether the first row of `table` is a better header than the first of the rows above it."""
    row = table[0]
    if (
        row.follows_gap
        and max(_places(row)) > max(max(_places(other)) for other in above)
        and more_columns > 0
    ):
        return True
    if len(above) == 1 and not row.follows_gap and _lacks_only_remarks(above[0], table):
        return False
    is_apart = row.follows_gap and more_columns == 0 and not _heads_values(above)
    return (more_columns > 0 or is_apart) and _heads_values(table)


def _lacks_only_remarks(header: Row, body: Sequence[Row]) -> bool:
    """Whether a row of words names every column but the last, and that one holds no numbers or dates."""
    named = len(header.filled)
    if not all(header.cells[:named]) or any(_is_value(cell) or cell.endswith(":") for cell in header.cells):
        return False
    return not any(any(row.cells[named + 1 :]) or any(map(_is_value, row.cells[named:])) for row in body)


def _heads_values(rows: Sequence[Row]) -> bool:
    """Whether the first row is all words, and one of them stands above numbers or dates."""
    if any(_is_value(cell) or is_missing(cell) for cell in rows[0].filled):
        return False
    pairs = (pair for below in rows[1:3] for pair in zip(rows[0].cells, below.cells, strict=False))
    return any(name and _is_value(cell) for name, cell in pairs)


def _lone_header_index(rows: Sequence[Row]) -> int:
    """With one column, only a gap and then a name above values shows that what came before is a title."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if _is_value(row.filled[0]):
            break
        if index and row.follows_gap and _heads_values(rows[index:]):
            return index
    return 0


def _is_units(row: Row, below: Row) -> bool:
    """Whether the row has no numbers, and says something only in brackets or above numbers."""
    # Beside a unit, a dash stands for a column that has none. Alone, it is a missing value.
    has_unit = any(is_unit(cell) for cell in row.filled if not is_missing(cell))
    if any(is_number(cell) or (is_missing(cell) and not has_unit) for cell in row.filled):
        return False
    pairs = [(cell, under) for cell, under in zip(row.cells, below.cells, strict=False) if cell]
    is_bracketed = [cell[0] in "([" and cell[-1] in ")]" for cell, _ in pairs]
    fits = (bracketed or is_number(under) for bracketed, (_, under) in zip(is_bracketed, pairs, strict=True))
    looks_like_units = any(is_bracketed) or any(map(is_unit, row.filled)) or not row.cells[0]
    return looks_like_units and all(fits) and any(map(is_number, below.cells))


def _footer_index(header: Row, body: Sequence[Row]) -> int:
    """Where the remarks below the table begin, or the number of rows if there are none."""
    start = len(body)
    while start > max(1, len(body) - _MOST_FOOTER_ROWS) and _may_be_footer(body[start - 1], header):
        start -= 1
    for index in range(start, len(body)):
        last = body[index - 1]
        follows_total = says_total(last.filled[0]) and last.line in find_totals(body[:index])[0]
        if follows_total or _begins_footer(body[index], header, body[max(0, index - SAMPLE_ROWS) : index]):
            return index
    return len(body)


def _may_be_footer(row: Row, header: Row) -> bool:
    first = row.filled[0]
    if _is_value(first) or is_missing(first):
        return False
    has_values = any(map(_is_value, row.filled))
    return not has_values or (
        not says_total(first) and (len(row.cells) < len(header.filled) or bool(_FOOTER.match(first)))
    )


def _begins_footer(row: Row, header: Row, above: Sequence[Row]) -> bool:
    """A row with few cells may be data, so it must also stand apart or read like a remark."""
    if any(_FOOTER.match(other.filled[0]) for other in above):
        return False
    is_marked = _FOOTER.match(row.filled[0]) is not None
    follows_values = any(map(_is_value, above[-1].filled))
    if len(header.filled) == 1:
        return (is_marked and (row.follows_gap or follows_values)) or (row.follows_gap and follows_values)
    is_sentence, is_ragged = len(row.filled[0].split()) >= 3, len(row.cells) != len(header.cells)
    if len(row.filled) > 1:
        is_remark = is_marked or (is_sentence and follows_values and not any(map(_is_value, row.filled)))
        return is_remark and (row.follows_gap or (is_ragged and is_marked))
    is_only_one = all(len(other.filled) > 1 for other in above)
    return is_marked or (is_only_one and row.follows_gap + is_sentence + is_ragged >= 2)
