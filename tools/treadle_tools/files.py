"""Listing, searching and reading the files under one folder, and nothing else."""

import os
import time
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from treadle_tools.output import MAX_OUTPUT, capped, cut

MAX_ENTRIES = 200
MAX_MATCHES = 50
MAX_FILE_BYTES = 10_000_000
SEARCH_SECONDS = 10

_NOT_SEARCHED = {"node_modules", "__pycache__", "site-packages"}


class Folder:
    """Tools for the files under `root`, by default the working folder.

    A path is refused if it leads outside, by `..` or by a link, or if any part of it starts with a dot.
    """

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self._root = Path(root).expanduser()

    def resolve(self, path: str) -> Path:
        """Where a path really leads, whether or not anything is there, if that is allowed."""
        root = self._root.resolve()
        asked = root / os.path.expanduser(path)
        real = Path(os.path.realpath(asked))
        if not real.is_relative_to(root):
            raise PermissionError(
                f"{path!r} is outside the working folder. Only files inside it can be used."
            )
        spelt = asked.relative_to(root).parts if asked.is_relative_to(root) else ()
        if any(part.startswith(".") and part != ".." for part in (*spelt, *real.relative_to(root).parts)):
            raise PermissionError(f"{path!r} is hidden. Names that start with a dot cannot be used.")
        if real.is_symlink():
            raise PermissionError(f"{path!r} is a link that leads in a circle.")
        return real

    def file(self, path: str) -> Path:
        """Like `resolve`, for an ordinary file that exists."""
        real = self._existing(path)
        if not real.is_file():
            raise ValueError(f"{path!r} is not an ordinary file. For a folder, use list_files.")
        return real

    def list_files(self, path: str = ".") -> str:
        """List the files and folders in a folder.

        Args:
            path: A folder, relative to the working folder.
        """
        real = self._existing(path)
        lines = (
            f"{self._name(entry)}/"
            if entry.is_dir()
            else f"{self._name(entry)} ({entry.stat().st_size} bytes)"
            for entry in (self._entries(real) if real.is_dir() else [real])
        )
        return capped(lines, MAX_ENTRIES, "Use search_files to find a file.") or "The folder is empty."

    def search_files(self, text: str, path: str = ".") -> str:
        """Find the file names and the lines that contain some text, in any letter case.

        Args:
            text: A word or an exact phrase.
            path: The folder or file to search.
        """
        if not text.strip():
            raise ValueError("Give some text to search for.")
        matches = self._matches(_folded(text), self._existing(path))
        return capped(matches, MAX_MATCHES, "Search for something narrower.") or f"Nothing contains {text!r}."

    def read_file(self, path: str, start_line: int = 1) -> str:
        """Read a text file.

        Args:
            path: The file, relative to the working folder.
            start_line: Where to begin, in a long file.
        """
        lines = _lines(self.file(path))
        start = max(start_line, 1)
        if start > len(lines):
            return f"The file has only {len(lines)} lines." if lines else "The file is empty."
        kept: list[str] = []
        room = MAX_OUTPUT
        for number, line in enumerate(islice(lines, start - 1, None), start):
            if kept and len(line) > room:
                kept.append(f"[The file has {len(lines)} lines. Go on with start_line={number}.]")
                break
            kept.append(cut(line, room))
            room -= len(line) + 1
        return "\n".join(kept)

    def _existing(self, path: str) -> Path:
        real = self.resolve(path)
        if not real.exists():
            raise FileNotFoundError(f"There is no {path!r}. Use list_files to see what there is.")
        return real

    def _name(self, path: Path) -> str:
        return os.fsencode(path.relative_to(self._root.resolve()).as_posix()).decode(errors="replace")

    def _entries(self, folder: Path) -> Iterator[Path]:
        for entry in sorted(folder.iterdir()):
            with suppress(OSError):
                self._existing(str(entry))
                yield entry

    def _walk(self, path: Path) -> Iterator[Path]:
        yield path
        with suppress(OSError):
            for entry in self._entries(path):
                # Whatever a link may lead to is inside the folder, and so is reached by its own name.
                if not entry.is_symlink() and entry.name not in _NOT_SEARCHED:
                    yield from self._walk(entry)

    def _matches(self, wanted: str, start: Path) -> Iterator[str]:
        deadline = time.monotonic() + SEARCH_SECONDS
        for path in self._walk(start):
            if time.monotonic() > deadline:
                yield f"[The search stopped after {SEARCH_SECONDS} seconds. Search a smaller folder.]"
                return
            if not path.is_file():
                continue
            name = self._name(path)
            if wanted in _folded(name):
                yield name
            with suppress(OSError, ValueError):
                for number, line in enumerate(_lines(path), 1):
                    if (at := _folded(line).find(wanted)) >= 0:
                        shown = line.strip() if at < 200 else f"…{line[at - 100 :]}"
                        yield f"{name}:{number}: {cut(shown, 300)}"


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_FILE_BYTES // 10**6} MB.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text[:1000] or text.startswith("%PDF-"):
        raise ValueError(f"{path.name} is not UTF-8 text, which is all that can be read.")
    return text.removesuffix("\n").split("\n") if text else []
