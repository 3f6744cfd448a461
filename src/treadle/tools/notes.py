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
    return crc32(call.arguments.encode(errors="surrogatepass"))


def noted_run(tool: Executable, call: ToolCall, running: Task, proceed: Callable[[], Flow[Any]]) -> Flow[Any]:
    task = noting_task(running)
    if task is None or tool.only_steers:
        return (yield from proceed())
    before = len(task.notes)

    def note(ending: list[Any]) -> None:
        task.notes.append([TOOL, tool.name, checksum(call), len(task.notes) - before, ending])

    try:
        result = yield from proceed()
    except Exception as error:
        note([type(error).__name__, f"{error!s:.2000}"])
        raise
    note(_ending(result))
    return result


def _ending(result: Any) -> list[Any]:
    if type(result) in (str, ToolMessage):
        return [result]
    return [isolated(result)] if is_storable(result) else []


def is_storable(value: Any) -> bool:
    try:
        encode(value)
    except StorageError:
        return False
    return True
