"""A run's stream as it is kept and carried: parts, each encoded once for all its readers.

Encoding happens where the run executes, so what a reader may see is decided there too. A run of an owner has
parts for end users. If its author may read everything, it has whole parts beside them.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, TypeAlias, cast

from treadle import (
    CustomEvent,
    DoneEvent,
    InterruptEvent,
    NodeEndEvent,
    NodeStartEvent,
    StreamRestartEvent,
    TokenEvent,
    ToolEndEvent,
    ToolStartEvent,
    UsageEvent,
)
from treadle.errors import TreadleError
from treadle.flows import check_cancelled
from treadle.graph import Chunk, Event, Interrupt, Observer, StreamMode
from treadle.messages import AIMessageChunk, ToolCall, Usage, to_message
from treadle.server.service import activity, wire
from treadle.server.service.callers import Caller
from treadle.server.service.outline import Outline
from treadle.server.service.tables.runs import Run
from treadle.server.service.views import View

EVENTS = "treadle"
"""The stream mode that carries typed events."""

_FOR_END_USERS = "user:"


class Part(NamedTuple):
    event: str
    """Its name, and then its namespace, joined by `|`."""
    data: bytes
    """JSON."""
    mode: str = ""
    """The stream mode that it belongs to, after its audience's mark. A gap has none, and goes to everyone."""
    id: int | None = None


Emit: TypeAlias = Callable[[Part], None]
"""Called from any thread, in the order of the stream. It must not block for long."""


def gap(reason: str) -> Part:
    """Tells a reader that it has missed parts, and should read the thread's state."""
    return Part("gap", wire.dumps({"reason": reason}))


def audience_of(reader: Caller, run: Run) -> str:
    """What the modes begin with of the parts that are for this reader."""
    return "" if reader.may("read") and run.author.may("read") else _FOR_END_USERS


def observers(run: Run, outline: Outline, emit: Emit) -> Iterator[Observer]:
    readers = [run.author, *([Caller(run.owner)] if run.owner and run.author.may("read") else [])]
    for reader in readers:
        view = View(reader, outline, lambda state: run.run_id)
        if set(run.request.stream_mode) - {EVENTS, *activity.MODES}:
            yield _Chunks(run, view, emit)
        if activity.MODES.intersection(run.request.stream_mode):
            yield activity.Activity(run, view, _Encoder(run, view, emit)._send)
        if EVENTS in run.request.stream_mode:
            yield _Events(run, view, emit)


class _Encoder(Observer):
    def __init__(self, run: Run, view: View, emit: Emit) -> None:
        self._view = view
        self._audience = audience_of(view.caller, run)
        self._emit = emit

    def _send(self, mode: str, event: str, namespace: tuple[str, ...], data: Any) -> None:
        check_cancelled()
        if namespace:  # A line break in a node's name or a tool call's id would start another event.
            event = " ".join(wire.valid_text("|".join((event, *namespace))).splitlines())
        self._emit(Part(event, wire.dumps(data), self._audience + mode))


class _Events(_Encoder):
    wants_tokens = True

    def on_event(self, event: Event) -> None:
        if shown := self._view.event(event):
            kind, names = _shape(cast(type, type(shown)))
            self._send(EVENTS, EVENTS, (), {"type": kind, **{name: getattr(shown, name) for name in names}})


