"""The files of a thread, seen as a folder."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import ApprovalOutdatedError
from treadle.files import cap_lines, diff_texts, search_texts
from treadle.graph import Command
from treadle.long_tasks.workspace.changes import Change, changed, no_such_file, report, version_of
from treadle.long_tasks.workspace.state import JOURNAL, clean_path
from treadle.tools import ToolRuntime

MOST_ENTRIES = 200


class ThreadFiles:
    """It reads as a `Folder` does. A change gives the update that makes it."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def text(self, path: str) -> str:
        name = clean_path(path)
        if name not in self._files:
            self._refuse_folder(name)
            raise no_such_file(path)
        return self._files[name]

    def list_files(self, path: str) -> str:
        start = clean_path(path)
        depth = 0 if start == "." else start.count("/") + 1
        lines = dict.fromkeys(self._entry(name, depth) for name in self._existing(start))
        return cap_lines(lines, MOST_ENTRIES, "Use search_files to find a file.") or "The folder is empty."

    def search_files(self, text: str, path: str) -> str:
        return search_texts(text, ((name, self._files[name]) for name in self._existing(clean_path(path))))

    def preview(self, path: str, change: Change) -> dict[str, str]:
        name = clean_path(path)
        before = self._before(name)
        return {
            "diff": diff_texts(name, before, changed(name, before, change)),
            "version": version_of(before),
        }

    def change(self, path: str, change: Change, runtime: ToolRuntime) -> list[Any]:
        name = clean_path(path)
        before = self._before(name)
        if runtime.approved and runtime.approved["version"] != version_of(before):
            raise ApprovalOutdatedError(f"{path!r} has changed, so nothing was written.")
        changed(name, before, change)  # This is where the model hears of a change that does not fit.
        write = change if "old" in change else {**change, "over": version_of(before)}
        return [report(name, change), Command(update={"files": {name: [write]}})]

    def _before(self, name: str) -> str | None:
        """The text of a file that is to be changed, or None if there is room for a new one."""
        before = self._files.get(name)
        if before is None:
            self._refuse_folder(name)
            for parent in (name[:end] for end, letter in enumerate(name) if letter == "/"):
                if parent in self._files:
                    raise NotADirectoryError(f"{parent!r} is a file, so there can be no files in it.")
        return before

    def _under(self, start: str) -> list[str]:
        prefix = "" if start == "." else f"{start}/"
        return sorted(n for n in self._files if n != JOURNAL and (n == start or n.startswith(prefix)))

    def _existing(self, start: str) -> list[str]:
        names = self._under(start)
        if not names and start != ".":
            raise no_such_file(start)
        return names

    def _refuse_folder(self, name: str) -> None:
        if name == "." or self._under(name):
            raise IsADirectoryError(f"{name!r} is a folder. Use list_files to see what is in it.")

    def _entry(self, name: str, depth: int) -> str:
        parts = name.split("/")
        if len(parts) > depth + 1:
            return "/".join(parts[: depth + 1]) + "/"
        return f"{name} ({len(self._files[name])} characters)"
