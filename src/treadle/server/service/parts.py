"""A run's happenings as the parts of its stream, each encoded once for all its readers."""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from treadle.engine.interface.events import Event
from treadle.engine.observe.listeners import EventListener, Listener, ModeListener
from treadle.engine.run.context import Frame
from treadle.flows import check_cancelled
from treadle.messages import AIMessageChunk, BaseMessage
from treadle.server.service import wire
from treadle.server.service.requests import RunRequest


class Part(NamedTuple):
    """One server-sent event."""

    event: str
    data: bytes
    """JSON."""
    mode: str = ""
    """The stream mode that it belongs to. One with no mode goes to every reader."""
    id: int | None = None

    def encode(self) -> bytes:
        numbered = b"" if self.id is None else b"id: %d\n" % self.id
        return b"event: %b\ndata: %b\n%b\n" % (self.event.encode(), self.data, numbered)


Emit: TypeAlias = Callable[[Part], None]
"""Called from any thread, in the order of the stream. It must not block for long."""


def gap(reason: str) -> Part:
    """Tells a reader that it has missed parts, and should read the thread's state."""
    return Part("gap", wire.dumps({"reason": reason}))


def listeners(frame: Frame, request: RunRequest, emit: Emit) -> tuple[Listener, ...]:
    encoder, found = _Encoder(request, emit), list[Listener]()
    if modes := [mode.removesuffix("-tuple") for mode in request.stream_mode if mode != "treadle"]:
        found.append(ModeListener(encoder.chunk, modes, request.stream_subgraphs))
    if "treadle" in request.stream_mode:
        found.append(EventListener(encoder.event, frame))
    return tuple(found)


class _Encoder:
    def __init__(self, request: RunRequest, emit: Emit) -> None:
        self._modes = request.stream_mode
        self._emit = emit
        self._growing: dict[str | None, AIMessageChunk] = {}

    def event(self, event: Event) -> None:
        cls: type = type(event)
        kind, names = _shape(cls)
        self._send("treadle", "treadle", (), {"type": kind, **{name: getattr(event, name) for name in names}})

    def chunk(self, chunk: tuple[Any, ...]) -> None:
        namespace, (mode, data) = chunk[0] if len(chunk) == 3 else (), chunk[-2:]
        if mode != "messages":
            self._send(mode, mode, namespace, data)
            return
        if "messages-tuple" in self._modes:
            self._send("messages-tuple", "messages", namespace, data)
        if "messages" in self._modes:
            self._message_so_far(namespace, *data)

    def _message_so_far(self, namespace: tuple[str, ...], message: BaseMessage, metadata: Any) -> None:
        before = self._growing.get(message.id)
        if before is None:
            self._send("messages", "messages/metadata", namespace, {message.id: {"metadata": metadata}})
        if isinstance(message, AIMessageChunk):
            whole = self._growing[message.id] = before + message if before else message
            self._send("messages", "messages/partial", namespace, [{**wire.message(whole), "type": "ai"}])
        else:
            self._send("messages", "messages/complete", namespace, [message])

    def _send(self, mode: str, event: str, namespace: tuple[str, ...], data: Any) -> None:
        check_cancelled()
        if namespace:  # A line break in a node's name or a tool call's id would start another event.
            event = " ".join(wire.valid_text("|".join((event, *namespace))).splitlines())
        self._emit(Part(event, wire.dumps(data), mode))


@cache
def _shape(kind: type) -> tuple[str, list[str]]:
    """ToolStartEvent is "tool_start"."""
    name = re.sub("(?<!^)(?=[A-Z])", "_", kind.__name__.removesuffix("Event")).lower()
    return name, [field.name for field in fields(kind)]
