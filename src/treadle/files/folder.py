"""Listing, searching and reading the files under one folder, and nothing else."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle.files.decoding import CodePageError, decode_text
from treadle.files.paging import cap_lines, cut_text, read_page
from treadle.files.private import is_database, is_private
from treadle.files.searching import search_texts

MAX_ENTRIES = 200
MAX_FILE_BYTES = 10_000_000

_NOT_SEARCHED = {"node_modules", "__pycache__", "site-packages"}
_PROJECT_SETTINGS = re.compile(
    r"""\.(
        [a-z]*ignore | git(hub|lab|attributes|keep) | circleci | changeset | storybook | editorconfig
        | mailmap | [a-z]+-versions? | (nvm|coverage|pylint|browserslist)rc | flake8 | clang-(format|tidy)
        | (eslint|prettier|babel|stylelint|swc|mocha)rc(\.(json|ya?ml|[cm]?js))?
        | (gitlab-ci|pre-commit-config|readthedocs|golangci|rubocop|markdownlint|codecov|ruff|rustfmt)
          \.(ya?ml|toml|json)
    )""",
    re.VERBOSE,
)
"""Many dot files hold keys, and no list of those is complete. So this lists those that are published."""


class Folder:
    """Tools for the files under `root`, by default the working folder.

    A path is refused if it leads outside, by `..` or by a link, or if any part of it starts with a dot.
    So are Treadle's databases and exports, `.env` files and MCP configs, under any name.
    """

    shows_project_settings = False
    """Whether well-known names such as `.gitignore` and `.github` are let through."""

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
        if any(map(self._is_hidden, (*spelt, *real.relative_to(root).parts))):
            but = ", but for a project's usual settings, such as .gitignore" * self.shows_project_settings
            raise PermissionError(f"{path!r} is hidden. Names that start with a dot cannot be used{but}.")
        if real.is_symlink():
            raise PermissionError(f"{path!r} is a link that leads in a circle.")
        if not real.is_dir() and is_private(real, root):
            raise PermissionError(
                f"{path!r} is private. Treadle's databases and exports, the files beside a database, "
                ".env files and MCP configs cannot be used."
            )
        return real

    def file(self, path: str) -> Path:
        """Like `resolve`, for an ordinary file that exists."""
        real = self._existing(path)
        if not real.is_file():
            raise ValueError(f"{path!r} is not an ordinary file. For a folder, use list_files.")
        return real

    def is_database(self, path: str) -> bool:
        """Whether a file is a SQLite database. Opening it to look would drop this process's locks on it."""
        return is_database(self.file(path))

    def text(self, path: str) -> str:
        """The whole of a text file, with its own line ends."""
        return _text(self.file(path))

    def data(self, path: str) -> bytes:
        """The bytes of a file that is neither a database nor too large to read."""
        return _data(self.file(path))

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
        return cap_lines(lines, MAX_ENTRIES, "Use search_files to find a file.") or "The folder is empty."

    def search_files(self, text: str, path: str = ".") -> str:
        """Find the file names and the lines that contain some text, in any letter case.

        Args:
            text: A word or an exact phrase.
            path: The folder or file to search.
        """
        unread: list[str] = []
        found = search_texts(text, self._texts(self._existing(path), unread))
        if unread:
            found += f"\n[Not searched, as they must be saved as UTF-8: {cut_text(', '.join(unread), 300)}]"
        return found

    def read_file(self, path: str, start_line: int = 1, start_column: int = 1) -> str:
        """Read a text file.

        Args:
            path: The file, relative to the working folder.
            start_line: Where to begin, in a long file.
            start_column: Where to begin, in a long line.
        """
        return read_page(self.text(path), start_line, start_column)

    def _is_hidden(self, name: str) -> bool:
        if name == ".." or not name.startswith("."):
            return False
        return not (self.shows_project_settings and _PROJECT_SETTINGS.fullmatch(name))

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

    def _texts(self, start: Path, unread: list[str]) -> Iterator[tuple[str, str]]:
        """Each file's name and text. One that cannot be read has no text, and can still be found by name.

        The names of those in an unknown code page are added to `unread`.
        """
        for path in self._walk(start):
            if not path.is_file():
                yield "", ""  # This lets the search notice its deadline among countless empty folders.
                continue
            try:
                text = _text(path)
            except (OSError, ValueError) as error:
                text = ""
                if isinstance(error, CodePageError):
                    unread.append(self._name(path))
            yield self._name(path), text


def _text(path: Path) -> str:
    data = _data(path)
    return decode_text(data, path.name) if data else ""


def _data(path: Path) -> bytes:
    if is_database(path):
        raise ValueError(f"{path.name} is a SQLite database, not text.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_FILE_BYTES // 10**6} MB.")
    # An empty file is not opened, since it may be serving as a lock.
    return path.read_bytes() if size else b""
