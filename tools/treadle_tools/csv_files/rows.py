"""Splitting the text of a CSV file into rows of cells."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from treadle_tools.csv_files.numbers import is_number

SAMPLE_ROWS = 100

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\0"
_DECLARATION = re.compile(r'"?sep=(.)\W*', re.IGNORECASE)
_FENCE = re.compile(r"\s*```\w*\s*")
_PADDING = re.compile(r"^[\s\u200b\ufeff]+|(?<![\s\u200b\ufeff])[\s\u200b\ufeff]+$")


class Row(NamedTuple):
    line: int
    cells: list[str]
    follows_gap: bool
    """Whether an empty row comes just before it."""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def split_rows(text: str) -> tuple[list[Row], str | None]:
    """The rows that are not empty, and the separator, which a file of one column does not have."""
    # The limit holds for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    text = unicodedata.normalize("NFC", text).replace("\0", "").replace("\u00a0", " ").rstrip("\x1a")
    lines = io.StringIO(text, newline=None).readlines()
    used = [index for index, line in enumerate(lines) if not line.isspace()]
    declared = _DECLARATION.fullmatch(lines[used[0]]) if used else None
    for index in used[:1] + used[-1:]:
        if _FENCE.fullmatch(lines[index]) or _DECLARATION.fullmatch(lines[index]):
            lines[index] = "\n"
    separator = declared[1] if declared and declared[1] != '"' else _separator(lines)
    return list(_rows(lines, separator or _NO_SEPARATOR)), separator


def _separator(lines: Sequence[str]) -> str | None:
    samples = {candidate: _sample(lines, candidate) for candidate in _SEPARATORS}
    if _commas_are_in_values(lines):
        samples[","] = []
    best = max(_SEPARATORS, key=lambda candidate: _regularity(samples[candidate]))
    if _regularity(samples[best]):
        return best
    # Most rows have one cell. That is one column, unless the first row names several.
    return next((each for each, rows in samples.items() if rows and len(rows[0].cells) > 1), None)


def _sample(lines: Sequence[str], separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(ValueError):
        rows.extend(islice(_rows(lines, separator), SAMPLE_ROWS))
    return rows


def _commas_are_in_values(lines: Sequence[str]) -> bool:
    """Whether this is a name above a single column of values such as 12,5 or Smith, Ann."""
    sample = list(islice(filter(None, map(str.strip, lines)), SAMPLE_ROWS))
    with_commas = [line for line in sample if "," in line]
    if not with_commas or "," in sample[0]:
        return False
    if all(re.fullmatch(r"[^,]*(?:(?<=\d),\d[^,]*)+", line) for line in with_commas):
        return sum(map(is_number, with_commas)) * 2 >= len(with_commas)
    are_names = all(re.fullmatch(r"[^,\d]+, [^,\d]+", line) for line in with_commas)
    return are_names and [line.strip() for line in lines[:2]] == sample[:2]


def _regularity(rows: Sequence[Row]) -> int:
    """How many rows have the same number of cells, if that is more than one."""
    widths = Counter(len(row.cells) for row in rows)
    # Titles and footers have one cell, so only the rows between the first and last wider ones count against.
    wide = [index for index, row in enumerate(rows) if len(row.cells) > 1]
    narrow = wide[-1] - wide[0] + 1 - len(wide) if len(wide) > 1 else widths[1]
    return max((count for width, count in widths.items() if width > 1 and count >= narrow), default=0)


def _rows(lines: Sequence[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line, follows_gap = 1, False
    try:
        for cells in reader:
            stripped = [cell.strip() if cell.isascii() else _PADDING.sub("", cell) for cell in cells]
            # A rule of dashes, as under the header of a Markdown table, is neither a row nor a gap.
            if "---" in "".join(stripped[:2]) and all(re.fullmatch(r":?-{3,}:?|", cell) for cell in stripped):
                line = reader.line_num + 1
                continue
            if any(stripped):
                yield Row(line, stripped, follows_gap)
            line, follows_gap = reader.line_num + 1, not any(stripped)
    except csv.Error as error:
        raise ValueError(f"Line {line} is not valid CSV ({error}). Check its quotation marks.") from None
