"""Views of a transcript that a provider will accept. The transcript itself never changes."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from treadle.messages.histories import Histories
from treadle.messages.parts import ToolCall
from treadle.messages.types import AIMessage, AnyMessage, RemoveMessage, ToolMessage

NO_RESULT = "This call was interrupted before its result was recorded. It may or may not have taken effect."

_is_legal_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_illegal_characters = re.compile(r"[^A-Za-z0-9_-]")

_LONG_HISTORY = 200
_sound_histories: Histories[None] = Histories()


def repair_history(messages: Sequence[Any]) -> list[AnyMessage]:
    """Put one result straight after each call, in call order: close unanswered calls, drop orphans."""
    if _is_still_sound(whole := list(messages)):
        return whole
    repaired: list[AnyMessage] = []
    open_slots: dict[str, list[int]] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            if slots := open_slots.get(message.tool_call_id):
                repaired[slots.pop(0)] = message
        elif not isinstance(message, RemoveMessage):
            repaired.append(message)
            calls = getattr(message, "tool_calls", ())
            # Some servers reuse ids, so a result belongs to the latest message that made such a call.
            open_slots.update((call.id, []) for call in calls)
            for call in calls:
                open_slots[call.id].append(len(repaired))
                repaired.append(ToolMessage(NO_RESULT, call.id, name=call.name, status="error"))
    return repaired


def _is_still_sound(messages: list[Any]) -> bool:
    """Of a long conversation, only the messages that are new since it was last found sound are read."""
    if len(messages) < _LONG_HISTORY:
        return _is_sound(messages)
    known, _ = _sound_histories.take(messages[0]) or ([], None)
    checked = len(known)
    known.extend(messages[checked:])
    is_sound = _is_sound(messages[checked:] if known == messages else messages)
    if is_sound:
        _sound_histories.keep(messages.copy(), None)
    return is_sound


def _is_sound(messages: Sequence[Any]) -> bool:
    remaining = iter(messages)
    try:
        for message in remaining:
            kind = message.type
            if kind == "ai":
                for call in message.tool_calls:
                    if next(remaining).tool_call_id != call.id:
                        return False
            elif kind != "human" and kind != "system":
                return False
    except (StopIteration, AttributeError):  # A call is followed by nothing, or by no result.
        return False
    return True


def with_legal_calls(repaired: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Give the calls of a repaired history unique ids, and names and arguments that every provider takes.

    A new id depends only on what came before it, so a growing history keeps its cached prefix.
    """
    legal = list(repaired)
    used: set[str] = set()
    for position, message in enumerate(repaired):
        if not isinstance(message, AIMessage) or not message.tool_calls:
            continue
        calls, changed = list(message.tool_calls), False
        for index, call in enumerate(calls):
            id, slot = call.id, position + 1 + index
            if id in used or not _is_legal_id(id):
                id = next(free for n in count(slot) if (free := f"call_at_{n}") not in used)
                legal[slot] = legal[slot].replace(tool_call_id=id)
            used.add(id)
            name = legal_name(call.name)
            if id != call.id or name != call.name or call.error:
                calls[index], changed = ToolCall(name, call.args, id), True
        if changed:
            legal[position] = message.replace(tool_calls=calls)
    return legal


def legal_name(name: str) -> str:
    return _illegal_characters.sub("_", name)[:64] or "unnamed"
