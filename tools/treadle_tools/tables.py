"""Read-only SQL over a SQLite or CSV file."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

from treadle_tools.csv_table import read_csv
from treadle_tools.files import Folder
from treadle_tools.output import capped, cut

MAX_ROWS = 100
MAX_NOTES = 20
MAX_VALUE_BYTES = 10_000_000
QUERY_SECONDS = 10

_READS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


class Tables:
    """Tools for the SQLite and CSV files under `root`, by default the working folder."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self._folder = Folder(root)

    def describe_data(self, path: str) -> str:
        """Show the tables, columns and first rows of a SQLite or CSV file.

        Args:
            path: The file, relative to the working folder.
        """
        with _opened(self._folder.file(path)) as (database, notes):
            text = capped(_description(database), 500, "Query sqlite_master for the other tables.")
        return _with_notes(text or "The file has no tables.", notes)

    def query_data(self, path: str, sql: str) -> str:
        """Run one SQLite SELECT on a SQLite or CSV file. Nothing can be changed.

        Args:
            path: The file, relative to the working folder.
            sql: The query. A CSV file is one table, called data.
        """
        with _opened(self._folder.file(path)) as (database, notes):
            database.set_authorizer(_only_reads)
            return _with_notes(format_rows(database.execute(sql)), notes)


def format_rows(cursor: sqlite3.Cursor) -> str:
    """A query's column names and rows, one to a line."""
    if cursor.description is None:
        raise ValueError("Give a SELECT statement.")
    names = " | ".join(column[0] for column in cursor.description)
    rows = capped((" | ".join(map(_shown, row)) for row in cursor), MAX_ROWS, "Aggregate, or use OFFSET.")
    return f"{cut(names, 2000)}\n{rows or '(no rows)'}"


def _shown(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, float):
        return f"{value:.15g}"
    text = "NULL" if value is None else cut(str(value), 500)
    return repr(text) if not text or "|" in text or "\n" in text else text


def _with_notes(text: str, notes: Sequence[str]) -> str:
    listed = capped((f"Note: {note}." for note in notes), MAX_NOTES, "The file needs cleaning.")
    return f"{text}\n\n{listed}" if notes else text


def _only_reads(action: int, subject: str | None, *_: object) -> int:
    # SQLite asks about its own catalogue, and full-text tables about their version, while they only read.
    is_internal = (action, subject) in (
        (sqlite3.SQLITE_UPDATE, "sqlite_master"),
        (sqlite3.SQLITE_PRAGMA, "data_version"),
        (sqlite3.SQLITE_PRAGMA, "table_info"),
    )
    return sqlite3.SQLITE_OK if action in _READS or is_internal else sqlite3.SQLITE_DENY


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _description(database: sqlite3.Connection) -> Iterator[str]:
    listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
    for (table,) in database.execute(listing).fetchall():
        name = _quoted(table)
        try:
            columns = database.execute("SELECT name, type FROM pragma_table_info(?)", [table]).fetchall()
            (count,) = database.execute(f"SELECT count(*) FROM {name}").fetchone()
            rows = database.execute(f"SELECT * FROM {name} LIMIT 3").fetchall()
        except sqlite3.OperationalError as error:
            yield f"Table {name} cannot be read: {error}"
            continue
        yield f"Table {name}, {count} rows: " + ", ".join(
            f"{_quoted(c)} {kind}".strip() for c, kind in columns
        )
        yield from ("  " + cut(" | ".join(map(_shown, row)), 500) for row in rows)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[sqlite3.Connection, Sequence[str]]]:
    with path.open("rb") as file:
        is_sqlite = file.read(16) == b"SQLite format 3\0"
    notes: Sequence[str] = ()
    try:
        with closing(
            sqlite3.connect(f"{path.as_uri()}?mode=ro" if is_sqlite else ":memory:", uri=True)
        ) as database:
            if not is_sqlite:
                status = path.stat()
                image, notes = _imported(path, (status.st_mtime_ns, status.st_size))
                database.deserialize(image)
            deadline = time.monotonic() + QUERY_SECONDS
            database.set_progress_handler(lambda: time.monotonic() > deadline, 100)
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
            database.execute("PRAGMA query_only = ON")
            database.text_factory = lambda data: data.decode(errors="replace")
            yield database, notes
    except sqlite3.Error as error:
        raise ValueError(_explained(error)) from None


def _explained(error: sqlite3.Error) -> str:
    if str(error) == "interrupted":
        return f"The query was stopped after {QUERY_SECONDS} seconds. Ask for less."
    if re.search("not authorized|authorization denied|readonly", str(error)):
        return "The file is read-only: only SELECT is allowed."
    return f"SQLite says: {str(error).rstrip('.')}. describe_data shows the tables and columns."


@lru_cache(maxsize=2)
def _imported(path: Path, version: object) -> tuple[bytes, Sequence[str]]:
    """A CSV file as the bytes of a database, kept for as long as the file's version is the same."""
    columns, notes = read_csv(path)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(
            f"CREATE TABLE data ({', '.join(f'{_quoted(n)} {c.type}' for n, c in columns.items())})"
        )
        rows = zip(*(column.values for column in columns.values()), strict=True)
        with database:
            database.executemany(f"INSERT INTO data VALUES ({', '.join('?' * len(columns))})", rows)
        return database.serialize(), notes
