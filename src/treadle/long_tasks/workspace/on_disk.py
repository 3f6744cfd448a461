"""Changing the files of a real folder, whole or not at all, and exactly once.

A tool runs again after a crash, and an edit that is made twice is often a wrong one. Looking at the file
cannot tell whether it was made, since others may have edited it too. So a change first makes an empty draft
beside the file and notes that in the thread. Then it fills the draft and renames it over the file, which is
one step for the system. Run again, it knows that it took effect if the note is there and the draft is gone.
"""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from treadle.errors import ApprovalOutdatedError, ConfigError
from treadle.files import Folder, decode_text, diff_texts, encode_like
from treadle.graph import Task, require_task
from treadle.long_tasks.workspace.changes import (
    LONGEST_FILE,
    Change,
    changed,
    is_deletion,
    report,
    version_of,
)
from treadle.tools import ToolRuntime

_in_this_process = Lock()


class _File(NamedTuple):
    path: Path
    name: str
    data: bytes | None

    @property
    def version(self) -> str:
        return version_of(f"{self.name}\0{version_of(self.data)}")

    @property
    def text(self) -> str | None:
        return None if self.data is None else decode_text(self.data, self.name) if self.data else ""

    def after(self, change: Change) -> tuple[str | None, bytes | None]:
        text = changed(self.name, self.text, change)
        data = None if text is None else encode_like(text, self.data or b"", self.name)
        if len(data or b"") > LONGEST_FILE:
            raise ValueError(f"That would take {self.name} past the limit of {LONGEST_FILE // 10**6} MB.")
        return text, data


class DiskFiles(Folder):
    shows_project_settings = True

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._top = Path(root).expanduser().resolve()
        if not self._top.is_dir():
            raise ConfigError(f"There is no folder {self._top}. Make it first, or name another.")
        super().__init__(self._top)

    def real_name(self, path: str) -> str:
        return self.resolve(path).relative_to(self._top).as_posix()

    def preview(self, path: str, change: Change) -> dict[str, str]:
        file = self._read(path, change)
        return {"diff": diff_texts(file.name, file.text, file.after(change)[0]), "version": file.version}

    def change(self, path: str, change: Change, runtime: ToolRuntime) -> str:
        task, target = require_task("A workspace's tool"), self.resolve(path)
        draft = target.with_name(f".treadle-{runtime.idempotency_key}")
        try:
            if not _is_noted(task, draft.name):
                self._checked(path, change, runtime, target)
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.touch()
                _sync(target.parent)
                task.keep(draft.name, True)
            with _locked(self._top):
                if draft.exists():
                    self._finish(path, change, runtime, target, draft)
        except Exception:
            if draft.exists():
                task.keep(draft.name, False)
                draft.unlink()
            raise
        return report(path, change)

    def _finish(self, path: str, change: Change, runtime: ToolRuntime, target: Path, draft: Path) -> None:
        if is_deletion(change) and not target.exists():
            draft.unlink()
        elif (data := self._checked(path, change, runtime, target)) is None:
            target.unlink()
            draft.unlink()
        else:
            with draft.open("wb") as file:
                _take_permissions(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        _sync(target.parent)

    def _checked(self, path: str, change: Change, runtime: ToolRuntime, target: Path) -> bytes | None:
        """The file's new bytes, if it is still what the person was shown."""
        file = self._read(path, change)
        if file.path != target or (runtime.approved and runtime.approved["version"] != file.version):
            raise ApprovalOutdatedError(f"{path!r} changed just now, so nothing was written.")
        return file.after(change)[1]

    def _read(self, path: str, change: Change) -> _File:
        if any(letter < " " for letter in path):
            raise ValueError("A path may have no control characters.")
        real = self.resolve(path)
        if is_deletion(change) and (self._top / path).is_symlink():
            raise PermissionError(f"{path!r} is a link. Only ordinary files can be deleted.")
        data = self.data(path) if real.exists() else None
        if data is not None and not os.access(real, os.W_OK):
            raise PermissionError(f"{path!r} is read-only.")
        if not next(parent for parent in real.parents if parent.exists()).is_dir():
            raise NotADirectoryError(f"{path!r} would be inside a file, and not a folder.")
        return _File(real, real.relative_to(self._top).as_posix(), data)


def _is_noted(task: Task, note: str) -> bool:
    """A call that is approved anew runs as another task of the same node, so all their notes count."""
    notes = [value for key, value in list(task.progress.recorded.items()) if key.endswith(note)]
    return bool(notes and notes[-1])


def _take_permissions(target: Path, draft: Path) -> None:
    with suppress(FileNotFoundError):
        status = target.stat()
        if sys.platform != "win32":
            with suppress(PermissionError):
                os.chown(draft, status.st_uid, status.st_gid)
        draft.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(folder: Path) -> None:
    """Make a folder's list of names survive the machine's death, where the system can."""
    with suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One change at a time in a folder. Windows cannot lock a folder, so there it holds for one process."""
    if sys.platform == "win32":
        with _in_this_process:
            yield
        return
    import fcntl

    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do, if the process has forked since.
