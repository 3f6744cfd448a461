"""Read-only SQL over a SQLite or CSV file."""

import marshal
import os
import re
import sqlite3
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from treadle import Folder, cap_lines, cut_text
from treadle_tools import sql_process
from treadle_tools.csv_files.table import read_csv

MAX_ROWS = 100
MAX_NOTES = 20
QUERY_SECONDS = 10

_MAX_DESCRIPTION_LINES = 500
_SECONDS_TO_START = 5


class Tables:
    """Tools for the SQLite and CSV files under `root`, by default the working folder."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self._folder = Folder(root)

    def describe_data(self, path: str) -> str:
        """Show the tables, columns and first rows of a SQLite or CSV file.

        Args:
            path: The file, relative to the working folder.
        """
        source, notes = self._source(path)
        lines = _run(source, None, _MAX_DESCRIPTION_LINES + 1)
        text = cap_lines(lines, _MAX_DESCRIPTION_LINES, "Query sqlite_master for the other tables.")
        return _with_notes(text or "The file has no tables.", notes)

    def query_data(self, path: str, sql: str) -> str:
        """Run one SQLite SELECT on a SQLite or CSV file. Nothing can be changed.

        Args:
            path: The file, relative to the working folder.
            sql: The query. A CSV file is one table, called data.
        """
        source, notes = self._source(path)
        # Beside the rows come the column names, and one more row that shows whether any are left.
        return _with_notes(format_result(_run(source, str(sql), MAX_ROWS + 2)), notes)

    def _source(self, path: str) -> tuple[str | bytes, Sequence[str]]:
        """A database's URI, or a CSV file as the bytes of a database, and the notes on it."""
        real = self._folder.file(path)
        if self._folder.is_database(path):
            return f"{real.as_uri()}?mode=ro", ()
        status = real.stat()
        return _imported(real, (status.st_mtime_ns, status.st_size))


def format_result(lines: Iterable[str]) -> str:
    """A query's column names and as many of its rows as a model should get."""
    names, *rows = lines
    return f"{cut_text(names, 2000)}\n{cap_lines(rows, MAX_ROWS, 'Aggregate, or use OFFSET.') or '(no rows)'}"


def _with_notes(text: str, notes: Sequence[str]) -> str:
    listed = cap_lines((f"Note: {note}." for note in notes), MAX_NOTES, "The file needs cleaning.")
    return f"{text}\n\n{listed}" if notes else text


def _run(source: str | bytes, sql: str | None, most: int) -> list[str]:
    try:
        ended = subprocess.run(
            [sys.executable, "-I", "-S", sql_process.__file__],
            input=marshal.dumps((source, sql, most, QUERY_SECONDS)),
            capture_output=True,
            timeout=QUERY_SECONDS + _SECONDS_TO_START,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(_explained("interrupted")) from None
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"The query's process failed with status {ended.returncode}. {cause}".strip())
    answer: list[str] | str = marshal.loads(ended.stdout)
    if isinstance(answer, str):
        raise ValueError(_explained(answer))
    return answer


def _explained(error: str) -> str:
    if error == "interrupted":
        return f"The query was stopped after {QUERY_SECONDS} seconds. Ask for less."
    if error == "out of memory":
        limit = sql_process.MAX_MEMORY // 10**6
        return f"The query needs over {limit} MB of memory. Ask for fewer or shorter values."
    if re.search("not authorized|authorization denied|readonly", error):
        return "The file is read-only: only SELECT is allowed."
    return f"SQLite says: {error.rstrip('.')}. describe_data shows the tables and columns."


@lru_cache(maxsize=2)
def _imported(path: Path, version: object) -> tuple[bytes, Sequence[str]]:
    """A CSV file as the bytes of a database, kept for as long as the file's version is the same."""
    columns, notes = read_csv(path)
    with closing(sqlite3.connect(":memory:")) as database:
        typed = (f"{sql_process.quoted(name)} {column.type}" for name, column in columns.items())
        database.execute(f"CREATE TABLE data ({', '.join(typed)})")
        rows = zip(*(column.values for column in columns.values()), strict=True)
        with database:
            database.executemany(f"INSERT INTO data VALUES ({', '.join('?' * len(columns))})", rows)
        return database.serialize(), notes
