"""What the service tells of a run: the items of its stream, and its result."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle import TokenEvent, ToolEndEvent, ToolStartEvent
from treadle.errors import InvalidUpdateError
from treadle.graph import Event, Interrupt
from treadle.messages import AIMessage, to_message
from treadle.server.service import wire
from treadle.server.service.tables.runs import RunStatus


class Chunk(NamedTuple):
    """One item of a stream mode."""

    name: str
    """The mode's name. The mode `messages` has several, such as `messages/partial`."""
    namespace: tuple[str, ...]
    """The subgraph that it comes from, or nothing for the served graph itself."""
    json: bytes
    """Its data, encoded once for all readers."""
    id: int | None = None
    """A reader that comes back gives the last id that it saw."""

    @property
    def data(self) -> Any:
        """Its JSON, parsed."""
        return wire.loads(self.json)


@dataclass(frozen=True, slots=True)
class Gap:
    """The reader has missed some items, and should read the thread's state."""

    reason: str
    id: int | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a run failed, as far as the caller may know."""

    error: str
    message: str

    def __str__(self) -> str:
        return f"{self.error}: {self.message}"


@dataclass(frozen=True, slots=True)
class Ended:
    """The last item of every stream."""

    status: RunStatus
    failure: Failure | None = None


class Tools:
    """Tells what happens inside a run's tools, which is not part of the conversation, from all else."""

    def __init__(self) -> None:
        self._under_way: dict[tuple[str | None, str], tuple[str, ...]] = {}
        """The path of each call that has begun and not ended, by its task and its id."""

    def enclose(self, event: Event) -> bool:
        """Whether the event comes from inside a tool. Ask this of every event, in order."""
        if isinstance(event, ToolStartEvent):
            self._under_way[event.task_id, event.call.id] = event.path
        elif isinstance(event, ToolEndEvent):
            self._under_way.pop((event.task_id, event.call.id), None)
        # A token at a call's own path is the tool's. Any other event there is its node's.
        path = event.path if isinstance(event, TokenEvent) else event.path[:-1]
        return any(path[: len(node)] == node for node in self._under_way.values())


@dataclass(frozen=True, slots=True)
class Result:
    """How a run ended."""

    status: RunStatus
    output: Any
    """The graph's output. That of a stateless run has been through JSON."""
    interrupts: tuple[Interrupt, ...] = ()
    paused: bool = False
    """The thread waits for an answer, or at a node of `interrupt_before` or `interrupt_after`."""
    failure: Failure | None = None

    @property
    def reply(self) -> AIMessage:
        """The graph's last message, or an empty one if it added none."""
        messages = self.output.get("messages") if isinstance(self.output, Mapping) else None
        if isinstance(messages, list | tuple) and messages:
            with suppress(InvalidUpdateError):  # A key called "messages" may hold anything.
                last = to_message(messages[-1])
                if last.type not in ("human", "system"):
                    return last if isinstance(last, AIMessage) else AIMessage(last.text)
        return AIMessage("")
