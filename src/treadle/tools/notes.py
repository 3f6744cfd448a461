"""The note that each run of a tool leaves in its thread's log, from which a replay can answer it again.

A note is `["tool", name, checksum of the arguments, notes made meanwhile, ending]`. The ending is
`[result]`, or `[error's class name, error's text]`, or `[]` if the result cannot be stored.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from zlib import crc32

from treadle.errors import StorageError
from treadle.flows import Flow
from treadle.graph import Task, Wrapper, isolated
from treadle.messages import ToolCall, ToolMessage
from treadle.models.notes import noting_task
from treadle.storage.codec.trees import encode
from treadle.tools.executable import Executable

TOOL = "tool"

_FLAT = (str, ToolMessage)
_TASK_KEY = re.compile(r"(?:^|/)\d+:([^/]*)$")


class Recording(Wrapper, ABC):
    """How a replay, which is a layer above, shows a task what the recorded run had stored."""

    @abstractmethod
    def recall(self, task: Task, key: str, default: Any) -> Any: ...


def recalled(task: Task, key: str, default: Any) -> Any:
    """`task.recall`, which in a replay falls back on the recording."""
    for each in task.middleware:
        if isinstance(each, Recording):
            default = each.recall(task, key, default)
    return task.recall(key, default)


def task_name(key: str) -> str | None:
    """The name of the @task that a recorded call is, if it is one."""
    found = _TASK_KEY.search(key)
    return found[1] if found else None


def checksum(call: ToolCall) -> int:
    return crc32(call.arguments.encode("utf-8", "surrogatepass"))


def noted_run(tool: Executable, call: ToolCall, running: Task, proceed: Callable[[], Flow[Any]]) -> Flow[Any]:
    task = noting_task(running)
    if task is None or tool.only_steers:
        return (yield from proceed())
    notes, ending = task.notes, None
    before = len(notes)
    try:
        result = yield from proceed()
        ending = [result] if type(result) in _FLAT else [isolated(result)] if is_storable(result) else []
        return result
    except Exception as error:
        ending = [type(error).__name__, f"{error!s:.2000}"]
        raise
    finally:
        if ending is not None:  # A pause or a cancellation leaves no note.
            notes.append([TOOL, tool.name, checksum(call), len(notes) - before, ending])


def is_storable(value: Any) -> bool:
    try:
        encode(value)
    except StorageError:
        return False
    return True
