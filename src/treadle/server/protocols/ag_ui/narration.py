"""A run's events as AG-UI's. A client refuses a stream in which anything ends unbegun, or never ends."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ag_ui import core as ui

from treadle import (
    CustomEvent,
    Event,
    NodeEndEvent,
    NodeStartEvent,
    StreamRestartEvent,
    TokenEvent,
    ToolEndEvent,
    UsageEvent,
)
from treadle.messages import AIMessage, BaseMessage, ToolMessage, Usage
from treadle.server.protocols.ag_ui.messages import items_in, read_all, result_to_ui
from treadle.server.service import Tools

Events = Iterator[ui.BaseEvent]


class Narrator:
    def __init__(
        self, sent: Sequence[ui.Message], stored: Iterable[BaseMessage], shows_messages: bool
    ) -> None:
        self.shown = dict.fromkeys(each.id for each in sent)
        """The ids of the messages that the client has, in its order."""
        self.results: dict[str, ui.ToolMessage] = {}
        """The results that the client has, by the ids of their calls."""
        self._old = {*self.shown, *(message.id for message in stored)}
        self._calls = Counter[str]()
        """How many calls the client has, or is about to get, under each id."""
        for each in sent:
            self._called(call.id for call in getattr(each, "tool_calls", None) or ())
            if isinstance(each, ui.ToolMessage):
                self.results[each.tool_call_id] = each
        self._shows_messages = shows_messages
        self._tools = Tools()
        self._steps = Counter[str]()
        self._speaking: dict[tuple[str, bool], str | None] = {}
        """The task behind each open text, by its message's id and whether it is reasoning."""
        self._usage: dict[str, Usage] = defaultdict(Usage)

    def tell(self, event: Event) -> Events:
        if self._tools.enclose(event) and not isinstance(event, UsageEvent | CustomEvent):
            return
        match event:
            case TokenEvent():
                yield from self._token(event)
            case StreamRestartEvent():
                yield from self._close(key for key in self._speaking if key[0] == event.message_id)
            case NodeStartEvent():
                yield from self._step(event, +1)
            case NodeEndEvent():
                yield from self._node_end(event)
            case ToolEndEvent():
                yield from self._result(event.result)
            case UsageEvent():
                self._usage[event.model] += event.usage
            case CustomEvent():
                yield _custom(event.data)

    def finish(self) -> Events:
        yield from self._close(self._speaking)
        yield from (ui.StepFinishedEvent(step_name=name) for name in +self._steps)

    @property
    def usage(self) -> list[ui.TokenUsage] | None:
        return [
            ui.TokenUsage(
                model=model,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                total_tokens=usage.total_tokens,
            )
            for model, usage in self._usage.items()
        ] or None

    def _token(self, event: TokenEvent) -> Events:
        id = event.message_id
        if not event.text or id in self._old:
            return
        is_new = (id, event.reasoning) not in self._speaking
        self._speaking[id, event.reasoning] = event.task_id
        if event.reasoning:
            if is_new:
                yield ui.ReasoningStartEvent(message_id=_thought(id))
                yield ui.ReasoningMessageStartEvent(message_id=_thought(id))
            yield ui.ReasoningMessageContentEvent(message_id=_thought(id), delta=event.text)
            return
        if is_new:
            yield from self._close({(id, True)} & self._speaking.keys())
            self.shown[id] = None
            yield ui.TextMessageStartEvent(message_id=id, role="assistant")
        yield ui.TextMessageContentEvent(message_id=id, delta=event.text)

    def _close(self, keys: Iterable[tuple[str, bool]]) -> Events:
        for id, is_reasoning in list(keys):
            del self._speaking[id, is_reasoning]
            if is_reasoning:
                yield ui.ReasoningMessageEndEvent(message_id=_thought(id))
                yield ui.ReasoningEndEvent(message_id=_thought(id))
            else:
                yield ui.TextMessageEndEvent(message_id=id)

    def _step(self, event: Event, change: int) -> Events:
        """Parallel runs of one node are one step, since a step has only its name."""
        name, before = event.path[0], self._steps[event.path[0]]
        if len(event.path) == 1 and before + change >= 0:
            self._steps[name] += change
            if not before:
                yield ui.StepStartedEvent(step_name=name)
            elif not self._steps[name]:
                yield ui.StepFinishedEvent(step_name=name)

    def _node_end(self, event: NodeEndEvent) -> Events:
        yield from self._close(key for key, task in self._speaking.items() if task == event.task_id)
        updates = event.update if isinstance(event.update, list) else [event.update]
        items = [item for update in updates for item in items_in(update)] if self._shows_messages else []
        for _, message in read_all(items):
            if isinstance(message, ToolMessage):
                yield from self._result(message)
            elif isinstance(message, AIMessage) and message.id and message.id not in self._old:
                yield from self._reply(message, message.id)
        yield from self._step(event, -1)

    def _reply(self, message: AIMessage, id: str) -> Events:
        self._old.add(id)
        if message.text and id not in self.shown:  # No model streamed it.
            yield ui.TextMessageStartEvent(message_id=id, role="assistant")
            yield ui.TextMessageContentEvent(message_id=id, delta=message.text)
            yield ui.TextMessageEndEvent(message_id=id)
        # Some models use an id again, and a client would change the old call. Those wait for the snapshot.
        calls = [call for call in message.tool_calls if call.id not in self._calls]
        self._called(call.id for call in message.tool_calls)
        if message.text or calls:
            self.shown[id] = None
        for call in calls:
            yield ui.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.name, parent_message_id=id)
            yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.arguments)
            yield ui.ToolCallEndEvent(tool_call_id=call.id)

    def _called(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._calls[id] += 1
            self.results.pop(id, None)

    def _result(self, result: ToolMessage) -> Events:
        call_id, id = result.tool_call_id, result.id or f"result-{result.tool_call_id}"
        if self._calls[call_id] == 1 and call_id not in self.results and id not in self._old:
            self._old.add(id)
            self.shown[id] = None
            told = self.results[call_id] = result_to_ui(result, id)
            yield ui.ToolCallResultEvent(
                message_id=id, tool_call_id=call_id, content=told.content, role="tool"
            )


def _thought(message_id: str) -> str:
    return f"{message_id}-reasoning"


def _custom(data: Any) -> ui.CustomEvent:
    match data:
        case {"name": str(name), "value": value, **rest} if not rest:
            return ui.CustomEvent(name=name, value=value)
    return ui.CustomEvent(name="custom", value=data)
