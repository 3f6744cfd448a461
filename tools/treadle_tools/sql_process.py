"""The program that runs a model's SQL, in a process of its own.

One short SELECT can ask SQLite for gigabytes, or spend minutes inside a single function. SQLite's memory
limit holds for a whole process, so in the caller's it would also starve the application's own databases.
Here it can be low, and the caller can end the process when time is up.

It imports only the standard library, so that it starts in a few milliseconds. The request comes on standard
input and the answer goes to standard output, both in marshal's format.
"""

import marshal
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator

MAX_MEMORY = 64_000_000
MAX_VALUE_BYTES = 20_000_000

_MAX_CELL = 500
_MAX_ANSWER = 50_000
_READS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def result_lines(cursor: sqlite3.Cursor) -> Iterator[str]:
    """A query's column names, and then its rows."""
    if cursor.description is None:
        raise sqlite3.ProgrammingError("give a SELECT statement")
    yield " | ".join(column[0] for column in cursor.description)
    yield from (" | ".join(map(_shown, row)) for row in cursor)


def _shown(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, float):
        return f"{value:.15g}"
    text = "NULL" if value is None else str(value)
    return repr(text) if not text or "|" in text or "\n" in text else text


def _cut(text: str) -> str:
    more = len(text) - _MAX_CELL
    return f"{text[:_MAX_CELL]}… [{more} more characters]" if more > 0 else text


def _description(database: sqlite3.Connection) -> Iterator[str]:
    listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
    for (table,) in database.execute(listing).fetchall():
        name = quoted(table)
        try:
            columns = database.execute("SELECT name, type FROM pragma_table_info(?)", [table]).fetchall()
            (count,) = database.execute(f"SELECT count(*) FROM {name}").fetchone()
            _, *rows = result_lines(database.execute(f"SELECT * FROM {name} LIMIT 3"))
        except (sqlite3.OperationalError, sqlite3.DataError, MemoryError) as error:
            yield f"Table {name} cannot be read: {str(error) or 'its rows are too large'}"
            continue
        typed = (f"{quoted(column)} {kind}".strip() for column, kind in columns)
        yield f"Table {name}, {count} rows: {', '.join(typed)}"
        yield from (f"  {_cut(row)}" for row in rows)


def _only_reads(action: int, subject: str | None, *_: object) -> int:
    # SQLite asks about its own catalogue, and full-text tables about their version, while they only read.
    is_internal = (action, subject) in (
        (sqlite3.SQLITE_UPDATE, "sqlite_master"),
        (sqlite3.SQLITE_PRAGMA, "data_version"),
        (sqlite3.SQLITE_PRAGMA, "table_info"),
    )
    return sqlite3.SQLITE_OK if action in _READS or is_internal else sqlite3.SQLITE_DENY


def _open(source: str | bytes, seconds: float) -> sqlite3.Connection:
    """Open a database, given as a URI or as its bytes, for reading only and within limits."""
    database = sqlite3.connect(source if isinstance(source, str) else ":memory:", uri=True)
    if isinstance(source, bytes):
        database.deserialize(source)
    memory = MAX_MEMORY + len(source)
    database.execute(f"PRAGMA hard_heap_limit = {memory}")
    if sys.platform == "linux":
        import resource

        # Python copies each value of a row, even where SQLite holds one value for many columns.
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        if most == resource.RLIM_INFINITY or most > 3 * memory:
            resource.setrlimit(resource.RLIMIT_DATA, (3 * memory, most))
    deadline = time.monotonic() + seconds
    database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    database.execute("PRAGMA query_only = ON")
    # The caller has looked for this too, but cannot see inside a database that is locked at that moment.
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'treadle_format'").fetchone():
        raise sqlite3.ProgrammingError("this is one of Treadle's own databases, which cannot be used")
    database.text_factory = lambda data: _cut(data.decode(errors="replace"))
    return database


def _first(lines: Iterable[str], most: int) -> Iterator[str]:
    """Stop soon after what the caller can show, so that the remaining rows are never worked out."""
    room = _MAX_ANSWER
    for _, line in zip(range(most), lines, strict=False):
        yield line
        if (room := room - min(len(line), _MAX_ANSWER // 2)) <= 0:
            return


def _answer(source: str | bytes, sql: str | None, most: int, seconds: float) -> list[str] | str:
    """The lines of a query's result, or of a description if there is no query, or else an error's text."""
    try:
        database = _open(source, seconds)
        if sql is None:
            return list(_first(_description(database), most))
        database.set_authorizer(_only_reads)
        return list(_first(result_lines(database.execute(sql)), most))
    except MemoryError:
        return "out of memory"
    except (sqlite3.Error, ValueError) as error:
        return str(error)


if __name__ == "__main__":
    sys.stdout.buffer.write(marshal.dumps(_answer(*marshal.loads(sys.stdin.buffer.read()))))
