"""What tool calls tell those who listen to `graph.events()`."""

from dataclasses import dataclass

from treadle.graph import Event
from treadle.messages import ToolCall, ToolMessage


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolStartEvent(Event):
    """A call is under way. One that waits for approval starts only once it is answered."""

    call: ToolCall


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolEndEvent(Event):
    """A call has its result, and that is stored. Refused and rejected calls also start and end."""

    call: ToolCall
    result: ToolMessage
