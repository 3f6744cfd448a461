"""The note that each model call leaves in its thread's log, from which a replay can answer it again.

A note is `["model", fingerprint, reply]`. A failed call has its error's class name for a reply.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from zlib import crc32

from treadle.graph import Task
from treadle.messages import AIMessage, AnyMessage
from treadle.messages.histories import Histories
from treadle.models.request import ModelRequest, ToolSpec
from treadle.storage.codec.trees import shared_prefix

MODEL = "model"

_FINGERPRINT = "%x %x %x %x %x"
_TOOL_SETS_REMEMBERED = 64
_histories: Histories[list[int]] = Histories()
"""Recent requests, with the checksum of each of their beginnings."""
_tool_sets: dict[int, tuple[tuple[ToolSpec, ...], int]] = {}


class Fingerprint(NamedTuple):
    """Checksums of a request's parts. Ids, usage and the choice of model are in none of them."""

    system_prompt: int
    tools: int
    settings: int
    history: int
    length: int
    """How many messages follow the system prompt."""

    @classmethod
    def of(cls, request: ModelRequest) -> "Fingerprint":
        return cls(*_checksums(request))

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        return cls(*(int(part, 16) for part in text.split()))


def _checksums(request: ModelRequest) -> tuple[int, int, int, int, int]:
    messages, output = [*request.messages], request.response_format
    system = settings = 0
    while messages and messages[0].type == "system":
        system = _add_message(system, messages.pop(0))
    if request.tool_choice or output or request.settings:
        settings = _sum_data(
            [*filter(None, (request.tool_choice, output and output.schema, request.settings))]
        )
    return system, _sum_tools(request.tools), settings, _sum_history(messages), len(messages)


def noting_task(task: Task | None) -> Task | None:
    """The task whose record gets the notes: this one, or the nearest above it that is stored."""
    while task is not None and not task.graph_call.is_stored:
        task = task.graph_call.caller
    return task


def note_call(task: Task | None, request: ModelRequest, ending: AIMessage | str) -> None:
    if (task := noting_task(task)) is not None:
        task.notes.append([MODEL, _FINGERPRINT % _checksums(request), ending])


def signed(task: Task, reply: AIMessage, name: str) -> AIMessage:
    """The reply under its agent's name. Its note gets the same message, so that the log holds one copy."""
    named = reply.replace(name=name)
    for note in (noting_task(task) or task).notes:
        if note[0] == MODEL and isinstance(note[2], AIMessage) and note[2] == reply:
            note[2] = named
    return named


def _sum_tools(tools: tuple[ToolSpec, ...]) -> int:
    """A node offers the same tuple at each call, so its schemas are read once."""
    known = _tool_sets.get(id(tools))
    if known is None:
        if len(_tool_sets) >= _TOOL_SETS_REMEMBERED:
            _tool_sets.clear()
        checksum = _sum_data(
            [tool.native or (tool.name, tool.description, tool.parameters) for tool in tools]
        )
        known = _tool_sets[id(tools)] = tools, checksum
    return known[1]


def _sum_history(messages: list[AnyMessage]) -> int:
    """Only the messages that are new since this conversation's last call are read."""
    if not messages:
        return 0
    known, sums = _histories.take(messages[0]) or ([], [0])
    shared = shared_prefix(known, messages)
    del sums[shared + 1 :]
    checksum = sums[-1]
    for message in messages[shared:]:
        sums.append(checksum := _add_message(checksum, message))
    _histories.keep(messages, sums)
    return checksum


def _add_message(checksum: int, message: AnyMessage) -> int:
    content = message.content
    words = [message.type, message.name or "", getattr(message, "status", "")]
    words += [content] if isinstance(content, str) else [str(dict(part)) for part in content]
    for call in getattr(message, "tool_calls", ()):
        words += call.name, call.arguments
    return crc32("\0".join(words).encode("utf-8", "surrogatepass"), checksum)


def _sum_data(data: list[Any]) -> int:
    return crc32(_to_json(data).encode()) if data else 0


_to_json = json.JSONEncoder(
    skipkeys=True, default=lambda value: dict(value) if isinstance(value, Mapping) else type(value).__name__
).encode
