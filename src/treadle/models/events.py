"""What a model call tells those who listen to it."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.graph import Event, Task
from treadle.messages import AIMessage, AIMessageChunk, Usage
from treadle.messages.convert import copy_as
from treadle.messages.parts import new_id


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenEvent(Event):
    """A piece of a model's reply, or with `reasoning` a piece of its reasoning."""

    text: str
    message_id: str
    reasoning: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamRestartEvent(Event):
    """The tokens sent so far under this id are void. Another attempt follows, under a new id."""

    message_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageEvent(Event):
    """The tokens that one model call used."""

    model: str
    usage: Usage


class TokenSink:
    """Passes the tokens of one reply to the running task's listeners, to a direct reader, or to both."""

    def __init__(self, task: Task | None, reader: Callable[[AIMessageChunk], None] | None = None) -> None:
        self.message_id = new_id()
        self._task = task
        self._reader = reader
        self._started = False

    @classmethod
    def open(
        cls, task: Task | None, silent: bool, reader: Callable[[AIMessageChunk], None] | None = None
    ) -> "TokenSink | None":
        """A sink for one call, or None if nobody would read it."""
        listening = task if task is not None and task.wants_tokens and not silent else None
        return None if listening is None and reader is None else cls(listening, reader)

    def put(self, text: str, reasoning: bool = False) -> None:
        """Send the next piece of the reply's text, or of its reasoning."""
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
        """Void what was sent so far, before another try."""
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
