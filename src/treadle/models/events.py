"""What a model call tells those who listen to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.engine.interface.events import Event
from treadle.messages import AIMessage, AIMessageChunk, Usage
from treadle.messages.convert import copy_as
from treadle.messages.parts import new_id

if TYPE_CHECKING:
    from treadle.engine.run.context import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenEvent(Event):
    text: str
    message_id: str
    reasoning: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamRestartEvent(Event):
    """The tokens sent so far under this id are void. Another attempt follows, under a new id."""

    message_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageEvent(Event):
    model: str
    usage: Usage


class TokenSink:
    """Passes the tokens of one reply to the running task's listeners, to a direct reader, or to both."""

    def __init__(self, task: "Task | None", reader: Callable[[AIMessageChunk], None] | None = None) -> None:
        self.message_id = new_id()
        self._task = task
        self._reader = reader
        self._started = False

    def put(self, text: str, reasoning: bool = False) -> None:
        self._started = True
        id = self.message_id
        self._send(AIMessageChunk(reasoning=text, id=id) if reasoning else AIMessageChunk(text, id=id))
        if self._task is not None:
            self._task.emit(TokenEvent, text=text, message_id=id, reasoning=reasoning)

    @property
    def can_restart(self) -> bool:
        """The reader of `model.stream()` cannot be told to forget what it has read."""
        return self._reader is None or not self._started

    def restart(self) -> None:
        if self._started and self._task is not None:
            self._task.emit(StreamRestartEvent, message_id=self.message_id)
        self.message_id, self._started = new_id(), False

    def id_for(self, reply: AIMessage) -> str:
        """The id of the chunks that were sent, or else the reply's own."""
        return self.message_id if self._started else reply.id or self.message_id

    def finish(self, reply: AIMessage) -> AIMessage:
        """Send whatever of the reply was not streamed, and give it the id of its chunks."""
        self.message_id = self.id_for(reply)
        if not self._started:
            if reply.reasoning:
                self.put(reply.reasoning, reasoning=True)
            if reply.text:
                self.put(reply.text)
        rest = copy_as(AIMessageChunk, reply, self.message_id).replace(content="", reasoning="")
        if rest != AIMessageChunk(id=self.message_id):
            self._send(rest)
        return copy_as(type(reply), reply, self.message_id)

    def _send(self, chunk: AIMessageChunk) -> None:
        if self._task is not None:
            self._task.emit_message(chunk)
        if self._reader is not None:
            self._reader(chunk)
