"""The state key `files`, which maps paths to texts, and how changes to it that cross are all kept.

Agents that work side by side each see the files as they were when they began. If each wrote back whole
files, the last would undo the others. So a write says what was changed, and the reducer makes those changes
again, in the order of the calls. One that no longer fits is put in a file beside its own, as `patch` does.

An agent that is called as a tool has a state of its own. Its `files` have one more entry, a journal of the
changes so far, which is written to its caller when it ends.
"""

import json
import posixpath
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from treadle.errors import InvalidUpdateError
from treadle.long_tasks.workspace.changes import Change, changed, is_deletion, version_of
from treadle.tools import SharedReducer

JOURNAL = ""
"""No file can have this path."""
REJECTED = ".rejected"
LONGEST_PATH = 1000


def clean_path(path: str) -> str:
    """One spelling for each place. The workspace itself is `.`."""
    clean = posixpath.normpath(path.replace("\\", "/").lstrip("/"))
    if clean.partition("/")[0] == "..":
        raise PermissionError(f"{path!r} is outside the workspace. Only files inside it can be used.")
    if len(clean) > LONGEST_PATH or any(letter < " " for letter in clean):
        raise ValueError(f"A path has up to {LONGEST_PATH} characters, and no control characters.")
    return clean


class FilesReducer(SharedReducer):
    """A write maps each path to its text, to None to delete it, or to a list of changes.

    A change of the whole file may name the version that it means to replace, as "over".
    """

    pure = True

    def prepare(self, write: Any) -> Any:
        if not isinstance(write, Mapping):
            raise InvalidUpdateError(f"`files` maps paths to texts, and {write!r:.80} is no dict.")
        return dict(_checked(path, given) for path, given in write.items())

    def first(self, write: Any) -> Any:
        return self({}, write)

    def __call__(self, current: Any, write: Any, /) -> dict[str, str]:
        files: dict[str, str] = dict(current or {})
        for path, given in write.items():
            if isinstance(given, list):
                for change in given:
                    _make(files, path, change)
            elif given is None:
                files.pop(path, None)
            else:
                files[path] = given
        if JOURNAL in (current or ()) and JOURNAL not in write:
            files[JOURNAL] += json.dumps(write, ensure_ascii=False) + "\n"
        return files

    def lend(self, value: Any) -> dict[str, str]:
        return {**(value or {}), JOURNAL: ""}

    def take_back(self, value: Any) -> dict[str, list[Change]] | None:
        changes: dict[str, list[Change]] = {}
        for line in value.get(JOURNAL, "").split("\n")[:-1]:
            for path, given in json.loads(line).items():
                changes.setdefault(path, []).extend(given if isinstance(given, list) else [{"text": given}])
        return changes or None


class WorkspaceState(TypedDict, total=False):
    """The key that a `Workspace` adds to an agent's state."""

    files: Annotated[dict[str, Any], FilesReducer()]


def _checked(path: Any, given: Any) -> tuple[str, Any]:
    is_changes = isinstance(given, list) and all(map(_is_change, given))
    if not isinstance(path, str) or not (is_changes or isinstance(given, str | None)):
        raise InvalidUpdateError(f"`files` maps paths to texts, and not {path!r:.80} to {given!r:.80}.")
    try:
        return path and clean_path(path), given
    except (OSError, ValueError) as error:
        raise InvalidUpdateError(f"`files` cannot hold {path!r:.80}. {error}") from None


def _is_change(change: Any) -> bool:
    match change:
        case {"text": str() | None}:
            return "old" not in change
        case {"old": str(), "new": str()}:
            return "text" not in change
    return False


def _make(files: dict[str, str], path: str, change: Change) -> None:
    before = files.get(path)
    if before is None and is_deletion(change):
        return None
    try:
        after = changed(path, before, change)
    except (OSError, ValueError):
        return _reject(files, path, change)
    if after != before and "over" in change and change["over"] != version_of(before):
        _reject(files, path, change)
    elif after is None:
        del files[path]
    else:
        files[path] = after
    return None


def _reject(files: dict[str, str], path: str, change: Change) -> None:
    if "old" in change:
        wanted = f"replace this text:\n{change['old']}\n=== with this text:\n{change['new']}"
    else:
        wanted = "delete the file." if is_deletion(change) else f"write this in its place:\n{change['text']}"
    entry = f"=== A change to {path} crossed with another, and was not made. It was to {wanted}\n"
    files[path + REJECTED] = files.get(path + REJECTED, "") + entry
