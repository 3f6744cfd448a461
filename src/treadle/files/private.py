"""Telling which files hold threads or keys, without harming a database that is in use.

A model must not read these, since on a server they hold every user's chats. Their names prove nothing, as a
file can be copied, renamed or linked, so they are known by their contents.

Looking inside is the hard part. When a process closes any descriptor of a file, POSIX drops all of that
process's locks on it, and SQLite's locks are what keep a database whole. So a file that could be a database
is only ever opened by SQLite, which puts off closing a file that it has locked. SQLite does not do that for
the shared-memory file beside a database, so that is read through the descriptor that is already open.
"""

import os
import re
import sys
from contextlib import closing, suppress
from pathlib import Path
from stat import S_ISREG

_BESIDE_A_DATABASE = re.compile(r"(.+)-(wal|shm|journal|holder-\w+)", re.IGNORECASE)
_SMALLEST_PAGE = 512
_SHARED_MEMORY_BLOCK = 32768
_SHARED_MEMORY_MARK = (3007000).to_bytes(4, sys.byteorder)
_SQLITE_MARKS = (_SHARED_MEMORY_MARK, b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\xd9\xd5\x05\xf9")
_EXPORT_OR_DUMP = re.compile(
    rb'\A[^\w"]*\{.*"format"\s*:\s*"treadle-thread"|^CREATE TABLE [\w ."]*treadle_format\b',
    re.DOTALL | re.MULTILINE,
)
_MCP_CONFIG_NAME = re.compile(r"(.*[._-])?mcp([._-]?(config|settings|servers))?\.jsonc?", re.IGNORECASE)
_STARTS_AS_JSON = re.compile(rb"[^\w\"{/]*(\{|/[/*])")
_MCP_CONFIG = re.compile(
    rb'"(mcpServers|context_servers)"\s*:\s*\{\s*["/]'
    rb'|"servers"\s*:\s*\{.{0,2000}?("command"|"type"\s*:\s*"(stdio|http|sse)")'
    rb'|"(env|headers)"\s*:\s*\{[^{}]{0,2000}?(key|token|secret|password|authorization)"'
    rb'\s*:\s*"(?!(\w+ )?\$)',
    re.DOTALL | re.IGNORECASE,
)
_START_OF_AN_EXPORT = 4096
_START_OF_A_CONFIG = 65536


def is_private(path: Path, root: Path) -> bool:
    """Whether this is a Treadle database, a file beside one, an export, a `.env` file or an MCP config."""
    if _MCP_CONFIG_NAME.fullmatch(path.name):
        return True
    beside = _BESIDE_A_DATABASE.fullmatch(path.name)
    if path.suffix.lower() == ".env" or (beside and os.path.isfile(path.with_name(beside[1]))):
        return True
    try:
        status = path.stat()
    except OSError:
        return False
    if not S_ISREG(status.st_mode):
        return False
    return _is_env_file(status, {root, path.parent, Path()}) or _has_private_contents(path, status)


def is_database(path: Path) -> bool:
    """Whether this is a SQLite database. Ask only about a file that is not private."""
    return _tables(path, path.stat().st_size) is not None


def _is_env_file(status: os.stat_result, folders: set[Path]) -> bool:
    for folder in folders:
        with suppress(OSError):
            if os.path.samestat(status, (folder / ".env").stat()):
                return True
    return False


def _has_private_contents(path: Path, status: os.stat_result) -> bool:
    is_linked = status.st_nlink > 1
    if status.st_size == 0:
        # Lock files are empty, and a hard link is the only way to one under another name.
        return is_linked and _start_if_open(status) is not None
    if status.st_size % _SHARED_MEMORY_BLOCK == 0 and _start_if_open(status) == _SHARED_MEMORY_MARK:
        return True
    if (tables := _tables(path, status.st_size)) is not None:
        # A new database has its tables only in its write-ahead log, which a hard link does not lead to.
        return "treadle_format" in tables or (is_linked and not tables)
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_START_OF_AN_EXPORT)
        # Without its zero bytes, the ASCII in a UTF-16 file matches too.
        text = start.replace(b"\0", b"")
        if start.startswith(_SQLITE_MARKS) or _EXPORT_OR_DUMP.search(text):
            return True
        if _STARTS_AS_JSON.match(text) and (text.lstrip()[:1] != b"/" or ".json" in path.name.lower()):
            return bool(_MCP_CONFIG.search(text + file.read(_START_OF_A_CONFIG).replace(b"\0", b"")))
    return False


def _start_if_open(status: os.stat_result) -> bytes | None:
    """The first bytes of a file that this process has open, or None if it has not."""
    with suppress(OSError):  # Windows has no such folder, and does not drop locks in this way.
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if os.path.samestat(status, os.fstat(descriptor)):
                    return os.pread(descriptor, len(_SHARED_MEMORY_MARK), 0)
    return None


def _tables(path: Path, size: int) -> list[str] | None:
    """The names of a database's tables, as far as they can be read, or None if it is not a database."""
    if size == 0 or size % _SMALLEST_PAGE:
        return None
    import sqlite3

    # As immutable, a file is read with no lock and nothing is made beside it, but its log is not seen.
    options = "mode=ro" if os.path.exists(f"{path}-wal") else "mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, timeout=1)) as database:
            return [name for (name,) in database.execute("SELECT tbl_name FROM sqlite_master")]
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", None)
        return None if code == sqlite3.SQLITE_NOTADB else []