class _Chunks(_Encoder):
    def __init__(self, run: Run, view: View, emit: Emit) -> None:
        super().__init__(run, view, emit)
        self._modes = run.request.stream_mode
        modes = {mode.removesuffix("-tuple") for mode in self._modes if mode != EVENTS} - activity.MODES
        if "messages" in modes and not view.is_whole:
            modes.add("updates")
        self._wants_subgraphs = run.request.stream_subgraphs
        # A subgraph that goes on after a pause hands its caller messages that an earlier run has streamed.
        # Clients would add their text to what they have, so those who get them another way are spared them.
        goes_on = "messages" in modes and run.request.input is None
        self._spares = goes_on and (self._wants_subgraphs or "values" in modes)
        self._resumed: set[tuple[str, ...]] = set()
        self._old_ids: set[str] = set()
        self.stream_modes = cast(set[StreamMode], modes | {"values"} if self._spares else modes)
        self.subgraphs = self._wants_subgraphs or self._spares
        self._growing: dict[str | None, AIMessageChunk] = {}
        self._held: dict[str | None, Any] = {}
        """The metadata of messages that are held back until an update shows them under a readable key."""

    def on_chunk(self, chunk: Chunk) -> None:
        namespace, mode, data = chunk
        if self._spares and self._is_spared(chunk):
            return
        view = self._view
        if view.caller.owner:  # The operator's chunks need no change.
            view = view.at(namespace)
            data = view.chunk(mode, data)
        if mode == "messages":
            if view.is_whole or _may_show_now(view.outline, *data):
                self._message(namespace, *data)
            else:
                self._held[data[0].id] = data[1]
            return
        if mode == "updates" and self._held:
            for message in _messages_in(data):
                if (id := getattr(message, "id", None)) in self._held:
                    self._message(namespace, message, self._held.pop(id) if id else self._held[id])
        if mode in self._modes:
            self._send(mode, mode, namespace, data)

    def _is_spared(self, chunk: Chunk) -> bool:
        namespace, mode, data = chunk
        if mode == "values" and namespace and namespace not in self._resumed:
            self._resumed.add(namespace)
            self._old_ids.update(message.id for message in _messages_in(data) if message.id)
        is_unasked = bool(namespace) and not self._wants_subgraphs
        return is_unasked or (mode == "messages" and data[0].id in self._old_ids)

    def _message(self, namespace: tuple[str, ...], message: Any, metadata: Any) -> None:
        if "messages-tuple" in self._modes:
            self._send("messages-tuple", "messages", namespace, (message, metadata))
        if "messages" in self._modes:
            self._message_so_far(namespace, message, metadata)

    def _message_so_far(self, namespace: tuple[str, ...], message: Any, metadata: Any) -> None:
        before = self._growing.get(message.id)
        if before is None:
            self._send("messages", "messages/metadata", namespace, {message.id: {"metadata": metadata}})
        if _is_token(message):
            whole = self._growing[message.id] = before + message if before else message
            data = wire.message(whole) if isinstance(whole, AIMessageChunk) else wire.fields_of(whole) or {}
            self._send("messages", "messages/partial", namespace, [{**data, "type": "ai"}])
        else:
            self._send("messages", "messages/complete", namespace, [message])


def _is_token(message: Any) -> bool:
    """Another library's chunks count too, so they are known by name."""
    return type(message).__name__.endswith("Chunk")


def _may_show_now(outline: Outline, message: Any, metadata: Any) -> bool:
    """A whole message may have been written to any key, so in a graph that hides some it waits."""
    is_token = _is_token(message)
    return outline.shows_work_of(metadata.get("langgraph_node")) and (is_token or not outline.hides_keys)


def _messages_in(updates: Any) -> Iterator[Any]:
    if isinstance(updates, dict | list | tuple):
        for inner in updates.values() if isinstance(updates, dict) else updates:
            yield from _messages_in(inner)
    elif hasattr(updates, "content") and hasattr(updates, "id"):
        yield updates


@cache
def _shape(kind: type) -> tuple[str, list[str]]:
    """An event's name on the wire, and its fields. ToolStartEvent is "tool_start"."""
    name = re.sub("(?<!^)(?=[A-Z])", "_", kind.__name__.removesuffix("Event")).lower()
    return name, [field.name for field in fields(kind)]


_KINDS: dict[str, type] = {
    _shape(kind)[0]: kind
    for kind in (
        *(NodeStartEvent, NodeEndEvent, InterruptEvent, CustomEvent, DoneEvent),
        *(TokenEvent, StreamRestartEvent, UsageEvent, ToolStartEvent, ToolEndEvent),
    )
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "path": tuple,
    "next": tuple,
    "error": TreadleError,
    "interrupt": lambda data: Interrupt(**data),
    "interrupts": lambda questions: tuple(Interrupt(**data) for data in questions),
    "usage": lambda data: Usage(
        **{each.name: data[each.name] for each in fields(Usage) if each.name in data}
    ),
    "call": lambda data: ToolCall(data["name"], data["args"], data["id"]),
    "result": to_message,
}


def event_in(part: Part) -> Event | None:
    """The event that a part of the mode `EVENTS` stands for, or None if its kind is not one of Treadle's."""
    data = wire.loads(part.data)
    if (kind := _KINDS.get(data["type"])) is None:
        return None
    given = {name: data[name] for name in _shape(kind)[1] if name in data}
    read = {name: _READERS[name](given[name]) for name in given.keys() & _READERS if given[name] is not None}
    return cast(Event, kind(**given | read))
