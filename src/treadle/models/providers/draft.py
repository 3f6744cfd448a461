"""A reply as ordered pieces, so that it can go back to its provider just as it came."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeAlias

from treadle.messages import AIMessage, ToolCall, Usage

Json: TypeAlias = dict[str, Any]
Emit: TypeAlias = Callable[[str, bool], None]
"""Takes a piece of streamed text, and whether it is reasoning."""
Piece: TypeAlias = tuple[str | ToolCall | None, Json]
"""Text, a call, or None for an item that only the provider understands; and the provider's own fields."""

_NOT_SHOWN = ("encrypted_index", "start_index", "end_index")
THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
"""The types of the items that hold reasoning."""
_TRUSTS_CALLS = ("stop", "tool_calls", "length", "pause_turn")


class Draft:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.reasoning: list[str] = []
        self._citations: list[Json] = []
        self._length = 0

    def add_text(self, text: str, native: Json, citations: Iterable[Json] = ()) -> None:
        """A citation covers this whole text, unless it has a `start_index` and an `end_index` within it."""
        for citation in citations:
            start, end = citation.get("start_index", 0), citation.get("end_index", len(text))
            shown = {key: value for key, value in citation.items() if key not in _NOT_SHOWN}
            self._citations.append({**shown, "start": self._length + start, "end": self._length + end})
        self._length += len(text)
        self.pieces.append((text, native))

    def message(self, stop_reason: str, usage: Usage | None) -> AIMessage:
        values = [value for value, _ in self.pieces]
        calls = [value for value in values if isinstance(value, ToolCall)]
        if stop_reason not in _TRUSTS_CALLS:
            calls = list(map(_cut_off, calls))
        elif stop_reason == "length" and calls and values[-1] is calls[-1]:
            calls[-1] = _cut_off(calls[-1])
        # Text and calls are stored once, in the message. The layout only says where they go.
        layout = [
            [len(value) if isinstance(value, str) else value and "call", native]
            for value, native in self.pieces
        ]
        return AIMessage(
            "".join(value for value in values if isinstance(value, str)),
            tool_calls=calls,
            usage=usage,
            stop_reason="tool_calls" if calls and stop_reason == "stop" else stop_reason,
            reasoning="\n\n".join(filter(None, self.reasoning)),
            provider_data=json.dumps(layout) if any(native for _, native in self.pieces) else None,
            response_metadata={"citations": self._citations} if self._citations else None,
        )


def _cut_off(call: ToolCall) -> ToolCall:
    """Servers may close unfinished arguments, so that they look whole. Open them again: they must not run."""
    return call if call.error else ToolCall(call.name, call.arguments.rstrip()[:-1], call.id)


def pieces_of(message: AIMessage, own: bool) -> list[Piece]:
    """A message's pieces, with its provider's data if it is going back there (`own`) and is unedited."""
    if own and message.provider_data:
        with suppress(ValueError, TypeError):
            return _laid_out(json.loads(message.provider_data), message.text, message.tool_calls)
    pieces: list[Piece] = [(message.text, {})] if message.text else []
    return pieces + [(call, {}) for call in message.tool_calls]


def without_reasoning(message: AIMessage) -> AIMessage:
    """The message with the rest of its provider's data, such as a search's results and citations."""
    try:
        layout = [
            # An item's id ties it to the reasoning before it.
            [slot, native if slot is None else {key: value for key, value in native.items() if key != "id"}]
            for slot, native in json.loads(message.provider_data or "[]")
            if slot is not None or native.get("type", "reasoning") not in THOUGHTS
        ]
    except (ValueError, TypeError, AttributeError):
        layout = []
    return message.replace(provider_data=json.dumps(layout) if layout else None)


def _laid_out(layout: list[tuple[Any, Json]], text: str, calls: tuple[ToolCall, ...]) -> list[Piece]:
    slots = [slot for slot, _ in layout]
    if slots.count("call") != len(calls) or sum(slot for slot in slots if type(slot) is int) != len(text):
        raise ValueError("The message was edited.")
    pieces: list[Piece] = []
    remaining = iter(calls)
    for slot, native in layout:
        if type(slot) is int:
            pieces.append((text[:slot], native))
            text = text[slot:]
        else:
            pieces.append((next(remaining) if slot == "call" else None, native))
    return pieces
